"""y = x @ W^T + bias + LoRA + residual, for x [rows, in]; `transposed` gives backward's x @ W.

After the shrink, a program takes a tile of y: the base product on tensor cores, then the scales,
the expansion of the updates that reach the tile, bias and residual, and one write. Tiles are held
as [columns, rows]: the weight is then the operand that may come from registers, where int8 is
widened, and a few rows waste no part of an instruction. Few rows are bound by the weight's
bandwidth, many by the tensor cores.

In decoding, a launch costs about as much as the shrink does. So with one adapter each tile can
shrink for itself, beside the base product and with the factor rounded to x's dtype. A deep product
with few tiles, as the head's backward is, can have its depth split among programs.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastppo_kernels.launch import cdiv, device_function, launch
from fastppo_kernels.lora import (
    RANKS,
    LoraUpdate,
    covering,
    expand,
    expand_one,
    fields,
    pick,
    shrink,
    with_lows,
)
from fastppo_kernels.precision import narrow, narrow_gradient, product, widen
from fastppo_kernels.tiles import TILES, Tile, choose_tile, has_room_to_shrink, tiles_to_try

FEW_ROWS, SHRINK_SLICES = 128, 8
DEEP, DEPTH_SPLITS = 16, 4
"""A product whose depth is so many times its width has few tiles."""
MOST_UPDATES = 12
"""A launch's arguments are limited, so beyond this many updates the rows are cut into runs."""
BAND = tl.constexpr(8)
"""Tiles of rows that pass over the weight together, so that both operands stay in L2."""


