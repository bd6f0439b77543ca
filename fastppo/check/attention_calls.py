"""Inputs and calls for attention: over a forest, and over pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastppo.backends import KernelSet, kernels_for
from fastppo.check.layer_calls import taken_by
from fastppo.check.runner import Inputs
from fastppo.ops.attention import attention as attention_op
from fastppo.ops.forest import grow
from fastppo.ops.multi_lora_linear import is_gpu
from fastppo.ops.paged_attention import new_pages
from fastppo.ops.paged_attention import paged_attention as paged_attention_op
from fastppo.reference.attention import AttentionShape, HeadNorms
from fastppo.reference.norm import norm
from fastppo.reference.paged_attention import PAGE, Places
from fastppo.reference.precision import widen

_KV_HEADS = 2


@dataclass(frozen=True)
class _Heads:
    group: int = 2
    head_dim: int = 24
    rotary_dim: int = 16
    interleaved: bool = False
    by_head: bool = False
    window: int = 0
    softcap: float = 0.0
    half_kv: bool = False
    normed: bool = False

    @property
    def shape(self) -> AttentionShape:
        dim = self.head_dim
        queries = self.group * dim
        return AttentionShape(
            kv_heads=_KV_HEADS,
            group=self.group,
            head_dim=dim,
            q_stride=queries + 2 * dim if self.by_head else queries,
            k_start=queries if self.by_head else _KV_HEADS * queries,
            v_start=queries + dim if self.by_head else _KV_HEADS * (queries + dim),
            kv_stride=queries + 2 * dim if self.by_head else dim,
            rotary_dim=self.rotary_dim,
            interleaved=self.interleaved,
            window=self.window,
            scale=dim**-0.5,
            softcap=self.softcap,
            half_kv=self.half_kv,
        )

    def qkv(self, make: Inputs, tokens: int, grad: bool) -> Tensor:
        return make.floats(make.randn(tokens, _KV_HEADS * (self.group + 2) * self.head_dim), grad)

    def rotary(self, make: Inputs, rows: int) -> tuple[Tensor, Tensor] | None:
        angles = 3 * make.randn(rows, self.rotary_dim // 2)
        cos = make.floats(angles.cos(), grad=False, dtype=torch.float32)
        sin = make.floats(angles.sin(), grad=False, dtype=torch.float32)
        return (cos, sin) if self.rotary_dim else None

    def norms(self, make: Inputs) -> HeadNorms | None:
        if not self.normed:
            return None
        weights = 1 + make.randn(2, self.head_dim) / 4
        query, key = (make.floats(x, grad=False, dtype=torch.float32) for x in weights)
        return HeadNorms(query, key, 0.1)


def _normed(heads: Tensor, norms: HeadNorms, queries: int) -> Tensor:
    """Of [rows, queries | keys | as many values, head_dim], where the kernels do not take them."""
    q, k, v = heads.tensor_split([queries, (queries + heads.shape[1]) // 2], 1)
    q, k = (norm(x, y, None, norms.eps, False) for x, y in ((q, norms.query), (k, norms.key)))
    return torch.cat([q, k, v], 1)


def _for_kernels(
    kernels: KernelSet, qkv: Tensor, norms: HeadNorms | None, shape: AttentionShape
) -> Tensor:
    if norms is None or is_gpu(kernels):
        return taken_by(kernels, qkv)
    heads = widen(qkv).unflatten(1, (-1, shape.head_dim))
    return _normed(heads, norms, shape.kv_heads * shape.group).flatten(1)


def attention(
    make: Inputs,
    backend: str,
    lengths: Sequence[int],
    shared: Sequence[int] = (),
    past: int = 0,
    copies: int = 1,
    **options: Any,
) -> Tensor:
    """Sequence i + 1 starts with `shared[i]` tokens of sequence i."""
    sequences = [np.full(length, index) for index, length in enumerate(lengths)]
    for index, common in enumerate(shared):
        sequences[index + 1][:common] = sequences[index][:common]
    forest, tokens, _ = grow(sequences, past, copies)
    heads = _Heads(**options)
    qkv = heads.qkv(make, copies * len(tokens), grad=True)
    kernels = kernels_for("attention", backend, qkv)
    earlier = None
    if past:
        earlier = make.floats(make.randn(copies * past, _KV_HEADS, 2, heads.head_dim))
        earlier = taken_by(kernels, earlier)
    rotary = heads.rotary(make, len(forest.positions))
    forest = forest.to(qkv.device)
    norms = heads.norms(make)
    qkv = _for_kernels(kernels, qkv, norms, heads.shape)
    if norms and earlier is not None and not is_gpu(kernels):
        earlier = _normed(earlier.flatten(0, 1), norms, 0).view(earlier.shape)
    fused = norms if is_gpu(kernels) else None
    return attention_op(kernels, qkv, forest, rotary, heads.shape, earlier, fused)


def paged_attention(
    make: Inputs, backend: str, lengths: Sequence[int], shared_pages: int = 0, **options: Any
) -> tuple[Tensor, ...]:
    """Prompts in two chunks, then a decode step. All start with the first one's `shared_pages`."""
    heads = _Heads(**options)
    width = -(-max(lengths) // PAGE)
    tables = torch.randperm(len(lengths) * width, generator=make.generator).view(-1, width)
    tables[:, :shared_pages] = tables[0, :shared_pages]
    starts = [0, *[shared_pages * PAGE] * (len(lengths) - 1)]
    prompts = [
        (slot, position)
        for slot, (start, length) in enumerate(zip(starts, lengths, strict=True))
        for position in range(start, length - 1)
    ]
    step = [(slot, length - 1) for slot, length in enumerate(lengths)]
    middle = len(prompts) // 3

    calls = prompts[:middle], prompts[middle:], step
    inputs = [heads.qkv(make, len(call), grad=False) for call in calls]
    kernels = kernels_for("paged_attention", backend, inputs[0])
    norms = heads.norms(make)
    inputs = [_for_kernels(kernels, qkv, norms, heads.shape) for qkv in inputs]
    fused = norms if is_gpu(kernels) else None
    pages = new_pages(kernels, heads.shape, tables.numel(), inputs[0].dtype, inputs[0].device)
    outputs = []
    for call, qkv in zip(calls, inputs, strict=True):
        slots, positions = torch.tensor(call).T.contiguous()
        places = Places(tables, slots, positions).to(qkv.device)
        rotary = heads.rotary(make, len(call))
        outputs.append(paged_attention_op(kernels, qkv, places, rotary, heads.shape, pages, fused))
    return tuple(outputs)
