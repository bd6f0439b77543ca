"""The scores of the replies to one prompt, side by side. Unjudged replies count for nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastppo.config.training import AdvantageScale
from fastppo.errors import InputError


class Groups(NamedTuple):
    scores: Tensor
    """[groups, replies]."""
    judged: Tensor | None
    """Of the same shape. None is all."""

    @classmethod
    def of(cls, scores: Tensor, judged: Tensor | None, size: int) -> "Groups":
        if judged is None:
            return cls(scores.view(-1, size), None)
        return cls(scores.where(judged, 0).view(-1, size), judged.view(-1, size))

    def as_one(self) -> "Groups":
        return Groups.of(self.scores, self.judged, self.scores.numel())

    @property
    def flat(self) -> Tensor:
        """[groups]: whether no two of its scores differ by more than float32's rounding."""
        judged = self.scores.isfinite() if self.judged is None else self.judged
        highest = self.scores.where(judged, -torch.inf).amax(1)
        lowest = self.scores.where(judged, torch.inf).amin(1)
        return highest - lowest <= 2.5e-7 * highest.abs().nan_to_num(posinf=0)

    def _count(self, less: int = 0) -> Tensor | int:
        if self.judged is None:
            return self.scores.shape[1] - less
        return (self.judged.sum(1, keepdim=True) - less).clamp_min(1)

    def mean(self) -> Tensor:
        if self.judged is None:
            return self.scores.mean(1, keepdim=True)
        return self.scores.sum(1, keepdim=True) / self._count()

    def mean_of_others(self) -> Tensor:
        return (self.scores.sum(1, keepdim=True) - self.scores) / self._count(less=1)

    def spread(self) -> Tensor:
        """The standard deviation, with Bessel's correction."""
        if self.judged is None:
            return self.scores.std(1, keepdim=True)
        squares = (self.scores - self.mean()).where(self.judged, 0).square()
        return (squares.sum(1, keepdim=True) / self._count(less=1)).sqrt()

    def above(self, baselines: Tensor) -> Tensor:
        """Equal scores give exactly 0, which their rounded mean would not."""
        return torch.where(self.flat[:, None], 0, self.scores - baselines)

    def above_mean(self, scale: AdvantageScale) -> Tensor:
        """GRPO's advantages."""
        gains = self.above(self.mean())
        if scale == "auto":
            scale = "mean" if ((self.scores == 0) | (self.scores == 1)).all() else "group"
        if scale == "none":
            return gains
        if scale != "mean":
            return gains / ((self if scale == "group" else self.as_one()).spread() + 1e-4)
        if (lowest := self.scores.min().item()) < 0:
            raise InputError(
                f"advantage_scale 'mean' needs scores of 0 or more, but one is {lowest:g}; "
                "shift the reward, or use the scale 'group'"
            )
        return gains / self.mean().clamp_min(torch.finfo(gains.dtype).tiny)
