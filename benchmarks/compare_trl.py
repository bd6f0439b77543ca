"""A PPO iteration or a group step in fastppo and in TRL, on the CPU: `make bench-trl`.

Each contender is a process, and each TRL has an environment of its own under build/. They take
turns, after one warm-up iteration each, and fastppo runs before and after every peer.
All stay loaded, which takes about 18 GB; name fewer contenders on a smaller machine.
For a group step, the peer generic:int8 is fastppo on its generic network. The peer
release:int8 is the released fastppo, built under build/. Every peer keeps freed memory, as we do.
"""

import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import venv
from pathlib import Path
from typing import Literal

import torch
import tyro

from fastppo.bench import ceilings
from fastppo.hardware import describe_machine
from fastppo.memory import KEEP_ALL_MEMORY

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "93682c9"
OURS, CPU = "fastppo:int8", torch.device("cpu")
FOR_GROUPS = "trl-1.20:bfloat16", "trl-1.20:float32"
PEERS = {
    "iteration": ("trl-0.11:bfloat16", "trl-0.11:float32", "trl-0.11:int8", "trl-1.12:bfloat16"),
    "group-step": FOR_GROUPS,
    "long-replies": FOR_GROUPS,
    "long-tail": FOR_GROUPS,
}
REQUIREMENTS = {
    "trl-0.11": "trl==0.11.4 transformers==4.57.6 peft==0.17.1 accelerate==1.10.1 "
    "bitsandbytes rich",
    "trl-1.12": "trl==1.12.0 transformers==5.15.0 peft requests",
    "trl-1.20": "trl==1.20.0 transformers==5.27.1 peft tyro",  # tyro is for our engine in it
    "reasoning-gym": "reasoning-gym==0.1.25",
}
OPERATIONS = {
    "iteration": 3.35e12,
    "group-step": 1.37e12,
    "long-replies": 3.32e12,
    "long-tail": 2.44e12,
}
"""The least that each takes, in the layers and the head together."""


def interpreter(trainer):
    if trainer not in REQUIREMENTS:
        return sys.executable
    folder = ROOT / "build" / trainer
    wanted = REQUIREMENTS[trainer]
    if trainer.startswith("trl"):
        wanted += f" torch=={importlib.metadata.version('torch').partition('+')[0]}"
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        subprocess.run([*pip, "install", "-qq", "--no-compile", *wanted.split()], check=True)
        stamp.write_text(wanted)
    return folder / "bin" / "python"


def source_of(trainer):
    """The folder from which it imports fastppo."""
    if trainer != "release":
        return ROOT
    folder = ROOT / "build" / RELEASE
    if not list(folder.glob("fastppo/_cpu_*.so")):
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=folder, check=True)
    return folder


class Contender:
    def __init__(self, work, name):
        trainer, precision = name.split(":")
        self.name, self.log = name, ROOT / "build" / f"{trainer}-{precision}.log"
        self.log.parent.mkdir(exist_ok=True)
        command = [
            interpreter(trainer),
            ROOT / "benchmarks" / "iteration.py",
            work,
            trainer,
            precision,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self.log.open("w") as log:
            environment = os.environ | {"PYTHONPATH": str(source_of(trainer))}
            environment |= KEEP_ALL_MEMORY if trainer in REQUIREMENTS else {}
            self.process = subprocess.Popen(command, stderr=log, env=environment, **pipes)
        self.seconds = []
        self.run()
        self.seconds.clear()

    def run(self):
        print(file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed; see {self.log}")
        result = json.loads(line)
        self.seconds.append(result["seconds"])
        self.peak_bytes = result["peak_bytes"]
        print(f"{self.name}: {result['seconds']:.1f} s", flush=True)


def usable_peers(work):
    """A step in an emulated precision takes up to hours."""
    peers = [x for x in PEERS[work] if not ceilings.emulated(CPU, getattr(torch, x.split(":")[1]))]
    for name in sorted(set(PEERS[work]) - set(peers)):
        print(f"Skipping {name}: torch emulates that product here. Name it in --peers to run it.")
    if work == "iteration" and "trl-1.12:bfloat16" not in peers:
        peers.append("trl-1.12:float32")
    return peers


def main(
    work: Literal["iteration", "group-step", "long-replies", "long-tail"] = "iteration",
    peers: tuple[str, ...] = (),
    rounds: int = 2,
    install_only: bool = False,
) -> None:
    peers = peers or usable_peers(work)
    for name in peers:
        interpreter(name.partition(":")[0])
    if install_only:
        return
    *others, ours = everyone = [Contender(work, name) for name in (*peers, OURS)]
    product, rates = ceilings.product(CPU, torch.int8), []
    for peer in [None, *others * rounds]:
        if peer:
            peer.run()
        ours.run()
        rates.append(ceilings.rate(product, CPU))

    print(describe_machine())
    fastest = statistics.median(ours.seconds)
    for contender in everyone:
        contender.process.stdin.close()
        median, runs = statistics.median(contender.seconds), contender.seconds
        print(
            f"{contender.name:18} {median:5.1f} s ({min(runs):.1f} to {max(runs):.1f}), "
            f"{median / fastest:.1f}x, peak {contender.peak_bytes / 1e9:.2f} GB"
        )
    rate = statistics.median(rates)
    floor = OPERATIONS[work] / rate
    print(
        f"floor: {floor:.1f} s at {rate / 1e9:.0f} GOP/s in {product.name}; "
        f"fastppo takes {fastest / floor:.2f}x that"
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
