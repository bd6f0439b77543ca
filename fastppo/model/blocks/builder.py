"""Turns a checkpoint's tensors into our linears and norms, quantising one at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fastppo.errors import InputError
from fastppo.memory import Arena, release_freed_memory
from fastppo.model.blocks.head import Head
from fastppo.model.blocks.linear import Linear
from fastppo.model.blocks.norm import Norm
from fastppo.model.io.checkpoint import Checkpoint, Matrix, as_floats
from fastppo.model.io.fingerprint import digest
from fastppo.model.io.four_bit import FourBitMatrix, FourBitWeight
from fastppo.model.placement import QUANTISED, Placement
from fastppo.weights import FrozenWeight, HalfWeight, Int8Weight, Int16Weight, Weight, quantize


class NormStyle(NamedTuple):
    eps: float
    rms: bool = False
    affine: bool = True
    offset: float = 0.0
    """Added to each norm's stored weight."""


def check_shape(found: Sequence[int], *needed: int) -> None:
    """The kernels trust these sizes, so weights that contradict their config stop here."""
    if tuple(found) != needed:
        raise InputError(
            f"the checkpoint has a weight of shape {tuple(found)} where its config implies "
            f"{needed}; check that the config belongs to these weights"
        )


def fingerprint(embedding: Tensor, norms: Iterable[Norm]) -> str:
    """Of values that no base quantises. The checkpoint's `corners` cover the linears."""
    return digest([embedding[:64], *(norm.weight for norm in norms)])


def move_to_huge_pages(weights: Iterable[Weight]) -> None:
    """On a CPU. Decoding streams through them, and then misses the TLB less."""
    frozen = [x for x in weights if isinstance(x, FrozenWeight)]
    sizes = [x.data.nbytes for x in frozen]
    for weight, room in zip(frozen, Arena(sum(sizes)).bytes.split(sizes), strict=True):
        weight.data = room.view(weight.data.dtype).view(weight.data.shape).copy_(weight.data)
        release_freed_memory()


@dataclass(frozen=True)
class Builder:
    checkpoint: Checkpoint
    placement: Placement
    norms: NormStyle
    transposed: bool = False

    def on(self, device: torch.device) -> "Builder":
        return replace(self, placement=replace(self.placement, device=device))

    def table(self, key: str) -> Tensor:
        return self.placed(self.checkpoint.take(key))

    def placed(self, table: Tensor) -> Tensor:
        """An embedding or a head: never int8, and as stored unless the base is bfloat16."""
        dtype = torch.bfloat16 if self.placement.base == "bfloat16" else None
        return table.to(self.placement.device, dtype)

    def norm(self, name: str, width: int) -> Norm:
        style = self.norms
        stored = self.checkpoint.take(f"{name}.weight") if style.affine else torch.ones(width)
        check_shape(stored.shape, width)
        return Norm(
            weight=stored.to(self.placement.device, torch.float32) + style.offset,
            bias=self._bias(name, width),
            eps=style.eps,
            center=not style.rms,
            name=name if style.affine else None,
            offset=style.offset,
        )

    def linear(self, names: Sequence[str], out: int | None, width: int) -> Linear:
        """One product [out, width] for these modules. An `out` of None is whatever they hold."""
        matrices = [self._matrix(name) for name in names]
        for matrix in matrices:
            check_shape(matrix.shape, matrix.shape[0], width)
        bounds = [0, *accumulate(matrix.shape[0] for matrix in matrices)]
        check_shape((bounds[-1], width), out or bounds[-1], width)
        parts = {name: range(*ends) for name, ends in zip(names, pairwise(bounds), strict=True)}

        found = [self._bias(name, len(columns)) for name, columns in parts.items()]
        biases = [bias for bias in found if bias is not None]
        if 0 < len(biases) < len(names):
            raise InputError(f"only some of {', '.join(names)} have a bias; check the checkpoint")
        bias = torch.cat(biases) if biases else None
        weight = self.joined(matrices)
        integer = self.placement.integer and isinstance(weight, Int8Weight)
        return Linear(weight, bias, parts, integer, self.transposed)

    def head(self, matrix: Tensor, softcap: float | None = None) -> Head:
        placement = self.placement
        weight: FrozenWeight
        if placement.dtype != torch.float32:
            weight = HalfWeight(matrix.half() if placement.dtype == torch.float16 else matrix)
        elif placement.integer:
            weight = Int16Weight.for_training(matrix)
        else:
            weight = FrozenWeight(matrix)
        bias = self._bias("lm_head", len(matrix))
        return Head(weight, bias, placement.integer, softcap, placement.backend)

    def _bias(self, name: str, size: int) -> Tensor | None:
        stored = self.checkpoint.get(f"{name}.bias")
        if stored is None:
            return None
        check_shape(stored.shape, size)
        return stored.to(self.placement.device, torch.float32)

    def _matrix(self, name: str) -> Matrix:
        stored = self.checkpoint.matrix(name, self.transposed, self.placement.device)
        # What bitsandbytes left in floats was left so on purpose.
        if self.checkpoint.quantised or not isinstance(stored, Tensor):
            return stored
        if self.placement.base == "nf4":
            return FourBitMatrix.of(stored)
        return quantize(stored) if self.placement.base == "int8" else stored

    def joined(self, matrices: Sequence[Matrix]) -> FrozenWeight:
        """One above the other. If any is in floats, the product is."""
        placement = self.placement
        rounded = [x for x in matrices if isinstance(x, Int8Weight)]
        if len(rounded) == len(matrices):
            return Int8Weight.stacked(rounded)
        packed = [x for x in matrices if isinstance(x, FourBitMatrix)]
        if len(packed) == len(matrices):
            return FourBitWeight(packed, placement.dtype)
        as_activations = placement.base in QUANTISED or placement.dtype == torch.float16
        dtype = placement.dtype if as_activations else getattr(torch, placement.base)
        return FrozenWeight(torch.cat([as_floats(x).to(dtype) for x in matrices]))
