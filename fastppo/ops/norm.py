"""The decoder's normalisation. Not public: the model supplies contiguous tensors.

They are float32 on the CPU kernels; on a GPU, x and the result may be half precision.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastppo.ops.arguments import wants_grad
from fastppo.reference import norm as reference


def _forward(kernels: Any, x: Tensor, dtype: Any, *settings: Any) -> Tensor:
    y = torch.empty_like(x, dtype=dtype)
    kernels.norm(x, *settings, y)
    return y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, dtype: Any, *settings: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernels, ctx.settings = kernels, settings
        return _forward(kernels, x, dtype, *settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        (x,), (weight, _, eps, center) = ctx.saved_tensors, ctx.settings
        grad_x = torch.empty_like(x)
        ctx.kernels.norm_backward(x, weight, eps, center, grad_y.contiguous(), grad_x)
        for_weight = for_bias = None
        if ctx.needs_input_grad[3]:
            plain = _forward(
                ctx.kernels, x, torch.float32, torch.ones_like(weight), None, eps, center
            )
            for_weight = plain.mul_(grad_y).sum(0)
        if ctx.needs_input_grad[4]:
            for_bias = grad_y.sum(0, dtype=torch.float32)
        return None, grad_x, None, for_weight, for_bias, None, None


def norm(
    kernels: Any,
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
        return reference.norm(x, weight, bias, eps, center).to(dtype or x.dtype)
    run = _Norm.apply if wants_grad(x, weight, bias) else _forward
    return run(kernels, x, dtype, weight, bias, eps, center)
