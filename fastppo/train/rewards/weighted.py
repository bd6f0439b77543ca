"""A weighted sum of rewards."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from fastppo.errors import InputError, TrainingError
from fastppo.model import MultiAdapterModel
from fastppo.train.rewards.arguments import Progress
from fastppo.train.rewards.classifier import ClassifierReward
from fastppo.train.rewards.ensemble import DISAGREEMENT, Ensemble
from fastppo.train.rewards.function import FunctionReward, RewardFunction, ask
from fastppo.train.rollout import Rollout
from fastppo.train.user_code import Code

Source = str | Ensemble | RewardFunction
"""The name of a reward adapter, several as one, or a function of (prompts, replies)."""
Reward = Source | Sequence[Source | tuple[Source, float]]


def _is_source(entry: object) -> bool:
    return isinstance(entry, str | Ensemble | Code) or callable(entry)


def _weighted(entry: object) -> tuple[Source, float]:
    pair = (entry, 1.0) if _is_source(entry) else entry
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not is_pair or not isinstance(pair[1], SupportsFloat) or not math.isfinite(pair[1]):  # type: ignore[index]
        raise InputError("several rewards must be given as (reward, finite weight) pairs")
    return pair[0], float(pair[1])  # type: ignore[index]


def _adapters_of(source: Source) -> Sequence[str]:
    if isinstance(source, Ensemble):
        return source.members
    return [source] if isinstance(source, str) else []


def _name(source: Source) -> str:
    if isinstance(source, Ensemble):
        return source.name
    return source if isinstance(source, str) else Code.of(source).name


def _distinct(names: Sequence[str]) -> list[str]:
    seen = Counter[str]()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return result


def _sources(model: MultiAdapterModel, reward: Reward | None) -> list[tuple[Source, float]]:
    if reward is None:
        reward = "reward" if "reward" in model.adapters else []
    given: Any = [reward] if _is_source(reward) else reward
    return list(map(_weighted, given))


def is_learned(model: MultiAdapterModel, reward: Reward | None, has_others: bool = False) -> bool:
    """Whether a model gives part of the reward. Scores from outside may, for all we know."""
    sources = _sources(model, reward)
    models = (y for x, y in sources if isinstance(x, str | Ensemble | ClassifierReward))
    return any(models) or not (sources or has_others)


def is_calibrated(model: MultiAdapterModel, reward: Reward | None) -> bool:
    trained_on = (source for source, weight in _sources(model, reward) if weight)
    return any(model.adapter(name).calibration for x in trained_on for name in _adapters_of(x))


class Rewards:
    """The adapters among the sources share the scoring pass."""

    def __init__(
        self,
        model: MultiAdapterModel,
        reward: Reward | None,
        required: bool = True,
        *,
        further: Sequence[Source] = (),
        timeout: float | None = None,
        progress: Callable[[], Progress] = Progress,
    ) -> None:
        """None is the adapter "reward", if there is one. Unless `required`, no source scores 0."""
        self.model = model
        self.sources = [*_sources(model, reward), *map(_weighted, further)]
        self.learned = is_learned(model, self.sources)
        self.required = required
        self.timeout = timeout
        self.progress = progress
        sources = [source for source, _ in self.sources]
        self.adapters = list(dict.fromkeys(name for x in sources for name in _adapters_of(x)))
        self.functions = [FunctionReward(x) for x in sources if not isinstance(x, str | Ensemble)]
        self.names = _distinct(list(map(_name, sources)))
        for name in self.adapters:
            if model.adapter(name).kind != "score":
                raise InputError(f"the adapter {name!r} has no score head; train a reward adapter")
        for source in sources:
            if isinstance(source, Ensemble):
                source.calibrations(model)

    def reads_rows(self, rollout: Rollout) -> bool:
        """Whether a function compares each reply with a column, or with its episode."""
        return bool(rollout.conversations or self.columns_named(list(rollout.columns), False))

    def columns_named(self, columns: Sequence[str], episodes: bool) -> list[str]:
        """By the functions. Raises if one of them cannot be called."""
        return [y for x in self.functions for y in x.binding(columns, episodes).columns_named]

    def judge(
        self, rollout: Rollout, from_adapters: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, list[float]]]:
        """(the weighted sum on the CPU, each source's own). A reply that none judges gets NaN.

        What the sources log, and the columns that they read, are noted in `rollout`.
        """
        if not self.sources:
            if self.required:
                raise InputError(
                    "the rollout has no scores and the trainer has no reward; give one"
                )
            return torch.zeros(len(rollout)), {}
        for name, scores in from_adapters.items():
            if not scores.isfinite().all():
                raise TrainingError(f"the reward adapter {name!r} gives scores that are not finite")

        answers = iter(ask(self.functions, rollout, self.progress(), self.timeout))
        columns = []
        spreads = []
        for source, _ in self.sources:
            if isinstance(source, Ensemble):
                scores, spread = source.read(self.model, from_adapters)
                spreads += [spread] if len(source.members) > 1 else []
            elif isinstance(source, str):
                scores = from_adapters[source].cpu()
                if calibration := self.model.adapter(source).calibration:
                    scores = calibration.apply(scores)
            else:
                scores = next(answers)
            columns.append(scores.double())
        if spreads:
            rollout.metrics[DISAGREEMENT] = torch.cat(spreads).mean().item()

        parts = torch.stack(columns, 1)
        terms = parts.nan_to_num(0) * parts.new_tensor([weight for _, weight in self.sources])
        total = terms.sum(1)
        # Terms that cancel leave only their rounding, which would make a flat group uneven.
        total = total.masked_fill(total.abs() < 1e-12 * terms.abs().sum(1), 0).float()
        each = dict(zip(self.names, parts.float().T.tolist(), strict=True))
        return total.masked_fill(parts.isnan().all(1), math.nan), each
