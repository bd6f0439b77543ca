"""Real processes, joined by gloo on loopback."""

import json
import os
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from fastppo.cli import main

HERE = Path(__file__).parent
GRADIENTS = HERE / "ranks" / "gradients.py"
TRAIN = (
    "train --model model --prompts prompts.txt --reward python:rewards.py:good --base float32 "
    "--batch-size 6 --max-new-tokens 6 --steps 5 --save-every 2 --eval-prompts prompts.txt "
    "--eval-size 3 --eval-every 2 --track tensorboard --no-probes"
)
REWARDS = """
import os, signal

calls = 0

def good(prompts, replies):
    global calls
    calls += 1
    fault = os.environ.get("FAULT") if calls == 6 and os.environ.get("RANK") == "1" else None
    if fault == "raise":
        raise RuntimeError("the server is down")
    if fault:
        os.kill(os.getppid(), getattr(signal, fault))  # the trainer
    return [len(reply) for reply in replies]
"""
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

TORCHRUN = "-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"


def furnish(model):
    """Puts what `TRAIN` reads into the working folder."""
    Path("model").symlink_to(model)
    Path("rewards.py").write_text(REWARDS)
    Path("prompts.txt").write_text("".join(f"w{i} w{i + 1}\n" for i in range(21)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(line, **variables):
    environment = (
        os.environ
        | LOOPBACK
        | {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])}
        | variables
    )
    command = [sys.executable, *shlex.split(line)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes):
    """(exit codes, outputs). A hang fails the test."""
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


def two_ranks(line, **variables):
    variables |= {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
    return finish(*(start(line, RANK=rank, LOCAL_RANK=rank, **variables) for rank in "01"))


def assert_like_one_process(run, flags="", weights="adapter_model"):
    def curve(folder):
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return [[x["env/reward_mean"], x["objective/kl"], x.get("eval/kl", 0.0)] for x in rows]

    assert main(shlex.split(f"{TRAIN} {flags} --out alone")) == 0
    assert_close(curve(run), curve("alone"), atol=1e-4, rtol=0)
    both = [load_file(f"{x}/policy/{weights}.safetensors") for x in (run, "alone")]
    assert_close(*both, atol=1e-4, rtol=0)


def assert_gradients_of_one(monkeypatch, flags=""):
    codes, outputs = two_ranks(f"{GRADIENTS} model two {flags}")
    assert codes == [0, 0], outputs
    monkeypatch.setattr(sys, "argv", ["", "model", "one"])
    runpy.run_path(GRADIENTS)
    one, first, second = map(load_file, ("one-0", "two-0", "two-1"))
    assert len(one) == 20
    for name, expected in one.items():
        assert torch.equal(first[name], second[name]), name
        assert (first[name] - expected).norm() < 1e-5 * expected.norm(), name
