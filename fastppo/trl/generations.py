"""TRL's arithmetic of generations, micro-batches and updates, on the engine's PPO algorithm."""

import copy
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastppo import ranks
from fastppo.errors import InputError
from fastppo.train.batching.prompts import SAMPLING, SHUFFLING, seed_for
from fastppo.train.objectives import Experience, Prediction, Signals
from fastppo.train.ppo import PPOAlgorithm
from fastppo.train.rollout import ScoredRollout
from fastppo.trl import figures
from fastppo.trl.losses import GroupLoss, WeightedReplies
from fastppo.trl.prompts import PromptSource
from fastppo.trl.trainer import Gradient, Metrics, Translation


class ScoredGeneration(NamedTuple):
    rollout: ScoredRollout
    batch: Experience
    metrics: Metrics


def dealt(replies: int, args: Any, generation: int) -> Tensor:
    """[ranks, micro-batches, replies]: each rank's share of a generation, shuffled."""
    generator = torch.Generator().manual_seed(seed_for(args.seed, SHUFFLING, generation))
    shares = torch.arange(replies).view(ranks.count(), -1)
    shuffled = torch.stack([x[torch.randperm(len(x), generator=generator)] for x in shares])
    return shuffled.view(len(shares), -1, args.per_device_train_batch_size)


