"""The decoder's normalisation. Not public: the model supplies contiguous tensors.

They are float32 on the CPU kernels; on a GPU, x and the result may be half precision.
"""

from typing import Any

import torch
from torch import Tensor

from fastppo.backends import KernelSet
from fastppo.ops.arguments import Gradients, wants_grad
from fastppo.ops.multi_lora_linear import is_gpu, keep_narrowed
from fastppo.reference import norm as reference
from fastppo.reference.precision import first_order, widen


def _forward(
    kernels: KernelSet,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    center: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    kernels.norm(x, weight, bias, eps, center, y)
    return y


class _Norm(torch.autograd.Function):
    """With `stream` it also gives x itself, and one kernel adds both gradients up."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: KernelSet,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        center: bool,
        dtype: torch.dtype | None,
        stream: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        ctx.settings = kernels, weight, eps, center, stream
        ctx.set_materialize_grads(False)
        y = _forward(kernels, x, weight, bias, eps, center, dtype)
        return (y, x.view_as(x)) if stream else y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_y: Tensor | None, carried: Tensor | None = None) -> Gradients:
        if grad_y is None:
            return None, carried, *[None] * 6
        (x,) = ctx.saved_tensors
        kernels, weight, eps, center, stream = ctx.settings
        grad_x = torch.empty_like(x)
        arguments = x, weight, eps, center, grad_y.contiguous(), grad_x
        if stream:
            narrowed = None if grad_y.dtype == x.dtype else torch.empty_like(x, dtype=grad_y.dtype)
            carried = None if carried is None else carried.contiguous()
            kernels.norm_backward(*arguments, carried, narrowed)
            keep_narrowed(grad_x, narrowed)
        else:
            kernels.norm_backward(*arguments)
        for_weight = for_bias = None
        if ctx.needs_input_grad[2]:
            plain = _forward(kernels, x, torch.ones_like(weight), None, eps, center, torch.float32)
            for_weight = plain.mul_(grad_y).sum(0)
        if ctx.needs_input_grad[3]:
            for_bias = grad_y.sum(0, dtype=torch.float32)
        return None, grad_x, for_weight, for_bias, *[None] * 4


def norm_of_stream(
    kernels: KernelSet,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    center: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """(`norm`, the x to go on with), for a residual stream. On a GPU that spares backward a sum."""
    if is_gpu(kernels) and wants_grad(x) and not wants_grad(weight, bias):
        return _Norm.apply(kernels, x, weight, bias, eps, center, dtype, True)
    return norm(kernels, x, weight, bias, eps, center, dtype), x


def norm(
    kernels: KernelSet,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    center: bool,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """RMSNorm over the last dimension, or LayerNorm with `center`.

    The result has `dtype`, or else x's.
    """
    if kernels is None:
        return reference.norm(widen(x), weight, bias, eps, center).to(dtype or x.dtype)
    run = _Norm.apply if wants_grad(x, weight, bias) else _forward
    return run(kernels, x, weight, bias, eps, center, dtype)
