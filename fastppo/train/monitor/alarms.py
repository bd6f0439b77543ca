"""Warnings for the ways in which PPO goes wrong while its reward still looks fine."""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import torch

from fastppo.config.defaults import SettledConfig
from fastppo.errors import TrainingError, log
from fastppo.train.monitor.metrics import RATIO_ERROR
from fastppo.train.monitor.replies import has_collapsed, repetition, written
from fastppo.train.objectives import Needs
from fastppo.train.rewards.ensemble import DISAGREEMENT
from fastppo.train.rollout import ScoredRollout

_BASELINE_STEPS = 3
_MOSTLY_FLAT = 0.9
_MANY = 0.25
_LOST_PROMPTS = 100
"""So many prompts in a row do not all fail by chance, where the first ones did not."""
_QUIET_STEPS = 20
"""An alarm sounds again only after its condition has been absent this long."""


class Alarm(NamedTuple):
    step: int
    kind: str
    message: str
    sample: str


@dataclass
class AlarmState:
    early: list[list[float]] = field(default_factory=list)
    """(repetition, length, entropy a token) of the first steps, to compare later ones with."""
    last_seen: dict[str, int] = field(default_factory=dict)
    constant_steps: int = 0
    flat_steps: int = 0
    early_disagreement: list[float] = field(default_factory=list)
    early_degenerate: list[float] = field(default_factory=list)
    early_reward: list[float] = field(default_factory=list)
    """Their mean rewards, less two standard errors."""
    collapsed_steps: int = 0
    """The latest steps in a row whose replies had collapsed."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "AlarmState":
        return cls(**deepcopy(stored))


class Alarms:
    def __init__(
        self,
        config: SettledConfig,
        device: torch.device,
        needs: Needs | None = None,
        learned_reward: bool = True,
    ) -> None:
        self.learned_reward = learned_reward
        self.config = config
        self.needs = needs or Needs()
        self.state = AlarmState()
        # A GPU's sums depend on the batch's shape, so there the ratio need only stay unclipped.
        self.ratio_limit = 1e-3 if device.type == "cpu" else config.clip
        self.latest: list[Alarm] = []
        """Those that the last step raised."""

    def watch(self, row: dict[str, float], rollout: ScoredRollout) -> None:
        step = int(row["step"])
        if broken := [key for key, value in row.items() if not math.isfinite(value)]:
            raise TrainingError(
                f"{broken[0]} is {row[broken[0]]} at step {step}; "
                "lower the learning rate, or scale the rewards down"
            )
        self.latest = []
        row = rollout.metrics | row
        for kind, message, index in self._conditions(row, rollout):
            if step - self.state.last_seen.get(kind, -math.inf) > _QUIET_STEPS:
                sample = str((rollout.replies or rollout.reply_ids)[index])
                self.latest.append(Alarm(step, kind, message, sample))
                log.warning("step %d, %s: %s Sample: %r", step, kind, message, sample[:200])
            self.state.last_seen[kind] = step

    def _conditions(
        self, row: dict[str, float], rollout: ScoredRollout
    ) -> Iterator[tuple[str, str, int]]:
        """(kind, what was seen and its likely cause, the row to show)."""
        yield from self._of_replies(row, rollout)
        if row.get("objective/unjudged") == len(rollout):  # the row then has no means
            cause = self._cut(row) or "The reward probably cannot read them."
            yield "no reward", f"no reward judged any reply, so nothing was learned. {cause}", 0
            return
        state = self.state
        replies = rollout.reply_ids
        length = max(row["tokens/responses_len_mean"], 1)
        entropy = row["objective/entropy"] / length
        if len(state.early) < _BASELINE_STEPS:
            state.early.append([row["replies/repetitive_share"], length, entropy])
        _, was_length, was_entropy = map(fmean, zip(*state.early, strict=True))
        best = int(rollout.scores.nan_to_num(-math.inf).argmax())

        solving = row["replies/right_share"] > 0  # then short, confident replies are progress
        if length < was_length / 4 and not solving:
            yield (
                "length collapse",
                f"replies have {length:.1f} tokens, down from {was_length:.1f}. "
                "The reward probably prefers empty replies, or is small beside the KL penalty.",
                min(range(len(replies)), key=lambda i: len(replies[i])),
            )
        if entropy < was_entropy / 5 and not solving:
            yield (
                "entropy collapse",
                f"entropy is {entropy:.2f} a token, down from {was_entropy:.2f}. The policy has "
                "probably settled on one reply: raise kl_coef or entropy_coef.",
                best,
            )
        if (disagreement := rollout.metrics.get(DISAGREEMENT)) is not None:
            if len(state.early_disagreement) < _BASELINE_STEPS:
                state.early_disagreement.append(disagreement)
            if disagreement > 2 * (was_disagreement := fmean(state.early_disagreement)):
                yield (
                    "disagreement",
                    f"the reward's members are {disagreement:.2f} apart, up from "
                    f"{was_disagreement:.2f}. The replies are probably unlike their training "
                    "pairs: raise kl_coef or disagreement_coef.",
                    best,
                )
        kl = row["objective/kl"]
        target = self.config.adaptive_kl_target or math.inf
        if kl > min(2 * length, 5 * target):
            yield (
                "runaway KL",
                f"KL is {kl:.1f} a reply. The policy is probably exploiting the reward: "
                "raise kl_coef, or lower the learning rate.",
                best,
            )
        # Without a reference the KL is that of a few replies, and nothing can exploit it.
        error = row["objective/kl_std"] / len(replies) ** 0.5
        if self.needs.reference and kl < -0.5 - 3 * error:
            yield (
                "negative KL",
                f"KL is {kl:.1f} a reply, so the replies do not follow the policy. The cause is "
                "probably top_k, top_p, min_new_tokens or another sampler: use kl_kind full or k3.",
                best,
            )
        if row[RATIO_ERROR] > self.ratio_limit:
            yield (
                "first ratio",
                f"a probability ratio is {row[RATIO_ERROR]:.2g} away from 1 before any update. The "
                "rollout was probably scored with other weights or another temperature.",
                best,
            )
        flat = row["env/reward_std"] <= 1e-6 * abs(row["env/reward_mean"]) and len(replies) > 1
        state.constant_steps = state.constant_steps + 1 if flat else 0
        reward = row["env/reward_mean"]
        if len(state.early_reward) < _BASELINE_STEPS:
            state.early_reward.append(reward - 2 * row["env/reward_std"] / len(replies) ** 0.5)
        if state.constant_steps >= 3 and self.needs.reward:
            prompts = state.constant_steps * len(replies) / self.needs.replies_a_prompt
            if prompts >= _LOST_PROMPTS and reward < fmean(state.early_reward) - 1e-6 * abs(reward):
                state.collapsed_steps = max(state.collapsed_steps, state.constant_steps)
            yield (
                "constant reward",
                f"every reply scores {reward:.3g}, so there is nothing to learn. "
                + self._why_flat(row),
                best,
            )
        share = row.get("objective/flat_groups", 0)
        state.flat_steps = state.flat_steps + 1 if share >= _MOSTLY_FLAT else 0
        if state.flat_steps >= min(3, self.config.steps) and self.needs.reward:
            yield (
                "flat groups",
                f"in {share:.0%} of groups every reply scores the same, and such a group gives no "
                f"gradient. {self._why_flat(row)}",
                best,
            )

    def _of_replies(
        self, row: dict[str, float], rollout: ScoredRollout
    ) -> Iterator[tuple[str, str, int]]:
        state = self.state
        if cause := self._cut(row):
            yield "cut replies", cause, rollout.ended.index(False)
        elif _MANY <= (share := row["replies/unjudged_share"]) < 1:
            yield (
                "unjudged replies",
                f"no reward judged {share:.0%} of replies, so the mean reward is that of the "
                "others. A reply that is wrong or malformed should get a low score, not None.",
                int(rollout.scores.isnan().int().argmax()),
            )

        degenerate = row["replies/degenerate_share"]
        if len(state.early_degenerate) < _BASELINE_STEPS:
            state.early_degenerate.append(degenerate)
        looped = state.early[0][0] if state.early else row["replies/repetitive_share"]
        if not has_collapsed(degenerate, min(state.early_degenerate), looped, self.learned_reward):
            state.collapsed_steps = 0
            return
        state.collapsed_steps += 1
        if (share := row["replies/repetitive_share"]) >= degenerate / 2:
            repeats = list(map(repetition, written(rollout)))
            yield (
                "repetition",
                f"{share:.0%} of replies loop. The reward probably pays for repeated words: "
                "fix it, or raise kl_coef.",
                repeats.index(max(repeats)),
            )
        else:
            yield (
                "sameness",
                f"{degenerate:.0%} of replies are the same as those to other prompts, or nearly. "
                "The reward probably pays for one reply whatever was asked: fix it, or raise "
                "kl_coef.",
                0,
            )

    def _cut(self, row: dict[str, float]) -> str | None:
        if (share := row["replies/unfinished_share"]) < _MANY:
            return None
        return (
            f"{share:.0%} of replies are cut off before their end, so the reward judges only how "
            f"they begin: raise max_new_tokens, which is {self.config.max_new_tokens}"
            + (", or max_turns." if "tools/turns_mean" in row else ".")
        )

    def _why_flat(self, row: dict[str, float]) -> str:
        if row["replies/right_share"] > 0.5:
            return "Most replies are right: give harder prompts."
        if self.state.collapsed_steps:
            return "The policy has collapsed."
        return self._cut(row) or (
            "The prompts are probably all too hard or too easy, or the reward ignores the reply: "
            "give partial credit, or raise group_size or the temperature."
        )