class Generations(Translation):
    def __init__(
        self, algorithm: PPOAlgorithm, loss: GroupLoss, prompts: PromptSource, args: Any
    ) -> None:
        self.algorithm, self.loss, self.prompts, self.args = algorithm, loss, prompts, args
        self._cycle = args.steps_per_generation * args.num_iterations
        """The micro-batches from one generation to the next."""
        self._held: dict[int, ScoredGeneration] = {}
        self.last: ScoredGeneration | None = None
        """Of training or of an evaluation, for `log_completions`."""

    @property
    def optimizer(self) -> Any:
        return self.algorithm.optimizer

    @property
    def batches_an_epoch(self) -> int | None:
        return self.prompts.an_epoch and self.prompts.an_epoch * self._cycle

    def check(self, rows: Sequence[Any]) -> None:
        """Refuses prompts that leave no room for a completion, in the words of TRL's config."""
        try:
            self.algorithm.limits.check(self.algorithm.model.text, rows)
        except InputError as error:
            if not (
                advice := re.search(r"(set|(, or )?lower) max_(prompt|new)_tokens.*", str(error))
            ):
                raise
            kept = str(error)[: advice.start()].rstrip("; ")
            raise InputError(
                f"{kept}; lower max_completion_length, or leave long prompts out"
            ) from None

    def backward(self, epoch: int, batches: range) -> Gradient:
        """An update may take part of a generation, several passes over it, or several of them."""
        losses, tokens, metrics = Counter[str](), 0, []
        each = self.args.steps_per_generation
        for number, (_, run) in enumerate(itertools.groupby(batches, lambda x: x // each)):
            part = list(run)
            generation = epoch * (self.prompts.an_epoch or 0) + part[0] // self._cycle
            if part[0] % self._cycle == 0 or generation not in self._held:
                self._held, self.last = {}, None
                self._held[generation] = self.last = self._generate(generation)
                tokens += figures.tokens_in(self.last.rollout)
                metrics.append(self.last.metrics)
            whole = self._held[generation].batch
            rows = self._micro_batches(whole, generation)[:, [x % each for x in part]]
            batch = self._replies(self.loss, whole, rows, len(batches), each)
            if number == 0:
                self.optimizer.zero_grad()
            with self.optimizer.adding():
                self.algorithm.learner.backward(batch)
            predicted = self.loss.predicted(batch)
            losses.update(self.loss.totals(batch, predicted))
            metrics += figures.of_micro_batches(self.loss, batch, predicted, rows.shape)
        return Gradient(losses.pop("loss"), tokens, [*metrics, losses])

    def _micro_batches(self, whole: Experience, generation: int) -> Tensor:
        """As `dealt`. Among those for the same updates, replies of like length go together."""
        args = self.args
        rows = dealt(len(whole.mask), args, generation)
        batches = generation * self._cycle + torch.arange(self._cycle)
        updates = (batches // args.gradient_accumulation_steps).view(args.num_iterations, -1).sum(0)
        keys = updates[:, None] * (whole.mask.shape[1] + 1) + whole.sequences.mask.sum(1)[rows]
        return rows.flatten(1).gather(1, keys.flatten(1).argsort(stable=True)).view_as(rows)

    def _generate(self, generation: int) -> ScoredGeneration:
        rows = self.prompts[generation]
        if self.prompts.an_epoch is None:
            self.check(rows)
        seed = seed_for(self.args.seed, SAMPLING, generation)
        return self._scored(self.loss, self.algorithm.rollout(rows, seed))

    def _scored(self, loss: GroupLoss, rollout: ScoredRollout) -> ScoredGeneration:
        model = self.algorithm.model
        scores = loss.scores(rollout, [x for _, x in self.algorithm.scorer.rewards.sources])
        signals = Signals.of(rollout, scores.nan_to_num(0), self.args.beta, model.placement.backend)
        ends = *model.end_tokens, getattr(model.tokenizer, "pad_token_id", None)  # as TRL tells
        ended = torch.tensor(rollout.ended) | torch.tensor(
            [x[-1] in ends for x in rollout.reply_ids]
        )
        counts = (ended | (not self.args.mask_truncated_completions)).to(model.device)
        judged = ~scores.isnan().to(model.device)
        signals = replace(signals, mask=signals.mask & counts[:, None], judged=judged)
        batch = Experience.joining(rollout, signals, loss.advantages(signals), None)
        metrics = figures.of_rollout(rollout, ended) | loss.of_generation(batch)
        return ScoredGeneration(rollout, batch, metrics)

    @staticmethod
    def _replies(
        loss: GroupLoss, whole: Experience, rows: Tensor, in_update: int, in_generation: int
    ) -> WeightedReplies:
        """`rows` is [ranks, micro-batches, replies]. The counts are of a rank's micro-batches."""
        lengths = whole.sequences.mask.sum(1)[rows.flatten(0, 1)].float()
        mean_tokens = whole.tokens / (in_generation * len(rows))
        device = whole.mask.device

        def in_the_update(shares: Tensor) -> Tensor:
            return shares.view(-1, 1).to(device) / (in_update * len(rows))

        in_own_batch = torch.ones_like(lengths) / lengths.sum(1, keepdim=True).clamp_min(1)
        return WeightedReplies(
            **vars(whole[rows.flatten()]),
            shares=in_the_update(loss.shares(lengths, mean_tokens)),
            token_shares=in_the_update(in_own_batch),
            places=torch.arange(rows.numel(), device=device)[:, None],
        )

    @torch.no_grad()
    def measure(self, dataset: Any) -> tuple[Metrics, int]:
        """As one generation and one micro-batch. Each evaluation has the same random draws."""
        algorithm, args = self.algorithm, self.args
        self.check(rows := list(self.prompts.rows(dataset)))
        loss = copy.copy(self.loss)
        loss.group = args.num_generations_eval or args.num_generations
        prompts = [row for row in rows for _ in range(loss.group)]
        at_once = algorithm.sampler.most_rows or math.lcm(args.generation_batch_size, 64)
        rollout = algorithm.scorer.drawn(
            algorithm.sampler, prompts, algorithm.policy, args.seed, loss.group, at_once
        )
        self.last = scored = self._scored(loss, rollout)
        everything = torch.arange(len(prompts)).view(1, 1, -1)
        batch = self._replies(loss, scored.batch, everything, 1, 1)
        predicted = Prediction(batch.logp, None, -batch.logp)
        (found,) = figures.of_micro_batches(loss, batch, predicted, everything.shape)
        return {**loss.totals(batch, predicted), **scored.metrics, **found}, len(rows)
