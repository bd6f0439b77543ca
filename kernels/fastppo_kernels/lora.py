"""The low-rank half of the linear: shrinking x, expanding into a tile, and the factors' gradients.

Updates reach a kernel as tuples of arguments, one entry each, so no table is copied to the device.
The shrink is one launch for all updates: a program takes a tile of one update's rows and, when
rows are few, one slice of the depth. The gradients of many factors are one launch too: a program
takes some columns of one, over all rows. Both read x once and are bound by memory.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastppo_kernels.launch import cdiv, device_function, launch
from fastppo_kernels.precision import product, split_product

RANKS = tl.constexpr(16)
"""The part of a rank that one product covers."""
SHRINK_ROWS = 64
GRADIENT_ROWS, GRADIENT_COLUMNS = 64, 64


class LoraUpdate(NamedTuple):
    """y[begin:end, its columns] += low @ expand, with low = scale * x[...] @ shrink.T."""

    begin: int
    end: int
    rank: int
    scale: float
    shrink: Tensor
    shrink_start: int
    shrink_columns: int
    expand: Tensor
    expand_start: int
    expand_columns: int
    low: Tensor | None
    """[slices of the depth, rows, rank], or None if the caller does not keep it."""


class LoraTable(NamedTuple):
    """The fields of several updates, a tuple each, as a kernel takes them."""

    begin: tuple[int, ...]
    end: tuple[int, ...]
    rank: tuple[int, ...]
    scale: tuple[float, ...]
    shrink: tuple[Tensor, ...]
    shrink_start: tuple[int, ...]
    shrink_columns: tuple[int, ...]
    expand: tuple[Tensor, ...]
    expand_start: tuple[int, ...]
    expand_columns: tuple[int, ...]
    low: tuple[Tensor, ...]


def _odd(numbers: Iterable[int], less: int = 0) -> tuple[int, ...]:
    """Triton compiles anew for an integer that is 1 or a multiple of 16.

    So those that change with every batch travel as odd numbers from 3 up.
    """
    return tuple(2 * (number - less) + 3 for number in numbers)


@device_function
def _plain(odd):
    return (odd - 3) // 2


def fields(loras: Sequence[LoraUpdate], first_row: int = 0) -> LoraTable:
    """Rows are counted from `first_row`."""
    table = LoraTable._make(zip(*loras, strict=True))
    return table._replace(begin=_odd(table.begin, first_row), end=_odd(table.end, first_row))


@device_function
def pick(values, index):
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(index == i, values[i], value)
    return value


@device_function
def _row_bounds(begins, ends, index):
    return _plain(pick(begins, index)), _plain(pick(ends, index))


@triton.jit
def shrink_kernel(
    x, x_stride, begins, ends, ranks, scales, factors, starts, widths, lows,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take the same rows for different updates, which then meet in L2.
    index, tile = tl.program_id(0) % len(begins), tl.program_id(0) // len(begins)
    begin, end = _row_bounds(begins, ends, index)
    rank, width, count = pick(ranks, index), pick(widths, index), end - begin
    if tile * ROWS < count:
        rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        r = tl.program_id(1).to(tl.int64) * RANKS + tl.arange(0, RANKS)
        x_rows = x + (begin + rows[:, None]) * x_stride + pick(starts, index)
        factor_rows = pick(factors, index) + r[None, :] * width
        total = tl.zeros([ROWS, RANKS], tl.float32)
        for first in range(tl.program_id(2) * DEPTH, width, tl.num_programs(2) * DEPTH):
            k = tl.multiple_of(first, DEPTH) + tl.arange(0, DEPTH)
            a_inside = (rows[:, None] < count) & (k[None, :] < width)
            b_inside = (k[:, None] < width) & (r[None, :] < rank)
            a = tl.load(x_rows + k[None, :], mask=a_inside, other=0)
            total = product(a, tl.load(factor_rows + k[:, None], mask=b_inside, other=0), total)
        low = pick(lows, index) + (tl.program_id(2) * count + rows[:, None]) * rank + r[None, :]
        inside = (rows[:, None] < count) & (r[None, :] < rank)
        tl.store(low, total * pick(scales, index), mask=inside)


@device_function
def expand(
    total, first_column, first_row, begins, ends, ranks, factors, starts, widths, lows,
    SLICES: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Adds to a tile [columns, rows] the updates that reach it, and no others."""
    COLUMNS: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    for index in range(len(begins)):
        begin, end = _row_bounds(begins, ends, index)
        start, width, rank = pick(starts, index), pick(widths, index), pick(ranks, index)
        reaches = (begin < first_row + ROWS) & (end > first_row)
        reaches &= (start < first_column + COLUMNS) & (start + width > first_column)
        for first in tl.range(0, tl.where(reaches, rank, 0), RANKS, num_stages=1):
            r = (first + tl.arange(0, RANKS)).to(tl.int64)
            columns = (first_column - start + tl.arange(0, COLUMNS))[:, None]
            rows = (first_row - begin + tl.arange(0, ROWS))[None, :]
            a_inside = (columns >= 0) & (columns < width) & (r[None, :] < rank)
            b_inside = (rows >= 0) & (rows < end - begin) & (r[:, None] < rank)
            factor = pick(factors, index) + r[None, :] * width + columns
            low = tl.zeros([RANKS, ROWS], tl.float32)
            for part in tl.static_range(SLICES):
                offsets = (part * (end - begin) + rows).to(tl.int64) * rank + r[:, None]
                low += tl.load(pick(lows, index) + offsets, mask=b_inside, other=0)
            total = split_product(tl.load(factor, mask=a_inside, other=0), low, total, PARTS)
    return total


