"""The decode step, in the fastest form that the kernels allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from fastppo.backends import CPU, decoding
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.blocks.batch import Batch, Route, to_device
from fastppo.model.decoder import Decoder
from fastppo.model.native.keeper import Keeper
from fastppo.model.native.recorder import Recorder, can_record
from fastppo.model.network import Drawing, Drawn, Request
from fastppo.ops.multi_lora_linear import is_gpu
from fastppo.reference.paged_attention import Pages, Places


class Span(NamedTuple):
    """Neighbouring rows that use one adapter."""

    owner: int
    """The adapter's index."""
    begin: int
    end: int


def spans_of(owners: Iterable[int]) -> list[Span]:
    spans: list[Span] = []
    for owner, rows in groupby(owners):
        begin = spans[-1].end if spans else 0
        spans.append(Span(owner, begin, begin + len(list(rows))))
    return spans


def routes_of(adapters: Sequence[Adapter | None], spans: Sequence[Span]) -> list[Route]:
    return [Route(x, begin, end) for owner, begin, end in spans if (x := adapters[owner])]


class PlainStep:
    def __init__(
        self,
        decoder: Decoder,
        adapters: Sequence[Adapter | None],
        cache: Sequence[Pages],
        tables: Tensor,
    ) -> None:
        self.decoder = decoder
        self.adapters = adapters
        self.cache = cache
        self.tables = tables

    def batch(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, spans: list[Span]
    ) -> Batch[Places]:
        routes = routes_of(self.adapters, spans)
        return Batch(tokens, Places(self.tables, slots, positions), routes, None, routes)

    def __call__(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, spans: list[Span]
    ) -> Tensor:
        """The final hidden states, after a token for each row."""
        with decoding():
            return self._append(self.batch(tokens, positions, slots, spans), spans)

    def read(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        owners: Sequence[int],
        wanted: Sequence[int],
    ) -> Tensor:
        """A chunk of prompts: the final hidden states of its `wanted` rows."""
        spans = spans_of(owners)
        batch = replace(
            self.batch(tokens, positions, slots, spans),
            wanted=to_device(torch.tensor(wanted, dtype=torch.int64), tokens.device),
            wanted_routes=routes_of(self.adapters, spans_of(owners[row] for row in wanted)),
        )
        return self._append(batch, spans)

    def _append(self, batch: Batch[Places], spans: list[Span]) -> Tensor:
        return self.decoder.append(batch, self.cache)

    def seat(self, slot: int, row: int, tokens: Sequence[int]) -> None:
        """That row of the request, with these tokens so far, has taken the slot."""

    def draw(self, hidden: Tensor, drawing: Drawing, numbers: Tensor) -> Drawn:
        """From the last step's result."""
        return drawing(hidden, numbers)

    def finish(self) -> None:
        """After the last step."""


class FusedStep(PlainStep):
    """The layers in one call to the CPU kernels. It keeps what a trainer has asked for."""

    def __init__(
        self,
        decoder: Decoder,
        adapters: Sequence[Adapter | None],
        cache: Sequence[Pages],
        tables: Tensor,
        request: Request,
    ) -> None:
        super().__init__(decoder, adapters, cache, tables)
        self._kernels = decoder.kernels()
        self._recorded = [Recorder(layer, adapters) for layer in decoder.layers]
        self._keeper = Keeper.wanted(adapters, self._recorded, request, len(tables), decoder.head)
        self._programs = [x.program for x in self._recorded]
        for index, (layer, pages) in enumerate(zip(decoder.layers, cache, strict=True)):
            records = self._keeper.records[index] if self._keeper else None
            self._programs[index].use_cache(pages.keys, pages.values, layer.rotary, records)

    def _append(self, batch: Batch[Places], spans: list[Span]) -> Tensor:
        x = self.decoder.embed(self._kernels, batch)
        _, slots, positions = batch.where
        kept = self._keeper.slots(batch.tokens, positions, slots) if self._keeper else None
        angles = self.decoder.angles(positions)
        CPU.kernels.decode_layers(self._programs, x, *batch.where, angles, spans, kept)
        if self._keeper:
            self._keeper.keep_streams(x)
        x = x if batch.wanted is None else x[batch.wanted]
        return self.decoder.finish(self._kernels, x, batch)

    def seat(self, slot: int, row: int, tokens: Sequence[int]) -> None:
        if self._keeper:
            self._keeper.seat(slot, row, tokens)

    def draw(self, hidden: Tensor, drawing: Drawing, numbers: Tensor) -> Drawn:
        logits = self.decoder.logits(hidden)
        drawn = drawing(hidden, numbers, logits)
        if self._keeper:
            self._keeper.keep_draws(logits, drawn.tokens)
        return drawn

    def finish(self) -> None:
        if self._keeper:
            self._keeper.flush()


def takes_graphs(decoder: Decoder) -> bool:
    """Whether a step runs on one card, and never waits for it."""
    kernels = decoder.kernels()
    waits = bool(decoder.mixture_weights) and kernels.grouped_linear is None
    one_card = decoder.device.type != "cpu" and not decoder.spread
    return one_card and is_gpu(kernels.attention) and not waits


def decode_step(
    decoder: Decoder,
    adapters: Sequence[Adapter | None],
    cache: Sequence[Pages],
    tables: Tensor,
    request: Request,
) -> PlainStep:
    kernels = decoder.kernels()
    if all(can_record(kernels, layer, adapters) for layer in decoder.layers):
        return FusedStep(decoder, adapters, cache, tables, request)
    return PlainStep(decoder, adapters, cache, tables)
