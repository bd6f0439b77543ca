"""A run that is stopped, in any way, ends as an unbroken one does."""

import errno
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fastppo import MultiAdapterModel, RewardTrainer

TRAIN = (
    "train --model model --prompts prompts.jsonl --reward python:rewards.py:faulty --no-probes "
    "--batch-size 8 --max-new-tokens 6 --learning-rate 3e-3 --schedule cosine --ema-decay 0.9 "
    "--adaptive-kl-target 1 --adaptive-kl-horizon 50 --score-scaling normalize "
    "--eval-prompts prompts.jsonl --eval-every 4 --eval-size 4"
)


def outcome(folder):
    """Every file of a run, less times, memory and the settings."""
    folder, found = Path(folder), {}
    for path in folder.rglob("*"):
        if path.name == "metrics.jsonl":
            rows = map(json.loads, path.read_text().splitlines())
            found["metrics"] = [
                {key: x for key, x in row.items() if not key.startswith(("time/", "memory/"))}
                for row in rows
            ]
        elif path.is_file() and path.name not in ("config.json", "checkpoint.safetensors"):
            found[str(path.relative_to(folder))] = path.read_bytes()
    return found


@pytest.mark.parametrize(
    ("fault", "code", "options"),
    [
        ("SIGINT", 130, ""),
        ("SIGTERM", 143, "--optimizer adam8bit --lora-rank 96 --critic-model model"),
        ("raise", 1, "--pretrain-texts prompts.jsonl --text-column prompt --pretrain-coef 1"),
    ],
)
def test_a_stopped_run_saves_and_goes_on(fastppo, monkeypatch, fault, code, options):
    line = f"{TRAIN} --steps 7 {options}"
    fastppo(f"{line} --out whole")
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", fault)
        assert "--resume" in fastppo(f"{line} --out broken", code).err
    printed = fastppo("train --config broken/config.json --resume").out
    assert f"Resuming after step {3 if fault == 'raise' else 4}" in printed
    assert outcome("broken") == outcome("whole")


# The second save fails in its logs, in its checkpoint, and in its adapter's folder.
@pytest.mark.parametrize(("failing_write", "saved"), [(12, 1), (13, 1), (16, 2)])
def test_a_full_disk_leaves_the_last_checkpoint_whole(fastppo, monkeypatch, failing_write, saved):
    line = f"{TRAIN} --steps 3 --save-every 1"
    fastppo(f"{line} --out whole")
    calls, fsync = [], os.fsync

    def filling(descriptor):
        calls.append(descriptor)
        if len(calls) > failing_write + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        assert "the disk is full" in fastppo(f"{line} --out broken", code=1).err
    assert f"Resuming after step {saved}" in fastppo(f"{line} --out broken --resume").out
    assert outcome("broken") == outcome("whole")


# Imports once, then forks a process for each life, so that twenty lives take seconds.
KILLER = """
import os, random, signal, sys, threading
import torch._dynamo, transformers.models.llama.modeling_llama
import fastppo.runs.train, fastppo.runs.ppo_run as ppo_run
from fastppo.cli import main

draw = random.Random(0)
for life in range(int(sys.argv.pop(1))):
    in_save, count, delay = life % 2, draw.randint(1, 22), draw.uniform(0, 0.08)
    if os.fork() == 0:
        die = lambda: os.kill(os.getpid(), signal.SIGKILL)
        replace, begin = os.replace, ppo_run.PPORun._begin

        def counted(*paths):
            global count
            count -= 1
            return replace(*paths) if count else die()

        def timed(*arguments):
            threading.Timer(delay, die).start()
            begin(*arguments)

        if in_save:
            os.replace = counted
        else:
            ppo_run.PPORun._begin = timed
        os._exit(main(sys.argv[1:]))
    print("life ended:", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_at_any_moment(fastppo, kills):
    line = f"{TRAIN} --steps {6 * kills} --save-every 2"
    fastppo(f"{line} --out whole")
    command = [sys.executable, "-c", KILLER, *shlex.split(f"{kills} {line} --out broken --resume")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count(f"life ended: {-signal.SIGKILL}") == kills, printed
    assert "Resuming after step" in fastppo(f"{line} --out broken --resume").out
    assert outcome("broken") == outcome("whole")


def test_a_stopped_reward_run_keeps_its_adapter(fastppo, monkeypatch):
    sums, calls = RewardTrainer.sums, []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return sums(*arguments)

    monkeypatch.setattr(RewardTrainer, "sums", interrupted)
    printed = fastppo("reward --model model --pairs pairs.jsonl --out rm", code=143)
    assert "after 3 updates" in printed.err
    adapter = MultiAdapterModel.from_pretrained("model").load_adapter("reward", "rm")
    assert all(pair.up.any() for pair in adapter.pairs.values())
