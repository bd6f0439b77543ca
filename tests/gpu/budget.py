"""The reference GPU step's counts on meta tensors, against their limits: `make gpu-budget`."""

import argparse
import contextlib
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from gpu.counted_card import CountedCard
from gpu.reference_step import JOBS

from fastppo import Rollout
from fastppo.backends.chosen import ChosenKernels
from fastppo.model.decoder import Decoder
from fastppo.model.generate.paged import PagedDecoding
from fastppo.reference.paged_attention import PAGE
from fastppo.train.update.learner import Learner
from fastppo.train.update.optimizer import Optimizer

STEPS = "Decode steps"
KERNELS = "Kernels in a decode step"
CAPTURES = "Graphs captured again in the second step"
PASSES = "Scoring and training passes in a step"
LAUNCHES = "Launches in a training pass"
MOVED = "GB that torch's own ops move in training, for 2,048 tokens"
PEAK = "Peak GB of the 8B shape on 24 GB"
CAPTURES_8B = "Graphs captured again there"
TURING = "Attention's GB in a decode step on a T4"
LIMITS = {
    STEPS: 1023,
    KERNELS: 330,
    CAPTURES: 0,
    PASSES: 32,
    LAUNCHES: 900,
    MOVED: 3,
    PEAK: 22,
    CAPTURES_8B: 0,
    TURING: 5.5,
}
QUERIES_A_WARP = 16
"""In csrc/cuda/paged_attention.cu. The emulator's tests check that they read a page once."""


@contextlib.contextmanager
def watching(owner, name, before, after=lambda: None):
    real = getattr(owner, name)

    def watched(*args, **options):
        before(*args)
        result = real(*args, **options)
        after()
        return result

    with mock.patch.object(owner, name, watched):
        yield


def by_name(launches, size=lambda launch: 1):
    totals = Counter()
    for launch in launches:
        totals[launch.name] += size(launch)
    return totals


def second_step(job, card):
    """(its counts, what some are made of). The first leaves graphs and Adam's state."""
    tokens, bounds, passes = [], [], []

    def embedding(decoder, kernels, batch):
        if hasattr(batch.where, "parents"):
            tokens.append(len(batch.tokens))

    def mark(*_):
        bounds.append((len(card.launches), len(tokens)))

    def end_of_update():
        mark()
        passes.extend(pairwise(bounds))
        bounds.clear()

    with (
        card.in_place(),
        watching(Decoder, "embed", embedding),
        watching(Learner, "_loss", mark),
        watching(Optimizer, "accumulate", lambda *_: None, end_of_update),
    ):
        trainer = job.trainer(card.model(job))
        card.memory.peak = 0  # loading is not counted: a real one reads a shard at a time
        rows = trainer.in_groups(job.rows())
        sampled = trainer.sampler.sample(rows, "policy", range(len(rows)))
        starts = [reply[:2] for reply in sampled.reply_ids]
        trainer.step(Rollout.from_tokens([[5]] * len(rows), starts, range(len(rows))))
        graphs, card.replays = len(card.graphs), 0
        del tokens[:], passes[:], card.launches[:]
        trainer.step(trainer.rollout(job.rows()))
    trained = [card.launches[begin:end] for (begin, _), (end, _) in passes]
    trained_tokens = sum(sum(tokens[begin:end]) for (_, begin), (_, end) in passes)
    torch_ops = [x for launches in trained for x in launches if not x.own]
    parts = {
        KERNELS: by_name(max(card.graphs, key=len)),
        LAUNCHES: by_name(max(trained, key=len)),
        MOVED: by_name(torch_ops, lambda x: x.bytes / 1e9 * 2048 / trained_tokens),
    }
    counts = {STEPS: card.replays, CAPTURES: len(card.graphs) - graphs, PASSES: len(tokens)}
    return counts | {name: x.total() for name, x in parts.items()}, parts


def on_80_gb(job=JOBS["1.7b"]):
    return second_step(job, CountedCard(80, 90))


def on_24_gb(job=JOBS["8b"]):
    card = CountedCard(24, 89)
    counts, _ = second_step(job, card)
    return {PEAK: card.memory.peak / 1e9, CAPTURES_8B: counts[CAPTURES]}, {}


class _SeenEnough(Exception):
    pass


def positions_read(seats, group):
    """By our kernels, for one key head: neighbouring queries read each page of theirs once."""
    queries = [seat for seat in seats for _ in range(group)]
    total = 0
    for first in range(0, len(queries), QUERIES_A_WARP):
        filled = Counter()
        for seat in queries[first : first + QUERIES_A_WARP]:
            filled |= {x: min(seat.length - i * PAGE, PAGE) for i, x in enumerate(seat.pages)}
        total += filled.total()
    return total


def on_a_t4(job=JOBS["1.7b"]):
    """Half of the batch, half-way through its replies."""
    card, half, shape = CountedCard(16, 75), job.reply_tokens // 2, job.model
    prompts = [x for x in job.rows()[: job.prompts // 2] for _ in range(job.group)]
    rows = [x + [index] * half for index, x in enumerate(prompts)]
    seats, calls = [], []

    def attended():
        calls[-1] = card.launches[calls[-1] :]

    def stop():
        raise _SeenEnough

    def unread(decoding, new, ends):
        """There torch attends to prompts, which needs values."""
        return torch.empty(len(ends), shape.hidden_size, device="meta")

    with (
        card.in_place(),
        contextlib.suppress(_SeenEnough),
        mock.patch.object(PagedDecoding, "_prefill", unread),
        watching(
            ChosenKernels, "paged_attention", lambda *_: calls.append(len(card.launches)), attended
        ),
        watching(
            PagedDecoding, "step_and_draw", lambda x, *_: seats.extend(x._seats.values()), stop
        ),
    ):
        model = card.model(job)
        model.generate(rows, None, half, batch_size=len(rows))
    assert len(seats) == len(rows), "some rows did not fit"
    launches = [x for call in calls[-shape.num_hidden_layers :] for x in call]
    parts = by_name(launches, lambda x: x.bytes / 1e9)
    read = positions_read(seats, shape.num_attention_heads // shape.num_key_value_heads)
    a_position = 2 * shape.num_key_value_heads * shape.head_dim * torch.float16.itemsize
    parts["pages"] = sum(x.name == "attend_to_pages" for x in launches) * read * a_position / 1e9
    return {TURING: parts.total()}, {TURING: parts}


def report(counts, parts):
    """Prints the counts, and returns whether all are within their limits."""
    for name in filter(counts.__contains__, LIMITS):
        verdict = "OVER" if counts[name] > LIMITS[name] else ""
        print(f"{name:<60}{round(counts[name], 2):>8,}  at most {LIMITS[name]:<6,}{verdict}")
        if name in parts:
            print(
                "    " + ", ".join(f"{x} {round(y, 2):g}" for x, y in parts[name].most_common(14))
            )
    sys.stdout.flush()
    return all(counts[name] <= LIMITS[name] for name in counts)


def main():
    cards = {"80gb": on_80_gb, "24gb": on_24_gb, "t4": on_a_t4}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", help=f"any of {', '.join(cards)}; by default all")
    names = parser.parse_args().cards or cards
    if unknown := set(names) - set(cards):
        parser.error(f"there is no card {min(unknown)!r}; use {', '.join(cards)}")
    within = [report(*cards[name]()) for name in names]
    return not all(within)


if __name__ == "__main__":
    sys.exit(main())
