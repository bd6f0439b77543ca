"""The fused decoder's part in generation: rows on pages, which equal prefixes share."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastppo.backends import decoding
from fastppo.backends.chosen import ChosenKernels
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.blocks.batch import to_device
from fastppo.model.decoder import Decoder
from fastppo.model.generate import cache
from fastppo.model.generate.graphs import Regions
from fastppo.model.generate.pool import PagePool, pages_for
from fastppo.model.generate.steps import decode_step, spans_of, takes_graphs
from fastppo.model.generate.storage import Capacity, Storage, borrow, give_back, idle_pages
from fastppo.model.network import Decoding, Drawing, Drawn, Request
from fastppo.ops.multi_lora_linear import is_gpu
from fastppo.reference.paged_attention import PAGE

_CHUNK_TOKENS, GPU_CHUNK_TOKENS = 512, 8192
"""Prompts are read this many tokens at a time, which bounds the activations."""


@dataclass
class _Seat:
    """A row in flight."""

    slot: int
    pages: list[int]
    length: int
    owner: int


def _weights_key(decoder: Decoder, adapter: Adapter | None) -> str:
    """What a graph has fixed. Training changes an adapter in place, which a graph follows.

    It is a string, which remembers its hash.
    """
    tensors, pairs = (adapter.tensors(), adapter.pairs) if adapter else ({}, {})
    places = [(name, x.data_ptr(), x.shape) for name, x in tensors.items()]
    scales = [pair.scale for pair in pairs.values()]
    kernels = decoder.kernels().attention
    changes = kernels.choices.changes if isinstance(kernels, ChosenKernels) else 0
    return repr((places, scales, changes))


class PagedDecoding(Decoding):
    def __init__(
        self, decoder: Decoder, adapters: Sequence[Adapter | None], request: Request
    ) -> None:
        self._decoder = decoder
        self._adapters = adapters
        self._owner = request.owner
        wanted = cache.pages_wanted(request)
        allowed = cache.pages_allowed(request, decoder.layers, decoder.dtype, idle_pages(decoder))
        size = min(wanted, allowed)
        self._scarce = size < wanted
        self._pool = PagePool(size)
        self._chunk = GPU_CHUNK_TOKENS if is_gpu(decoder.kernels().attention) else _CHUNK_TOKENS

        slots = min(request.most_rows, len(request.prompts))
        needed = Capacity(size, slots, cache.longest_row(request))
        self._graphs = None
        self._most_rows = slots
        if takes_graphs(decoder):
            storage = borrow(decoder, needed, allowed)
            weakref.finalize(self, give_back, decoder, storage)
            self._graphs = storage.graphs
            self._weights_key = tuple(_weights_key(decoder, x) for x in adapters)
        else:
            storage = Storage.of(decoder, needed)
        self.cache = storage.cache
        self._tables = storage.tables
        self._host_tables = np.zeros(self._tables.shape, np.int64)
        self._seats: dict[int, _Seat] = {}
        self._free_slots = list(reversed(range(slots)))
        self._step = decode_step(decoder, adapters, self.cache, self._tables, request)

    def start(self, waiting: Mapping[int, list[int]]) -> Tensor:
        new: list[tuple[int, ...]] = []  # (token, slot, position, owner) of all that must be read
        firsts: dict[tuple[int, ...], tuple[_Seat, int]] = {}  # with its place in `ends`
        ends: list[int] = []  # of the distinct rows, in `new`
        sources = []
        forks = []
        for row, tokens in waiting.items():
            owner = self._owner(row)
            twin = firsts.get(key := (owner, *tokens))
            if twin:
                known = twin[0].pages[: len(tokens) // PAGE]
            else:  # the last token is always read, for its hidden state
                known = self._pool.find(tokens[:-1], owner)
            if not (seat := self._seat(row, len(tokens), known)):
                break
            self._step.seat(seat.slot, row, tokens)
            if not twin:
                unread = range(len(known) * PAGE, len(tokens))
                new += [(tokens[i], seat.slot, i, owner) for i in unread]
                self._pool.remember(tokens, seat.pages, owner)
                firsts[key] = seat, len(ends)
                ends.append(len(new) - 1)
            elif len(tokens) % PAGE:
                forks.append((twin[0].pages[-1], seat.pages[-1]))
            sources.append(firsts[key][1])
        if not sources:
            return torch.zeros(0, device=self._decoder.device)
        self._publish()
        hidden = self._prefill(np.array(new), np.array(ends))
        self._copy_pages(forks)
        return hidden[self._upload(np.array(sources))]

    def make_room(self, rows: Sequence[int]) -> bool:
        seats = (self._seats[row] for row in rows)
        full = [seat for seat in seats if seat.length == len(seat.pages) * PAGE]
        if len(full) > self._pool.available:
            return False
        for seat in full:
            seat.pages.append(self._pool.take())
            self._host_tables[seat.slot, len(seat.pages) - 1] = seat.pages[-1]
        if full:
            self._publish()
        return True

    def step(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        return self._step(tokens, *self._advance(rows), spans_of(map(self._owner, rows)))

    def step_and_draw(
        self, rows: Sequence[int], tokens: Tensor, drawing: Drawing, numbers: Tensor
    ) -> Drawn:
        def both(
            regions: Regions, tokens: Tensor, positions: Tensor, slots: Tensor, numbers: Tensor
        ) -> Drawn:
            spans = spans_of(owner for owner, size in enumerate(regions) for _ in range(size))
            return drawing(self._step(tokens, positions, slots, spans), numbers)

        with decoding(self._most_rows):
            if self._graphs is None or not self._graphs.captures:
                return self._step.draw(self.step(rows, tokens), drawing, numbers)
            key, owners = (self._weights_key, drawing.key), list(map(self._owner, rows))
            inputs = tokens, *self._advance(rows), numbers
            return self._graphs.run(key, both, owners, len(self._adapters), *inputs)

    def _advance(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """(positions, slots) of these rows' next tokens."""
        seats = [self._seats[row] for row in rows]
        places = np.array([[seat.slot for seat in seats], [seat.length for seat in seats]])
        for seat in seats:
            seat.length += 1
        slots, positions = self._upload(places)
        return positions, slots

    def remember(self, row: int, tokens: Sequence[int]) -> None:
        seat = self._seats[row]
        self._pool.remember(tokens[: seat.length], seat.pages, seat.owner)

    def release(self, row: int) -> None:
        seat = self._seats.pop(row)
        self._pool.drop(seat.pages)
        self._free_slots.append(seat.slot)

    def finish(self) -> None:
        self._step.finish()

    def _seat(self, row: int, length: int, known: list[int]) -> _Seat | None:
        self._pool.hold(known)
        missing = pages_for(length) - len(known)
        # A row that took the others' next pages would only be sent back.
        spare = len(self._seats) + 1 if self._scarce and self._seats else 0
        if missing + spare > self._pool.available:
            self._pool.drop(known)
            return None
        pages = known + [self._pool.take() for _ in range(missing)]
        seat = self._seats[row] = _Seat(self._free_slots.pop(), pages, length, self._owner(row))
        self._host_tables[seat.slot, : len(pages)] = pages
        return seat

    def _prefill(self, new: np.ndarray, ends: np.ndarray) -> Tensor:
        """The hidden states at the rows `ends` of `new`."""
        parts = []
        for begin in range(0, len(new), self._chunk):
            chunk = new[begin : begin + self._chunk].T
            tokens, slots, positions = self._upload(chunk[:3].copy())
            wanted = ends[(begin <= ends) & (ends < begin + self._chunk)] - begin
            parts.append(
                self._step.read(tokens, positions, slots, chunk[3].tolist(), wanted.tolist())
            )
        return torch.cat(parts)

    def _copy_pages(self, pairs: list[tuple[int, int]]) -> None:
        """Equal prompts share their full pages, but each reply goes on in its own last one."""
        if not pairs:
            return
        indices = self._upload(np.array(pairs).T.copy())
        for layer in self.cache:
            sources, targets = indices.to(layer.keys.device)
            for stored in layer:
                stored.index_copy_(0, targets, stored.index_select(0, sources))

    def _publish(self) -> None:
        """In place, since a CUDA graph has the tables' address."""
        self._tables.copy_(self._upload(self._host_tables))

    def _upload(self, x: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(x), self._decoder.device)


class PagedDecoder(Decoder):
    """The fused decoder as a whole `Network`: it generates over a paged cache."""

    decodes_jointly = True

    def decoding(self, adapter: Adapter | None, request: Request) -> Decoding:
        return self.joint_decoding([adapter], request)

    def joint_decoding(self, adapters: Sequence[Adapter | None], request: Request) -> Decoding:
        return PagedDecoding(self, adapters, request)
