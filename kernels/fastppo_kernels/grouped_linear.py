"""y[pair] = x[pair's token] @ W[pair's expert]^T; `transposed` gives backward's product with W.

A program takes a tile of one expert's pairs, which it finds from the bounds on the device, so the
host never learns how the tokens chose. It gathers its rows of x and scatters those of y. Few rows
are bound by the bandwidth of the chosen experts' weights, many by the tensor cores.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastppo_kernels.launch import cdiv, launch
from fastppo_kernels.precision import narrow, narrow_gradient, product, widen
from fastppo_kernels.tiles import Tile, grouped_tile

GRADIENT_ROWS, GRADIENT_LEFT, GRADIENT_RIGHT = 32, 16, 128


@triton.jit(do_not_specialize=["pairs_a_row"])
def grouped_linear_kernel(
    x, x_stride, stack, expert_stride, weight_stride, weight_step, scales, order, bounds, y,
    experts, pairs_a_row, columns, depth,
    TRANSPOSED: tl.constexpr, EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(columns, COLUMNS)
    tile, first_column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    e = tl.arange(0, EXPERTS)
    begins = tl.load(bounds + e, mask=e < experts, other=0)
    ends = tl.load(bounds + e + 1, mask=e < experts, other=0)
    tiles = tl.cdiv((ends - begins).to(tl.int32), ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0).to(tl.int64)
    if expert < experts:
        first_place = (
            tl.load(bounds + expert) + (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS
        )
        places = first_place + tl.arange(0, ROWS)
        live = places < tl.load(bounds + expert + 1)
        pairs = tl.load(order + places, mask=live, other=0)
        n, k = first_column + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)

        weights = stack + expert * expert_stride + n[:, None].to(tl.int64) * weight_stride
        weights += k[None, :].to(tl.int64) * weight_step
        inputs = x + (pairs // pairs_a_row * x_stride)[None, :] + k[:, None]
        total = tl.zeros([COLUMNS, ROWS], tl.float32)
        span = tl.maximum(depth, 1)
        tl.assume(span > 0)  # a loop that might not run makes ptxas serialise wgmma
        for first in range(0, span, DEPTH):
            left, done = k < depth - first, tl.cast(first, tl.int64)
            a_inside = (n[:, None] < columns) & left[None, :]
            a = tl.load(weights + done * weight_step, mask=a_inside, other=0)
            b = tl.load(inputs + done, mask=left[:, None] & live[None, :], other=0)
            if TRANSPOSED and scales is not None:
                scale = tl.load(scales + expert * depth + first + k, mask=left, other=0)
                if b.dtype == tl.float32:
                    b *= scale[:, None]
                else:  # a scaled gradient would underflow float16; a scaled weight does not
                    a = narrow(widen(a) * scale[None, :], b.dtype)
            total = product(a, b, total)

        if not TRANSPOSED and scales is not None:
            total *= tl.load(scales + expert * columns + n, mask=n < columns)[:, None]
        dtype: tl.constexpr = y.dtype.element_ty
        result = narrow_gradient(total, dtype) if TRANSPOSED else narrow(total, dtype)
        inside = (n[:, None] < columns) & live[None, :]
        tl.store(y + pairs[None, :] * columns + n[:, None], result, mask=inside)


@triton.jit(do_not_specialize=["left_pairs", "right_pairs"])
def grouped_gradient_kernel(
    left, left_stride, left_pairs, right, right_stride, right_pairs, order, bounds, grad,
    height, width, ROWS: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(0) * RIGHT + tl.arange(0, RIGHT)
    m = tl.program_id(1) * LEFT + tl.arange(0, LEFT)
    expert = tl.program_id(2).to(tl.int64)
    end = tl.load(bounds + expert + 1)
    total = tl.zeros([RIGHT, LEFT], tl.float32)
    for first in range(tl.load(bounds + expert), end, ROWS):
        places = first + tl.arange(0, ROWS)
        live = places < end
        pairs = tl.load(order + places, mask=live, other=0)
        rights = right + (pairs // right_pairs * right_stride)[None, :] + n[:, None]
        lefts = left + (pairs // left_pairs * left_stride)[:, None] + m[None, :]
        a = tl.load(rights, mask=(n[:, None] < width) & live[None, :], other=0)
        b = tl.load(lefts, mask=live[:, None] & (m[None, :] < height), other=0)
        total = product(a, b, total)
    offsets = (expert * height + m[None, :]) * width + n[:, None]
    tl.store(grad + offsets, total, mask=(n[:, None] < width) & (m[None, :] < height))


def grouped_linear(
    x: Tensor,
    stack: tuple[Tensor, Tensor | None, int, int],
    transposed: bool,
    integer: bool,
    groups: tuple[Tensor, Tensor],
    y: Tensor,
    tile: Tile | None = None,
) -> None:
    if integer:
        raise NotImplementedError("the Triton kernels take float activations only")
    if not len(y):
        return
    data, scales, _, _ = stack
    matrices = data.mT if transposed else data
    experts, columns, depth = matrices.shape
    pairs = len(y)
    tile = tile or grouped_tile(x, matrices, pairs // experts)
    most_tiles = min(pairs // tile.rows + experts, pairs)  # each expert's last may be short
    launch(
        grouped_linear_kernel, (most_tiles * cdiv(columns, tile.columns),), x.device,
        x, x.stride(0), matrices, *matrices.stride(), scales, *groups, y,
        experts, pairs // len(x), columns, depth,
        TRANSPOSED=transposed, EXPERTS=triton.next_power_of_2(experts),
        COLUMNS=tile.columns, ROWS=tile.rows, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=255,
    )  # fmt: skip


def grouped_gradient(
    left: Tensor, right: Tensor, groups: tuple[Tensor, Tensor], grad: Tensor
) -> None:
    """grad [experts, left's columns, right's columns] = left.T @ right, over an expert's pairs."""
    experts, height, width = grad.shape
    left_pairs, right_pairs = (len(groups[0]) // max(len(x), 1) for x in (left, right))
    grid = cdiv(width, GRADIENT_RIGHT), cdiv(height, GRADIENT_LEFT), experts
    launch(
        grouped_gradient_kernel, grid, grad.device,
        left, left.stride(0), left_pairs, right, right.stride(0), right_pairs, *groups, grad,
        height, width, ROWS=GRADIENT_ROWS, LEFT=GRADIENT_LEFT, RIGHT=GRADIENT_RIGHT,
        num_warps=8, num_stages=3,
    )  # fmt: skip
