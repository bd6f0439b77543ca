"""Frozen [out, in] matrices in the layouts that the kernels read.

On the CPU a matrix is stored once, as tiles [out / 32][in / k][32][k] with both sizes padded to
32, where k is 4 for int8, 2 for int16 and 1 for floats. One vector load then serves 16 outputs.
int8 tiles hold value + 128. On other devices it is stored as it is, [out, in].
A stack of matrices has one more dimension in front.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastppo.errors import InputError

PANEL = 32
GROUP = 32
"""Activations that share one scale in an integer product."""

W = TypeVar("W", bound="FrozenWeight")


def _tile(values: Tensor) -> Tensor:
    per_lane = 1 if values.is_floating_point() else 4 // values.element_size()
    padded = F.pad(values, (0, -values.shape[-1] % PANEL, 0, -values.shape[-2] % PANEL))
    *stack, out, depth = padded.shape
    tiles = padded.reshape(*stack, out // PANEL, PANEL, depth // per_lane, per_lane)
    tiles = tiles.transpose(-3, -2)
    tiles = tiles.clone(memory_format=torch.contiguous_format)
    return tiles.view(torch.uint8).bitwise_xor_(128) if values.dtype == torch.int8 else tiles


def untile(tiles: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tiles.dtype == torch.uint8:
        tiles = (tiles ^ 128).view(torch.int8)
    return tiles.transpose(-3, -2).flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


class FrozenWeight:
    """A float matrix that takes no gradient."""

    levels = 0
    """For integer matrices, the stored value that stands for a row's absolute maximum."""

    scales: Tensor | None = None

    def __init__(self, values: Tensor) -> None:
        self.shape: tuple[int, ...] = (values.shape[0], values.shape[1])
        self._store(values.detach())

    def _store(self, values: Tensor) -> None:
        self.data = _tile(values) if values.device.type == "cpu" else values.contiguous()

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def values(self) -> Tensor:
        """The stored numbers, [out, in]."""
        return untile(self.data, self.shape) if self.data.dim() >= 4 else self.data

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrix that this stands for, [out, in]."""
        if self.scales is None:
            return self.values.to(dtype)
        wide = torch.promote_types(dtype, torch.float32)
        return (self.values.to(wide) * self.scales.to(wide)[..., None]).to(dtype)

    def to(self: W, device: torch.device | str) -> W:
        moved = copy.copy(self)
        moved._store(self.values.to(device))
        for name, value in vars(moved).items():
            if isinstance(value, Tensor | FrozenWeight):
                setattr(moved, name, value.to(device))
        return moved

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, device={self.device})"


class HalfWeight(FrozenWeight):
    """An output head for tensor cores: a GPU rounds hidden states to its dtype, but not gradients.

    It is float16 unless it came in bfloat16: rounding GPT-2's head and hidden states to bfloat16
    costs several times what all of its int8 layers do.
    """

    def __init__(self, values: Tensor) -> None:
        super().__init__(values if values.dtype == torch.bfloat16 else values.half())


class PackedWeight(FrozenWeight):
    """In a format that no kernel reads: each product unpacks `values`, and lets them go after."""


class _IntegerWeight(FrozenWeight):
    storage: torch.dtype

    def __init__(self, values: Tensor, absmax: Tensor) -> None:
        if values.dtype != self.storage or values.dim() != 2 or absmax.shape != values.shape[:1]:
            raise InputError(
                f"{type(self).__name__} needs {self.storage} values [out, in] and absmax [out], "
                f"but got {values.dtype} {list(values.shape)} and {list(absmax.shape)}; "
                "for a float matrix, call fastppo.quantize"
            )
        super().__init__(values)
        self.absmax = absmax.detach().to(values.device, torch.float32)
        self.scales = self.absmax / self.levels

    @classmethod
    def round(cls, weight: Tensor, centres: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(values, absmax) for a float matrix, less each row's centre if there are any.

        It goes a few rows at a time, to bound the float copies.
        """
        values = torch.empty(weight.shape, dtype=cls.storage, device=weight.device)
        absmax = torch.zeros(len(weight), dtype=torch.float32, device=weight.device)
        step = max(1, 2**20 // max(1, weight.shape[1]))
        for start in range(0, len(weight) if weight.numel() else 0, step):
            part = slice(start, start + step)
            rows = weight[part].detach().float()
            rows = rows if centres is None else rows - centres[part, None]
            peak = absmax[part] = rows.abs().amax(1)
            values[part] = (rows / peak.clamp_min(1e-30)[:, None] * cls.levels).round()
        return values, absmax


class Int8Weight(_IntegerWeight):
    """weight = values * absmax / 127, row by row: bitsandbytes' `CB` and `SCB`."""

    levels, storage = 127, torch.int8

    @classmethod
    def stacked(cls, parts: Sequence["Int8Weight"]) -> "Int8Weight":
        """One above the other. Whole panels join as they are stored."""
        absmax = torch.cat([x.absmax for x in parts])
        if any(x.shape[0] % PANEL for x in parts[:-1]):
            return cls(torch.cat([x.values for x in parts]), absmax)
        whole = copy.copy(parts[0])
        whole.shape = len(absmax), whole.shape[1]
        whole.data = torch.cat([x.data for x in parts])
        whole.absmax, whole.scales = absmax, absmax / cls.levels
        return whole


class Int16Weight(_IntegerWeight):
    """The same in 14 bits, for output heads: int8 costs them more than all the layers together."""

    levels, storage = 8191, torch.int16

    for_gradients: Int8Weight | None = None
    """The transpose in int8, less `mean_row`. It takes backward half the time."""
    mean_row: Tensor

    @classmethod
    def for_training(cls, matrix: Tensor) -> "Int16Weight":
        """With `for_gradients`.

        Rounding a softmax's gradient to int8 drops its smallest entries, which all have one sign.
        Times the part that all rows share, that is the same error in every token: 12 to 18% of
        GPT-2's LoRA gradient. So that part is kept out of the integer product.
        """
        weight = cls(*cls.round(matrix))
        weight.mean_row = matrix.detach().mean(0).float()
        weight.for_gradients = Int8Weight(*Int8Weight.round(matrix.T, weight.mean_row))
        return weight

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self.for_gradients.nbytes if self.for_gradients else 0)


