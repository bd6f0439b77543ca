"""Lets the card check and time its kernels at the reference step's shapes.

With --share, it only fills Triton's cache with a share of them, beside other processes.
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import torch
import triton

sys.path.insert(0, str(Path(__file__).parents[1]))
from gpu.counted_card import CountedCard, short_step
from gpu.reference_step import JOBS

from fastppo.backends import choices_on, choices_table, settled
from fastppo.backends.candidates import Question, candidates
from fastppo.check import OPS
from fastppo.check.trials import trial
from fastppo.memory import card_memory

SIZES = "1.7b", "8b"


def like(card, launch=None):
    major, minor = torch.cuda.get_device_capability(card)
    return CountedCard(card_memory(card) // 10**9, 10 * major + minor, launch)


def questions(card):
    """Those that the steps ask, found without their weights."""
    return list(dict.fromkeys(x for size in SIZES for x in short_step(JOBS[size], like(card))))


def compile_share(card, index, count):
    """The steps' own kernels, which are not quite the trials', and then the trials'."""
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        run(kernel, *args, warmup=True, **options)

    for size in SIZES[index::count]:
        short_step(JOBS[size], like(card, compile_only))
    trusted = candidates(Question("attention"), card, ())
    trials = [
        (question, name, kernels)
        for question in questions(card)
        for name, kernels in candidates(question, card, trusted).items()
        if name.startswith("triton")
    ]
    for own in trials[index::count]:
        with contextlib.suppress(Exception):  # the real trial will report it
            trial(*own, card)


def try_all(card, path):
    asked, choices = questions(card), choices_on(card)
    verdicts = choices.verdicts
    try:
        for op in OPS:
            settled(op, card)
        for question in asked:
            choices.right(question)
            path.write_text(json.dumps(verdicts.stamp | {"verdicts": verdicts.found}))
    finally:
        for question, choice, _ in choices_table(card):
            print(f"{question}: {choice}")
    return any(isinstance(x, str) for row in verdicts.found.values() for x in row.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="where the results go")
    parser.add_argument("--share", type=int, nargs=2, metavar=("INDEX", "COUNT"))
    arguments, card = parser.parse_args(), torch.device("cuda", torch.cuda.current_device())
    if arguments.share:
        return compile_share(card, *arguments.share)
    return try_all(card, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
