"""Attention on a GPU: the rotation, and then the kernels that suit the pass."""

from typing import Any

import torch
from torch import Tensor

from fastppo.backends import KernelSet, flash
from fastppo.backends.chosen import for_attention
from fastppo.ops.arguments import Gradients
from fastppo.reference.attention import AttentionShape, Forest, HeadNorms
from fastppo.reference.precision import first_order


class _Rotate(torch.autograd.Function):
    """qkv [tokens, width] -> q [tokens, heads, head_dim], kv [tokens, all k | all v, head_dim]."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: KernelSet,
        qkv: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        shape: AttentionShape,
        norms: HeadNorms | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(qkv if norms else None)
        ctx.kernels = kernels
        ctx.settings = cos, sin, shape, norms
        ctx.size = qkv.shape
        sizes = shape.kv_heads * shape.group, 2 * shape.kv_heads
        q, kv = (qkv.new_empty((len(qkv), heads, shape.head_dim)) for heads in sizes)
        kernels.rotate(qkv, cos, sin, shape, norms, q, kv)
        return q, kv

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_q: Tensor, grad_kv: Tensor) -> Gradients:
        grad_qkv = grad_kv.new_empty(ctx.size)
        upstream = grad_q.contiguous(), grad_kv.contiguous()
        ctx.kernels.rotate_backward(*ctx.saved_tensors, *ctx.settings, *upstream, grad_qkv)
        return None, grad_qkv, None, None, None, None


class _AttendToForest(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: KernelSet, q: Tensor, kv: Tensor, forest: Forest, shape: AttentionShape
    ) -> Tensor:
        out = q.new_empty(q.shape)
        log_sums = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
        kernels.attention(q, kv, forest, shape, out, log_sums)
        ctx.save_for_backward(q, kv, out, log_sums)
        ctx.kernels = kernels
        ctx.settings = forest, shape
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_out: Tensor) -> Gradients:
        q, kv, out, log_sums = ctx.saved_tensors
        grad_q, grad_kv = q.new_empty(q.shape), kv.new_empty(kv.shape)
        ctx.kernels.attention_backward(
            q, kv, *ctx.settings, out, log_sums, grad_out.contiguous(), grad_q, grad_kv
        )
        return None, grad_q, grad_kv, None, None


def attend(
    kernels: KernelSet, q: Tensor, kv: Tensor, forest: Forest, shape: AttentionShape
) -> Tensor:
    """On rotated heads. Kernels whose `flash` is False attend to packed sequences themselves."""
    bounds = forest.cu_seqlens if flash.suits(shape, q.dtype, q.device) else None
    kernels = for_attention(kernels, shape, q.dtype, packed=bounds is not None)
    if bounds is not None and getattr(kernels, "flash", True):
        return flash.packed(q, kv, bounds, forest.longest, shape)
    return _AttendToForest.apply(kernels, q, kv, forest, shape)


def attention(
    kernels: KernelSet,
    qkv: Tensor,
    forest: Forest,
    rotary: tuple[Tensor, Tensor] | None,
    shape: AttentionShape,
    norms: HeadNorms | None,
    past: Tensor | None,
) -> Tensor:
    """See `fastppo.ops.attention`. Nothing here reads a value back from the device."""

    def rotated(x: Tensor, rows: slice, layout: AttentionShape) -> tuple[Tensor, Tensor]:
        cos, sin = (angles[rows] for angles in rotary) if rotary else (None, None)
        return _Rotate.apply(kernels, x, cos, sin, layout, norms)

    dim = shape.head_dim
    if len(qkv) == 0:
        return qkv[:, : shape.kv_heads * shape.group * dim]
    earlier = 0 if past is None else len(past)
    q, kv = rotated(qkv, slice(earlier, None), shape)
    if past is not None:
        no_queries = shape._replace(group=0, k_start=0, v_start=dim, kv_stride=2 * dim)
        kv = torch.cat([rotated(past.flatten(1).contiguous(), slice(earlier), no_queries)[1], kv])
    return attend(kernels, q, kv, forest, shape).flatten(1).contiguous()