class StackedWeight(FrozenWeight):
    """Matrices of one shape and format, [count, out, in]: one linear of each expert."""

    def __init__(self, count: int, matrices: Iterable[FrozenWeight]) -> None:
        """It takes them one at a time, so that they need never all exist twice."""
        for index, matrix in zip(range(count), matrices, strict=True):
            if index == 0:
                self.shape = count, *matrix.shape
                self.levels = matrix.levels
                self.data = matrix.data.new_empty((count, *matrix.data.shape))
                if matrix.scales is not None:
                    self.scales = matrix.scales.new_empty((count, len(matrix.scales)))
            self.data[index] = matrix.data
            if self.scales is not None and matrix.scales is not None:
                self.scales[index] = matrix.scales

    def __getitem__(self, index: int) -> FrozenWeight:
        """A view of one matrix."""
        matrix = copy.copy(self)
        matrix.shape = self.shape[1:]
        matrix.data = self.data[index]
        matrix.scales = None if self.scales is None else self.scales[index]
        return matrix


Weight = Tensor | FrozenWeight
Stack = Tensor | StackedWeight


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype)


def quantize(weight: Tensor) -> Int8Weight:
    """Rounds a float matrix [out, in] to int8, with one scale for each output row."""
    if weight.dim() != 2 or not weight.is_floating_point():
        raise InputError(
            f"quantize needs a float matrix [out, in], but got {weight.dtype} {list(weight.shape)}"
        )
    values, absmax = Int8Weight.round(weight)
    if weight.device.type == "cpu" and not absmax.isfinite().all():
        raise InputError("quantize got a weight with NaN or infinity in it; check the checkpoint")
    return Int8Weight(values, absmax)
