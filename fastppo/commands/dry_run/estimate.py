"""The memory that a rank needs, and the bytes that it sends, from a model's config alone."""

from dataclasses import dataclass, replace

import torch

from fastppo.config.model import Lora
from fastppo.config.training import UpdateConfig
from fastppo.memory import card_memory, idle_allowance
from fastppo.model.adapters.adapter import matching
from fastppo.model.sizes import Sizes
from fastppo.train.batching.memory import Passes
from fastppo.train.batching.sizing import CardSizes, SamplingLoad, sizes_for


@dataclass(frozen=True)
class Estimate:
    sizes: Sizes
    lora: Lora
    config: UpdateConfig
    ranks: int = 1
    idle_cache: int | None = None
    """The bytes of KV cache that stay during training. None is a card's usual allowance."""

    @property
    def trained(self) -> int:
        """How many weights."""
        if not self.lora.lora:
            return self.sizes.weights
        names = matching(self.sizes.shapes, self.lora.lora_targets or "all-linear")
        return sum(self.lora.lora_rank * sum(self.sizes.shapes[name]) for name in names)

    @property
    def _sharded(self) -> bool:
        return self.config.zero2 and self.ranks > 1

    @property
    def training_bytes(self) -> float:
        """The trained weights in float32, their gradients, and Adam's two moments."""
        if self._sharded:  # DeepSpeed also copies a rank's part of the weights
            return self.trained * (4 + 16 / self.ranks)
        return self.trained * (8 + (8 if self.config.optimizer == "adam" else 2))

    def passes(self, longest: int, shared: int) -> Passes:
        sizes = self.sizes
        in_float32 = sizes.device.type == "cpu" or sizes.base == "float32"
        dtype = torch.float32 if in_float32 else torch.bfloat16
        shapes = sizes.shapes.values()
        return Passes(sizes.blueprint, shapes, sizes.device, dtype, self.config, longest, shared)

    def card_sizes(
        self, longest: int, frozen_adapters: int, replies: SamplingLoad | None
    ) -> CardSizes:
        """As a trainer would choose them, on a card that holds only its model."""
        sizes = self.sizes
        free = card_memory(sizes.device) - sizes.layer_bytes - sizes.table_bytes - 4 * self.trained
        return sizes_for(self.passes(longest, 0), free, self.trained, replies, 2 + frozen_adapters)

    def with_sizes(self, chosen: CardSizes) -> "Estimate":
        return replace(self, config=chosen.put_into(self.config), idle_cache=chosen.idle_cache)

    def memory(
        self,
        longest: int,
        frozen_adapters: int = 0,
        cached: int = 0,
        shared: int = 0,
        cache_budget: float | None = None,
    ) -> dict[str, float]:
        """Bytes, which add up to the peak.

        `longest` is a row's most tokens, of which other rows have the first `shared` too. `cached`
        is the tokens that the KV cache would like to hold.
        """
        sizes = self.sizes
        adapter = Estimate(sizes, self.lora if self.lora.lora else Lora(), self.config).trained
        parts = {
            "frozen base": sizes.layer_bytes + sizes.table_bytes,
            "trained weights, gradients and optimiser": self.training_bytes,
            "other adapters": 4 * adapter * frozen_adapters,
        }
        passes = self.passes(longest, shared)
        cache: float = cached * passes.keys_and_values
        if sizes.device.type == "cpu":
            parts |= {"activations of a micro-batch": passes.saved, "KV cache": cache}
            return {name: size for name, size in parts.items() if size}

        free = card_memory(sizes.device) - sum(parts.values())
        one_row = longest * passes.keys_and_values
        cache = min(cache, max(cache_budget or free / 2, one_row))
        # The policy and the reference, and each reward adapter, are scored in one pass.
        work = max(passes.training, passes.scoring(2 + frozen_adapters) if cached else 0)
        parts["activations of a micro-batch"] = work
        parts = {name: size for name, size in parts.items() if size}
        allowed = idle_allowance(sizes.device) if self.idle_cache is None else self.idle_cache
        if cache > allowed:  # it is freed before training
            cache = max(cache + passes.prefill - work, 0)
        return parts | ({"KV cache, beyond the activations' room": cache} if cached else {})

    def exchanged(self, passes: int = 1) -> int:
        """Bytes that a rank hands to collectives in one update, of `passes` micro-batches.

        ZeRO-2 reduces the gradient after every pass, and gathers the weights after the update.
        """
        return 0 if self.ranks == 1 else 4 * self.trained * (passes + 1 if self._sharded else 1)
