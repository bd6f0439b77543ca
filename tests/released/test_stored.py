"""What a release stored opens whole.

In `stored/`, b2ee1d1 wrote lora, full, reward and sft; 93682c9 wrote ppo, grpo and ranker, on its
defaults.

Each run there was stopped after two steps. `NAME-whole` holds the metrics and the policy that the
same release reached in four.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastppo.cli import main
from fastppo.runs.record import read_config


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def weights(run):
    files = sorted(Path(run, "policy").glob("*.safetensors"))
    return torch.cat([x.flatten() for file in files for _, x in sorted(load_file(file).items())])


@pytest.mark.parametrize("run", ["lora", "full"])
def test_a_stored_run_resumes_and_ends_where_it_would_have(run, capsys, caplog):
    start, end = weights(run), weights(f"{run}-whole")
    assert main(["train", "--config", f"{run}/config.json", "--resume", "--steps", "4"]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert "was made for" not in caplog.text
    assert_ends_as_it_would_have(run, start, end)


@pytest.mark.parametrize("by_its_config", [False, True])
@pytest.mark.parametrize("run", ["ppo", "grpo"])
def test_a_run_on_the_released_defaults_resumes_with_them(run, by_its_config):
    start, end = weights(run), weights(f"{run}-whole")
    flags = "--model model --prompts prompts.jsonl --reward python:rules.py:variety --lora-rank 2"
    flags = f"--config {run}" if by_its_config else f"{flags} --algorithm {run} --out {run}"
    assert main(f"train {flags} --resume --steps 3".split()) == 0
    assert main(f"train {flags} --resume --steps 4".split()) == 0
    assert_ends_as_it_would_have(run, start, end)
    settings = read_config(Path(run))["settings"]
    began = {"max_new_tokens": 20, "group_size": 4, "epochs": 2, "mini_batch_size": 16}
    began |= {"kl_coef": 0.05, "chat_template": False, "hold_out": 0, "collapse_patience": 0}
    began |= {"advantage_scale": "group"} if run == "grpo" else {}
    assert {name: settings[name] for name in began} == began


def test_a_reward_run_on_the_released_defaults_resumes_with_them():
    def factors(folder):
        tensors = load_file(f"{folder}/adapter_model.safetensors")
        return torch.cat([x.flatten() for _, x in sorted(tensors.items())])

    start, end = factors("ranker"), factors("ranker-whole")
    line = "reward --model model --pairs pairs.jsonl --lora-rank 2 --out ranker --resume"
    assert main(line.split()) == 0
    assert (factors("ranker") - end).norm() < 1e-2 * (start - end).norm()
    found, expected = (metrics(x)[-1] for x in ("ranker", "ranker-whole"))
    assert found["eval/score_mean"] == pytest.approx(expected["eval/score_mean"], abs=1e-2)


def assert_ends_as_it_would_have(run, start, end):
    # Sums round by the CPU's vector width, so the bits are not those of the recording machine.
    assert (weights(run) - end).norm() < 1e-2 * (start - end).norm()
    for row, expected in zip(metrics(run), metrics(f"{run}-whole"), strict=True):
        if "ppo/val/mean" not in expected:  # without a critic, these were logged as 0
            del expected["ppo/loss/value"], expected["ppo/val/clipfrac"]
        assert expected.keys() <= row.keys()
        exact = [key for key in expected if not key.startswith(("time/", "memory/"))]
        found = {key: row[key] for key in exact}
        assert found == pytest.approx({key: expected[key] for key in exact}, rel=1e-2, abs=1e-4)


def test_a_stored_run_is_evaluated_exported_and_drawn():
    scoring = "--prompts prompts.jsonl --reward adapter:reward --limit 4 --activations float"
    assert main(f"eval --policy lora/best {scoring} --json best.json".split()) == 0
    best = json.loads(Path("best.json").read_text())["summary"]["policy"]
    assert best["reward_mean"] == pytest.approx(metrics("lora")[1]["eval/reward_mean"], abs=1e-3)
    assert main(["export", "--policy", "lora", "--out", "merged"]) == 0
    assert main(["report", "lora", "full", "reward", "sft", "--out", "page.html"]) == 0
