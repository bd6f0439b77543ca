"""A LoRA adapter: a pair of factors for each adapted linear, and a scalar head."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastppo.errors import InputError
from fastppo.weights import Weight

AnyNetwork = TypeVar("AnyNetwork")

DEFAULT_RANK = 16
ALL_LINEAR = "all-linear"
MOST_RANK = 16_384
"""The width of the largest models. No change of a layer has a higher rank than its width."""
HeadKind = Literal["value", "score", "critic"]
"""A policy's value head, a reward model's score head, or a value head with no log-probs."""
Shapes = dict[str, tuple[int, ...]]
"""(out, in) or (experts, out, in) of all that can be adapted, under its name in transformers."""


class Pair(NamedTuple):
    """On experts, both factors have one more dimension in front."""

    down: Tensor
    """LoRA's A, [rank, in]."""
    up: Tensor
    """LoRA's B, transposed: [rank, out]."""
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[-2]


class Calibration(NamedTuple):
    """The mean and the standard deviation of a reward adapter's scores on its training pairs."""

    mean: float
    spread: float

    def apply(self, scores: Tensor) -> Tensor:
        return (scores - self.mean) / self.spread


class Adapter(nn.Module):
    is_lora = True
    keeps_its_network = True
    """Whether `runs_on` always gives the same one, so that work can carry over between passes."""

    def __init__(
        self, pairs: dict[str, Pair], kind: HeadKind, head_weight: Tensor, head_bias: Tensor
    ) -> None:
        super().__init__()

        def own(tensor: Tensor) -> nn.Parameter:
            return nn.Parameter(tensor.detach().to(torch.float32, copy=True).contiguous())

        self.kind = kind
        self.calibration: Calibration | None = None
        self.pairs = {name: Pair(own(p.down), own(p.up), p.scale) for name, p in pairs.items()}
        self.factors = nn.ParameterList(x for p in self.pairs.values() for x in (p.down, p.up))
        self.head_weight = own(head_weight.view(-1))
        self.head_bias = own(head_bias.to(head_weight.device).view(()))

    def runs_on(self, base: AnyNetwork) -> AnyNetwork:
        """Adapters that run on the same network share a pass."""
        return base

    def applied(self, key: str, value: Weight) -> Weight:
        """What it makes of the base's tensor `key`, apart from LoRA on the layers' linears."""
        return value

    @property
    def shares_head(self) -> bool:
        """Whether the base's output head turns its hidden states into logits."""
        return self.is_lora

    @property
    def trainable(self) -> bool:
        return self.head_weight.requires_grad

    def tensors(self) -> dict[str, Tensor]:
        """Every parameter, under a name that a checkpoint can keep."""
        named = {
            f"{name}.{side}": getattr(pair, side)
            for name, pair in self.pairs.items()
            for side in ("down", "up")
        }
        return named | {"head.weight": self.head_weight, "head.bias": self.head_bias}

    def copy(self, kind: HeadKind | None = None) -> "Adapter":
        return Adapter(self.pairs, kind or self.kind, self.head_weight, self.head_bias)

    def read(self, hidden: Tensor) -> Tensor:
        """The head's output for each row of hidden [rows, width]."""
        return (hidden * self.head_weight).sum(-1) + self.head_bias


def matching(names: Iterable[str], targets: str | Sequence[str]) -> list[str]:
    """As in PEFT: a list holds endings of module names, and a string is a regular expression."""
    if ALL_LINEAR in ([targets] if isinstance(targets, str) else targets):
        return list(names)
    if isinstance(targets, str):
        return [name for name in names if re.fullmatch(targets, name)]
    return [name for name in names if any(f".{name}".endswith(f".{end}") for end in targets)]


def check_rank(rank: int) -> None:
    if rank > MOST_RANK:
        raise InputError(f"the LoRA rank is {rank}, but must be at most {MOST_RANK}")


def new_pairs(
    shapes: Shapes,
    rank: int,
    alpha: float,
    targets: Sequence[str] | None,
    generator: torch.Generator | None,
) -> dict[str, Pair]:
    """Factors that start as no change: A uniform as in PEFT, and B zero."""
    if rank < 1 or not 0 < alpha < math.inf:
        raise InputError(f"the LoRA rank is {rank} and alpha is {alpha}, but both must be above 0")
    check_rank(rank)
    for target in targets or ():
        if not matching(shapes, [target]):
            ends = (re.sub(r".*\.(?!weight$)", "", name) for name in shapes)
            known = ", ".join(dict.fromkeys(ends))
            raise InputError(f"the LoRA target {target!r} matches no layer; this model has {known}")
    pairs = {}
    for name in matching(shapes, targets or ALL_LINEAR):
        *stack, out, width = shapes[name]
        down = (2 * torch.rand(*stack, rank, width, generator=generator) - 1) / math.sqrt(width)
        pairs[name] = Pair(down, torch.zeros(*stack, rank, out), alpha / rank)
    return pairs


def new_head(width: int, kind: HeadKind, generator: torch.Generator | None) -> Tensor:
    """Values start at 0. A score head starts random: through zeros, LoRA gets no gradient."""
    if kind == "score":
        return torch.randn(width, generator=generator) / math.sqrt(width)
    return torch.zeros(width)
