"""Attention on a GPU: torch's flash kernel for sequences that share nothing, and else ours."""

from typing import Any

import torch
from torch import Tensor

from fastppo.backends import KernelSet, half_dtype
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


def has_flash(device: torch.device) -> bool:
    built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return built and half_dtype(device) == torch.bfloat16  # both came with sm_80


def _suits_flash(q: Tensor, shape: AttentionShape) -> bool:
    dim = shape.head_dim
    # Cards with 99 KiB of shared memory have no backward for the sizes from 200 to 224.
    size_fits = dim % 8 == 0 and (dim <= 192 or 224 < dim <= 256)
    return size_fits and not shape.softcap and q.dtype != torch.float32 and has_flash(q.device)


def _flash(
    q: Tensor, kv: Tensor, cu_seqlens: Tensor, longest: int, shape: AttentionShape
) -> Tensor:
    """The op under `torch.nn.attention.varlen`, which in torch 2.10 takes no scale or window."""
    k, v = kv.chunk(2, 1)
    bounds = cu_seqlens.int()
    longest = max(longest, 2)  # at 1, the kernel assumes that no sequence is empty
    left = shape.window - 1 if 0 < shape.window < longest else -1
    return torch.ops.aten._flash_attention_forward.default(
        q,
        k,
        v,
        bounds,
        bounds,
        longest,
        longest,
        dropout_p=0.0,
        is_causal=left < 0,
        return_debug_mask=False,
        scale=shape.scale,
        window_size_left=left,
        window_size_right=0,
    )[0]


def attend(
    kernels: KernelSet, q: Tensor, kv: Tensor, forest: Forest, shape: AttentionShape
) -> Tensor:
    """On rotated heads. Kernels whose `flash` is False attend to packed sequences themselves."""
    bounds = forest.cu_seqlens if _suits_flash(q, shape) else None
    kernels = for_attention(kernels, shape, q.dtype, packed=bounds is not None)
    if bounds is not None and getattr(kernels, "flash", True):
        return _flash(q, kv, bounds, forest.longest, shape)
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
