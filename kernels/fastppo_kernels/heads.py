"""What the attention kernels share: products of heads, and the online softmax over keys.

A head that is too wide for the registers is cut in two ways. Its dot products are summed DEPTH
columns at a time, and each COLUMNS of its result have a program of their own, on the grid's axis 2.
A block of heads is given as a pointer to each one's start, and whether it exists.
"""

import triton.language as tl

from fastppo_kernels.launch import device_function
from fastppo_kernels.precision import narrow, product
from fastppo_kernels.softmax import _tanh, exp


@device_function
def own_columns(DIM: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)
    if COLUMNS < DIM:
        columns += tl.program_id(2) * COLUMNS
    return columns


@device_function
def load_heads(starts, live, columns, DIM: tl.constexpr):
    inside = live[:, None] & (columns[None, :] < DIM)
    return tl.load(starts[:, None] + columns[None, :], mask=inside, other=0)


@device_function
def store_heads(starts, live, columns, x, DIM: tl.constexpr):
    inside = live[:, None] & (columns[None, :] < DIM)
    tl.store(starts[:, None] + columns[None, :], x, mask=inside)


@device_function
def dots(a, a_live, b, b_live, DIM: tl.constexpr, DEPTH: tl.constexpr):
    """Each head of a with each of b. The compiler lifts a load that a loop would repeat."""
    total = tl.zeros([a.shape[0], b.shape[0]], tl.float32)
    for first in range(0, DIM, DEPTH):
        columns = first + tl.arange(0, DEPTH)
        left, right = load_heads(a, a_live, columns, DIM), load_heads(b, b_live, columns, DIM)
        total = product(left, tl.trans(right), total)
    return total


@device_function
def to_scores(products, scale, softcap):
    scores = products * scale
    if softcap is not None:
        scores = softcap * _tanh(scores * (1 / softcap))
    return scores


@device_function
def absorb(scores, v, peak, weight, total):
    """Takes a block of keys into each query's running softmax. Scores of -inf change nothing."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, decay = exp(scores - higher[:, None]), exp(peak - higher)
    total = product(narrow(shares, v.dtype), v, total * decay[:, None])
    return higher, weight * decay + tl.sum(shares, 1), total
