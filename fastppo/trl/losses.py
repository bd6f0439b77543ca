"""TRL's GRPO and RLOO as objectives of the engine.

TRL divides each micro-batch's loss by a count that depends on `loss_type`. Here that is a weight
for each reply, so the engine is free to form its passes as it likes.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastppo import ops, ranks
from fastppo.config.training import AdvantageScale
from fastppo.train.objectives import Experience, Needs, Objective, Prediction, Signals
from fastppo.train.objectives.groups import Groups
from fastppo.train.rollout import ScoredRollout

CLIPPED = "dapo", "grpo", "dr_grpo", "bnpo", "luspo"
LOSS_TYPES = *CLIPPED, "cispo", "sapo", "vespo"
_LOG_RATIO_BOUND, _LEAST_RATIO = 20.0, 1e-8


@dataclass(frozen=True, kw_only=True)
class WeightedReplies(Experience):
    """Replies in TRL's micro-batches. These tensors, and `advantages`, are [replies, 1]."""

    places: Tensor
    """0, 1, 2... in the whole."""
    shares: Tensor
    """The weight of each of a reply's tokens in the update's loss."""
    token_shares: Tensor
    """The same in the mean over the update's micro-batches of their own means over tokens."""


class GroupLoss(Objective):
    def __init__(self, args: Any, entropy: bool = False) -> None:
        self.args = args
        self.needs = Needs(
            replies_a_prompt=args.num_generations, reference=args.beta != 0, entropy=entropy
        )
        self.group = args.num_generations
        """Evaluation has its own."""
        self.lowest = 1 - args.epsilon
        self.highest = 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)

    def scores(self, rollout: ScoredRollout, weights: list[float]) -> Tensor:
        """What `advantages` compares."""
        return rollout.scores

    def compared(self, signals: Signals) -> Groups:
        """The scores of which `frac_reward_zero_std` tells."""
        raise NotImplementedError

    def of_generation(self, batch: Experience) -> dict[str, float]:
        groups = self.compared(batch)
        assert groups.judged is not None
        flat = groups.flat & (groups.judged.sum(1) > min(self.group - 1, 1))
        return {"frac_reward_zero_std": flat.float().mean().item()}

    def shares(self, lengths: Tensor, rollout_tokens: float) -> Tensor:
        """Of replies with `lengths` [micro-batches, replies], were each micro-batch an update.

        `rollout_tokens` is the mean number in a micro-batch, over all of the rollout.
        """
        raise NotImplementedError

    def total(self, batch: WeightedReplies, predicted: Prediction) -> Tensor:
        raise NotImplementedError

    def totals(self, batch: WeightedReplies, predicted: Prediction) -> dict[str, float]:
        """For the log. With an entropy bonus, "policy_loss" is the rest."""
        found = {"loss": self.total(batch, predicted).item()}
        if self.needs.entropy:
            without = predicted._replace(entropy=torch.zeros_like(predicted.logp))
            found["policy_loss"] = self.total(batch, without).item()
        return found

    def figures(self, batch: WeightedReplies, predicted: Prediction) -> dict[str, Tensor]:
        """For the log: values of each token or, as [replies, 1], of each reply."""
        raise NotImplementedError

    def moves(self, batch: WeightedReplies) -> Tensor:
        """[replies]: those that have a gradient."""
        return batch.advantages.any(1)

    def mini_batch(self, batch: WeightedReplies) -> Experience:  # type: ignore[override]
        self._seen = batch.logp.new_zeros(2, *batch.logp.shape)
        moving = (self.moves(batch) & batch.mask.any(1)).cpu()
        moving[0] |= not moving.any()
        return batch if moving.all() else batch[moving.nonzero()[:, 0]]

    def loss(  # type: ignore[override]
        self, batch: WeightedReplies, predicted: Prediction
    ) -> tuple[Tensor, dict[str, Tensor]]:
        rows = batch.places[:, 0]
        self._seen[0, rows] = predicted.logp.detach() - batch.logp
        if predicted.entropy is not None:
            self._seen[1, rows] = predicted.entropy.detach()
        return self.total(batch, predicted), {}

    def predicted(self, batch: WeightedReplies) -> Prediction:
        """What the ranks' passes have just given. Replies that took none are as sampled."""
        ranks.add_up([self._seen])
        entropy = self._seen[1] if self.needs.entropy else -batch.logp
        return Prediction(batch.logp + self._seen[0], None, entropy)

    def clipped(self, ratio: Tensor, advantages: Tensor, most: float | None = None) -> Tensor:
        held = ratio.clamp(self.lowest, self.highest)
        free = ratio if most is None else ratio.clamp_max(most)
        return -torch.minimum(free * advantages, held * advantages)

    def clip_figures(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        low = (ratio < self.lowest) & (advantages < 0)
        high = (ratio > self.highest) & (advantages > 0)
        figures = {"low_mean": low, "high_mean": high, "region_mean": low | high}
        figures |= {"low_min": low, "high_max": high}
        return {f"clip_ratio/{name}": x for name, x in figures.items()}


def _for_each_reply(gains: Tensor, judged: Tensor | None, kl: Tensor) -> ops.Advantages:
    """An unjudged reply has none, but its tokens count."""
    gains = gains.reshape(-1).nan_to_num(0)
    gains = gains if judged is None else gains.where(judged, 0)
    return ops.Advantages(gains[:, None], torch.zeros_like(kl), kl)


def _log_ratio(batch: WeightedReplies, predicted: Prediction) -> Tensor:
    return (predicted.logp - batch.logp).where(batch.mask, 0)


def _reply_mean(x: Tensor, mask: Tensor) -> Tensor:
    return x.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp_min(1)


class GRPOLoss(GroupLoss):
    def __init__(self, args: Any) -> None:
        super().__init__(args, entropy=args.entropy_coef != 0)
        self._apart = args.multi_objective_aggregation == "normalize_then_sum"
        # Rewards that are normalised in their groups have a mean of 0 in each, and in the batch.
        self._scale: AdvantageScale = "batch" if self._apart else args.scale_rewards

    def scores(self, rollout: ScoredRollout, weights: list[float]) -> Tensor:
        if not self._apart:
            return rollout.scores
        total = torch.zeros(len(rollout))
        for own, weight in zip(map(torch.tensor, rollout.rewards.values()), weights, strict=True):
            judged = ~own.isnan()
            gains = Groups.of(own, judged, self.group).above_mean("group").view(-1)
            total += weight * gains.where(judged, 0)
        return total.masked_fill(rollout.scores.isnan(), math.nan)

    def compared(self, signals: Signals) -> Groups:
        groups = Groups.of(signals.scores, signals.judged, self.group)
        return groups.as_one() if self._scale == "batch" else groups

    def advantages(self, signals: Signals) -> ops.Advantages:
        gains = Groups.of(signals.scores, signals.judged, self.group).above_mean(self._scale)
        return _for_each_reply(gains, signals.judged, torch.zeros_like(signals.logp))

    def shares(self, lengths: Tensor, rollout_tokens: float) -> Tensor:
        replies = lengths.shape[1]
        divisor = {
            "grpo": replies * lengths.clamp_min(1),
            "sapo": replies * lengths.clamp_min(1),
            "bnpo": lengths.sum(1, keepdim=True).clamp_min(1),
            "dr_grpo": replies * self.args.max_completion_length,
            "luspo": replies,
        }.get(self.args.loss_type, rollout_tokens)
        return torch.ones_like(lengths) / divisor

    def moves(self, batch: WeightedReplies) -> Tensor:
        return super().moves(batch) | (self.needs.reference or self.needs.entropy)

    def _ratio(self, log_ratio: Tensor, mask: Tensor) -> Tensor:
        by_token = self.args.importance_sampling_level == "token"
        return (log_ratio if by_token else _reply_mean(log_ratio, mask)).exp()

    def _kl(self, batch: WeightedReplies, predicted: Prediction) -> Tensor:
        kl = ops.kl_estimate(
            predicted.logp, batch.ref_logp, kind="k3", mask=batch.mask, backend=batch.backend
        )
        return kl * _log_ratio(batch, predicted).exp() if self.args.use_bias_correction_kl else kl

    def _vespo_weight(self, log_ratio: Tensor, advantages: Tensor) -> Tensor:
        """w^k exp(lambda (1 - w)), for the whole reply's ratio w."""
        args = self.args
        bounded = log_ratio.detach().clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)
        log_w = bounded.sum(1, keepdim=True).clamp(math.log(_LEAST_RATIO), _LOG_RATIO_BOUND)
        power = torch.where(advantages < 0, args.vespo_k_neg, args.vespo_k_pos)
        decay = torch.where(advantages < 0, args.vespo_lambda_neg, args.vespo_lambda_pos)
        return (power * log_w - decay.clamp_min(1e-4) * log_w.expm1()).exp().nan_to_num(0, 0)

    def _policy_loss(self, batch: WeightedReplies, predicted: Prediction) -> Tensor:
        args, advantages = self.args, batch.advantages
        log_ratio = _log_ratio(batch, predicted)
        ratio = self._ratio(log_ratio, batch.mask)
        if args.loss_type in CLIPPED:
            loss = self.clipped(ratio, advantages, args.delta)
        elif args.loss_type == "cispo":
            loss = -ratio.detach().clamp_max(args.epsilon_high) * advantages * predicted.logp
        elif args.loss_type == "sapo":
            slope = torch.where(
                advantages > 0, args.sapo_temperature_pos, args.sapo_temperature_neg
            )
            loss = -4 / slope * (slope * (ratio - 1)).sigmoid() * advantages
        else:
            loss = -self._vespo_weight(log_ratio, advantages) * advantages * predicted.logp
        if args.off_policy_mask_threshold is None:
            return loss
        drift = -_reply_mean(log_ratio.detach(), batch.mask)
        return loss * ((advantages >= 0) | (drift <= args.off_policy_mask_threshold))

    def total(self, batch: WeightedReplies, predicted: Prediction) -> Tensor:
        loss = self._policy_loss(batch, predicted)
        if self.needs.reference:
            loss = loss + self.args.beta * self._kl(batch, predicted)
        loss = loss * batch.shares
        if self.needs.entropy:
            assert predicted.entropy is not None
            loss = loss - self.args.entropy_coef * predicted.entropy * batch.token_shares
        return loss.where(batch.mask, 0).sum()

    def figures(self, batch: WeightedReplies, predicted: Prediction) -> dict[str, Tensor]:
        args, advantages = self.args, batch.advantages
        log_ratio = _log_ratio(batch, predicted)
        ratio = self._ratio(log_ratio, batch.mask)
        figures = {"kl": self._kl(batch, predicted)} if self.needs.reference else {}
        if self.needs.entropy:
            figures["entropy_coef"] = torch.full_like(advantages, args.entropy_coef)
        if args.loss_type in CLIPPED:
            return figures | self.clip_figures(ratio.clamp_max(args.delta or math.inf), advantages)
        if args.loss_type == "cispo":
            return figures | {"cispo_clip_ratio": (ratio > args.epsilon_high) & (advantages > 0)}
        if args.loss_type == "vespo":
            return figures | {"vespo/phi_seq_mean": self._vespo_weight(log_ratio, advantages)}
        return figures


