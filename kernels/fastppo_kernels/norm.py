"""RMSNorm, or LayerNorm with `center`, of x [rows, width], and its gradient in x.

A program holds whole rows in registers, several if they are short. y may be narrower than x, so
the residual stream is read once on its way into a linear. Backward adds the stream's own gradient,
and also writes the sum as narrow as y, for the linear before. Bound by memory.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import KernelInterface

from fastppo_kernels.launch import cdiv, device_function, launch
from fastppo_kernels.precision import narrow, narrow_gradient

ELEMENTS = 2048
"""The least that a program covers."""


@device_function
def _tile(rows, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    return row * width + column, column, (row < rows) & (column < width)


@device_function
def _mean(x, width):
    return tl.sum(x, 1)[:, None] / width


@device_function
def _normalise(x, offsets, inside, width, eps, CENTER: tl.constexpr):
    """The rows at unit scale, with 0 outside, and the factor that took them there."""
    values = tl.load(x + offsets, mask=inside, other=0).to(tl.float32)
    if CENTER:
        values = tl.where(inside, values - _mean(values, width), 0.0)
    factor = tl.rsqrt(_mean(values * values, width) + eps)
    return values * factor, factor


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x, weight, bias, y, rows, width, eps,
    CENTER: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    offsets, column, inside = _tile(rows, width, ROWS, WIDTH)
    result, _ = _normalise(x, offsets, inside, width, eps, CENTER)
    result *= tl.load(weight + column, mask=column < width)
    if bias is not None:
        result += tl.load(bias + column, mask=column < width)
    tl.store(y + offsets, narrow(result, y.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    x, weight, grad_y, grad_x, grad_stream, narrowed, rows, width, eps,
    CENTER: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    offsets, column, inside = _tile(rows, width, ROWS, WIDTH)
    grad = tl.load(grad_y + offsets, mask=inside, other=0).to(tl.float32)
    grad *= tl.load(weight + column, mask=column < width, other=0)
    # Summed before x is read: the widest rows have no registers for the weight beside both.
    shift = _mean(grad, width) if CENTER else 0.0
    unit, factor = _normalise(x, offsets, inside, width, eps, CENTER)
    result = (grad - unit * _mean(grad * unit, width) - shift) * factor
    if grad_stream is not None:
        result += tl.load(grad_stream + offsets, mask=inside)
    tl.store(grad_x + offsets, narrow_gradient(result, grad_x.dtype.element_ty), mask=inside)
    if narrowed is not None:
        tl.store(narrowed + offsets, narrow_gradient(result, grad_y.dtype.element_ty), mask=inside)


def _launch(
    kernel: KernelInterface, eps: float, center: bool, x: Tensor, *tensors: Tensor | None
) -> None:
    rows, width = x.shape
    padded = triton.next_power_of_2(width)
    together = max(1, ELEMENTS // padded)
    launch(
        kernel, (cdiv(rows, together),), x.device, x, *tensors, rows, width, float(eps),
        CENTER=center, ROWS=together, WIDTH=padded, num_warps=min(together * padded // 512, 16),
    )  # fmt: skip


def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool, y: Tensor
) -> None:
    _launch(norm_kernel, eps, center, x, weight, bias, y)


def norm_backward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    center: bool,
    grad_y: Tensor,
    grad_x: Tensor,
    grad_stream: Tensor | None = None,
    narrowed: Tensor | None = None,
) -> None:
    _launch(norm_backward_kernel, eps, center, x, weight, grad_y, grad_x, grad_stream, narrowed)
