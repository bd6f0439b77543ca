"""DPO steps in fastppo and in TRL 1.20, on the CPU: `make bench-dpo BENCH="--pairs FILE"`.

Each contender is a process, and they take turns on the same batches. The first step warms up.
TRL runs at its fastest: it keeps freed memory, recomputes nothing, and gets each batch sorted by
length, so that a pass has the least padding.
"""

import json
import os
import random
import subprocess
import sys
from collections import Counter
from typing import Literal

import torch
import tyro

from benchmarks.compare_trl import ROOT, interpreter
from fastppo.bench import ceilings
from fastppo.data import read_pairs
from fastppo.hardware import describe_machine
from fastppo.memory import KEEP_ALL_MEMORY

BATCH = 8


class Contender:
    def __init__(self, name, job):
        """`name` is TRAINER:PRECISION, and for TRL then :PAIRS_IN_A_PASS."""
        self.name = name
        self.log = ROOT / "build" / f"dpo-{name.replace(':', '-')}.log"
        self.log.parent.mkdir(exist_ok=True)
        trainer = name.partition(":")[0]
        command = [interpreter(trainer), "-m", "benchmarks.dpo.contender", *name.split(":")]
        environment = os.environ | ({} if trainer == "fastppo" else KEEP_ALL_MEMORY)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment, cwd=ROOT, **pipes)
        self.ask(json.dumps(job))

    def ask(self, line=""):
        print(line, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed; see {self.log}")
        return json.loads(answer)


def plain_pairs(source, words):
    """Without a prompt, TRL takes what both texts begin with for one."""
    rows = read_pairs(source).rows
    if words:
        sides = "chosen", "rejected"
        rows = [row | {x: " ".join(row[x].split(" ")[:words]) for x in sides} for row in rows]
    kept = ("prompt",) * any(row["prompt"] for row in rows) + ("chosen", "rejected")
    return [{x: row[x] for x in kept} for row in rows if row["chosen"] != row["rejected"]]


def characters(row):
    return len(row.get("prompt", "")) + max(len(row["chosen"]), len(row["rejected"]))


def main(
    pairs: str,
    held_out: str | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    contenders: tuple[str, ...] = (),
    steps: int = 3,
    words: int | None = None,
    loss: Literal["sigmoid", "ipo"] = "sigmoid",
    learning_rate: float = 1e-4,
    seed: int = 0,
) -> None:
    """
    Args:
        pairs: A file of pairs in plain text. The batches are drawn from it at random.
        held_out: Another, on which each contender's accuracy is measured at the end.
        contenders: Such as fastppo:int8 trl-1.20:float32:2, where 2 is the pairs in TRL's pass.
        words: Cut each reply to this many, and leave out the pairs that are then identical.
    """
    precision = "float32" if ceilings.emulated(torch.device("cpu"), torch.bfloat16) else "bfloat16"
    contenders = contenders or ("fastppo:int8", *(f"trl-1.20:{precision}:{x}" for x in (1, 2)))
    drawn = random.Random(seed).sample(plain_pairs(pairs, words), steps * BATCH)
    batches = [sorted(drawn[x : x + BATCH], key=characters) for x in range(0, len(drawn), BATCH)]
    job = {"model": model, "loss": loss, "learning_rate": learning_rate, "seed": seed}
    job |= {"batches": batches, "held_out": plain_pairs(held_out, words) if held_out else []}
    everyone = [Contender(name, job) for name in contenders]

    seconds = Counter()
    for step in range(steps):
        for contender in everyone:
            taken = contender.ask()["seconds"]
            seconds[contender] += taken * (step > 0)
            print(f"step {step}, {contender.name}: {taken:.1f} s", flush=True)
    print(describe_machine())
    for contender in everyone:
        found = contender.ask()
        line = f"{contender.name:20} {seconds[contender] / (steps - 1):5.1f} s a step, "
        line += f"{seconds[contender] / seconds[everyone[0]]:.1f}x, "
        line += f"peak {found['peak_bytes'] / 1e9:.2f} GB, {found['tokens']:,} tokens"
        if held_out:
            line += f"; on {len(job['held_out'])} held-out pairs, "
            line += f"accuracy {found['accuracy']:.3f} and loss {found['loss']:.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
