"""From hidden states to tokens: the head, the sampler and the value head."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fastppo import ops
from fastppo.backends import decoding
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.blocks.batch import to_device
from fastppo.model.generate.sampling import Sampling
from fastppo.model.network import Drawing, Drawn, Network


@functools.cache
def _resident(tokens: tuple[int, ...], device: torch.device) -> Tensor:
    """Never freed, since a graph that outlives the call may have its address."""
    return to_device(torch.tensor(tokens, dtype=torch.int64), device)


@dataclass(frozen=True)
class TokenDrawing(Drawing):
    network: Network
    adapters: tuple[Adapter | None, ...]
    sampling: Sampling
    end_tokens: tuple[int, ...]
    vocab_size: int
    too_short: Literal["none", "some", "all"] = "none"
    """Which rows may not end yet."""

    @property
    def key(self) -> Hashable:
        lengths_aside = replace(self.sampling, max_new_tokens=1, min_new_tokens=0)
        return lengths_aside, self.end_tokens, self.vocab_size, self.too_short

    def __call__(self, hidden: Tensor, numbers: Tensor, logits: Tensor | None = None) -> Drawn:
        """`numbers` [rows, 3]: a uniform number, 1 if too short to end, and the adapter's index."""
        uniform, short, owners = numbers.unbind(1)
        if logits is None:
            with decoding():
                logits = self.network.logits(hidden)
        tokens, logprobs = self._sample(logits, uniform, ban=self.too_short == "all")
        if self.too_short == "some":
            both = zip(self._sample(logits, uniform, ban=True), (tokens, logprobs), strict=True)
            tokens, logprobs = (torch.where(short > 0, *pair) for pair in both)
        values, *others = (
            x.read(hidden) if x else torch.zeros_like(logprobs) for x in self.adapters
        )
        for owner, own in enumerate(others, 1):
            values = torch.where(owners == owner, own, values)
        return Drawn(tokens, logprobs, values)

    def _sample(self, logits: Tensor, uniform: Tensor, ban: bool) -> tuple[Tensor, Tensor]:
        return ops.sample(
            logits,
            temperature=self.sampling.temperature,
            top_k=self.sampling.top_k,
            top_p=self.sampling.top_p,
            min_p=self.sampling.min_p,
            softcap=self.network.head.softcap,
            banned=_resident(self.end_tokens, logits.device) if ban else None,
            vocab_size=self.vocab_size,
            uniform=uniform,
            backend=self.network.head.backend,
        )
