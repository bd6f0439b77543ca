"""The output head: hidden states to logits."""

from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from fastppo.backends import kernels_for
from fastppo.backends.chosen import for_head
from fastppo.ops.multi_lora_linear import lora_linear
from fastppo.weights import HalfWeight, Weight


class HeadOptions(TypedDict):
    bias: Tensor | None
    temperature: float
    softcap: float | None
    backend: str | None


@dataclass(frozen=True)
class Head:
    weight: Weight
    bias: Tensor | None
    integer: bool
    """Whether the hidden states are rounded to integers."""
    softcap: float | None
    backend: str | None

    def __call__(self, hidden: Tensor) -> Tensor:
        """float32 logits [rows, vocab], before the soft cap."""
        kernels = for_head(kernels_for("multi_lora_linear", self.backend, hidden))
        if isinstance(self.weight, HalfWeight):
            hidden = hidden.to(self.weight.data.dtype)
        return lora_linear(
            kernels, hidden, self.weight, [], self.bias, None, self.integer, torch.float32
        )

    def options(self, temperature: float) -> HeadOptions:
        """The keyword arguments that make the ops from hidden states compute this head."""
        return HeadOptions(
            bias=self.bias, temperature=temperature, softcap=self.softcap, backend=self.backend
        )
