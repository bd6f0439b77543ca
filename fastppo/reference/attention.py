"""Causal attention over a forest of tokens, in which sequences share their first tokens."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_QUERY_BLOCK = 256


class AttentionShape(NamedTuple):
    """Where the heads lie in a row of qkv, and how they attend."""

    kv_heads: int
    group: int
    """Query heads that share each key head. They lie side by side, from column 0."""
    head_dim: int
    q_stride: int
    """Columns from one key head's queries to the next one's."""
    k_start: int
    v_start: int
    kv_stride: int
    rotary_dim: int
    interleaved: bool
    """Rotate neighbouring pairs (GPT-J), not the two halves."""
    window: int
    """Keys that a query sees, itself included; 0 for all."""
    scale: float
    softcap: float
    half_kv: bool = False
    """Round rotated keys, and values, to float16, so that a cache can hold them in 16 bits."""


class HeadNorms(NamedTuple):
    """Frozen RMSNorms of each query and key head, which a GPU applies as it rotates."""

    query: Tensor
    key: Tensor
    eps: float


class Forest(NamedTuple):
    """Which token follows which. Tensors are int64 [keys]: the past's rows, then the tokens'.

    Tokens lie in depth-first order, so those that see a key are one run of rows.
    """

    positions: Tensor
    parents: Tensor
    """The key of the token before, or -1."""
    first_query: Tensor
    end_query: Tensor
    """The tokens [first_query, end_query) see this key, unless it is outside their window."""
    longest: int
    """The most keys on a path."""
    cu_seqlens: Tensor | None
    """The sequences' bounds, if they share nothing."""
    host_parents: NDArray[np.int64] | None = None
    """`parents` again, which stays on the host."""

    def to(self, device: torch.device) -> "Forest":
        return Forest._make(x.to(device) if isinstance(x, Tensor) else x for x in self)


def split_heads(qkv: Tensor, shape: AttentionShape) -> tuple[Tensor, Tensor, Tensor]:
    """q [tokens, kv_heads, group, head_dim], and k and v [tokens, kv_heads, 1, head_dim]."""

    def heads(start: int, stride: int, count: int) -> Tensor:
        runs = qkv[:, start:].unfold(1, count * shape.head_dim, stride)[:, : shape.kv_heads]
        return runs.unflatten(-1, (count, shape.head_dim))

    k, v = (heads(start, shape.kv_stride, 1) for start in (shape.k_start, shape.v_start))
    return heads(0, shape.q_stride, shape.group), k, v


def rotate(x: Tensor, cos: Tensor, sin: Tensor, shape: AttentionShape) -> Tensor:
    turned, rest = x[..., : shape.rotary_dim], x[..., shape.rotary_dim :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if shape.interleaved else turned.chunk(2, -1)
    cos, sin = cos[:, None, None], sin[:, None, None]
    pair = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if shape.interleaved else -2)
    return torch.cat([pair.flatten(-2), rest], -1)


def keys_and_values(qkv: Tensor, shape: AttentionShape) -> Tensor:
    """[tokens, kv_heads, 2, head_dim], not rotated: what later tokens take as their `past`."""
    starts = shape.k_start, shape.v_start
    heads = [start + i * shape.kv_stride for i in range(shape.kv_heads) for start in starts]
    first = torch.tensor(heads).to(qkv.device, non_blocking=True)
    columns = first[:, None] + torch.arange(shape.head_dim, device=qkv.device)
    return qkv.index_select(1, columns.flatten()).view(-1, shape.kv_heads, 2, shape.head_dim)


def as_stored(x: Tensor, shape: AttentionShape) -> Tensor:
    """The gradient passes through the rounding."""
    if not shape.half_kv:
        return x
    return x.detach().clamp(-65504, 65504).half().to(x.dtype) + (x - x.detach())


def attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, shape: AttentionShape) -> Tensor:
    """k and v are [keys, kv_heads, head_dim], and `seen` is [queries, keys]."""
    scores = torch.einsum("qhgd,khd->hgqk", q, k) * shape.scale
    if shape.softcap:
        scores = shape.softcap * torch.tanh(scores / shape.softcap)
    probs = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", probs, v).flatten(1)


def attention(
    qkv: Tensor,
    forest: Forest,
    rotary: tuple[Tensor, Tensor] | None,
    shape: AttentionShape,
    past: Tensor | None,
) -> Tensor:
    q, k, v = split_heads(qkv, shape)
    if past is not None:
        k = torch.cat([past[:, :, :1], k])
        v = torch.cat([past[:, :, 1:], v])
    own = slice(len(k) - len(q), None)
    if rotary is not None:
        cos, sin = rotary
        q = rotate(q, cos[own], sin[own], shape)
        k = rotate(k, cos, sin, shape)
    k = as_stored(k[:, :, 0], shape)
    v = as_stored(v[:, :, 0], shape)

    outputs = [q[:0].flatten(1)]
    for start in range(0, len(q), _QUERY_BLOCK):
        rows = torch.arange(start, min(start + _QUERY_BLOCK, len(q)), device=q.device)
        seen = (forest.first_query <= rows[:, None]) & (rows[:, None] < forest.end_query)
        if shape.window:
            seen &= forest.positions[own][rows, None] - forest.positions < shape.window
        near = seen.any(0)
        outputs.append(attend(q[rows], k[near], v[near], seen[:, near], shape))
    return torch.cat(outputs)
