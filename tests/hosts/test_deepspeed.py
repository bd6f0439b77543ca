"""ZeRO-2 on DeepSpeed's CPU accelerator, beside plain training."""

import shlex
import signal
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))

import processes
import tiny
from processes import TRAIN

from fastppo.cli import main

FULL = "--no-lora --learning-rate 1e-4 --critic-warmup-steps 1 --micro-batch-tokens 20"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    processes.furnish(tiny.save(tmp_path / "llama"))


def test_shards_give_the_gradients_of_one_process(monkeypatch):
    processes.assert_gradients_of_one(monkeypatch, "--zero2")


def test_accelerate_turns_it_on():
    launcher = (
        "-m accelerate.commands.launch --use_deepspeed --zero_stage 2 --num_processes 2 "
        f"--main_process_ip 127.0.0.1 --main_process_port {processes.free_port()}"
    )
    codes, (output,) = processes.finish(
        processes.start(f"{launcher} -m fastppo {TRAIN} {FULL} --out run")
    )
    assert codes == [0], output
    assert "sets ZeRO-2 up itself" in output
    processes.assert_like_one_process("run", FULL, "model")


def test_a_checkpoint_goes_from_plain_to_sharded_and_back(capsys):
    def run(steps):
        return f"{TRAIN.replace('--steps 5', f'--steps {steps}')} {FULL} --out run --resume"

    assert main(shlex.split(run(2))) == 0
    codes, outputs = processes.two_ranks(f"-m fastppo {run(4)} --zero2")
    assert codes == [0, 0], outputs
    assert "Resuming after step 2" in outputs[0]
    assert main(shlex.split(run(5))) == 0
    assert "Resuming after step 4" in capsys.readouterr().out
    processes.assert_like_one_process("run", FULL, "model")


def test_a_killed_rank_stops_the_other():
    codes, outputs = processes.two_ranks(f"-m fastppo {TRAIN} --zero2 --out run", FAULT="SIGKILL")
    assert codes == [1, -signal.SIGKILL], outputs
    assert "lost another rank" in outputs[0]
