"""Which blocks of a forest's keys each block of its queries must visit, and the other way round.

A block is summed up by a span: the run of queries that it holds or that see it, and its position
nearest to the other side. Two blocks meet if their runs overlap and those positions are within
the window. That may admit a pair with nothing to do, and never omits one.

A span also has the other extremes, which tell whether every query sees every key. Then the pair
needs no mask. A visit is twice the block's index, plus 1 if it needs one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastppo_kernels.launch import cdiv, launch

_FIELDS = tl.constexpr(6)
SPANS = 128
"""That a program compares at once."""
_OF_FORESTS = WeakIdKeyDictionary()
"""Lists that have been made, for as long as their forest's `first_query` lives."""


@triton.jit(do_not_specialize=["count"])
def spans_kernel(positions, first_query, end_query, spans, count, BLOCK: tl.constexpr):
    """For keys, or without `first_query`, for queries. Signs are such that two sides add up."""
    start = tl.program_id(0) * BLOCK
    rows = tl.minimum(start + tl.arange(0, BLOCK), count - 1)
    position = tl.load(positions + rows).to(tl.int32)
    if first_query is None:
        first, end = rows, rows + 1
        latest, earliest = -tl.min(first, 0), tl.max(end, 0)
    else:
        first, end = tl.load(first_query + rows), tl.load(end_query + rows)
        latest = tl.max(first.to(tl.int32), 0)
        earliest = tl.where(start + BLOCK > count, 0, -tl.min(end.to(tl.int32), 0))
        position = -position
    span = spans + _FIELDS * tl.program_id(0)
    tl.store(span, tl.min(first.to(tl.int32), 0))
    tl.store(span + 1, tl.max(end.to(tl.int32), 0))
    tl.store(span + 2, tl.min(position, 0))
    tl.store(span + 3, latest)
    tl.store(span + 4, earliest)
    tl.store(span + 5, tl.max(position, 0))


@triton.jit(do_not_specialize=["others"])
def visits_kernel(own_spans, other_spans, visits, others, window, SPANS: tl.constexpr):
    own = own_spans + _FIELDS * tl.program_id(0)
    row = visits + tl.program_id(0).to(tl.int64) * (others + 1)
    count = 0
    for first in range(0, others, SPANS):
        blocks = first + tl.arange(0, SPANS)
        other = other_spans + _FIELDS * tl.minimum(blocks, others - 1)
        meets = (tl.load(own) < tl.load(other + 1)) & (tl.load(other) < tl.load(own + 1))
        meets &= blocks < others
        masked = tl.load(own + 3) + tl.load(other + 3) > 0
        masked |= tl.load(own + 4) + tl.load(other + 4) > 0
        if window is not None:
            masked |= tl.load(own + 5) + tl.load(other + 5) >= window
            meets &= tl.load(own + 2) + tl.load(other + 2) < window
        visit = 2 * blocks + masked.to(tl.int32)
        tl.store(row + count + tl.cumsum(meets.to(tl.int32), 0), visit, mask=meets)
        count += tl.sum(meets.to(tl.int32), 0)
    tl.store(row, count)


def spans_of(
    block: int,
    positions: Tensor,
    first_query: Tensor | None = None,
    end_query: Tensor | None = None,
) -> Tensor:
    """[blocks, 6]: of queries, given their positions alone, or else of keys."""
    spans = positions.new_empty((cdiv(len(positions), block), _FIELDS.value), dtype=torch.int32)
    launch(
        spans_kernel, (len(spans),), spans.device,
        positions, first_query, end_query, spans, len(positions), BLOCK=block, num_warps=1,
    )  # fmt: skip
    return spans


def visits_of(own: Tensor, others: Tensor, window: int) -> Tensor:
    """For each of its `own` spans a row: how many `others` it meets, then its visits, in order."""
    visits = own.new_empty((len(own), len(others) + 1))
    launch(
        visits_kernel, (len(own),), own.device,
        own, others, visits, len(others), window or None, SPANS=SPANS,
    )  # fmt: skip
    return visits


def forest_visits(
    positions: Tensor,
    first_query: Tensor,
    end_query: Tensor,
    tokens: int,
    by_keys: bool,
    own: int,
    other: int,
    window: int,
) -> Tensor:
    """For blocks of `own` queries, or keys. Every layer of a pass gets the same list."""
    known = _OF_FORESTS.setdefault(first_query, {})
    key = tokens, by_keys, own, other, window
    if key not in known:
        queries = spans_of(other if by_keys else own, positions[len(positions) - tokens :])
        keys = spans_of(own if by_keys else other, positions, first_query, end_query)
        known[key] = visits_of(*((keys, queries) if by_keys else (queries, keys)), window)
    return known[key]
