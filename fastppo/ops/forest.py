"""Finds what sequences share, from their tokens, and lays them out for attention. On the host."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastppo.reference.attention import Forest

Tokens = NDArray[np.int64]
_WORTH_SHARING = 1 / 16
"""Of the tokens. Below this share they stay apart, which lets a GPU use torch's flash kernel."""


def common_length(a: Tokens, b: Tokens) -> int:
    size = min(len(a), len(b))
    differing = np.flatnonzero(a[:size] != b[:size])
    return int(differing[0]) if len(differing) else size


def sort_by_prefix(sequences: Sequence[Tokens]) -> tuple[list[int], list[int]]:
    """(an order in which equal prefixes meet, what each shares there with the one before it)."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared = [common_length(sequences[a], sequences[b]) for a, b in pairwise(order)]
    return order, [0, *shared][: len(order)]


class Grown(NamedTuple):
    forest: Forest
    tokens: Tokens
    """The distinct ones, for one copy."""
    rows: list[Tokens]
    """For each sequence, where each of its tokens lies among them."""


def grow(sequences: Sequence[Tokens], past: int = 0, copies: int = 1) -> Grown:
    """The forest of sequences that all follow the same `past` tokens, `copies` times over.

    Each copy has a past of its own. The pasts come first among the keys, then each copy's tokens.
    """
    order, shared = sort_by_prefix(sequences)
    total = sum(map(len, sequences))
    flat = not past and sum(shared) <= _WORTH_SHARING * total
    if flat:
        order = list(range(len(sequences)))
        shared = [0] * len(sequences)

    count = total - sum(shared)
    tokens, depths, parents, ends = np.empty((4, count), np.int64)
    rows = [tokens[:0]] * len(sequences)
    path = tokens[:0]
    used = 0
    for index, common in zip(order, shared, strict=True):
        sequence = sequences[index]
        new = np.arange(used, used + len(sequence) - common)
        path = rows[index] = np.concatenate([path[:common], new])
        used += len(new)
        tokens[new] = sequence[common:]
        depths[new] = np.arange(common, len(sequence))
        parents[new] = np.concatenate([[-1], path])[common : len(sequence)]
        ends[path] = used

    def keys(of_past: Tokens | int, of_tokens: Tokens) -> torch.Tensor:
        """Each is given for [copies, its rows], or broadcasts to that."""
        parts = (
            np.broadcast_to(of_past, (copies, past)),
            np.broadcast_to(of_tokens, (copies, count)),
        )
        return torch.from_numpy(np.concatenate(parts, None))

    copy = np.arange(copies)[:, None]
    earlier = np.arange(past)
    first_token = copy * count
    first_past = copy * past
    above_roots = first_past + past - 1 if past else -1
    lengths = [len(sequence) for sequence in sequences]
    forest = Forest(
        positions=keys(earlier, past + depths),
        parents=keys(
            np.where(earlier > 0, first_past + earlier - 1, -1),
            np.where(parents >= 0, copies * past + first_token + parents, above_roots),
        ),
        first_query=keys(first_token, first_token + np.arange(count)),
        end_query=keys(first_token + count, first_token + ends),
        longest=past + max(lengths, default=0),
        cu_seqlens=torch.tensor([0, *lengths * copies]).cumsum(0) if flat else None,
    )
    return Grown(forest._replace(host_parents=forest.parents.numpy()), tokens, rows)
