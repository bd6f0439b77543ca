"""The PPO loop. Files, checkpoints and evaluation sit beside it, in `fastppo.runs`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastppo import ops, ranks
from fastppo.errors import InputError, warn_once
from fastppo.model import MultiAdapterModel
from fastppo.train import metrics
from fastppo.train.alarms import Alarms
from fastppo.train.algorithms import ALGORITHMS
from fastppo.train.config import PPOConfig
from fastppo.train.control import Control
from fastppo.train.critic import Critic, actor_critic_optimizer, choose_critic
from fastppo.train.experience import Experience
from fastppo.train.optimizer import schedule_factor
from fastppo.train.pretraining import Pretraining
from fastppo.train.prompts import Order, PromptLimits, PromptRow, columns_of, prompt_of, seed_for
from fastppo.train.rewards import Reward, Rewards
from fastppo.train.rollout import Rollout
from fastppo.train.scorer import Scorer

_SAMPLING, _SHUFFLING, _PRETRAINING = range(3)


class PPOTrainer:
    """Trains the adapter `policy` against `reward`, near the reference.

    `reward` is a reward adapter's name, a function of (prompts, replies), or a list of
    (either, weight). By default it is the adapter "reward", if there is one. `critic` is a critic
    adapter's name, or a smaller model with an adapter "critic"; by default, the policy's head.
    """

    def __init__(
        self,
        model: MultiAdapterModel,
        config: PPOConfig | None = None,
        reward: Reward | None = None,
        *,
        policy: str = "policy",
        critic: str | MultiAdapterModel | None = None,
        pretrain_texts: Sequence[str] = (),
    ) -> None:
        self.model, self.policy = model, policy
        self.config = config = config or PPOConfig()
        self.critic = choose_critic(model, policy, critic, config.algorithm)
        if config.kl_kind == "full" and model.adapter(policy).network is not None:
            raise InputError("kl_kind 'full' needs the policy to share the base's head; use k1")
        model.check_kernels()
        if reward is None and "reward" in model.adapters:
            reward = "reward"
        self.scorer = Scorer(model, config, Rewards(model, reward), self.critic)
        self.pretraining = Pretraining(model, config, pretrain_texts)
        self.optimizer = actor_critic_optimizer(model, policy, self.critic, config)
        context = min(model.context, (self.critic.model if self.critic else model).context)
        self.limits = PromptLimits(context, config.max_new_tokens, config.max_prompt_tokens)
        self.ema = None if config.ema_decay is None else f"{policy}-ema"
        if self.ema and self.ema not in model.adapters:
            model.copy_adapter(policy, self.ema, trainable=False)
        self.control, self.alarms = Control(config.kl_coef), Alarms(config, model.device)
        self.steps = 0
        self.mid_step = False
        """True from a step's first change to its last: such a state cannot be resumed from."""
        self._sampled_in_step = 0
        if config.top_k or config.top_p < 1 or config.min_new_tokens:
            warn_once(
                "top_k, top_p and min_new_tokens bend the sampling away from the policy, which "
                "biases the KL estimate; kl_kind 'full' or 'k3' cannot go negative"
            )

    def train(
        self,
        prompts: Sequence[PromptRow],
        on_step: Callable[[dict[str, float], Rollout], None] | None = None,
    ) -> list[dict[str, float]]:
        """Runs up to `config.steps`, and returns each step's metrics."""
        self.limits.check(self.model.text, prompts)
        history = []
        for batch in self.batches(prompts):
            rollout = self.rollout(batch)
            history.append(self.step(rollout))
            if on_step:
                on_step(history[-1], rollout)
        return history

    def batches(self, prompts: Sequence[PromptRow]) -> Iterator[list[PromptRow]]:
        """The prompts of each remaining step."""
        order = Order(len(prompts), self.config.seed)
        size = self.config.batch_size // self.config.replies_a_prompt
        for step in range(self.steps, self.config.steps):
            yield [prompts[index] for index in order.take(step * size, size)]

    def rollout(self, prompts: Sequence[PromptRow]) -> Rollout:
        """Samples replies and scores them. Every rank gives all the prompts, and gets them all."""
        seed = seed_for(self.config.seed, _SAMPLING, self.steps, self._sampled_in_step)
        self._sampled_in_step += 1
        rows = [row for row in prompts for _ in range(self.config.replies_a_prompt)]
        own = partial(self.sample, rows, self.policy, seed, ranks.share(len(rows)))
        return self.scorer.everywhere(own, self.policy)

    def sample(
        self, prompts: Sequence[PromptRow], adapter: str, seed: int, rows: slice = slice(None)
    ) -> Rollout:
        """Unscored replies to these `rows` of the prompts, from any adapter."""
        config, text, start = self.config, self.model.text, time.perf_counter()
        seeds, prompts = [seed_for(seed, row) for row in range(len(prompts))[rows]], prompts[rows]
        if not seeds:
            return Rollout([], [])
        out = self.model.generate(
            [self.limits.encode(text, row) for row in prompts],
            adapter,
            config.max_new_tokens,
            min_new_tokens=config.min_new_tokens,
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            stop=config.stop,
            seed=seeds,
            batch_size=config.generation_batch_size,
        )
        rollout = Rollout(
            out.prompt_ids, out.reply_ids, columns=columns_of(prompts), ended=out.ended
        )
        if out.replies is not None:
            rollout.prompts = [text.render(prompt_of(row)) for row in prompts]
            rollout.replies = out.replies
        if self.model.placement.on_cpu_kernels:  # only there does decoding have training's bits
            rollout.logprobs = out.logprobs
            rollout.values = out.values if self.critic == Critic(self.model, adapter) else None
        else:
            rollout.sampler_logprobs = out.logprobs
        rollout.metrics["time/generate"] = time.perf_counter() - start
        return rollout

    def step(self, rollout: Rollout) -> dict[str, float]:
        """One PPO step on a batch of replies. Returns its metrics."""
        rollout = self._whole(rollout)
        assert rollout.scores is not None
        config, start = self.config, time.perf_counter()
        self.mid_step = True
        scores = self.control.shape_scores(config, rollout.scores, rollout.ended)
        kl_coef = self.control.kl_coef
        batch = Experience.of(rollout, scores, kl_coef, config, self.model.decoder.backend)

        updates: list[dict[str, Any]] = []
        for rows in self._mini_batches(len(rollout)):
            updates.append(self._backward(batch[rows]))
            if config.target_kl and updates[-1]["ppo/policy/approxkl"] > 1.5 * config.target_kl:
                break
            updates[-1] |= self._update(len(updates))

        row = {"step": self.steps, "objective/kl_coef": kl_coef}
        row |= metrics.rollout_metrics(rollout, batch) | metrics.update_metrics(updates)
        self.control.adapt_kl(config, row["objective/kl"], len(rollout))
        self._average()
        self.alarms.watch(row, rollout)
        self.steps, self._sampled_in_step, self.mid_step = self.steps + 1, 0, False
        return row | metrics.costs(rollout, time.perf_counter() - start, self.model.device)

    def _whole(self, rollout: Rollout) -> Rollout:
        if not rollout.of_all_ranks:
            own, scoring = rollout, rollout.metrics.get("time/score", 0)
            rollout = self.scorer.everywhere(lambda: own, self.policy)
            rollout.metrics["time/score"] += scoring
        size, prompts = self.config.replies_a_prompt, rollout.prompt_ids
        if len(prompts) % size or any(x != prompts[i - i % size] for i, x in enumerate(prompts)):
            raise InputError(
                f"{self.config.algorithm} compares replies to one prompt; "
                f"give each prompt {size} times in a row, or change group_size"
            )
        return rollout

    def _mini_batches(self, replies: int) -> Iterator[Tensor]:
        shuffler = torch.Generator().manual_seed(seed_for(self.config.seed, _SHUFFLING, self.steps))
        for _ in range(self.config.epochs):
            yield from torch.randperm(replies, generator=shuffler).split(self.config.update_size)

    def _backward(self, batch: Experience) -> dict[str, Any]:
        """Leaves this rank's part of a mini-batch's gradient in the adapters."""
        config, device = self.config, self.model.device
        if config.whiten == "mini-batch":
            whitened = ops.whiten(batch.advantages, batch.mask, backend=self.model.decoder.backend)
            batch = replace(batch, advantages=whitened)
        self.optimizer.zero_grad()
        tokens, lengths = max(int(batch.sequences.mask.sum()), 1), batch.sequences.lengths.tolist()
        sums = torch.zeros(len(metrics.LOSS_KEYS), device=device)
        errors = torch.zeros(ranks.count(), device=device)  # a place for each rank's largest
        for stats, error in self.optimizer.accumulate(
            lengths, lambda x: self._loss(batch[x], tokens)
        ):
            sums += torch.stack(stats)
            errors[ranks.index()].clamp_(min=error)
        ranks.add_up([sums, errors])
        return dict(zip(metrics.LOSS_KEYS, sums, strict=True)) | {metrics.RATIO_ERROR: errors.max()}

    def _loss(self, micro: Experience, tokens: int) -> tuple[Tensor, tuple[ops.PPOStats, Tensor]]:
        """(a micro-batch's share of the mean over `tokens`, (statistics, largest |ratio - 1|))."""
        config, backend = self.config, self.model.decoder.backend
        outputs, values = self.scorer.run(
            micro.sequences,
            [self.policy],
            with_values=True,
            entropy=config.entropy_coef > 0,
            gradient_checkpointing=config.gradient_checkpointing,
        )
        logp, entropy = outputs[self.policy].logprobs, outputs[self.policy].entropy
        loss, stats = ops.ppo_loss(
            *(logp, micro.logp, micro.advantages),
            *(micro.values if values is None else values, micro.values, micro.returns),
            micro.mask,
            clip=config.clip,
            value_clip=config.value_clip,
            value_coef=config.value_coef,
            weights=micro.weights,
            token_count=tokens,
            backend=backend,
        )
        if entropy is not None:
            loss = loss - config.entropy_coef * entropy.sum() / tokens
        if ALGORITHMS[config.algorithm].kl_in_loss:
            kl = ops.kl_estimate(logp, micro.ref_logp, kind="k3", mask=micro.mask, backend=backend)
            loss = loss + self.control.kl_coef * kl.sum() / tokens
        error = torch.where(micro.mask, logp.detach() - micro.logp, 0).expm1().abs().max()
        return loss, (stats, error)

    def _update(self, index: int) -> dict[str, Any]:
        config, row = self.config, dict[str, Any]()
        if config.pretrain_coef:
            seed = seed_for(config.seed, _PRETRAINING, self.steps, index)
            row["ppo/loss/pretrain"] = self.pretraining.backward(self.policy, self.optimizer, seed)
        waited = config.critic_warmup_steps
        actor = 0.0
        if self.steps >= waited:
            actor = schedule_factor(config, self.steps - waited, config.steps - waited)
        norm = self.optimizer.step(actor, schedule_factor(config, self.steps, config.steps))
        rate = actor * config.rate_for(self.model.adapter(self.policy))
        return row | {"ppo/grad_norm": norm, "ppo/learning_rate": rate}

    @torch.no_grad()
    def _average(self) -> None:
        if self.ema and self.config.ema_decay is not None:
            both = (self.model.adapter(name).parameters() for name in (self.ema, self.policy))
            for average, current in zip(*both, strict=True):
                average.lerp_(current, 1 - self.config.ema_decay)
