"""The bytes that passes over a model allocate: to size them, and to refuse a row up front."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fastppo import ranks
from fastppo.backends import is_card
from fastppo.config.defaults import SettledConfig
from fastppo.config.training import UpdateConfig
from fastppo.memory import free_memory, waits_on_host
from fastppo.model import MultiAdapterModel
from fastppo.model.families import Blueprint
from fastppo.model.generate.cache import bytes_a_token, default_budget
from fastppo.model.generate.paged import GPU_CHUNK_TOKENS
from fastppo.ops.head import gpu_chunk_rows
from fastppo.reference.paged_attention import PAGE


@dataclass(frozen=True)
class Passes:
    """For rows of `longest` tokens, whose first `shared` other rows have too."""

    blueprint: Blueprint
    linears: Collection[Sequence[int]]
    """Their shapes."""
    device: torch.device
    dtype: torch.dtype
    """Of the activations."""
    config: UpdateConfig
    longest: int
    shared: int = 0
    half_kv: bool = False
    group: int = 1
    """The rows that have the same `shared` tokens."""
    record_bytes: int | None = None
    """The network's, if it is at hand."""

    @property
    def keys_and_values(self) -> int:
        """Of one token, in all layers."""
        layers = (x._replace(half_kv=self.half_kv) for x in self.blueprint.attention)
        return sum(bytes_a_token(layer, self.dtype) for layer in layers)

    @property
    def _stream(self) -> int:
        """A token's residual stream."""
        return 4 * self.blueprint.width

    @property
    def _layer(self) -> int:
        """What backward keeps of a token in one layer: about each linear's input and output."""
        floats = self.dtype.itemsize * sum(map(sum, self.linears))
        return (self.record_bytes or floats) // self.blueprint.depth

    @property
    def _passing(self) -> int:
        """What a token has at once in an MLP, or in its backward, and does not keep."""
        return 3 * self.dtype.itemsize * max(map(max, self.linears)) + 2 * self._stream

    @property
    def _prefix(self) -> int:
        """The shared tokens, if they have a pass of their own. It lives while the others run."""
        together = self.shared + self.group * (self.longest - self.shared)
        return self.shared if together > self.config.pass_tokens(self.device) else 0

    @property
    def _own(self) -> int:
        """The tokens of any other pass."""
        return max(self.config.pass_tokens(self.device), self.longest - self._prefix)

    def _logits(self, itemsize: int, beside: int = 0) -> int:
        """Of a chunk, whose rows each have `beside` bytes more."""
        vocab = self.blueprint.text_config.vocab_size
        return min(self._own, gpu_chunk_rows(vocab, self.device)) * (vocab * itemsize + beside)

    @property
    def _recomputed(self) -> int:
        """What a token holds only during its layer's backward."""
        return self._layer if self.config.gradient_checkpointing else 0

    @property
    def _kept(self) -> int:
        """On the device, from a training pass to its backward."""
        depth = self.blueprint.depth
        passes = self._prefix, self._own
        if not self.config.gradient_checkpointing:
            # The prefix's last layer stops at its keys and values.
            return (sum(passes) * depth - self._prefix) * self._layer
        inputs = [tokens * depth * self._stream for tokens in passes]
        moves = self.blueprint.own_layers
        return sum(x for x in inputs if not (moves and waits_on_host(x, self.device)))

    @property
    def saved(self) -> int:
        """All that backward reads. On a CPU the rest is small beside it."""
        return self._kept + max(self._prefix, self._own) * self._recomputed

    @property
    def training(self) -> int:
        """The peak on a GPU: in the head, in a layer's backward, or in the prefix's."""
        # The stream's two gradients in half precision wait for the launch of LoRA's.
        in_a_layer = self._recomputed + self._passing + self._stream
        splits = 4 * self._stream  # the parts of the head's backward
        head = self._logits(4 + self.dtype.itemsize, splits) + 3 * self._own * self._stream
        past = self._prefix * self.keys_and_values
        # Beside the past lie its gradient so far, and in the last pass the sum with that one's.
        own = 3 * past + max(self._own * in_a_layer, head)
        return self._kept + max(own, past + self._prefix * in_a_layer)

    @property
    def _without_gradient(self) -> int:
        """All that a token has at once in a layer."""
        return self._passing + 3 * self._stream

    def scoring(self, adapters: int) -> int:
        """The peak on a GPU."""
        layer = adapters * max(self._prefix, self._own) * self._without_gradient
        head = self._logits(4) + adapters * self._own * self._stream
        return adapters * self._prefix * self.keys_and_values + max(layer, head)

    @property
    def prefill(self) -> int:
        return GPU_CHUNK_TOKENS * self._without_gradient


def passes_of(model: MultiAdapterModel, config: UpdateConfig, longest: int) -> Passes:
    shapes = [linear.weight.shape for linear in model.network.linears]
    return Passes(model.blueprint, shapes, model.device, model.placement.dtype, config, longest)


class TokenLimit(NamedTuple):
    tokens: int
    """In a prompt and its reply."""
    fix: str


def memory_limit(model: MultiAdapterModel, config: SettledConfig) -> TokenLimit:
    """The same on every rank. It counts the least that is needed, so what it refuses cannot fit."""
    devices = {linear.weight.device for linear in model.network.linears}
    if is_card(model.device):  # a long row turns it on
        config = replace(config, gradient_checkpointing=True)
    row = 1 << 30  # so long that a token costs the least that it can
    passes = replace(passes_of(model, config, row), record_bytes=model.network.record_bytes)
    fix = "free some memory" if config.gradient_checkpointing else "turn gradient_checkpointing on"
    for_training = TokenLimit(sum(map(free_memory, devices)) * row // passes.saved, fix)

    budget = (config.kv_cache_gb or 0) * 1e9 or sum(map(default_budget, devices))
    cached = replace(passes, half_kv=model.placement.half_kv).keys_and_values or 1  # some have none
    for_sampling = TokenLimit(int(budget) // (PAGE * cached) * PAGE + 1, "raise kv_cache_gb")
    return min(ranks.gather(min(for_training, for_sampling)))
