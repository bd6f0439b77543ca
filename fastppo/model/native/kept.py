"""What generation has computed that the first update would compute again, bit for bit.

Tokens form a tree, as in a forest, and each has a slot: its record in every layer, the stream that
left the last one, and the log-prob of the token drawn after it, with that log-prob's slope. A pass
computes whichever of its tokens it does not find, so nothing here can change a result.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fastppo.backends import CPU
from fastppo.memory import Arena, release_freed_memory
from fastppo.model.adapters.adapter import Adapter

NONE, ROOT = -1, -2
"""A token that has no slot, and the parent of a sequence's first token."""

_LINE = 64
"""Records start on a cache line."""
_IN_USE: dict[Adapter | None, "Kept"] = {}


def kept_for(adapter: Adapter | None) -> "Kept | None":
    """Only within its `filling`, or its `serving` if it holds anything."""
    kept = _IN_USE.get(adapter)
    return kept if kept and (kept.seeds or kept.holds_any) else None


def _edge(parent: int, token: int) -> int:
    """A number, as a tuple for each token would keep the garbage collector busy."""
    return parent << 32 | token


class Kept:
    def __init__(self, adapter: Adapter, temperature: float) -> None:
        self.adapter = adapter
        self.temperature = temperature
        self.seeds: Collection[int] = ()
        """Of the rows that generation should keep."""
        self._budget = 0
        self._arena: Arena | None = None
        self._children: dict[int, int] = {}
        self._free: list[int] = []
        self._kernels: object = None
        self._weights: list[Tensor] | None = None
        """Copies of those that made what is kept. None while nothing is."""

    @property
    def holds_any(self) -> bool:
        return bool(self._children)

    def _present_weights(self) -> list[Tensor]:
        scales = torch.tensor([pair.scale for pair in self.adapter.pairs.values()])
        return [scales, *(x.detach() for x in self.adapter.factors)]

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if self._weights and not (
            self._kernels is CPU.kernels
            and all(map(torch.equal, self._weights, self._present_weights()))
        ):
            self.clear()
        _IN_USE[self.adapter] = self
        try:
            yield
        except BaseException:
            self.clear()
            raise
        finally:
            del _IN_USE[self.adapter]

    @contextlib.contextmanager
    def filling(self, seeds: Collection[int], budget: int) -> Iterator[None]:
        """Generation with the adapter keeps the rows of these seeds, in at most that many bytes."""
        self.seeds, self._budget = seeds, budget
        try:
            with self._in_use():
                yield
        finally:
            self.seeds = ()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Passes with the adapter take what is kept, and must end their backward within this."""
        with self._in_use():
            yield
        self.clear()

    def clear(self) -> None:
        if self._weights and self._arena:
            self._arena.give_back()
            release_freed_memory()  # or the heap's holes would add to the next step's peak
        self._children, self._free, self._weights = {}, [], None

    def prepare(
        self, record_bytes: Sequence[int], width: int, head_width: int, tokens: int
    ) -> bool:
        """For a generation of up to that many tokens. Whether there is room for any."""
        if self._weights:
            return True
        sizes = [*record_bytes, 4 * width, 4 * head_width]
        size = -(-sum(sizes) // _LINE) * _LINE
        most = self._budget // size
        if not (slots := min(most, tokens)):
            return False
        if not self._arena or not slots * size <= len(self._arena.bytes) <= self._budget:
            self._arena = None  # before the next one is made
            self._arena = Arena(min(most, 2 * tokens) * size)
        slots = len(self._arena.bytes) // size
        rows = self._arena.bytes[: slots * size].view(slots, size)
        *self.records, streams, slopes = rows[:, : sum(sizes)].split(sizes, 1)
        self.streams, self.slopes = streams.view(torch.float32), slopes.view(torch.float32)
        self.logprobs = torch.zeros(slots)
        self.drawn = torch.full((slots,), NONE)
        self.written = np.zeros(slots, bool)
        self._free = list(reversed(range(slots)))
        self._kernels, self._weights = CPU.kernels, [x.clone() for x in self._present_weights()]
        return True

    def child(self, parent: int, token: int, add: bool) -> int:
        slot = self._children.get(edge := _edge(parent, token), NONE)
        if slot == NONE and add and parent != NONE and self._free:
            slot = self._children[edge] = self._free.pop()
        return slot

    def path(self, tokens: Iterable[int], add: bool = False) -> list[int]:
        """The slots of a sequence's tokens."""
        slots = itertools.accumulate(tokens, lambda x, y: self.child(x, y, add), initial=ROOT)
        return list(slots)[1:]

    def find(self, tokens: Sequence[int], parents: Sequence[int], start: int = ROOT) -> list[int]:
        """The written slots of a forest's tokens. Those whose parent is below 0 follow `start`."""
        slots: list[int] = []
        for token, parent in zip(tokens, parents, strict=True):
            slot = self._children.get(_edge(start if parent < 0 else slots[parent], token), NONE)
            slots.append(slot if slot != NONE and self.written[slot] else NONE)
        return slots

    def drop(self, sequences: Iterable[Sequence[int]], others: Iterable[Sequence[int]]) -> None:
        """Frees the tokens of these sequences that none of the others begins with."""
        shared = {slot for tokens in others for slot in self.path(tokens)}
        self.forget({slot for tokens in sequences for slot in self.path(tokens)} - shared)

    def forget(self, slots: Collection[int]) -> None:
        """With all that follow them."""
        gone = set(slots) - {NONE}
        for edge, slot in list(self._children.items() if gone else ()):  # parents come first
            if slot in gone or edge >> 32 in gone:
                gone.add(self._children.pop(edge))
                self._free.append(slot)
        if gone:
            self.written[list(gone)] = False
            self.drawn[list(gone)] = NONE
