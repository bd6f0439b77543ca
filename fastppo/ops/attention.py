"""The decoder's attention. Not public: the model supplies contiguous tensors.

They are float32 on the CPU kernels, and may be half precision on a GPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastppo.backends import KernelSet
from fastppo.ops import gpu_attention
from fastppo.ops.arguments import Gradients, wants_grad
from fastppo.ops.multi_lora_linear import is_gpu
from fastppo.reference import attention as reference
from fastppo.reference.attention import AttentionShape, Forest, HeadNorms
from fastppo.reference.precision import first_order


class _Geometry(NamedTuple):
    """The kernels' arguments that take no gradient, in their order."""

    parents: Tensor
    positions: Tensor
    cos: Tensor | None
    sin: Tensor | None
    shape: AttentionShape


def _forward(kernels: KernelSet, qkv: Tensor, past: Tensor | None, geometry: _Geometry) -> Tensor:
    shape = geometry.shape
    out = qkv.new_empty((len(qkv), shape.kv_heads * shape.group * shape.head_dim))
    kernels.attention(qkv, past, *geometry, out)
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: KernelSet, qkv: Tensor, past: Tensor | None, geometry: _Geometry
    ) -> Tensor:
        ctx.save_for_backward(qkv, past)
        ctx.kernels = kernels
        ctx.geometry = geometry
        return _forward(kernels, qkv, past, geometry)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_out: Tensor) -> Gradients:
        qkv, past = ctx.saved_tensors
        grad_qkv = torch.empty_like(qkv)
        grad_past = None if past is None else torch.empty_like(past)
        upstream = grad_out.contiguous()
        ctx.kernels.attention_backward(qkv, past, *ctx.geometry, upstream, grad_qkv, grad_past)
        return None, grad_qkv, grad_past, None


def attention(
    kernels: KernelSet,
    qkv: Tensor,
    forest: Forest,
    rotary: tuple[Tensor, Tensor] | None,
    shape: AttentionShape,
    past: Tensor | None = None,
    norms: HeadNorms | None = None,
) -> Tensor:
    """Causal attention over a forest: qkv [tokens, width] -> [tokens, heads * head_dim].

    `past` is `keys_and_values` of tokens from an earlier pass, and gets their gradient. `rotary` is
    (cos, sin), each [keys, rotary_dim / 2], for the past's rows and then the tokens'.
    Only a GPU's kernels take `norms`, which apply to the past's keys too.
    """
    if is_gpu(kernels):
        return gpu_attention.attention(kernels, qkv, forest, rotary, shape, norms, past)
    assert norms is None
    if kernels is None:
        return reference.attention(qkv, forest, rotary, shape, past)
    cos, sin = rotary or (None, None)
    geometry = _Geometry(forest.parents, forest.positions, cos, sin, shape)
    run = _Attention.apply if wants_grad(qkv, past) else _forward
    return run(kernels, qkv, past, geometry)
