"""Attention over the KV cache, for a chunk of prompts or a decode step, which memory bounds.

Keys and values are [pages, kv_heads, PAGE, head_dim], and `tables[slot]` lists a sequence's pages.
A token whose slot is -1 is padding: it writes nothing, reads nothing, and gets zeros.

A program takes the queries of neighbouring tokens for one key head. It walks the pages of one of
them, the leader, and every query that needs the same page next takes it from that read. Then a
query with pages left leads. So a chunk of a prompt is one walk, and a group of replies is one walk
over their prompt and a short one each. Every query meets its own pages once, in order.

A few rows with a long context would leave most of a card idle. With SPLITS, each of that many
programs takes every SPLITS-th page, and a second kernel joins their softmaxes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastppo_kernels.attention_tiles import attention_tile, prefill_tiles
from fastppo_kernels.heads import absorb, dots, load_heads, own_columns, store_heads, to_scores
from fastppo_kernels.launch import cdiv, launch
from fastppo_kernels.layouts import HeadLayout, Norms
from fastppo_kernels.precision import narrow
from fastppo_kernels.rotary import PagedCache, rotate_into_cache
from fastppo_kernels.softmax import LOWEST, exp

MANY_QUERIES = 16384
"""From this many, over all heads, the larger tile still leaves work for the whole card."""
SPLITS_TO_TRY = 16, 4
_NEVER = tl.constexpr(2**30)


@triton.jit(do_not_specialize=["table_width", "tokens"])
def paged_attention_kernel(
    q, keys, values, tables, slots, positions, out, log_sums, table_width, tokens,
    window, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    Q_STRIDE: tl.constexpr, SPLITS: tl.constexpr, OWN: tl.constexpr, DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """`out` is [SPLITS, tokens, heads, DIM], and `log_sums` [SPLITS, heads, tokens]."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    rows = tl.program_id(0) * OWN + tl.arange(0, OWN)
    kv_head, split = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    token, head = (rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    live, columns = token < tokens, own_columns(DIM, COLUMNS)
    queries = q + token * Q_STRIDE + head * DIM
    slot = tl.load(slots + token, mask=live, other=-1).to(tl.int32)
    position = tl.where(slot < 0, -1, tl.load(positions + token, mask=live).to(tl.int32))
    oldest = tl.zeros([OWN], tl.int32) if window is None else tl.maximum(position - window + 1, 0)
    table = tables + tl.maximum(slot, 0).to(tl.int64) * table_width

    peak, weight = tl.full([OWN], LOWEST, tl.float32), tl.zeros([OWN], tl.float32)
    total = tl.zeros([OWN, COLUMNS], tl.float32)
    upcoming = oldest // PAGE  # the index in its table
    upcoming += (split + SPLITS - upcoming % SPLITS) % SPLITS
    upcoming = tl.where(upcoming * PAGE > position, _NEVER, upcoming)
    start = tl.min(upcoming, 0)
    while start < _NEVER:
        # Of those furthest behind, the one with the furthest to go leads.
        reach = tl.max(tl.where(upcoming == start, position, -1), 0)
        leader = tl.max(tl.where((upcoming == start) & (position == reach), slot, -1), 0)
        for index in range(start, reach // PAGE + 1, SPLITS):
            page = tl.load(tables + leader.to(tl.int64) * table_width + index)
            joins = (upcoming == index) & (tl.load(table + index) == page)
            # Past the leader's position a page may never have been written, so it is not read.
            joins &= tl.minimum(position, index * PAGE + PAGE - 1) <= reach
            at = index * PAGE + tl.arange(0, PAGE)
            stored = ((page * KV_HEADS + kv_head) * PAGE + tl.arange(0, PAGE)) * DIM
            products = dots(queries, live, keys + stored, at <= reach, DIM, DEPTH)
            seen = at[None, :] <= tl.where(joins, position, -1)[:, None]
            if window is not None:
                seen &= at[None, :] >= oldest[:, None]
            v = load_heads(values + stored, at <= reach, columns, DIM)
            scores = tl.where(seen, to_scores(products, scale, softcap), float("-inf"))
            peak, weight, total = absorb(scores, v, peak, weight, total)
            following = tl.where(index + SPLITS <= position // PAGE, index + SPLITS, _NEVER)
            upcoming = tl.where(joins, following, upcoming)
        start = tl.min(upcoming, 0)

    result = tl.where(weight[:, None] == 0, 0.0, total / weight[:, None])
    place = ((split * tokens + token) * HEADS + head) * DIM
    store_heads(out + place, live, columns, narrow(result, out.dtype.element_ty), DIM)
    if tl.program_id(2) == 0:
        log_sum = tl.where(weight == 0, LOWEST, peak + tl.log(weight))
        tl.store(
            log_sums + (split * HEADS + head).to(tl.int64) * tokens + token, log_sum, mask=live
        )


@triton.jit(do_not_specialize=["tokens"])
def join_splits_kernel(
    parts, log_sums, out, tokens,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, columns = tl.arange(0, SPLITS).to(tl.int64), tl.arange(0, PADDED)
    logs = tl.load(log_sums + (split * HEADS + head) * tokens + token)
    shares = exp(logs - tl.max(logs, 0))
    part = load_heads(
        parts + ((split * tokens + token) * HEADS + head) * DIM, split >= 0, columns, DIM
    )
    result = tl.sum(part * shares[:, None], 0) / tl.sum(shares, 0)
    only = tl.arange(0, 1)
    target = out + (token * HEADS + head) * DIM + only
    store_heads(target, only == 0, columns, narrow(result, out.dtype.element_ty)[None, :], DIM)


def attend_to_pages(
    q: Tensor, cache: PagedCache, shape: HeadLayout, out: Tensor, log_sums: Tensor, tile: str
) -> None:
    """q [tokens, heads, head_dim] is rotated, and its tokens are in the cache.

    `out` and `log_sums` have a first dimension for the splits.
    """
    tokens, splits = len(q), len(out)
    own = attention_tile(tile, q.dtype, shape.head_dim)
    blocks, columns = cdiv(tokens * shape.group, own.own), cdiv(shape.head_dim, own.columns)
    launch(
        paged_attention_kernel, (blocks, shape.kv_heads * splits, columns), q.device,
        q, *cache, out, log_sums, cache.tables.stride(0), tokens,
        shape.window or None, float(shape.scale), float(shape.softcap) or None,
        KV_HEADS=shape.kv_heads, GROUP=shape.group, DIM=shape.head_dim, PAGE=cache.keys.shape[2],
        Q_STRIDE=q.stride(0), SPLITS=splits, OWN=own.own, DEPTH=own.depth, COLUMNS=own.columns,
        num_warps=own.warps, num_stages=own.stages, maxnreg=255,
    )  # fmt: skip


def join_splits(parts: Tensor, log_sums: Tensor, out: Tensor) -> None:
    splits, heads, tokens = log_sums.shape
    dim = out.shape[1] // heads
    launch(
        join_splits_kernel, (tokens, heads), out.device, parts, log_sums, out, tokens,
        HEADS=heads, DIM=dim, SPLITS=splits, PADDED=triton.next_power_of_2(dim),
    )  # fmt: skip


def paged_attention(
    qkv: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: HeadLayout,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    norms: Norms | None = None,
    tile: str | None = None,
    splits: int = 1,
) -> None:
    cache = PagedCache(keys, values, tables, slots, positions)
    q = rotate_into_cache(qkv, cos, sin, shape, norms, cache)
    tokens, count, _ = q.shape
    tile = tile or (prefill_tiles()[0] if tokens * count >= MANY_QUERIES else "decoding")
    log_sums = qkv.new_empty((splits, count, tokens), dtype=torch.float32)
    parts = out[None] if splits == 1 else log_sums.new_empty((splits, *out.shape))
    attend_to_pages(q, cache, shape, parts, log_sums, tile)
    if splits > 1:
        join_splits(parts, log_sums, out)


def paged_attention_options(decoding: bool) -> dict[str, dict[str, object]]:
    """The arguments of `paged_attention` that are worth a trial, by name.

    Splitting leads: it costs a short context little, and saves a long one much.
    """
    if not decoding:
        return {name: {"tile": name} for name in prefill_tiles()}
    return {f"{n} splits": {"tile": "decoding", "splits": n} for n in SPLITS_TO_TRY}