class RLOOLoss(GroupLoss):
    """A whole reply is one action, with one ratio."""

    def _kl(self, signals: Signals) -> Tensor:
        return (signals.logp - signals.ref_logp).where(signals.mask, 0)

    def compared(self, signals: Signals) -> Groups:
        scores = signals.scores
        if bounds := self.args.reward_clip_range:
            scores = scores.clamp(*bounds)
        penalised = scores - self.args.beta * self._kl(signals).sum(1)
        return Groups.of(penalised, signals.judged, self.group)

    def advantages(self, signals: Signals) -> ops.Advantages:
        groups = self.compared(signals)
        gains = groups.above(groups.mean_of_others())
        assert groups.judged is not None
        with_baseline = groups.judged & (groups.judged.sum(1, keepdim=True) > 1)
        if self.args.normalize_advantages:
            gains = Groups.of(gains, with_baseline, gains.numel()).above_mean("batch")
        return _for_each_reply(gains, with_baseline.view(-1), self._kl(signals))

    def of_generation(self, batch: Experience) -> dict[str, float]:
        kl = {"kl": batch.kl.sum().item() / batch.tokens} if self.needs.reference else {}
        return kl | super().of_generation(batch)

    def shares(self, lengths: Tensor, rollout_tokens: float) -> Tensor:
        return torch.ones_like(lengths) / lengths.shape[1]

    def _ratio(self, batch: WeightedReplies, predicted: Prediction) -> Tensor:
        return _log_ratio(batch, predicted).sum(1, keepdim=True).exp()

    def total(self, batch: WeightedReplies, predicted: Prediction) -> Tensor:
        return (self.clipped(self._ratio(batch, predicted), batch.advantages) * batch.shares).sum()

    def figures(self, batch: WeightedReplies, predicted: Prediction) -> dict[str, Tensor]:
        return self.clip_figures(self._ratio(batch, predicted), batch.advantages)
