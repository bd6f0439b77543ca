"""Triton's kernels with one order for every sum, so that decoding has a training pass's bits.

Each product takes one tile in every phase. A pass attends with the decode step's own kernel, on
pages that are gathered from its forest.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastppo.backends.native import KernelSet, NativeWeight, Variant
from fastppo.backends.triton import TRITON
from fastppo.reference.attention import AttentionShape, Forest
from fastppo.reference.paged_attention import PAGE

_ATTENTION_TILE = "short prefill"
_LAYOUTS = WeakIdKeyDictionary()
"""By a forest's `parents`, so that all layers of a pass share one."""


class ForestPages(NamedTuple):
    """A forest as a cache would hold it. Each unbranched run of keys is a sequence with a slot."""

    sources: Tensor
    """[pages, PAGE]: the key at each place."""
    tables: Tensor
    slots: Tensor
    """[keys]"""


def _lay_out(forest: Forest) -> ForestPages:
    """The host waits here, once for a pass."""
    parents, positions = torch.stack([forest.parents, forest.positions]).cpu().numpy()
    begins_a_run = (parents < 0) | (parents != np.arange(len(parents)) - 1)
    slots = begins_a_run.cumsum() - 1
    starts = np.flatnonzero(begins_a_run)
    tables = np.zeros((len(starts), positions.max() // PAGE + 1), np.int64)
    pages: list[np.ndarray] = []
    for slot, (start, end) in enumerate(zip(starts, [*starts[1:], len(parents)], strict=True)):
        full, rest = divmod(positions[start], PAGE)
        keys = np.arange(start, end)
        if parents[start] >= 0:  # it shares its parent's full pages, and copies the one begun
            above = tables[slots[parents[start]]]
            tables[slot, :full] = above[:full]
            keys = np.concatenate([pages[above[full]][:rest], keys]) if rest else keys
        own = np.pad(keys, (0, -len(keys) % PAGE), "edge").reshape(-1, PAGE)
        tables[slot, full : full + len(own)] = len(pages) + np.arange(len(own))
        pages += list(own)
    arrays = np.stack(pages), tables, slots
    return ForestPages._make(torch.from_numpy(x).to(forest.parents.device) for x in arrays)


class InvariantKernels(Variant):
    flash = False

    def linear(self, x: Tensor, weight: NativeWeight, transposed: bool, *rest: Any) -> None:
        if transposed:  # backward has no counterpart in decoding
            return self._kernels.linear(x, weight, transposed, *rest)
        tile = self._kernels.invariant_tile(x.dtype, weight.dtype)
        return self._kernels.linear(
            x, weight, transposed, *rest, tile=tile, few_rows=False, splits=1
        )

    def grouped_linear(self, x: Tensor, stack: NativeWeight, *rest: Any) -> None:
        tile = self._kernels.invariant_tile(x.dtype, stack.dtype)
        self._kernels.grouped_linear(x, stack, *rest, tile=tile)

    def paged_attention(self, *args: Any) -> None:
        self._kernels.paged_attention(*args, tile=_ATTENTION_TILE)

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        forest: Forest,
        shape: AttentionShape,
        out: Tensor,
        log_sums: Tensor,
    ) -> None:
        if forest.parents not in _LAYOUTS:
            _LAYOUTS[forest.parents] = _lay_out(forest)
        sources, tables, slots = _LAYOUTS[forest.parents]
        keys, values = (x[sources].transpose(1, 2).contiguous() for x in kv.chunk(2, 1))
        # Copies, which begin on a 16-byte boundary as a decode step's do: else Triton would
        # compile another kernel.
        places = (x[len(kv) - len(q) :].clone() for x in (slots, forest.positions))
        cache = self._kernels.PagedCache(keys, values, tables, *places)
        self._kernels.attend_to_pages(q, cache, shape, out[None], log_sums[None], _ATTENTION_TILE)

    def logprobs(self, *args: Any) -> None:
        self._kernels.logprobs(*args, fuse=False)

    def sample(
        self,
        logits: Tensor,
        uniform: Tensor,
        banned: Tensor | None,
        vocab_size: int,
        temperature: float,
        softcap: float,
        *rest: Any,
    ) -> None:
        """The sampler adds a row up in its own order, so the log-prob is taken again."""
        self._kernels.sample(logits, uniform, banned, vocab_size, temperature, softcap, *rest)
        tokens, logp = rest[-2:]
        stats = logp.new_empty((*logp.shape, 2))
        self.logprobs(logits, tokens, None, temperature, softcap, logp, None, stats)


class InvariantBackend:
    name = "invariant"
    device_type = ""
    reason = "only by name: Triton in one fixed order, so that decoding has training's bits"

    @functools.cached_property
    def kernels(self) -> KernelSet:
        return InvariantKernels(TRITON.kernels)

    def obstacle(self, op: str, device: torch.device) -> str | None:
        return TRITON.obstacle(op, device)


INVARIANT = InvariantBackend()
