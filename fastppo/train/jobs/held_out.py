"""Scores a run's policy on held-out prompts, and keeps the adapter that did best."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastppo.config.options import EvalSampling
from fastppo.errors import TrainingError
from fastppo.model.adapters.adapter import Adapter
from fastppo.run_files import BEST, POLICY
from fastppo.runs import gains
from fastppo.train.batching.prompts import PromptRow
from fastppo.train.monitor.evaluation import compare, evaluate, greedy_degeneracy
from fastppo.train.monitor.replies import has_collapsed
from fastppo.train.ppo import PPOAlgorithm
from fastppo.train.rewards import Rewards
from fastppo.train.state import State, restore_weights, weights_of

GREEDY_PROMPTS = 64
_MORE_DEGENERATE = 0.05
"""The best may have no more such replies than the start had, plus this share."""


@dataclass
class HeldOutState:
    """The start is step 0, or the step at which the reward or the held-out prompts changed."""

    best_reward: float | None = None
    best_step: int | None = None
    start_step: int | None = None
    start: dict[str, float] = field(default_factory=dict)
    """The start's figures."""
    start_scores: list[float] = field(default_factory=list)
    gain: dict[str, float] = field(default_factory=dict)
    """The best beside the start, prompt by prompt."""
    best_scores: list[float] = field(default_factory=list)
    trained_at_best: float = 0.0
    """The reward that is trained on, where a judge chooses."""
    best: dict[str, float] = field(default_factory=dict)
    """The best's figures."""
    collapses: list[int] = field(default_factory=list)
    """The steps of the latest evaluations in a row whose replies had collapsed."""
    sound_step: int = 0
    """That of the last one before them."""
    falls: int = 0
    """Evaluations in a row at which that was higher, and the judge clearly below its best."""


class Judge(NamedTuple):
    """A reward that is not trained on, and the falls that end the run. 0 is never."""

    rewards: Rewards
    patience: int


