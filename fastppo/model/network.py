"""What the trainers need of a base, whether it is a decoder or an encoder-decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastppo.backends import kernels_for
from fastppo.model.adapter import Adapter, Pair, Shapes
from fastppo.model.architecture import Architecture
from fastppo.model.layers import Kernels, Linear
from fastppo.weights import HalfWeight


class Packed(NamedTuple):
    """Sequences end to end, on the CPU."""

    tokens: Tensor
    lengths: Tensor
    prompt_lengths: Tensor | None = None
    """Only an encoder-decoder needs to know where a reply begins."""


@dataclass(frozen=True)
class Network:
    architecture: Architecture
    embedding: Tensor
    head: Linear
    backend: str | None
    fingerprint: str
    """Tells one model's weights from another's, whatever precision they are loaded in."""
    dtype: torch.dtype
    """Of the activations that enter the layers' linears."""

    @property
    def linears(self) -> list[Linear]:
        """All but the head."""
        raise NotImplementedError

    def run(
        self,
        packed: Packed,
        adapters: Sequence[Adapter | None],
        wanted: Sequence[Tensor],
        recompute: bool = False,
    ) -> Tensor:
        """Final float32 hidden states at each adapter's `wanted` tokens, one after another."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        """Of the inputs and the outputs. Layers may lie on others."""
        return self.embedding.device

    @property
    def nbytes(self) -> int:
        """Of the matrices, which is nearly all. A tied head may be the embedding itself."""
        weights = [linear.weight for linear in (*self.linears, self.head)]
        shared = self.head.weight.data.data_ptr() == self.embedding.data_ptr()
        return sum(x.nbytes for x in weights) + (0 if shared else self.embedding.nbytes)

    @property
    def shapes(self) -> Shapes:
        return {
            name: (len(columns), linear.weight.shape[1])
            for linear in self.linears
            for name, columns in linear.parts.items()
        }

    def place(self, pairs: dict[str, Pair]) -> dict[str, Pair]:
        """Moves each pair of factors to its linear's device."""
        homes = {name: linear.weight.device for linear in self.linears for name in linear.parts}
        return {
            name: Pair(down.to(homes[name]), up.to(homes[name]), scale)
            for name, (down, up, scale) in pairs.items()
        }

    def kernels(self) -> Kernels:
        return Kernels(*(kernels_for(op, self.backend, self.embedding) for op in Kernels._fields))

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab], before any soft cap. For few rows: the fused ops serve the rest."""
        weight, zeros = self.head.weight, None
        if isinstance(weight, HalfWeight):
            # A linear's result takes its residual's dtype, and logits must stay float32.
            zeros = hidden.new_zeros((len(hidden), weight.shape[0]))
            hidden = hidden.to(weight.data.dtype)
        return self.head(self.kernels(), hidden, [], zeros)

    def head_options(self, temperature: float) -> dict[str, Any]:
        """The keyword arguments that make the ops from hidden states compute this model's head."""
        softcap, bias = self.architecture.logit_softcap, self.head.bias
        return {
            "bias": bias,
            "temperature": temperature,
            "softcap": softcap,
            "backend": self.backend,
        }
