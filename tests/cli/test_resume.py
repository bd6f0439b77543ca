"""A run that is stopped, in any way, ends as an unbroken one does."""

import errno
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cli.folders import outcome

from fastppo import MultiAdapterModel, RewardTrainer, TrainingError
from fastppo.train.monitor.alarms import Alarms
from fastppo.train.samplers import LocalSampler
from fastppo.train.update.optimizer import Optimizer

TRAIN = (
    "train --model model --prompts prompts.jsonl --reward python:rewards.py:faulty --no-probes "
    "--batch-size 8 --max-new-tokens 6 --learning-rate 3e-3 --schedule cosine --ema-decay 0.9 "
    "--adaptive-kl-target 1 --adaptive-kl-horizon 50 --score-scaling normalize "
    "--eval-prompts prompts.jsonl --eval-every 4 --eval-size 4"
)
SFT = "sft --model model --examples examples.jsonl --eval-examples examples.jsonl"
REWARD = "reward --model model --pairs pairs.jsonl"


@pytest.mark.parametrize(
    ("fault", "code", "options"),
    [
        ("SIGINT", 130, ""),
        ("SIGTERM", 143, "--optimizer adam8bit --lora-rank 96 --critic-model model"),
        pytest.param("SIGHUP", 129, "--algorithm rloo", marks=pytest.mark.slow),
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
    assert f"Resuming after step {2 if fault == 'raise' else 3}" in printed
    assert outcome("broken") == outcome("whole")


# The second save fails in its logs, in its checkpoint, and in its adapter's folder.
@pytest.mark.parametrize(
    ("file", "nth", "saved"),
    [("metrics.jsonl", 2, 1), ("checkpoint.safetensors", 2, 1), ("adapter_config.json", 1, 2)],
)
def test_a_full_disk_leaves_the_last_checkpoint_whole(fastppo, monkeypatch, file, nth, saved):
    line = f"{TRAIN} --steps 3 --save-every 1"
    fastppo(f"{line} --out whole")
    names, fsync = [], os.fsync

    def filling(descriptor):
        paths = Path("broken").rglob("*")
        names.extend(x.name for x in paths if os.path.samestat(x.stat(), os.fstat(descriptor)))
        checkpoints = [i for i, name in enumerate(names) if name == "checkpoint.safetensors"]
        since = names if nth == 2 else names[checkpoints[1] :] if len(checkpoints) > 1 else []
        if since.count(file) >= nth:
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
import fastppo.commands.supervised, fastppo.commands.train
from fastppo.runs.folder import RunFolder
from fastppo.cli import main

draw = random.Random(0)
for life in range(int(sys.argv.pop(1))):
    in_save, count, delay = life % 2, draw.randint(1, 22), draw.uniform(0, 0.08)
    if os.fork() == 0:
        die = lambda: os.kill(os.getpid(), signal.SIGKILL)
        replace, begin = os.replace, RunFolder.open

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
            RunFolder.open = timed
        os._exit(main(sys.argv[1:]))
    print("life ended:", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
@pytest.mark.parametrize(
    ("line", "kills"),
    [
        (f"{TRAIN} --steps 24", 4),
        pytest.param(f"{TRAIN} --steps 120", 20, marks=pytest.mark.slow),
        pytest.param(f"{SFT} --epochs 60", 20, marks=pytest.mark.slow),
        pytest.param(f"{SFT} --epochs 24 --no-lora", 8, marks=pytest.mark.slow),
        pytest.param(f"{REWARD} --epochs 6", 12, marks=pytest.mark.slow),
        pytest.param("dpo --model model --pairs pairs.jsonl --epochs 6", 8, marks=pytest.mark.slow),
    ],
    ids=["train", "train-long", "sft", "sft-full", "reward", "dpo"],
)
def test_kills_at_any_moment(fastppo, line, kills):
    line += " --save-every 2"
    fastppo(f"{line} --out whole")
    command = [sys.executable, "-c", KILLER, *shlex.split(f"{kills} {line} --out broken --resume")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count(f"life ended: {-signal.SIGKILL}") == kills, printed
    assert "Resuming after step" in fastppo(f"{line} --out broken --resume").out
    assert outcome("broken") == outcome("whole")


def test_a_stopped_reward_run_keeps_its_adapter(fastppo, monkeypatch, caplog):
    sums, calls = RewardTrainer.sums, []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return sums(*arguments)

    monkeypatch.setattr(RewardTrainer, "sums", interrupted)
    printed = fastppo("reward --model model --pairs pairs.jsonl --out rm", code=143)
    assert "up to step 3" in printed.err
    adapter = MultiAdapterModel.from_pretrained("model").load_adapter("reward", "rm")
    assert all(pair.up.any() for pair in adapter.pairs.values())
    assert "had not ended, after 3 updates" in caplog.text


def failing(patch, owner, name, call, error):
    """Makes that call of a method raise, and any later one: an update out of memory tries again."""
    original, calls = getattr(owner, name), []

    def method(*arguments, **options):
        calls.append(name)
        if len(calls) >= call:
            raise error
        return original(*arguments, **options)

    patch.setattr(owner, name, method)


def no_memory_on_the_cpu():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


NO_MEMORY_ON_A_GPU = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("line", [pytest.param(SFT, marks=pytest.mark.slow), REWARD])
def test_sft_and_reward_go_on_exactly(fastppo, monkeypatch, line):
    line += " --max-steps 5"
    fastppo(f"{line} --out whole")
    with monkeypatch.context() as patch:
        failing(patch, Optimizer, "accumulate", 4, no_memory_on_the_cpu())
        said = fastppo(f"{line} --out broken", code=1).err
    assert "out of memory; lower --micro-batch-tokens" in said
    resume = f"{line.split()[0]} --config broken/run.json --resume"
    assert "Resuming after step 3" in fastppo(resume).out
    assert outcome("broken") == outcome("whole")
    assert "has made 5 steps already" in fastppo(resume).err
    assert outcome("broken") == outcome("whole")


def test_any_failure_in_a_step_saves_the_state_before_it(fastppo, monkeypatch):
    """A step makes four updates, so most of these come after the weights have moved."""
    line = f"{TRAIN} --steps 7 --resume"
    fastppo(f"{line} --out whole")
    faults = [
        (Optimizer, "accumulate", 7, NO_MEMORY_ON_A_GPU, "out of memory; lower --micro-batch"),
        (LocalSampler, "sample", 2, MemoryError(), "lower --generation-batch-size"),
        (Optimizer, "accumulate", 6, SystemExit(0), "method called sys.exit(0)"),
        (Alarms, "watch", 2, BrokenPipeError("Broken pipe"), "Broken pipe"),
    ]
    for done, (owner, name, call, error, cause) in enumerate(faults, 1):
        with monkeypatch.context() as patch:
            failing(patch, owner, name, call, error)
            said = fastppo(f"{line} --out broken", code=1).err.splitlines()[-1]
        assert cause in said
        assert f"broken holds the run up to step {done}" in said
    with monkeypatch.context() as patch:
        failing(patch, Optimizer, "accumulate", 6, KeyboardInterrupt())
        assert "up to step 5" in fastppo(f"{line} --out broken", code=130).err
    with monkeypatch.context() as patch:
        failing(patch, Optimizer, "accumulate", 8, KeyError("a bug"))
        with pytest.raises(KeyError, match="a bug"):
            fastppo(f"{line} --out broken")
    assert "Resuming after step 6" in fastppo(f"{line} --out broken").out
    assert outcome("broken") == outcome("whole")


@pytest.mark.slow
@pytest.mark.parametrize(("call", "saved"), [(13, 3), (14, 2)])
def test_a_state_too_large_to_copy_is_saved_until_its_first_update(
    fastppo, monkeypatch, call, saved
):
    monkeypatch.setattr("fastppo.runs.saving.MOST_COPIED", 0)
    failing(monkeypatch, Optimizer, "accumulate", call, NO_MEMORY_ON_A_GPU)
    said = fastppo(f"{TRAIN} --steps 5 --save-every 2 --out run", code=1).err
    assert f"up to step {saved}" in said


@pytest.mark.slow
def test_a_run_that_diverges_keeps_its_earlier_checkpoint(fastppo, monkeypatch):
    failing(monkeypatch, Optimizer, "step", 13, TrainingError("the gradient is not finite"))
    assert "up to step 2" in fastppo(f"{TRAIN} --steps 5 --save-every 2 --out run", code=1).err


def test_a_reward_that_exits_is_named_and_the_run_saved(fastppo, monkeypatch):
    monkeypatch.setenv("FAULT", "exit")
    said = fastppo(f"{TRAIN} --steps 5 --out run", code=1).err.splitlines()[-1]
    assert all(text in said for text in ("faulty", "SystemExit", "rewards.py line", "to step 2"))


@pytest.mark.slow
@pytest.mark.parametrize("line", [f"{TRAIN} --steps 1", f"{SFT} --max-steps 1"])
def test_a_failure_before_the_first_step_leaves_the_folder_free(fastppo, monkeypatch, line):
    with monkeypatch.context() as patch:
        failing(patch, Optimizer, "accumulate", 1, MemoryError())
        assert "No step is saved" in fastppo(f"{line} --out run", code=1).err
    fastppo(f"{line} --out run --seed 1")
