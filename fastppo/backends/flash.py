"""torch's flash attention: on sequences that share nothing, and in two calls on a forest.

There each unbranched run of tokens attends to itself, and then to the keys above it. The two
softmaxes are joined by their log-sums. Given the joined results, each backward gives its own share.
"""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastppo.reference.attention import AttentionShape, Forest

_LAYOUTS = WeakIdKeyDictionary()
"""By a forest's `parents`, so that all layers of a pass share one."""


def is_available(device: torch.device) -> bool:
    built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)


def suits(shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> bool:
    dim = shape.head_dim
    # Cards with 99 KiB of shared memory have no backward for the sizes from 200 to 224.
    size_fits = dim % 8 == 0 and (dim <= 192 or 224 < dim <= 256)
    return size_fits and not shape.softcap and dtype != torch.float32 and is_available(device)


class _Bounds(NamedTuple):
    """As the op takes them. At a longest of 1, the kernel assumes that none is empty."""

    query_bounds: Tensor
    key_bounds: Tensor
    longest_queries: int
    longest_keys: int


def _forward(
    q: Tensor, kv: Tensor, sequences: _Bounds, scale: float, causal: bool, left: int = -1
) -> tuple[Tensor, ...]:
    """The op under `torch.nn.attention.varlen`, which in torch 2.10 takes no scale or window."""
    return torch.ops.aten._flash_attention_forward.default(
        q,
        *kv.chunk(2, 1),
        *sequences,
        dropout_p=0.0,
        is_causal=causal and left < 0,
        return_debug_mask=False,
        scale=scale,
        window_size_left=left,
        window_size_right=0 if causal else -1,
    )


def packed(
    q: Tensor, kv: Tensor, cu_seqlens: Tensor, longest: int, shape: AttentionShape
) -> Tensor:
    """With torch's own derivative."""
    bounds, longest = cu_seqlens.int(), max(longest, 2)
    left = shape.window - 1 if 0 < shape.window < longest else -1
    return _forward(q, kv, _Bounds(bounds, bounds, longest, longest), shape.scale, True, left)[0]


class _Layout(NamedTuple):
    runs: _Bounds
    families: _Bounds
    """Neighbouring runs with one parent, each against the keys above them. Roots have none."""
    above: Tensor
    """Those keys, family after family."""
    roots: Tensor
    """[tokens]: whether a token has none."""


def _lay_out(forest: Forest, tokens: int) -> _Layout:
    """From the host's copy of the forest, so that it never waits."""
    parents = forest.host_parents
    assert parents is not None
    keys, past = np.arange(len(parents)), len(parents) - tokens
    children = np.bincount(parents + 1, minlength=len(parents) + 1)[parents + 1]
    begins = (parents < 0) | (parents != keys - 1) | (children > 1) | (keys == past)
    run_start = np.maximum.accumulate(np.where(begins, keys, 0))

    def path_to(key: int) -> list[np.ndarray]:
        parts: list[np.ndarray] = []
        while key >= 0:
            parts.append(keys[run_start[key] : key + 1])
            key = parents[run_start[key]]
        return parts

    runs = past + np.flatnonzero(begins[past:])
    families = runs[np.diff(parents[runs], prepend=-2) != 0]
    paths = [np.concatenate([keys[:0], *path_to(parents[first])]) for first in families]

    def upload(x: np.ndarray) -> Tensor:
        host = torch.from_numpy(x)
        pinned = host.pin_memory() if forest.parents.is_cuda else host
        return pinned.to(forest.parents.device, non_blocking=True)

    def sequences(*bounds: np.ndarray) -> _Bounds:
        queries, keys = (upload(x.astype(np.int32)) for x in bounds)
        return _Bounds(queries, keys, *(max(int(np.diff(x).max()), 2) for x in bounds))

    run_bounds, family_bounds = (np.append(x - past, tokens) for x in (runs, families))
    return _Layout(
        runs=sequences(run_bounds, run_bounds),
        families=sequences(family_bounds, np.cumsum([0, *map(len, paths)])),
        above=upload(np.concatenate(paths)),
        roots=upload(parents[run_start[past:]] < 0),
    )


def _layout(forest: Forest, tokens: int) -> _Layout:
    if forest.parents not in _LAYOUTS:
        _LAYOUTS[forest.parents] = _lay_out(forest, tokens)
    return _LAYOUTS[forest.parents]


def attention(
    q: Tensor, kv: Tensor, forest: Forest, shape: AttentionShape, out: Tensor, log_sums: Tensor
) -> None:
    runs, families, above, roots = _layout(forest, len(q))
    near, near_sums, *_ = _forward(q, kv[len(kv) - len(q) :], runs, shape.scale, True)
    if not len(above):
        out.copy_(near)
        log_sums.copy_(near_sums)
        return
    far, far_sums, *_ = _forward(q, kv.index_select(0, above), families, shape.scale, False)
    far_sums = far_sums.masked_fill(roots, -torch.inf)  # with no keys, the op gives +inf
    torch.logaddexp(near_sums, far_sums, out=log_sums)
    share = (far_sums - log_sums).exp_().T[:, :, None]
    torch.lerp(near, far, share.to(out.dtype), out=out)


def attention_backward(
    q: Tensor,
    kv: Tensor,
    forest: Forest,
    shape: AttentionShape,
    out: Tensor,
    log_sums: Tensor,
    grad_out: Tensor,
    grad_q: Tensor,
    grad_kv: Tensor,
) -> None:
    runs, families, above, _ = _layout(forest, len(q))
    past = len(kv) - len(q)
    no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)

    def backward(keys: Tensor, sequences: _Bounds, causal: bool) -> tuple[Tensor, ...]:
        return torch.ops.aten._flash_attention_backward.default(
            grad_out, q, *keys.chunk(2, 1), out, log_sums, *sequences, 0.0, causal, *no_dropout,
            scale=shape.scale, window_size_left=-1, window_size_right=0 if causal else -1,
        )  # fmt: skip

    near_q, *near_kv = backward(kv[past:], runs, True)
    torch.cat(near_kv, 1, out=grad_kv[past:])
    if not len(above):
        grad_q.copy_(near_q)
        return
    far_q, *far_kv = backward(kv.index_select(0, above), families, False)
    torch.add(near_q, far_q, out=grad_q)
    grad_kv[:past] = 0
    grad_kv.index_add_(0, above, torch.cat(far_kv, 1))


OVER_A_FOREST = SimpleNamespace(attention=attention, attention_backward=attention_backward)
