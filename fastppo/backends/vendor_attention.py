"""Attention in torch's own calls, with the Triton kernels' arguments and layouts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastppo.backends.phase import decoding_rows
from fastppo.reference import attention as reference
from fastppo.reference.attention import AttentionShape, Forest, HeadNorms
from fastppo.reference.norm import norm
from fastppo.reference.paged_attention import PAGE
from fastppo.reference.precision import cast_gradient

QUERY_BLOCK = 512
"""Bounds the mask, which has a row for each query and a column for each key."""
GATHERED = 1 << 26
"""The most elements of keys that a decode step copies out of their pages at once."""


def _parts(q: Tensor, kv: Tensor, shape: AttentionShape) -> list[Tensor]:
    """Shaped as by `split_heads`."""
    return [q.unflatten(1, (shape.kv_heads, shape.group)), *kv[:, :, None].chunk(2, 1)]


def rotate(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: AttentionShape,
    norms: HeadNorms | None,
    q: Tensor,
    kv: Tensor,
) -> None:
    """Writes q [tokens, heads, head_dim] and kv [tokens, all k | all v, head_dim]."""
    pairs = zip(reference.split_heads(qkv, shape), _parts(q, kv, shape), strict=True)
    for index, (x, target) in enumerate(pairs):
        if norms and index < 2:
            x = norm(x.float(), norms.key if index else norms.query, None, norms.eps, False)
        if cos is not None and sin is not None and index < 2:
            x = reference.rotate(x.float(), cos, sin, shape)
        target.copy_(cast_gradient(x, target.dtype))


def rotate_backward(
    qkv: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: AttentionShape,
    norms: HeadNorms | None,
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_qkv: Tensor,
) -> None:
    targets = reference.split_heads(grad_qkv, shape)
    for index, grad in enumerate(_parts(grad_q, grad_kv, shape)):
        if cos is not None and sin is not None and index < 2:
            grad = reference.rotate(grad.float(), cos, -sin, shape)
        if norms and qkv is not None and index < 2:
            x = reference.split_heads(qkv.detach(), shape)[index].float().requires_grad_()
            with torch.enable_grad():
                y = norm(x, norms.key if index else norms.query, None, norms.eps, False)
            (grad,) = torch.autograd.grad(y, x, grad.float())
        targets[index].copy_(cast_gradient(grad, grad_qkv.dtype))


def _attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, shape: AttentionShape) -> Tensor:
    """q [rows, queries, heads, dim], k and v [rows, kv_heads, keys, dim], seen [rows, q, keys]."""
    # A group's heads go in as more queries: torch's masked kernel has no grouped form.
    grouped = q.unflatten(2, (shape.kv_heads, shape.group)).transpose(1, 2).flatten(2, 3)
    seen = seen[:, None, :, None].expand(-1, -1, -1, shape.group, -1).flatten(2, 3)
    if shape.softcap:
        scores = torch.tanh(grouped.float() @ k.float().mT * (shape.scale / shape.softcap))
        out = (scores * shape.softcap).masked_fill(~seen, -torch.inf).softmax(-1).to(v.dtype) @ v
    else:
        out = F.scaled_dot_product_attention(grouped, k, v, seen, scale=shape.scale)
    return out.unflatten(2, (-1, shape.group)).transpose(1, 2).reshape(q.shape)


def _blocks(q: Tensor, kv: Tensor) -> list[tuple[slice, slice]]:
    """(queries, the keys up to their last). In depth-first order none sees a later key."""
    starts = range(0, len(q), QUERY_BLOCK)
    return [(slice(x, x + QUERY_BLOCK), slice(len(kv) - len(q) + x + QUERY_BLOCK)) for x in starts]


def _block(q: Tensor, kv: Tensor, first: int, forest: Forest, shape: AttentionShape) -> Tensor:
    """For the queries from `first` on, which are the last of these keys."""
    rows = torch.arange(first, first + len(q), device=q.device)[:, None]
    positions = forest.positions[: len(kv)]
    seen = (forest.first_query[: len(kv)] <= rows) & (rows < forest.end_query[: len(kv)])
    if shape.window:
        seen &= positions[-len(q) :, None] - positions < shape.window
    k, v = kv.transpose(0, 1)[None].chunk(2, 1)
    return _attend(q[None], k, v, seen[None], shape)[0]


def attention(
    q: Tensor, kv: Tensor, forest: Forest, shape: AttentionShape, out: Tensor, log_sums: Tensor
) -> None:
    """Backward computes each block again, so `log_sums` stays unwritten."""
    for rows, keys in _blocks(q, kv):
        out[rows] = _block(q[rows], kv[keys], rows.start, forest, shape)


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
    total = torch.zeros_like(kv, dtype=torch.float32)
    for rows, keys in _blocks(q, kv):
        own_q, own_kv = (x.detach().requires_grad_() for x in (q[rows], kv[keys]))
        with torch.enable_grad():
            result = _block(own_q, own_kv, rows.start, forest, shape)
        for_q, for_kv = torch.autograd.grad(result, (own_q, own_kv), grad_out[rows])
        grad_q[rows] = cast_gradient(for_q, grad_q.dtype)
        total[keys] += for_kv
    grad_kv.copy_(cast_gradient(total, grad_kv.dtype))


def _store(pages: Tensor, new: Tensor, page: Tensor, offset: Tensor, live: Tensor) -> None:
    """Padding cannot be left out without a wait, so it repeats a live row's write."""
    row = torch.where(live, torch.arange(len(live), device=live.device), live.byte().argmax())
    page, offset = page[row], offset[row]
    pages[page, :, offset] = torch.where(live.any(), new[row], pages[page, :, offset])