@device_function
def _halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@device_function
def _write(tile, residual, y, first_row, rows, n, columns, GRADIENT: tl.constexpr):
    m = first_row + tl.arange(0, tile.shape[1])
    offsets = m[None, :].to(tl.int64) * columns + n[:, None]
    inside = (n[:, None] < columns) & (m[None, :] < rows)
    if residual is not None:
        tile += tl.load(residual + offsets, mask=inside).to(tl.float32)
    dtype: tl.constexpr = y.dtype.element_ty
    result = narrow_gradient(tile, dtype) if GRADIENT else narrow(tile, dtype)
    tl.store(y + offsets, result, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x, x_stride, x_step, weight, weight_stride, weight_step, scales, bias, residual, y,
    rows, columns, depth, span, begins, ends, ranks, factors, starts, widths, lows,
    shrinks, lora_scales, TRANSPOSED: tl.constexpr, SPLIT: tl.constexpr,
    SLICES: tl.constexpr, ROW_MULTIPLE: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program takes `span` of the depth. With `SPLIT`, y is [splits, rows, columns]."""
    tl.assume(span > 0)  # a loop that might not run makes ptxas serialise wgmma
    rows = rows // ROW_MULTIPLE * ROW_MULTIPLE
    per_band = BAND * tl.cdiv(columns, COLUMNS)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * BAND, BAND)
    first_row, first_column = (band * BAND + place % height) * ROWS, place // height * COLUMNS
    m, n = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    k = tl.arange(0, DEPTH)
    HALF: tl.constexpr = x.dtype.element_ty != tl.float32

    steps = k.to(tl.int64)
    if SPLIT:
        steps += tl.program_id(1) * span
        depth -= tl.program_id(1) * span
        y += tl.program_id(1).to(tl.int64) * rows * columns
    if shrinks is not None:
        index, rank = covering(first_column, starts, widths, ranks)
        r = tl.arange(0, RANKS)[None, :]
        factor = pick(shrinks, index) + r * depth + k[:, None]
        low = tl.zeros([ROWS, RANKS], tl.float32)
    weights = weight + n[:, None].to(tl.int64) * weight_stride + steps[None, :] * weight_step
    inputs = x + m[None, :].to(tl.int64) * x_stride + steps[:, None] * x_step
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for first in range(0, span, DEPTH):
        left, done = k < depth - first, tl.cast(first, tl.int64)
        a_inside = (n[:, None] < columns) & left[None, :]
        b_inside = left[:, None] & (m[None, :] < rows)
        a = tl.load(weights + done * weight_step, mask=a_inside, other=0)
        b = tl.load(inputs + done * x_step, mask=b_inside, other=0)
        if TRANSPOSED and scales is not None:
            scale = tl.load(scales + first + k, mask=left, other=0)
            if HALF:  # a scaled gradient would underflow float16; a scaled weight does not
                a = narrow(widen(a) * scale[None, :], b.dtype)
            else:
                b *= scale[:, None]
        total = product(a, b, total)
        if shrinks is not None:
            part = tl.load(factor + first, mask=(r < rank) & left[:, None], other=0)
            low = product(tl.trans(b), narrow(part, b.dtype), low)

    if not TRANSPOSED and scales is not None:
        total *= tl.load(scales + n, mask=n < columns)[:, None]
    if shrinks is not None:
        low = tl.trans(low) * pick(lora_scales, index)
        total = expand_one(total, low, first_column, index, rank, factors, starts, widths)
    if begins is not None:
        total = expand(
            total, first_column, first_row, begins, ends, ranks, factors, starts, widths, lows,
            SLICES, 2 if HALF else 3,
        )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + n, mask=n < columns)[:, None]
    if ROWS > 128 and residual is not None:
        # The whole tile and its residual do not fit in registers together.
        upper, lower = _halves(total)
        quarters = _halves(upper) + _halves(lower)
        for i in tl.static_range(4):
            top = first_row + i * ROWS // 4
            _write(quarters[i], residual, y, top, rows, n, columns, TRANSPOSED)
    else:
        _write(total, residual, y, first_row, rows, n, columns, TRANSPOSED)


def _runs(loras: Sequence[LoraUpdate], rows: int) -> Iterator[tuple[int, int, list[LoraUpdate]]]:
    """Runs of rows that cover them all, each with its own updates."""
    first = reach = 0
    run: list[LoraUpdate] = []
    for lora in sorted(loras, key=lambda lora: lora.begin):
        if len(run) >= MOST_UPDATES and lora.begin >= reach:
            yield first, lora.begin, run
            first, run = lora.begin, []
        run.append(lora)
        reach = max(reach, lora.end)
    yield first, rows, run


def _tiles_can_shrink(x: Tensor, loras: Sequence[LoraUpdate], tile: Tile) -> bool:
    """Whether at most one update reaches a tile, with all of its rows."""
    whole = all((u.begin, u.end, u.shrink_columns) == (0, *x.shape) for u in loras)
    small = all(u.rank <= RANKS.value and u.low is None for u in loras)
    aligned = all(u.expand_start % tile.columns == 0 for u in loras)
    apart = all(a.expand_start + a.expand_columns <= b.expand_start for a, b in pairwise(loras))
    fits = x.dtype != torch.float32 and has_room_to_shrink(tile)
    return fits and whole and small and aligned and apart


def _multiply(
    x: Tensor,
    matrix: Tensor,
    scales: Tensor | None,
    transposed: bool,
    tile: Tile,
    y: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    table: Sequence[object] = (None,) * 9,
    slices: int = 1,
) -> None:
    """A y of three dimensions takes a part of the sum for each split of the depth."""
    rows, (columns, depth), splits = len(x), matrix.shape, len(y) if y.dim() == 3 else 1
    span = max(cdiv(depth, splits * tile.depth), 1) * tile.depth
    launch(
        linear_kernel, (cdiv(rows, tile.rows) * cdiv(columns, tile.columns), splits), x.device,
        x, *x.stride(), matrix, *matrix.stride(), scales, bias, residual, y,
        rows, columns, depth, span, *table, TRANSPOSED=transposed, SPLIT=splits > 1, SLICES=slices,
        # Loads along the rows are wide only if the compiler knows that their count allows it.
        ROW_MULTIPLE=16 if x.stride(0) == 1 and rows % 16 == 0 else 1,
        COLUMNS=tile.columns, ROWS=tile.rows, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=255,
    )  # fmt: skip


def linear(
    x: Tensor,
    weight: tuple[Tensor, Tensor | None, int, int],
    transposed: bool,
    integer: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    loras: Sequence[tuple[object, ...]],
    y: Tensor | None,
    tile: Tile | None = None,
    few_rows: bool | None = None,
    one_launch: bool | None = None,
    splits: int | None = None,
) -> None:
    """With no `y`, only the `low`s are written. With no updates, x may have any strides.

    Given the last four, the order of a row's sums does not depend on the other rows. The last two
    hold only for the products that allow them.
    """
    if integer:
        raise NotImplementedError("the Triton kernels take float activations only")
    data, scales, _, _ = weight
    matrix = data.T if transposed else data
    columns, depth = matrix.shape
    updates = [u for u in map(LoraUpdate._make, loras) if u.end > u.begin and u.rank]
    few_rows = len(x) <= FEW_ROWS if few_rows is None else few_rows
    one_launch = few_rows if one_launch is None else one_launch
    if splits is None:
        splits = DEPTH_SPLITS if transposed and depth >= DEEP * columns else 1
    multiply = partial(_multiply, matrix=matrix, scales=scales, transposed=transposed)
    own = tile or choose_tile(x, matrix, columns)

    bare = not updates and scales is None and bias is None and residual is None
    if y is not None and splits > 1 and bare and y.dtype == torch.float32:
        parts = y.new_empty((splits, *y.shape))
        multiply(x, tile=own, y=parts)
        torch.sum(parts, 0, out=y)
        return
    if y is not None and one_launch and updates and _tiles_can_shrink(x, updates, own):
        u = fields(updates)
        expansion = u.rank, u.expand, u.expand_start, u.expand_columns
        inside = None, None, *expansion, None, u.shrink, tuple(map(float, u.scale))
        multiply(x, tile=own, y=y, bias=bias, residual=residual, table=inside)
        return

    sliced = few_rows and depth > 1024 and updates and all(u.low is None for u in updates)
    # A tile loads all the slices of its rows at once, and a tall one would spill.
    slices = (SHRINK_SLICES if own.rows <= 32 else SHRINK_SLICES // 2) if sliced else 1
    for first, last, run in _runs(with_lows(updates, slices, x.device), len(x)):
        table: tuple[object, ...] = (None,) * 7
        if run:
            shrink(x, run, slices)
            u = fields(run, first)
            table = u.begin, u.end, u.rank, u.expand, u.expand_start, u.expand_columns, u.low
        if y is not None:
            rows = slice(first, last)
            multiply(
                x[rows], tile=own, y=y[rows], bias=bias,
                residual=None if residual is None else residual[rows],
                table=(*table, None, None), slices=slices,
            )  # fmt: skip


def linear_options(
    decoding_rows: int, head_backward: bool, out: int, x: torch.dtype, weight: torch.dtype
) -> dict[str, dict[str, object]]:
    """The arguments of `linear` that are worth a trial, by name, the likeliest first."""
    names = tiles_to_try(decoding_rows, out, x, weight)
    plain = {"few_rows": decoding_rows > 0, "one_launch": decoding_rows > 0, "splits": 1}
    options = {name: plain | {"tile": TILES[name]} for name in names}
    if decoding_rows and weight == torch.int8 and x != torch.float32:
        options |= {f"{x}, two launches": options[x] | {"one_launch": False} for x in names[:2]}
    if head_backward:
        split = options[names[0]] | {"splits": DEPTH_SPLITS}
        options = {f"{names[0]}, {DEPTH_SPLITS} splits": split} | options
    return options
