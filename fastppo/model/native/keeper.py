"""Fills a `Kept` during one call of `generate`."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from fastppo.backends import CPU
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.blocks.head import Head
from fastppo.model.native.kept import NONE, ROOT, Kept, kept_for
from fastppo.model.native.recorder import Recorder
from fastppo.model.network import Request
from fastppo.ops.arguments import native_softmax
from fastppo.ops.head import ChunkedHead

_SLOPES_AT_ONCE = 64
"""Rows that share a read of the head."""


class Keeper:
    def __init__(self, kept: Kept, request: Request, seats: int, head: Head) -> None:
        self._kept = kept
        self.records = kept.records
        self._wanted = [seed in kept.seeds for seed in request.seeds]
        longest = max(map(len, request.prompts)) + max(request.limits)
        self._paths = np.full((seats, longest + 1), ROOT)
        """For each seat, the slot that each position follows."""
        self._adds = [False] * seats
        # A row that is not wanted may be the one that reads their start.
        prompts = dict.fromkeys(map(tuple, compress(request.prompts, self._wanted)))
        self._prompts = {x: np.array(kept.path(x, add=True)) for x in prompts}
        self._head = ChunkedHead(CPU.kernels, head.weight, head.bias, _SLOPES_AT_ONCE)
        self._softmax = native_softmax(kept.temperature, head.softcap)
        self._pulls = torch.empty(max(_SLOPES_AT_ONCE, seats), head.weight.shape[0])
        self._waiting: list[tuple[Tensor, Tensor]] = []
        """(slots, their drawn tokens) of the first rows of `_pulls`."""
        self._rows: slice | Tensor = slice(0)
        self._slots = torch.zeros(0, dtype=torch.int64)
        """Of the last tokens, those that are kept, and where."""

    @classmethod
    def wanted(
        cls,
        adapters: Sequence[Adapter | None],
        layers: Sequence[Recorder],
        request: Request,
        seats: int,
        head: Head,
    ) -> "Keeper | None":
        kept = kept_for(adapters[0]) if len(adapters) == 1 else None
        if (
            not kept
            or not kept.adapter.keeps_its_network
            or not all(x.has_backward for x in layers)
        ):
            return None
        rows = [row for row, seed in enumerate(request.seeds) if seed in kept.seeds]
        tokens = sum(len(request.prompts[row]) + request.limits[row] for row in rows)
        widths = layers[0].layer.qkv.weight.shape[1], head.weight.shape[1]
        room = rows and kept.prepare([x.record_bytes for x in layers], *widths, tokens)
        return cls(kept, request, seats, head) if room else None

    def seat(self, seat: int, row: int, tokens: Sequence[int]) -> None:
        self._adds[seat] = self._wanted[row]
        path = self._prompts.get(tuple(tokens))
        self._paths[seat, 1 : len(tokens) + 1] = (
            self._kept.path(tokens, self._wanted[row]) if path is None else path
        )

    def slots(self, tokens: Tensor, positions: Tensor, seats: Tensor) -> Tensor:
        """Where the layers must write the records of these tokens, which they take next."""
        paths, slots = self._paths, []
        for token, at, seat in zip(
            tokens.tolist(), positions.tolist(), seats.tolist(), strict=True
        ):
            slot = paths[seat, at + 1] = self._kept.child(
                int(paths[seat, at]), token, self._adds[seat]
            )
            if slot == NONE or self._kept.written[slot]:
                slots.append(NONE)
            else:
                self._kept.written[slot] = True
                slots.append(slot)
        rows = [row for row, slot in enumerate(slots) if slot != NONE]
        self._rows = (
            slice(None) if len(rows) == len(slots) else torch.tensor(rows, dtype=torch.int64)
        )
        every = torch.tensor(slots)
        self._slots = every[self._rows]
        return every

    def keep_streams(self, streams: Tensor) -> None:
        """Those tokens', after the last layer."""
        self._kept.streams.index_copy_(0, self._slots, streams[self._rows])

    def keep_draws(self, logits: Tensor, drawn: Tensor) -> None:
        """What follows those tokens. The slope is that of `linear_logprobs`, with its bits."""
        slots, drawn = self._slots, drawn[self._rows]
        if not (count := len(slots)):
            return
        inputs = logits[self._rows], drawn, None, *self._softmax
        logp, stats = torch.empty(count), torch.empty(count, 2)
        CPU.kernels.logprobs(*inputs, logp, None, stats)
        self._kept.logprobs[slots] = logp
        if (before := sum(len(x) for x, _ in self._waiting)) + count > len(self._pulls):
            self.flush()
            before = 0
        pulls = self._pulls[before : before + count]
        CPU.kernels.logprobs_backward(*inputs, None, stats, torch.ones(count), None, pulls)
        self._waiting.append((slots, drawn))

    def flush(self) -> None:
        if self._waiting:
            slots, drawn = map(torch.cat, zip(*self._waiting, strict=True))
            slopes = torch.empty(len(slots), self._kept.slopes.shape[1])
            self._head.back(self._pulls[: len(slots)], slopes)
            self._kept.slopes.index_copy_(0, slots, slopes)
            self._kept.drawn[slots] = drawn
            self._waiting = []
