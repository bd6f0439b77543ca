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
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernels = kernels
        ctx.weight = weight
        ctx.eps = eps
        ctx.center = center
        return _forward(kernels, x, weight, bias, eps, center, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        (x,) = ctx.saved_tensors
        needs_weight, needs_bias = ctx.needs_input_grad[2:4]
        grad_x = torch.empty_like(x)
        ctx.kernels.norm_backward(x, ctx.weight, ctx.eps, ctx.center, grad_y.contiguous(), grad_x)
        for_weight = for_bias = None
        if needs_weight:
            ones = torch.ones_like(ctx.weight)
            plain = _forward(ctx.kernels, x, ones, None, ctx.eps, ctx.center, torch.float32)
            for_weight = plain.mul_(grad_y).sum(0)
        if needs_bias:
            for_bias = grad_y.sum(0, dtype=torch.float32)
        return None, grad_x, for_weight, for_bias, None, None, None


class _Branch(torch.autograd.Function):
    """(the norm of x, x itself). One kernel adds both gradients up."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: KernelSet,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        center: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        ctx.kernels = kernels
        ctx.settings = weight, eps, center
        ctx.set_materialize_grads(False)
        return _forward(kernels, x, weight, bias, eps, center, dtype), x.view_as(x)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_y: Tensor | None, grad_stream: Tensor | None) -> Gradients:
        grad_x = grad_stream
        if grad_y is not None:
            (x,) = ctx.saved_tensors
            grad_x = torch.empty_like(x)
            narrowed = None if grad_y.dtype == x.dtype else torch.empty_like(x, dtype=grad_y.dtype)
            carried = None if grad_stream is None else grad_stream.contiguous()
            ctx.kernels.norm_backward(
                x, *ctx.settings, grad_y.contiguous(), grad_x, carried, narrowed
            )
            keep_narrowed(grad_x, narrowed)
        return None, grad_x, None, None, None, None, None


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
        return _Branch.apply(kernels, x, weight, bias, eps, center, dtype)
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
