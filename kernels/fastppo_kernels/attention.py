"""Attention over a forest, forward and backward. Bound by the tensor cores.

q is [tokens, heads, head_dim] and kv is [keys, all k | all v, head_dim], both rotated. The tokens
are the last of the keys. The queries [first_query[k], end_query[k]) see key k, within the window.

A program takes a block of one head's queries, and visits only the blocks of keys that `visits`
lists for it, and masks only those that need it. Backward recomputes the scores twice, so that no
two programs add to one number: by blocks of queries for their gradient, and then by blocks of keys,
over all the heads of a group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import KernelInterface

from fastppo_kernels.attention_tiles import TILE_SETS, TileSet, attention_tile, sets_to_try
from fastppo_kernels.heads import (
    absorb,
    dots,
    load_heads,
    own_columns,
    store_heads,
    to_scores,
)
from fastppo_kernels.launch import cdiv, device_function, launch
from fastppo_kernels.layouts import ForestLayout, HeadLayout
from fastppo_kernels.precision import narrow, narrow_gradient, product
from fastppo_kernels.softmax import LOWEST, exp, logit_slope
from fastppo_kernels.visits import forest_visits

_SIZES = ["tokens", "keys", "visits_width"]


@device_function
def _read(pointer, rows, count):
    return tl.load(pointer + rows, mask=rows < count, other=0)


@device_function
def _seen(rows, at, positions, first_query, end_query, tokens, keys, window):
    """Whether queries `rows` see keys `at`. One is a column and the other a row."""
    first, end = _read(first_query, at, keys).to(tl.int32), _read(end_query, at, keys).to(tl.int32)
    seen = (first <= rows) & (rows < end)
    if window is not None:
        own = _read(positions + (keys - tokens), rows, tokens).to(tl.int32)
        seen &= own - window < _read(positions, at, keys).to(tl.int32)
    return seen


@triton.jit(do_not_specialize=_SIZES)
def attention_kernel(
    q, kv, out, log_sums, positions, first_query, end_query, visits, visits_width,
    tokens, keys, window, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, head = tl.program_id(0) * OWN + tl.arange(0, OWN), tl.program_id(1)
    live, columns = rows < tokens, own_columns(DIM, COLUMNS)
    queries = q + rows.to(tl.int64) * Q_STRIDE + head * DIM
    visits += tl.program_id(0).to(tl.int64) * visits_width

    peak, weight = tl.full([OWN], LOWEST, tl.float32), tl.zeros([OWN], tl.float32)
    total = tl.zeros([OWN, COLUMNS], tl.float32)
    for step in range(tl.load(visits)):
        visit = tl.load(visits + 1 + step)
        at = visit // 2 * OTHER + tl.arange(0, OTHER)
        k = kv + at.to(tl.int64) * KV_STRIDE + head // GROUP * DIM
        scores = to_scores(dots(queries, live, k, at < keys, DIM, DEPTH), scale, softcap)
        if visit % 2 == 1:
            seen = _seen(
                rows[:, None], at[None, :], positions, first_query, end_query, tokens, keys, window
            )
            scores = tl.where(seen, scores, float("-inf"))
        v = load_heads(k + KV_HEADS * DIM, at < keys, columns, DIM)
        peak, weight, total = absorb(scores, v, peak, weight, total)

    result = narrow(total / weight[:, None], out.dtype.element_ty)
    place = (rows.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM
    store_heads(out + place, live, columns, result, DIM)
    if tl.program_id(2) == 0:
        tl.store(log_sums + head.to(tl.int64) * tokens + rows, peak + tl.log(weight), mask=live)


@triton.jit(do_not_specialize=_SIZES)
def attention_queries_backward_kernel(
    q, kv, out, log_sums, grad_out, means, grad_q, positions, first_query, end_query,
    visits, visits_width, tokens, keys, window, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Also writes `means`: for each query, the mean under its softmax of the shares' gradient."""
    rows, head = tl.program_id(0) * OWN + tl.arange(0, OWN), tl.program_id(1)
    live, columns = rows < tokens, own_columns(DIM, COLUMNS)
    queries = q + rows.to(tl.int64) * Q_STRIDE + head * DIM
    place = (rows.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM
    visits += tl.program_id(0).to(tl.int64) * visits_width

    log_sum = _read(log_sums + head.to(tl.int64) * tokens, rows, tokens)
    mean = tl.zeros([OWN], tl.float32)
    for first in range(0, DIM, 16):
        part = first + tl.arange(0, 16)
        upstream = load_heads(grad_out + place, live, part, DIM).to(tl.float32)
        mean += tl.sum(upstream * load_heads(out + place, live, part, DIM).to(tl.float32), 1)
    if tl.program_id(2) == 0:
        tl.store(means + head.to(tl.int64) * tokens + rows, mean, mask=live)

    dtype: tl.constexpr = q.dtype.element_ty
    total = tl.zeros([OWN, COLUMNS], tl.float32)
    for step in range(tl.load(visits)):
        visit = tl.load(visits + 1 + step)
        at = visit // 2 * OTHER + tl.arange(0, OTHER)
        k = kv + at.to(tl.int64) * KV_STRIDE + head // GROUP * DIM
        scores = to_scores(dots(queries, live, k, at < keys, DIM, DEPTH), scale, softcap)
        shares = exp(scores - log_sum[:, None])
        if visit % 2 == 1:
            seen = _seen(
                rows[:, None], at[None, :], positions, first_query, end_query, tokens, keys, window
            )
            shares = tl.where(seen, shares, 0.0)
        grad_shares = dots(grad_out + place, live, k + KV_HEADS * DIM, at < keys, DIM, DEPTH)
        grad = shares * (grad_shares - mean[:, None]) * logit_slope(scores, scale, softcap)
        total = product(narrow_gradient(grad, dtype), load_heads(k, at < keys, columns, DIM), total)
    store_heads(grad_q + place, live, columns, narrow_gradient(total, dtype), DIM)


@triton.jit(do_not_specialize=_SIZES)
def attention_keys_backward_kernel(
    q, kv, log_sums, grad_out, means, grad_kv, positions, first_query, end_query,
    visits, visits_width, tokens, keys, window, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Scores are [keys, queries] here."""
    at, kv_head = tl.program_id(0) * OWN + tl.arange(0, OWN), tl.program_id(1)
    live, columns = at < keys, own_columns(DIM, COLUMNS)
    k = kv + at.to(tl.int64) * KV_STRIDE + kv_head * DIM
    visits += tl.program_id(0).to(tl.int64) * visits_width

    dtype: tl.constexpr = q.dtype.element_ty
    grad_k, grad_v = tl.zeros([OWN, COLUMNS], tl.float32), tl.zeros([OWN, COLUMNS], tl.float32)
    # A loop that might not run makes ptxas serialise wgmma, so unseen keys visit a masked block.
    count = tl.load(visits)
    steps = tl.maximum(count * GROUP, 1)
    tl.assume(steps > 0)
    for step in range(steps):
        visit = tl.where(count > 0, tl.load(visits + 1 + step // GROUP), 1)
        rows = visit // 2 * OTHER + tl.arange(0, OTHER)
        head, asking = kv_head * GROUP + step % GROUP, rows < tokens
        queries = q + rows.to(tl.int64) * Q_STRIDE + head * DIM
        upstream = grad_out + (rows.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM
        log_sum = _read(log_sums + head.to(tl.int64) * tokens, rows, tokens)
        mean = _read(means + head.to(tl.int64) * tokens, rows, tokens)

        scores = to_scores(dots(k, live, queries, asking, DIM, DEPTH), scale, softcap)
        shares = exp(scores - log_sum[None, :])
        if visit % 2 == 1:
            seen = _seen(
                rows[None, :], at[:, None], positions, first_query, end_query, tokens, keys, window
            )
            shares = tl.where(seen, shares, 0.0)
        grad_v = product(narrow(shares, dtype), load_heads(upstream, asking, columns, DIM), grad_v)
        grad_shares = dots(k + KV_HEADS * DIM, live, upstream, asking, DIM, DEPTH)
        grad = shares * (grad_shares - mean[None, :]) * logit_slope(scores, scale, softcap)
        grad = narrow_gradient(grad, dtype)
        grad_k = product(grad, load_heads(queries, asking, columns, DIM), grad_k)

    target = grad_kv + (at.to(tl.int64) * (2 * KV_HEADS) + kv_head) * DIM
    store_heads(target, live, columns, narrow_gradient(grad_k, dtype), DIM)
    store_heads(target + KV_HEADS * DIM, live, columns, narrow_gradient(grad_v, dtype), DIM)


def _launch(
    kernel: KernelInterface,
    part: str,
    q: Tensor,
    kv: Tensor,
    forest: ForestLayout,
    shape: HeadLayout,
    *tensors: Tensor,
) -> None:
    tile = attention_tile(part, q.dtype, shape.head_dim)
    sight = forest.positions, forest.first_query, forest.end_query
    by_keys = kernel is attention_keys_backward_kernel
    heads = shape.kv_heads if by_keys else q.shape[1]
    visits = forest_visits(*sight, len(q), by_keys, tile.own, tile.other, shape.window)
    launch(
        kernel, (len(visits), heads, cdiv(shape.head_dim, tile.columns)), q.device,
        q, kv, *tensors, *sight, visits, visits.stride(0), len(q), len(kv),
        shape.window or None, float(shape.scale), float(shape.softcap) or None,
        KV_HEADS=shape.kv_heads, GROUP=shape.group, DIM=shape.head_dim, Q_STRIDE=q.stride(0),
        KV_STRIDE=kv.stride(0), OWN=tile.own, OTHER=tile.other, DEPTH=tile.depth,
        COLUMNS=tile.columns, num_warps=tile.warps, num_stages=tile.stages, maxnreg=255,
    )  # fmt: skip


def attention(
    q: Tensor,
    kv: Tensor,
    forest: ForestLayout,
    shape: HeadLayout,
    out: Tensor,
    log_sums: Tensor,
    tiles: TileSet = TILE_SETS["usual"],
) -> None:
    """`out` has q's shape. `log_sums`, float32 [heads, tokens], is each softmax's normaliser."""
    _launch(attention_kernel, tiles.forward, q, kv, forest, shape, out, log_sums)


def attention_options(dtype: torch.dtype, shape: HeadLayout) -> dict[str, dict[str, object]]:
    """The arguments of `attention` and its backward that are worth a trial, by name."""
    return {name: {"tiles": TILE_SETS[name]} for name in sets_to_try(dtype, shape.head_dim)}


def attention_backward(
    q: Tensor,
    kv: Tensor,
    forest: ForestLayout,
    shape: HeadLayout,
    out: Tensor,
    log_sums: Tensor,
    grad_out: Tensor,
    grad_q: Tensor,
    grad_kv: Tensor,
    tiles: TileSet = TILE_SETS["usual"],
) -> None:
    means = log_sums.new_empty(log_sums.shape)
    _launch(
        attention_queries_backward_kernel, tiles.queries, q, kv, forest, shape,
        out, log_sums, grad_out, means, grad_q,
    )  # fmt: skip
    _launch(
        attention_keys_backward_kernel, "keys backward", q, kv, forest, shape,
        log_sums, grad_out, means, grad_kv,
    )  # fmt: skip
