"""Random work of one layer's shape, and a sample of its result in float64 to compare with."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastppo.backends import candidates as asked
from fastppo.backends.candidates import LinearShape, Question
from fastppo.backends.native import KernelSet, NativeWeight
from fastppo.backends.phase import decoding
from fastppo.check.runner import HALF_ROUNDING, TOLERANCE, relative_error
from fastppo.ops import gpu_attention
from fastppo.ops.forest import grow
from fastppo.ops.head import gpu_chunk_rows
from fastppo.ops.multi_lora_linear import describe_update
from fastppo.ops.paged_attention import new_pages, paged_attention
from fastppo.reference import attention as reference
from fastppo.reference.multi_lora_linear import LowRank
from fastppo.reference.paged_attention import PAGE, Places


class TrialSizes(NamedTuple):
    tokens: int
    """In a pass."""
    most_rows: int
    """In a decode step."""
    context: int
    """Of a row. Its first third is a prompt, which a group shares."""
    group: int


ON_A_CARD = TrialSizes(tokens=8192, most_rows=256, context=1536, group=8)
ELSEWHERE = TrialSizes(tokens=6, most_rows=2, context=35, group=2)
_RANK = 16


class Work(NamedTuple):
    run: Callable[[], object]
    error: Callable[[], float]
    """Runs it once, and gives its distance from float64 as a share of what is allowed."""


class _Random:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.sizes = ON_A_CARD if device.type == "cuda" else ELSEWHERE
        self.generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device=self.device)
        if dtype.is_floating_point:
            return x.normal_(generator=self.generator)
        return x.random_(-127, 128, generator=self.generator)

    def sample(self, size: int, count: int) -> Tensor:
        """Indices from the first to the last."""
        return torch.linspace(0, size - 1, min(size, count)).round().long().to(self.device)


def _limit(*dtypes: torch.dtype) -> float:
    """Sums here are far longer than the table's, so float32 has more room than there."""
    return max(1e-4, *(HALF_ROUNDING * TOLERANCE[dtype] for dtype in dtypes))


def linear(question: Question, kernels: KernelSet, device: torch.device) -> Work:
    shape: LinearShape = question.shape
    random, backward = _Random(device), question.phase == asked.BACKWARD
    columns, depth = (shape.width, shape.out) if backward else (shape.out, shape.width)
    sizes = random.sizes
    rows = min(question.rows, sizes.most_rows) or sizes.tokens
    if shape.head:
        rows = min(rows, gpu_chunk_rows(shape.out, device))
    data = random(shape.out, shape.width, dtype=shape.weight)
    scales = None if data.is_floating_point() else (1 + random(shape.out).abs()) / 127
    weight = NativeWeight(data, scales, shape.out, shape.width)
    x = random(rows, depth, dtype=shape.x)
    residual = None if shape.head or shape.y == shape.x else random(rows, columns, dtype=shape.y)
    y = x.new_full((rows, columns), torch.nan, dtype=shape.y)
    update = LowRank(0, rows, 0, random(_RANK, depth), random(_RANK, columns), _RANK**-0.5)
    loras = [] if shape.head else [describe_update(update, None)]

    def run() -> None:
        kernels.linear(x, weight, backward, False, None, residual, loras, y)

    def error() -> float:
        run()
        m, n = random.sample(rows, 48), random.sample(columns, 96)
        part = (data[:, n] if backward else data[n]).double()
        if scales is not None:
            part *= (scales if backward else scales[n])[:, None]
        inputs = x[m].double()
        expected = inputs @ (part if backward else part.T)
        if loras:
            expected += inputs @ update.down.double().T @ update.up[:, n].double() * update.scale
        if residual is not None:
            expected += residual[m][:, n]
        gap = relative_error(y[m][:, n], expected.cpu()) if y.isfinite().all() else torch.inf
        return gap / _limit(shape.x, shape.y)

    return Work(run, error)


