"""Each recipe takes a step on a tiny model of its family, with rows shaped like its data."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import tiny
import yaml

RECIPES = Path(__file__).parents[2] / "recipes"
DIALOGUE = "\n\nHuman: {}\n\nAssistant:"
SHAPES = {
    "stackllama": ("llama", lambda x: {"question": x, "response_j": "good", "response_k": "bad"}),
    "deepspeed-chat": (
        "opt",
        lambda x: {"prompt": DIALOGUE.format(x), "chosen": " good", "rejected": " bad", "text": x},
    ),
    "imdb": ("gpt2", lambda x: {"text": f"{x} w1 w2 w3 w4 good", "label": 1}),
    "tldr": (
        "gpt_neox",
        lambda x: {"prompt": x, "completion": " good", "chosen": " good", "rejected": " bad"},
    ),
    "hh-rlhf": (
        "llama",
        lambda x: {"chosen": f"{DIALOGUE.format(x)} good", "rejected": f"{DIALOGUE.format(x)} bad"},
    ),
}


@pytest.mark.parametrize("recipe", sorted(path.name for path in RECIPES.iterdir()))
def test_a_step_of_each_stage(fastppo, home, monkeypatch, recipe):
    family, row = SHAPES[recipe]
    tiny.tokenizer().save_pretrained(tiny.save(home / "small", family))
    Path("rows.jsonl").write_text("".join(json.dumps(row(f"w{i} w9")) + "\n" for i in range(12)))
    if (script := RECIPES / recipe / "prompts.py").exists():
        monkeypatch.setattr(sys, "argv", ["", "rows.jsonl"])
        runpy.run_path(script)
    for stage in ("sft", "reward", "train"):
        if not (path := RECIPES / recipe / f"{stage}.yaml").exists():
            continue
        settings = yaml.safe_load(path.read_text())
        flags = [
            f"--{x.replace('_', '-')} rows.jsonl" for x, y in settings.items() if "hf:" in str(y)
        ]
        short = "--steps 1 --max-prompt-tokens 16 --max-new-tokens 3 --no-probes"
        flags.append(short if stage == "train" else "--max-steps 1")
        fastppo(f"{stage} --config {path} --model small {' '.join(flags)}")
    metrics = json.loads(Path(settings["out"], "metrics.jsonl").read_text())
    assert metrics["ppo/grad_norm"] > 0
    assert metrics["objective/kl"] == 0
