"""The memory that decoding works in. On a GPU it outlives a call, as graphs have its addresses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastppo.errors import warn_once
from fastppo.memory import idle_allowance
from fastppo.model.decoder import Decoder
from fastppo.model.generate.cache import bytes_a_token
from fastppo.model.generate.graphs import Graphs
from fastppo.model.network import Network
from fastppo.ops.paged_attention import new_pages
from fastppo.reference.paged_attention import PAGE, Pages


class Capacity(NamedTuple):
    pages: int
    slots: int
    width: int
    """The pages of the longest row."""


@dataclass
class Storage:
    capacity: Capacity
    cache: list[Pages]
    tables: Tensor
    graphs: Graphs

    @classmethod
    def of(cls, decoder: Decoder, capacity: Capacity) -> Storage:
        kernels = decoder.kernels().attention
        cache = [
            new_pages(kernels, layer.shape, capacity.pages, decoder.dtype, layer.device)
            for layer in decoder.layers
        ]
        tables = torch.zeros(capacity[1:], dtype=torch.int64, device=decoder.device)
        return cls(capacity, cache, tables, Graphs(capacity.slots))


_IDLE: WeakKeyDictionary[Network, Storage] = WeakKeyDictionary()
_ALLOWED: WeakKeyDictionary[Network, int] = WeakKeyDictionary()


def allow_idle(network: Network, size: int) -> None:
    """The bytes of cache that may stay between calls, from a caller who knows what else runs."""
    _ALLOWED[network] = size


def drop_idle(network: Network) -> bool:
    """Frees the cache, from now on after every call. Returns whether there was one."""
    allow_idle(network, 0)
    return _IDLE.pop(network, None) is not None


def _rounded_up(count: int) -> int:
    """To three binary digits, so that a slightly longer prompt still fits."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


def _most_kept(decoder: Decoder) -> int:
    """In pages. A larger cache is freed for training; so long a generation hides a capture."""
    page = PAGE * sum(bytes_a_token(layer.shape, decoder.dtype) for layer in decoder.layers)
    return _ALLOWED.get(decoder, idle_allowance(decoder.device)) // page


def idle_pages(decoder: Decoder) -> int:
    """Those of the last call, which the next may have although they are not free."""
    return _IDLE[decoder].capacity.pages if decoder in _IDLE else 0


def borrow(decoder: Decoder, needed: Capacity, most_pages: int) -> Storage:
    """The last call's if it is large enough; or else one with room for that and the next too."""
    idle = _IDLE.pop(decoder, None)
    before = idle.capacity if idle else needed
    fits = all(map(int.__ge__, before, needed)) and before.pages <= most_pages
    # What was made in inference mode cannot be written outside it.
    if idle and fits and idle.tables.is_inference() <= torch.is_inference_mode_enabled():
        return idle
    del idle
    pages, slots, width = map(max, before, needed)
    roomy = min(_rounded_up(pages), most_pages, _most_kept(decoder))
    capacity = Capacity(max(roomy, needed.pages), slots, _rounded_up(width))
    return Storage.of(decoder, capacity)


def give_back(decoder: Decoder, storage: Storage) -> None:
    if storage.capacity.pages <= _most_kept(decoder):
        _IDLE[decoder] = storage
    else:
        warn_once("the KV cache is too large to keep, so each generation captures its graphs again")
