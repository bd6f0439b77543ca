"""The norms of q and k, the rotary embedding, and the write to the KV cache. Bound by memory.

Turns qkv [tokens, width], in any family's column order, into q [tokens, heads, head_dim] and
kv [tokens, all k | all v, head_dim]. A program takes a few heads of one token.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import KernelInterface

from fastppo_kernels.launch import cdiv, device_function, launch
from fastppo_kernels.layouts import HeadLayout, Norms
from fastppo_kernels.precision import narrow, narrow_gradient

ROTATE_ELEMENTS = 1024


class PagedCache(NamedTuple):
    """A layer's pages, and where the tokens lie in them: see `paged_attention`."""

    keys: Tensor
    values: Tensor
    tables: Tensor
    slots: Tensor
    positions: Tensor


@device_function
def _places(
    token, head,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, Q_STRIDE: tl.constexpr,
    K_START: tl.constexpr, V_START: tl.constexpr, KV_STRIDE: tl.constexpr,
):  # fmt: skip
    """Where the heads start in qkv, in q and in kv."""
    in_kv = head - KV_HEADS * GROUP
    column = tl.where(in_kv < KV_HEADS, K_START, V_START - KV_HEADS * KV_STRIDE) + in_kv * KV_STRIDE
    if GROUP > 0:
        column = tl.where(in_kv < 0, head // GROUP * Q_STRIDE + head % GROUP * DIM, column)
    return (
        token * (KV_HEADS * (GROUP + 2) * DIM) + column,
        (token * (KV_HEADS * GROUP) + head) * DIM,
        (token * (2 * KV_HEADS) + in_kv) * DIM,
    )


@device_function
def _turn(cos, sin, token, d, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr):
    """(each column's partner, its own factor, the partner's factor)."""
    HALF: tl.constexpr = ROTARY // 2
    if INTERLEAVED:
        partner, angle, first = d ^ 1, d // 2 % HALF, d % 2 == 0
    else:
        partner, angle, first = (d + HALF) % ROTARY, d % HALF, d < HALF
    across = tl.load(sin + token * HALF + angle)
    return partner, tl.load(cos + token * HALF + angle), tl.where(first, -across, across)


@device_function
def _norm_weight(q_weight, k_weight, is_query, d, DIM: tl.constexpr):
    return tl.where(is_query, tl.load(q_weight + d % DIM), tl.load(k_weight + d % DIM))


@device_function
def _mean(x, inside, DIM: tl.constexpr):
    return tl.sum(tl.where(inside, x, 0.0), 1)[:, None] / DIM


@triton.jit(do_not_specialize=["table_width"])
def rotate_kernel(
    cos, sin, q_weight, k_weight, eps, qkv, q, kv,
    keys, values, tables, slots, positions, table_width,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, Q_STRIDE: tl.constexpr,
    K_START: tl.constexpr, V_START: tl.constexpr, KV_STRIDE: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, PADDED: tl.constexpr,
    PAGE: tl.constexpr,
):  # fmt: skip
    FIRST_K: tl.constexpr = KV_HEADS * GROUP
    FIRST_V: tl.constexpr = FIRST_K + KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    inside = (head < FIRST_V + KV_HEADS) & (d < DIM)
    in_qkv, in_q, in_kv = _places(
        token, head, KV_HEADS, GROUP, DIM, Q_STRIDE, K_START, V_START, KV_STRIDE
    )

    x = tl.load(qkv + in_qkv + d, mask=inside).to(tl.float32)
    if q_weight is not None:
        factor = tl.rsqrt(_mean(x * x, inside, DIM) + eps)
        weight = _norm_weight(q_weight, k_weight, head < FIRST_K, d, DIM)
        x = tl.where(head < FIRST_V, x * factor * weight, x)
    if ROTARY > 0:
        partner, along, across = _turn(cos, sin, token, d, ROTARY, INTERLEAVED)
        turned = (head < FIRST_V) & (d < ROTARY)
        cross = tl.load(qkv + in_qkv + partner, mask=turned).to(tl.float32)
        if q_weight is not None:
            cross *= factor * _norm_weight(q_weight, k_weight, head < FIRST_K, partner, DIM)
        x = tl.where(turned, x * along + cross * across, x)
    y = narrow(x, qkv.dtype.element_ty)

    if FIRST_K > 0:
        tl.store(q + in_q + d, y, mask=inside & (head < FIRST_K))
    if kv is not None:
        tl.store(kv + in_kv + d, y, mask=inside & (head >= FIRST_K))
    if keys is not None:
        slot = tl.load(slots + token)
        if slot >= 0:
            position = tl.load(positions + token)
            page = tl.load(tables + slot * table_width + position // PAGE)
            kv_head = tl.where(head < FIRST_V, head - FIRST_K, head - FIRST_V)
            place = ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM + d
            tl.store(keys + place, y, mask=inside & (head >= FIRST_K) & (head < FIRST_V))
            tl.store(values + place, y, mask=inside & (head >= FIRST_V))


@device_function
def _either(in_q, in_kv, is_query, inside):
    of_q = tl.load(in_q, mask=inside & is_query)
    return tl.where(is_query, of_q, tl.load(in_kv, mask=inside & ~is_query)).to(tl.float32)


@triton.jit
def rotate_backward_kernel(
    cos, sin, q_weight, k_weight, eps, grad_qkv, grad_q, grad_kv, qkv,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, Q_STRIDE: tl.constexpr,
    K_START: tl.constexpr, V_START: tl.constexpr, KV_STRIDE: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    FIRST_K: tl.constexpr = KV_HEADS * GROUP
    FIRST_V: tl.constexpr = FIRST_K + KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    inside, is_query = (head < FIRST_V + KV_HEADS) & (d < DIM), head < FIRST_K
    in_qkv, in_q, in_kv = _places(
        token, head, KV_HEADS, GROUP, DIM, Q_STRIDE, K_START, V_START, KV_STRIDE
    )

    grad = _either(grad_q + in_q + d, grad_kv + in_kv + d, is_query, inside)
    if ROTARY > 0:
        partner, along, across = _turn(cos, sin, token, d, ROTARY, INTERLEAVED)
        turned = (head < FIRST_V) & (d < ROTARY)
        cross = _either(grad_q + in_q + partner, grad_kv + in_kv + partner, is_query, turned)
        grad = tl.where(turned, grad * along - cross * across, grad)
    if q_weight is not None:
        normed = (head < FIRST_V) & (d < DIM)
        x = tl.load(qkv + in_qkv + d, mask=normed).to(tl.float32)
        factor = tl.rsqrt(_mean(x * x, normed, DIM) + eps)
        unit, pull = x * factor, grad * _norm_weight(q_weight, k_weight, is_query, d, DIM)
        grad = tl.where(normed, (pull - unit * _mean(pull * unit, normed, DIM)) * factor, grad)
    tl.store(grad_qkv + in_qkv + d, narrow_gradient(grad, grad_qkv.dtype.element_ty), mask=inside)


def _launch(
    kernel: KernelInterface,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: HeadLayout,
    norms: Norms | None,
    qkv: Tensor,
    *more: object,
    **options: object,
) -> None:
    padded = triton.next_power_of_2(shape.head_dim)
    together = max(1, ROTATE_ELEMENTS // padded)
    launch(
        kernel, (len(qkv), cdiv(shape.kv_heads * (shape.group + 2), together)), qkv.device,
        cos, sin, *(norms or (None,) * 3), qkv, *more,
        KV_HEADS=shape.kv_heads, GROUP=shape.group, DIM=shape.head_dim, Q_STRIDE=shape.q_stride,
        K_START=shape.k_start, V_START=shape.v_start, KV_STRIDE=shape.kv_stride,
        ROTARY=0 if cos is None else shape.rotary_dim,
        INTERLEAVED=shape.interleaved, HEADS=together, PADDED=padded, **options,
    )  # fmt: skip


def rotate(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: HeadLayout,
    norms: Norms | None,
    q: Tensor,
    kv: Tensor,
) -> None:
    """A group of 0 is k and v alone."""
    _launch(rotate_kernel, cos, sin, shape, norms, qkv, q, kv, *(None,) * 6, PAGE=0)


def rotate_into_cache(
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: HeadLayout,
    norms: Norms | None,
    cache: tuple[Tensor, ...],
) -> Tensor:
    """Returns q. `cache` is as a `PagedCache`."""
    q = qkv.new_empty((len(qkv), shape.kv_heads * shape.group, shape.head_dim))
    keys, _, tables, _, _ = cache
    _launch(
        rotate_kernel, cos, sin, shape, norms, qkv, q, None, *cache, tables.stride(0),
        PAGE=keys.shape[2],
    )  # fmt: skip
    return q


def rotate_backward(
    qkv: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    shape: HeadLayout,
    norms: Norms | None,
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_qkv: Tensor,
) -> None:
    """Only the norms need `qkv`."""
    tensors = grad_qkv, grad_q, grad_kv, qkv
    # Left to choose, ptxas spills on sm_80 to stay at 48 registers.
    _launch(rotate_backward_kernel, cos, sin, shape, norms, *tensors, maxnreg=96)
