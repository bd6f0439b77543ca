"""Inputs and calls for the ops inside a decoder layer."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fastppo import ops
from fastppo.backends import kernels_for
from fastppo.check.runner import Inputs
from fastppo.ops import lora_gradients
from fastppo.ops.activation import activation as activation_op
from fastppo.ops.multi_lora_linear import is_gpu, lora_linear
from fastppo.ops.norm import norm as norm_op
from fastppo.ops.norm import norm_of_stream as norm_of_stream_op
from fastppo.reference.multi_lora_linear import LowRank
from fastppo.reference.precision import widen
from fastppo.weights import FrozenWeight, Weight


def multi_lora_linear(
    make: Inputs,
    backend: str,
    shape: tuple[int, ...],
    out: int,
    ranks: tuple[int, ...] = (16, 3, 21),
    layout: str = "dense",
    stored: str = "int8",
    **options: Any,
) -> Tensor:
    width = shape[-1]
    x = make.floats(make.randn(*shape), True, layout)
    matrix = make.randn(out, width) / width**0.5
    weight: Weight
    if stored == "tensor":
        weight = make.floats(matrix, True, layout)
    else:
        weight = ops.quantize(matrix) if stored == "int8" else FrozenWeight(matrix.to(make.dtype))
        weight = weight.to(make.device)
    adapters = [
        (
            make.floats(make.randn(rank, width) / width**0.5, grad=index != 1),
            make.floats(make.randn(out, rank) / rank**0.5, grad=index != 1),
            0.5 + index,
        )
        for index, rank in enumerate(ranks)
    ]
    routing = make.integers(-1, len(ranks), *shape[:-1])
    routing.view(-1)[:1] = len(ranks) - 1
    bias = make.floats(make.randn(out))
    return ops.multi_lora_linear(
        x, weight, adapters, make.plain(routing), bias=bias, backend=backend, **options
    )


def decoder_linear(
    make: Inputs,
    backend: str,
    rows: int,
    width: int,
    parts: tuple[int, ...],
    grad: bool = True,
    one_adapter: bool = False,
) -> Tensor:
    """As the decoder calls it: linears joined side by side, and a float32 residual stream."""

    def floats(x: Tensor) -> Tensor:
        return widen(make.floats(x, grad))

    x = make.floats(make.randn(rows, width), grad)
    weight = ops.quantize(make.randn(sum(parts), width) / width**0.5).to(make.device)
    runs = [(0, rows, 13)] if one_adapter else [(0, rows // 3, 5), (rows // 2, rows, 19)]
    updates = [
        LowRank(begin, end, stop - columns, down, floats(make.randn(rank, columns)), 0.3)
        for begin, end, rank in runs
        for columns, stop in zip(parts, accumulate(parts), strict=True)
        for down in [floats(make.randn(rank, width) / width**0.5)]
    ]
    residual = floats(make.randn(rows, sum(parts)))
    kernels = kernels_for("multi_lora_linear", backend, x)
    with torch.set_grad_enabled(grad):
        x = x if is_gpu(kernels) else widen(x)
        return lora_linear(kernels, x, weight, updates, None, residual, False)


def gradients_in_place(make: Inputs, backend: str, rows: int, linears: int) -> list[Tensor]:
    """The factors' gradients after two passes.

    The first linear comes again in each, and once more with its backward in the next, as a prefix.
    """
    width = 67
    inputs = [make.floats(make.randn(rows + i, width), grad=False) for i in range(2)]
    weight = ops.quantize(make.randn(width, width)).to(make.device)
    pairs = [
        [make.floats(make.randn(rank, width), False, dtype=torch.float32).clone() for _ in "AB"]
        for rank in range(19, 19 - linears, -1)
    ]
    factors = [x.requires_grad_() for pair in pairs for x in pair]
    kernels = kernels_for("multi_lora_linear", backend, inputs[0])
    held: list[Tensor] = []
    for x in (taken_by(kernels, x) for x in inputs):
        with lora_gradients.gradients_in_place():
            updates = [[LowRank(1, len(x), 0, a, b, 0.3)] for a, b in [*pairs, pairs[0], pairs[0]]]
            *outputs, late = (
                lora_linear(kernels, x, weight, u, None, None, False) for u in updates
            )
            outputs, held = outputs + held, [late]
            upstream = [make.randn(*y.shape).to(make.dtype).to(y) for y in outputs]
            torch.autograd.backward(outputs, upstream)
    return [x.grad for x in factors if x.grad is not None]


def taken_by(kernels: Any, x: Tensor) -> Tensor:
    """Inside the decoder, only a GPU's kernels see half precision."""
    return x if is_gpu(kernels) else widen(x)


def norm(make: Inputs, backend: str, width: int, center: bool, stream: bool = False) -> Tensor:
    """With `stream`, from the float32 residual stream to the case's dtype."""
    x = make.floats(3 * make.randn(7, width) + 1, dtype=torch.float32 if stream else None)
    weight, bias = (widen(make.floats(make.randn(width), grad=False)) for _ in range(2))
    kernels = kernels_for("norm", backend, x)
    settings = weight, bias if center else None, 1e-5, center
    return norm_op(
        kernels, taken_by(kernels, x), *settings, make.dtype if is_gpu(kernels) else None
    )


def norm_of_stream(make: Inputs, backend: str, width: int, center: bool) -> tuple[Tensor, Tensor]:
    """Behind a linear, which takes the gradient that the norm's backward has narrowed."""
    x = make.floats(make.randn(7, 16))
    residual = make.floats(3 * make.randn(7, width) + 1, dtype=torch.float32)
    matrix = ops.quantize(make.randn(width, 16) / 4).to(make.device)
    weight = widen(make.floats(make.randn(width), grad=False))
    products, kernels = (kernels_for(op, backend, x) for op in ("multi_lora_linear", "norm"))
    stream = lora_linear(products, taken_by(products, x), matrix, [], None, residual, False)
    dtype = make.dtype if is_gpu(kernels) else stream.dtype
    return norm_of_stream_op(kernels, stream, weight, None, 1e-5, center, dtype)


def activation(make: Inputs, backend: str, kind: str, gated: bool, width: int = 154) -> Tensor:
    x = 3 * make.randn(5, width)
    x[0, :2] = torch.tensor([-200.0, 12.0])
    x = make.floats(x)
    kernels = kernels_for("activation", backend, x)
    return activation_op(kernels, taken_by(kernels, x), kind, gated)
