import json
import shutil
import signal
from pathlib import Path

from cli.folders import outcome, rows

from fastppo import DPOTrainer

DPO = "dpo --model model --pairs pairs.jsonl --max-steps 6"
GOOD = "--prompts prompts.jsonl --reward python:rewards.py:good --max-new-tokens 4"


def weights(folder):
    return Path(folder, "adapter_model.safetensors").read_bytes()


def test_from_sft_through_a_stop_to_eval_and_train(fastppo, monkeypatch):
    fastppo("sft --model model --examples examples.jsonl --max-steps 2 --lora-rank 2 --out sft")
    line, start = f"{DPO} --sft sft --learning-rate 1e-2", weights("sft")
    assert "The best held-out accuracy" in fastppo(f"{line} --out whole").out
    assert rows("whole/metrics.jsonl")[0]["eval/start_accuracy"] == 0.5
    assert rows("whole/metrics.jsonl")[-1]["eval/accuracy"] > 0.8

    step = DPOTrainer.step

    def interrupted(trainer, pairs):
        if trainer.steps == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, pairs)

    with monkeypatch.context() as patch:
        patch.setattr(DPOTrainer, "step", interrupted)
        fastppo(f"{line} --out broken", code=143)
    shutil.rmtree("sft")
    assert "Resuming after step 3" in fastppo(f"{line} --out broken --resume").out
    assert outcome("broken") == outcome("whole")

    printed = fastppo(f"eval --policy whole/best {GOOD} --limit 4")
    assert f"Reference: {Path('whole/reference').resolve()}" in printed.out
    assert "has gone or changed" not in printed.err
    train = f"train --model model {GOOD} --steps 1 --batch-size 2 --no-probes"
    fastppo(f"{train} --sft whole --out anew")
    fastppo(f"{train} --start-from whole --out onward")
    assert (weights("anew/reference"), weights("onward/reference")) == (weights("whole"), start)


def test_the_rate_is_recorded_and_a_resume_cannot_raise_it(fastppo):
    assert "are trained" in fastppo(f"{DPO} --out run --dry-run").out
    fastppo(f"{DPO} --loss ipo --out run")
    assert (
        json.loads(Path("run/run.json").read_text())["settings"]["training"]["learning_rate"]
        == 1e-4
    )
    assert rows("run/metrics.jsonl")[0]["train/loss"] == 25
    printed = fastppo(f"{DPO} --loss ipo --out run --resume --learning-rate 2e-4", code=1)
    assert "may lower but not raise" in printed.err
    assert "drop the --lora" in fastppo(f"{DPO} --sft run --lora-rank 2 --out x", code=1).err