@device_function
def covering(column, starts, widths, ranks):
    """(the index of the update that reaches this column, its rank). With none, the rank is 0."""
    index, rank = 0, 0
    for i in tl.static_range(len(starts)):
        reaches = (starts[i] <= column) & (column < starts[i] + widths[i])
        index, rank = tl.where(reaches, i, index), tl.where(reaches, ranks[i], rank)
    return index, rank


@device_function
def expand_one(total, low, first_column, index, rank, factors, starts, widths):
    """Adds an update to a tile [columns, rows] that has made its `low` [RANKS, rows]."""
    r, width = tl.arange(0, RANKS)[None, :], pick(widths, index)
    columns = (first_column - pick(starts, index) + tl.arange(0, total.shape[0]))[:, None]
    inside = (columns < width) & (r < rank)
    factor = tl.load(pick(factors, index) + r * width + columns, mask=inside, other=0)
    return split_product(factor, low, total, 2)


@triton.jit
def lora_gradients_kernel(
    lows, xs, x_strides, counts, ranks, widths, grads, ends,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The programs up to `ends[i]` take gradient i."""
    index, first_program = 0, 0
    for i in tl.static_range(len(ends) - 1):
        past = tl.program_id(0) >= _plain(ends[i])
        index += past.to(tl.int32)
        first_program = tl.where(past, _plain(ends[i]), first_program)
    count, rank, width = _plain(pick(counts, index)), pick(ranks, index), pick(widths, index)
    x, x_stride, low = pick(xs, index), pick(x_strides, index), pick(lows, index)
    columns = (tl.program_id(0) - first_program) * COLUMNS + tl.arange(0, COLUMNS)
    r = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    total = tl.zeros([COLUMNS, RANKS], tl.float32)
    for first in range(0, tl.where(tl.program_id(1) * RANKS < rank, count, 0), ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        a_inside = (columns[:, None] < width) & (rows[None, :] < count)
        b_inside = (rows[:, None] < count) & (r[None, :] < rank)
        a = tl.load(x + rows[None, :] * x_stride + columns[:, None], mask=a_inside, other=0)
        b = tl.load(low + rows[:, None] * rank + r[None, :], mask=b_inside, other=0)
        total = product(a, b, total)
    grad = pick(grads, index) + r[None, :].to(tl.int64) * width + columns[:, None]
    inside = (columns[:, None] < width) & (r[None, :] < rank)
    if ADD:
        total += tl.load(grad, mask=inside)
    tl.store(grad, total, mask=inside)


def with_lows(loras: Sequence[LoraUpdate], slices: int, device: torch.device) -> list[LoraUpdate]:
    """Finds room for the `low`s that the caller does not keep, each on a 16-byte boundary."""
    if not loras:
        return []
    floats = [slices * (u.end - u.begin) * u.rank if u.low is None else 0 for u in loras]
    sizes = [(count + 3) // 4 * 4 for count in floats]
    room = torch.empty(sum(sizes), dtype=torch.float32, device=device)
    return [
        u._replace(low=room[end - size : end]) if size else u
        for u, size, end in zip(loras, sizes, accumulate(sizes), strict=True)
    ]


def shrink(x: Tensor, loras: Sequence[LoraUpdate], slices: int) -> None:
    u = fields(loras)
    tiles = cdiv(max(lora.end - lora.begin for lora in loras), SHRINK_ROWS)
    launch(
        shrink_kernel, (tiles * len(loras), cdiv(max(u.rank), RANKS.value), slices), x.device,
        x, x.stride(0), u.begin, u.end, u.rank, tuple(map(float, u.scale)),
        u.shrink, u.shrink_start, u.shrink_columns, u.low,
        ROWS=SHRINK_ROWS, DEPTH=128 if x.dtype == torch.bfloat16 else 64,
        # Left to choose, ptxas spills a little to fit one more program on a core.
        num_warps=4, num_stages=3, maxnreg=255,
    )  # fmt: skip


def lora_gradients(products: Sequence[tuple[Tensor, Tensor, Tensor]], add: bool) -> None:
    """For each (low, x, grad): grad [rank, columns] = low [rows, rank].T @ x [rows, columns].

    With `add` it is +=, and no grad may come twice. Every x has the same dtype.
    """
    lows, xs, grads = zip(*products, strict=True)
    ranks, widths = zip(*(grad.shape for grad in grads), strict=True)
    ends = list(accumulate(cdiv(width, GRADIENT_COLUMNS) for width in widths))
    launch(
        lora_gradients_kernel, (ends[-1], cdiv(max(ranks), RANKS.value)), xs[0].device,
        lows, xs, tuple(x.stride(0) for x in xs), _odd(map(len, xs)), ranks, widths, grads,
        _odd(ends), ADD=add, ROWS=GRADIENT_ROWS, COLUMNS=GRADIENT_COLUMNS,
        num_warps=4, num_stages=3, maxnreg=255,
    )  # fmt: skip