class HeldOut:
    def __init__(
        self,
        trainer: PPOAlgorithm,
        policies: Mapping[str, Adapter],
        prompts: Sequence[PromptRow],
        attempts: EvalSampling,
        judge: Judge | None = None,
        spare: Sequence[PromptRow] = (),
    ) -> None:
        """Greedy replies get no score, so `spare` prompts that are trained on will do for them."""
        self._for_greedy = [*prompts, *spare][:GREEDY_PROMPTS]
        self.judge = judge
        self._chooser = "judge" if judge else "reward"
        self.trainer = trainer
        self.prompts = prompts
        self.attempts = attempts
        self.standing = HeldOutState()
        self._policies = policies
        self._seconds = 0.0
        self.best = {
            name.replace(POLICY, BEST): adapter.copy().requires_grad_(False)
            for name, adapter in policies.items()
        }
        """By their folders' names."""

    def _evaluate(self, adapter: str) -> tuple[dict[str, float], Tensor]:
        """(the figures, each prompt's score by the reward that chooses)."""
        trainer = self.trainer
        start = time.perf_counter()
        scorer = replace(trainer.scorer, judge=self.judge.rewards if self.judge else None)
        found = evaluate(trainer.sampler, scorer, self.prompts, adapter, self.attempts)
        figures = found.summary()
        if trainer.scorer.rewards.learned and self.attempts.temperature != 0:
            figures |= greedy_degeneracy(trainer.sampler, trainer.scorer, self._for_greedy, adapter)
        if found.rollout.judge_scores is not None:
            found = found._replace(scores=found.rollout.judge_scores)
            judged = found.summary()
            figures |= {
                f"judge_{x}": judged[f"reward_{x}"]
                for x in ("mean", "error")
                if f"reward_{x}" in judged
            }
        self._seconds += time.perf_counter() - start
        return figures, found.by_prompt

    def time_taken(self) -> dict[str, float]:
        """By the evaluations since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return {"time/evaluate": seconds} if seconds else {}

    def start(self, must_judge: bool) -> None:
        """Makes the present policy the one to beat."""
        figures, scores = self._evaluate(self.trainer.policy)
        if must_judge and f"{self._chooser}_mean" not in figures:
            raise TrainingError(
                f"no {self._chooser} judges any reply to the held-out prompts; "
                "give prompts that one does"
            )
        self.standing = HeldOutState(
            start_step=self.trainer.steps, start=figures, start_scores=scores.tolist()
        )
        self._keep(figures, scores)

    def score(self) -> dict[str, float]:
        """The metrics of the present policy, and of its moving average."""
        figures, scores = self._evaluate(self.trainer.policy)
        row = {f"eval/{key}": x for key, x in figures.items()}
        if self.trainer.ema:
            average, _ = self._evaluate(self.trainer.ema)
            row |= {f"eval/ema_{key}": x for key, x in average.items()}
        standing = self.standing
        reward = figures.get(f"{self._chooser}_mean")
        learned = self.trainer.scorer.rewards.learned
        keys = standing.start.keys() & {"degenerate_share", "greedy_degenerate_share"}
        looped = standing.start.get("repetitive_share", 0.0)
        if any(has_collapsed(figures[key], standing.start[key], looped, learned) for key in keys):
            standing.collapses.append(self.trainer.steps)
        else:
            standing.collapses, standing.sound_step = [], self.trainer.steps
        better = reward is not None and (
            standing.best_reward is None or reward > standing.best_reward
        )
        # The first signs of a collapse stop no run, but nobody should be told to use such a step.
        slipping = learned and any(figures[x] > standing.start[x] + _MORE_DEGENERATE for x in keys)
        if better and not (slipping or self.collapsed or self.trainer.alarms.state.collapsed_steps):
            self._keep(figures, scores)
            if standing.start_scores:
                standing.gain = compare(scores, torch.tensor(standing.start_scores))
        elif self.judge:
            standing.falls = standing.falls + 1 if self._diverges(figures, scores) else 0
        return row

    @property
    def collapsed(self) -> bool:
        return bool(self.standing.collapses)

    @property
    def collapsed_steps(self) -> int:
        """From the first evaluation that showed the collapse to the last."""
        steps = self.standing.collapses
        return steps[-1] - steps[0] if steps else 0

    @property
    def begun(self) -> bool:
        return (self.standing.best_step, self.standing.best_reward) != (None, None)

    def _diverges(self, figures: Mapping[str, float], scores: Tensor) -> bool:
        """Whether the trained reward is above the best step's, and the judge two errors below."""
        standing = self.standing
        change = compare(scores, torch.tensor(standing.best_scores))
        fell = bool(change) and change["difference"] < -2 * change["difference_error"]
        return fell and figures.get("reward_mean", -math.inf) > standing.trained_at_best

    @property
    def gamed(self) -> bool:
        return self.judge is not None and 0 < self.judge.patience <= self.standing.falls

    def _keep(self, figures: Mapping[str, float], scores: Tensor) -> None:
        standing = self.standing
        standing.best_reward = figures.get(f"{self._chooser}_mean")
        standing.best = dict(figures)
        standing.best_step = self.trainer.steps
        standing.best_scores = scores.tolist()
        standing.trained_at_best = figures.get("reward_mean", 0.0)
        standing.falls = 0
        for best, current in zip(self.best.values(), self._policies.values(), strict=True):
            best.load_state_dict(current.state_dict())

    def start_metrics(self, step: float) -> dict[str, float]:
        """They join the row of the step that follows the start."""
        if step != self.standing.start_step:
            return {}
        return {f"eval/start_{key}": x for key, x in self.standing.start.items()}

    def verdict(self) -> list[str]:
        standing = self.standing
        what = "judge's score" if self.judge else "held-out reward"
        if standing.best_reward is None:
            return ["No reply to the held-out prompts was judged, so no step is the best"]
        best = f"{standing.best_reward:.3f}"
        if standing.best_step == standing.start_step:
            return [f"No sound step beat the {what} at the start, {best}"]
        line = f"The best {what}, {best}, came after step {standing.best_step}"
        if (start := standing.start.get(f"{self._chooser}_mean")) is None:
            return [line]
        return [
            gains.verdict(standing.gain, standing.start, standing.best),
            f"{line}, from {start:.3f} at the start",
        ]

    def state(self) -> tuple[State, State]:
        """(tensors, values)."""
        return weights_of(self.best), asdict(self.standing)

    def load(self, tensors: State, values: State) -> None:
        restore_weights(self.trainer.model, self.best, tensors)
        known = {x.name: values[x.name] for x in fields(HeldOutState) if x.name in values}
        self.standing = HeldOutState(**known)