def _over_pages(
    q: Tensor, tables: Tensor, positions: Tensor, shape: AttentionShape, *cache: Tensor
) -> Tensor:
    """q [rows, queries, heads, dim] at positions [rows, queries], with a table for each row."""
    at = torch.arange(tables.shape[1] * PAGE, device=q.device)
    age = positions[:, :, None] - at
    seen = (age >= 0) & (age < (shape.window or len(at)))
    # What was never written may be NaN, which a share of 0 would not remove.
    used = seen.any(1)[:, None, :, None]
    k, v = (x[tables].transpose(1, 2).flatten(2, 3).where(used, 0) for x in cache)
    return _attend(q, k, v, seen, shape)


def rotate_into_cache(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: AttentionShape,
    norms: HeadNorms | None,
    cache: tuple[Tensor, ...],
) -> Tensor:
    """Returns q."""
    keys, values, tables, slots, positions = cache
    sizes = shape.kv_heads * shape.group, 2 * shape.kv_heads
    q, kv = (qkv.new_empty((len(qkv), heads, shape.head_dim)) for heads in sizes)
    rotate(qkv, cos, sin, shape, norms, q, kv)
    page = tables[slots, positions // PAGE]
    for pages, new in zip((keys, values), kv.chunk(2, 1), strict=True):
        _store(pages, new, page, positions % PAGE, slots >= 0)
    return q


def paged_attention(
    qkv: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: AttentionShape,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    norms: HeadNorms | None = None,
) -> None:
    """A decode step never waits. A chunk of prompts does, to go a sequence at a time."""
    q = rotate_into_cache(qkv, cos, sin, shape, norms, (keys, values, tables, slots, positions))
    out = out.view(q.shape)
    if decoding_rows():
        step = max(1, GATHERED // (tables.shape[1] * keys[0].numel()))
        for rows in (slice(x, x + step) for x in range(0, len(q), step)):
            own = q[rows, None], tables[slots[rows]], positions[rows, None]
            out[rows] = _over_pages(*own, shape, keys, values)[:, 0]
    else:
        host_slots, host_positions = torch.stack([slots, positions]).cpu()
        counts = host_slots.unique_consecutive(return_counts=True)[1].tolist()
        for sequence in torch.arange(len(q)).split(counts):
            for block in sequence.split(QUERY_BLOCK):
                last = int(block[-1])
                rows = slice(int(block[0]), last + 1)
                table = tables[slots[last, None], : int(host_positions[last]) // PAGE + 1]
                own = q[None, rows], table, positions[None, rows]
                out[rows] = _over_pages(*own, shape, keys, values)[0]
    out.masked_fill_(slots[:, None, None] < 0, 0)
