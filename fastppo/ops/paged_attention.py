"""Attention over the KV cache. Not public, and without a gradient."""

import torch
from torch import Tensor

from fastppo.backends import KernelSet
from fastppo.ops.multi_lora_linear import is_gpu
from fastppo.reference import paged_attention as reference
from fastppo.reference.attention import AttentionShape, HeadNorms
from fastppo.reference.paged_attention import PAGE, Pages, Places


def new_pages(
    kernels: KernelSet, shape: AttentionShape, count: int, dtype: torch.dtype, device: torch.device
) -> Pages:
    """Left unwritten, so a CPU holds only those in use. A GPU lays keys out as it does values."""
    dtype = torch.float16 if shape.half_kv else dtype
    values = torch.empty((count, shape.kv_heads, PAGE, shape.head_dim), dtype=dtype, device=device)
    return Pages(values.new_empty(values.shape if is_gpu(kernels) else values.mT.shape), values)


def paged_attention(
    kernels: KernelSet,
    qkv: Tensor,
    places: Places,
    rotary: tuple[Tensor, Tensor] | None,
    shape: AttentionShape,
    pages: Pages,
    norms: HeadNorms | None = None,
) -> Tensor:
    """qkv [tokens, width] -> [tokens, heads * head_dim], for a chunk of prompts or a decode step.

    All keys and values are written before any is read, so a token may follow another sequence's
    page from the same call. On a GPU a slot of -1 is padding, and gives zeros.
    Only its kernels take `norms`.
    """
    assert norms is None or is_gpu(kernels)
    if kernels is None:
        return reference.paged_attention(qkv, places, rotary, shape, pages)
    out = qkv.new_empty((len(qkv), shape.kv_heads * shape.group * shape.head_dim))
    cos, sin = rotary or (None, None)
    kernels.paged_attention(qkv, *places, cos, sin, shape, *pages, out, *filter(None, [norms]))
    return out
