"""Turns a checkpoint's tensors into our linears and norms, quantising one at a time."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fastppo.errors import InputError
from fastppo.model.architecture import Architecture
from fastppo.model.checkpoint import Checkpoint
from fastppo.model.four_bit import STATE_KEYS, FourBitMatrix, FourBitWeight
from fastppo.model.layers import Linear, Norm
from fastppo.model.placement import Placement
from fastppo.weights import FrozenWeight, HalfWeight, Int8Weight, Int16Weight, quantize


@dataclass(frozen=True)
class Builder:
    architecture: Architecture
    checkpoint: Checkpoint
    placement: Placement
    width: int

    def vector(self, key: str) -> Tensor | None:
        stored = self.checkpoint.get(key)
        return None if stored is None else stored.to(self.placement.device, torch.float32)

    def table(self, *keys: str) -> Tensor:
        """An embedding or a head: never int8, and as stored unless the base is bfloat16."""
        dtype = torch.bfloat16 if self.placement.base == "bfloat16" else None
        return self.checkpoint.take(*keys).to(self.placement.device, dtype)

    def norm(self, name: str) -> Norm:
        arch = self.architecture
        stored = (
            self.checkpoint.take(f"{name}.weight") if arch.affine_norms else torch.ones(self.width)
        )
        weight = stored.to(self.placement.device, torch.float32)
        bias = self.vector(f"{name}.bias")
        return Norm(
            weight + arch.norm_offset,
            bias,
            arch.norm_eps,
            not arch.rms_norm,
            name if arch.affine_norms else None,
        )

    def _matrix(self, name: str) -> Tensor | Int8Weight | FourBitMatrix:
        stored = self.checkpoint.take(f"{name}.weight").to(self.placement.device)
        if stored.dtype == torch.int8:
            return Int8Weight(stored, self.checkpoint.take(f"{name}.SCB"))
        found = {key: self.checkpoint.get(f"{name}.weight.{key}") for key in STATE_KEYS}
        if state := {key: x for key, x in found.items() if x is not None}:
            return FourBitMatrix.stored(stored, state)
        stored = stored.T if self.architecture.transposed else stored
        if self.placement.base == "nf4":
            return FourBitMatrix.of(stored)
        return quantize(stored) if self.placement.base == "int8" else stored

    def linear(self, *names: str) -> Linear:
        matrices: list[Any] = [self._matrix(name) for name in names]
        weight: FrozenWeight
        if self.placement.base == "int8":
            values, absmax = zip(*((m.values, m.absmax) for m in matrices), strict=True)
            weight = Int8Weight(torch.cat(values), torch.cat(absmax))
        elif self.placement.base == "nf4":
            weight = FourBitWeight(matrices, self.placement.dtype)
        else:
            weight = FrozenWeight(torch.cat(matrices).to(getattr(torch, self.placement.base)))
        biases = [bias for name in names if (bias := self.vector(f"{name}.bias")) is not None]
        if 0 < len(biases) < len(names):
            raise InputError(f"only some of {', '.join(names)} have a bias; check the checkpoint")
        ends = [0, *accumulate(matrix.shape[0] for matrix in matrices)]
        parts = {name: range(ends[i], ends[i + 1]) for i, name in enumerate(names)}
        return Linear(weight, torch.cat(biases) if biases else None, parts, self.placement.integer)

    def head(self, matrix: Tensor) -> Linear:
        bias = self.vector("lm_head.bias")
        if self.placement.dtype != torch.float32:
            return Linear(HalfWeight(matrix), bias, {}, False)
        if not self.placement.integer:
            return Linear(FrozenWeight(matrix), bias, {}, False)
        return Linear(Int16Weight.for_training(matrix), bias, {}, True)
