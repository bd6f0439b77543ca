"""RMSNorm and LayerNorm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastppo.model.blocks.kernels import Kernels
from fastppo.ops.norm import norm, norm_of_stream


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    center: bool
    name: str | None
    """As in transformers. None for a norm that has no weights there."""
    offset: float
    """What has been added to the stored weight."""

    def __call__(self, kernels: Kernels, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return norm(kernels.norm, x, self.weight, self.bias, self.eps, self.center, dtype)

    def of_stream(self, kernels: Kernels, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return norm_of_stream(kernels.norm, x, self.weight, self.bias, self.eps, self.center, dtype)
