"""The weights that reinforcement learning changes, and how a mini-batch changes them."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastppo import ranks
from fastppo.config.training import LORA_RATE, in_steps
from fastppo.errors import InputError
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.multi_adapter import REFERENCE
from fastppo.train.batching.prompts import PRETRAINING, seed_for
from fastppo.train.batching.sizing import accumulate_within_memory
from fastppo.train.monitor.metrics import APPROX_KL, RATIO_ERROR, Statistics
from fastppo.train.objectives import Experience, Objective, Prediction
from fastppo.train.roles import Role
from fastppo.train.scorer import Scorer
from fastppo.train.update.keeping import Keeping
from fastppo.train.update.optimizer import Optimizer, schedule_factor
from fastppo.train.update.pretraining import Pretraining
from fastppo.train.update.sharding import optimizer_for


class Learner:
    def __init__(
        self, scorer: Scorer, objective: Objective, policy: str, pretrain_texts: Sequence[str]
    ) -> None:
        self.scorer = scorer
        self.objective = objective
        self.model = model = scorer.model
        self.config = config = scorer.config
        self.policy = Role(model, policy)
        compared = [model.adapter(policy), model.adapters.get(REFERENCE)]
        if config.kl_kind == "full" and not all(x.shares_head for x in compared if x):
            raise InputError(
                "kl_kind 'full' needs the policy and the reference to share the base's head; use k1"
            )
        self.pretraining = Pretraining(model, config, pretrain_texts)
        self.keeping = Keeping(model, config, policy)
        self.adapters = {"policy": model.adapter(policy)}
        """Those that change, by their role in a checkpoint."""
        if scorer.critic and scorer.critic != self.policy:
            self.adapters["critic"] = scorer.critic.model.adapter(scorer.critic.adapter)
        self.optimizer = self._new_optimizer(self.adapters["policy"], self.adapters.get("critic"))
        self.ema = None if config.ema_decay is None else f"{policy}-ema"
        if self.ema:
            if self.ema not in model.adapters:
                model.copy_adapter(policy, self.ema, trainable=False)
            self.adapters["policy-ema"] = model.adapter(self.ema)

    def _new_optimizer(self, actor: Adapter, critic: Adapter | None) -> Optimizer:
        config = self.config
        for_values = critic.parameters() if critic else [actor.head_weight, actor.head_bias]
        rate = config.critic_learning_rate
        if rate is None:  # a head needs a LoRA's rate, which is far above that of whole weights
            rate = config.rate_for(actor) if actor.is_lora else LORA_RATE
        return optimizer_for(config, [(actor.factors, config.rate_for(actor)), (for_values, rate)])

    def backward(self, batch: Experience) -> Statistics:
        """Leaves this rank's part of a mini-batch's gradient in the adapters."""
        batch = self.objective.mini_batch(batch.as_mini_batch())
        plan_for = partial(batch.sequences.plan, model=self.model)
        with self.keeping.learning(batch.sequences):
            parts = accumulate_within_memory(self, plan_for, lambda x: self._loss(batch.take(x)))

        # A rank without rows learns the statistics' names from the others.
        names = [name for stats, _ in parts for name in stats]
        device = self.model.device
        sums = {x: torch.zeros((), device=device) for own in ranks.gather(names) for x in own}
        errors = torch.zeros(ranks.count(), device=device)  # a place for each rank's largest
        for stats, error in parts:
            for name, value in stats.items():
                sums[name] += value.detach()
            errors[ranks.index()].clamp_(min=error)
        ranks.add_up([*sums.values(), errors])
        return {**sums, RATIO_ERROR: errors.max()}

    def _loss(self, micro: Experience) -> tuple[Tensor, tuple[dict[str, Tensor], Tensor]]:
        """(the loss, (its statistics, the largest |ratio - 1|))."""
        critic = self.scorer.critic
        outputs = self.scorer.run(
            micro.sequences,
            [self.policy, critic],
            entropy=self.objective.needs.entropy,
            recompute=self.config.gradient_checkpointing,
        )
        own = outputs[self.policy]
        values = outputs[critic].values if critic else None
        loss, stats = self.objective.loss(micro, Prediction(own.logprobs, values, own.entropy))
        error = torch.where(micro.mask, own.logprobs.detach() - micro.logp, 0).expm1().abs().max()
        return loss, (stats, error)

    def moved_too_far(self, stats: Statistics) -> bool:
        if not self.config.target_kl:
            return False
        if APPROX_KL not in stats:
            raise InputError(f"target_kl needs the objective to report {APPROX_KL}; drop it")
        return bool(stats[APPROX_KL] > 1.5 * self.config.target_kl)

    def update(self, step: int, index: int) -> Statistics:
        """Applies the gradient, as the `index`-th update of `step`."""
        config = self.config
        stats: Statistics = {}
        if config.pretrain_coef:
            seed = seed_for(config.seed, PRETRAINING, step, index)
            loss = self.pretraining.backward(self.policy.adapter, self.optimizer, seed)
            stats["ppo/loss/pretrain"] = loss
        waited = in_steps(config.critic_warmup_steps, config.steps)
        actor = 0.0
        if step >= waited:
            actor = schedule_factor(config, step - waited, config.steps - waited)
        critic = schedule_factor(config, step, config.steps)
        stats["ppo/grad_norm"] = self.optimizer.step(actor, critic)
        stats["ppo/learning_rate"] = actor * config.rate_for(self.adapters["policy"])
        return stats

    @torch.no_grad()
    def average(self) -> None:
        """Moves the policy's moving average, if there is one."""
        if self.config.ema_decay is None:
            return
        averages = self.adapters["policy-ema"].parameters()
        for average, current in zip(averages, self.adapters["policy"].parameters(), strict=True):
            average.lerp_(current, 1 - self.config.ema_decay)