def attention(question: Question, kernels: KernelSet, device: torch.device) -> Work:
    """Checked on shorter rows than it is timed on, since float64 keeps every score."""
    sizes = _Random(device).sizes
    length = min(sizes.context, sizes.tokens)
    timed, checked = (_attention(question, kernels, device, x) for x in (length, length // 3 + 3))
    return Work(timed.run, checked.error)


def _attention(question: Question, kernels: KernelSet, device: torch.device, length: int) -> Work:
    """Forward and backward, on four rows. In a forest they are replies to one prompt."""
    shape, dtype = question.shape
    random = _Random(device)
    sequences = [np.full(length, index) for index in range(4)]
    for sequence in sequences if question.phase == asked.FOREST else ():
        sequence[: length // 3 + 1] = -1
    forest = grow(sequences).forest.to(device)
    tokens, queries = len(forest.positions), shape.kv_heads * shape.group
    heads = random(tokens, queries + 2 * shape.kv_heads, shape.head_dim, dtype=dtype)
    upstream = random(tokens, queries, shape.head_dim, dtype=dtype)
    shape = shape._replace(scale=shape.head_dim**-0.5)

    def run() -> tuple[Tensor, Tensor]:
        leaf = heads.detach().requires_grad_()
        q, kv = leaf.split([queries, 2 * shape.kv_heads], 1)
        out = gpu_attention.attend(kernels, q, kv, forest, shape)
        return out.detach(), torch.autograd.grad(out, leaf, upstream)[0]

    def error() -> float:
        out, grad = run()
        # The last key head and its queries.
        own = [*range(queries - shape.group, queries), queries + shape.kv_heads - 1, -1]
        leaf = heads[:, own].double().requires_grad_()
        rows = torch.arange(tokens, device=device)[:, None]
        seen = (forest.first_query <= rows) & (rows < forest.end_query)
        seen &= forest.positions[:, None] - forest.positions < (shape.window or tokens)
        exact = reference.attend(leaf[:, None, :-2], leaf[:, -2:-1], leaf[:, -1:], seen, shape)
        (slope,) = torch.autograd.grad(exact, leaf, upstream[:, own[:-2]].flatten(1).double())
        pairs = (out[:, own[:-2]].flatten(1), exact.detach()), (grad[:, own], slope)
        return max(relative_error(x, y.cpu()) for x, y in pairs) / _limit(dtype)

    return Work(run, error)


def paged(question: Question, kernels: KernelSet, device: torch.device) -> Work:
    """A token for each of many sequences, whose groups share their prompts, or a chunk of one."""
    shape, dtype = question.shape
    shape = shape._replace(scale=shape.head_dim**-0.5)
    random, is_step = _Random(device), question.phase == asked.DECODING
    sizes = random.sizes
    tokens = min(question.rows, sizes.most_rows) if is_step else min(sizes.tokens, sizes.context)
    width = -(-sizes.context // PAGE)
    order = torch.arange(tokens, device=device)
    slots = order if is_step else torch.zeros_like(order)
    tables = torch.arange((tokens if is_step else 1) * width, device=device).flip(0).view(-1, width)
    leaders = order[: len(tables)] // sizes.group * sizes.group
    tables[:, : width // 3] = tables[leaders, : width // 3]
    places = Places(tables, slots, sizes.context - tokens + order)
    pages = new_pages(kernels, shape, tables.numel(), dtype, device)
    for stored in pages:
        stored.normal_(generator=random.generator)
    qkv = random(tokens, shape.kv_heads * (shape.group + 2) * shape.head_dim, dtype=dtype)

    def run() -> Tensor:
        with decoding() if is_step else contextlib.nullcontext():
            return paged_attention(kernels, qkv, places, None, shape, pages)

    def error() -> float:
        out, gaps = run(), []
        q, *new = reference.split_heads(qkv.double(), shape)
        for row in random.sample(tokens, 4).tolist():
            table, at = tables[int(slots[row])], int(places.positions[row])
            k, v = (x[table].transpose(1, 2).flatten(0, 1).double() for x in pages)
            k[at], v[at] = (x[row, :, 0] for x in new)
            age = at - torch.arange(len(k), device=device)[None]
            seen = (age >= 0) & (age < (shape.window or len(k)))
            exact = reference.attend(q[row, None], k, v, seen, shape)
            gaps.append(relative_error(out[row, None], exact.cpu()))
        return max(gaps) / _limit(dtype)

    return Work(run, error)


WORK = {"multi_lora_linear": linear, "attention": attention, "paged_attention": paged}
