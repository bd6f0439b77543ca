"""The algorithm: sample, score, find advantages, update. It knows nothing of files."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from fastppo.config.defaults import JobTraits, settled
from fastppo.config.options import EvalSampling
from fastppo.config.training import PPOConfig
from fastppo.errors import TrainingError, check_type
from fastppo.model import MultiAdapterModel
from fastppo.train import roles
from fastppo.train import state as states
from fastppo.train.batching.batches import mini_batches, prompt_batches
from fastppo.train.batching.memory import memory_limit
from fastppo.train.batching.prompts import SAMPLING, PromptLimits, PromptRow, seed_for
from fastppo.train.batching.rows import Rows, rows_of
from fastppo.train.batching.sizing import SamplingLoad, fitted
from fastppo.train.control import ScoreControl
from fastppo.train.kernels import settle_kernels
from fastppo.train.monitor import metrics
from fastppo.train.monitor.alarms import Alarms, AlarmState
from fastppo.train.monitor.evaluation import evaluate
from fastppo.train.monitor.replies import reply_shares
from fastppo.train.objectives import OBJECTIVES, Experience, Objective, Signals
from fastppo.train.resampling import without_flat_groups
from fastppo.train.rewards import Progress, Reward, Rewards, is_calibrated, is_learned
from fastppo.train.rollout import Rollout, ScoredRollout
from fastppo.train.samplers import Factories, Sampler, choose_sampler
from fastppo.train.scorer import Scorer
from fastppo.train.update.learner import Learner


class PPOAlgorithm:
    """Trains the adapter `policy` against `reward`, near the reference.

    `reward` is a reward adapter's name, a function of (prompts, replies), or a list of
    (either, weight). By default it is the adapter "reward", if there is one. `critic` is a critic
    adapter's name, or a smaller model with an adapter "critic"; by default, the policy's head.
    `objective` takes the place of `config.algorithm`, and `sampler` of the model's own generation.
    `environment` is a class whose methods the policy may call as tools, over several turns.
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
        objective: Objective | None = None,
        sampler: Sampler | None = None,
        environment: Factories | None = None,
    ) -> None:
        config = roles.config_for(model, config, PPOConfig)
        roles.check_policy(model, policy)
        self.model, self.policy = model, policy
        job = JobTraits.on(model, episodes=environment is not None)._replace(
            learned_reward=is_learned(model, reward, environment is not None),
            calibrated=is_calibrated(model, reward),
            group=objective.needs.replies_a_prompt if objective else None,
        )
        config = settled(config, job)
        replies = SamplingLoad.of(config, job.group)
        self.config = config = fitted(config, model, policy, replies=replies)
        settle_kernels(model, policy, min(config.rows_in_flight, replies.rows))
        self.objective = objective or OBJECTIVES[config.algorithm](config)
        self.sampler = choose_sampler(model, config, sampler, environment)
        needs = self.objective.needs
        self.critic = roles.choose_critic(model, policy, critic, needs.values)
        teacher = roles.choose_teacher(model, needs.teacher)
        rewards = Rewards(
            model,
            reward,
            required=needs.reward,
            further=self.sampler.rewards,
            timeout=config.reward_timeout,
            progress=lambda: Progress(self.steps, config.steps),
        )
        self.scorer = Scorer(model, config, rewards, self.critic, teacher, needs.reference)
        context = min(self.scorer.context, self.sampler.context or model.context)
        limits = PromptLimits.of(config, context, memory_limit(model, config))
        self.limits = limits._replace(as_read=self.sampler.as_read)
        self.learner = Learner(self.scorer, self.objective, policy, pretrain_texts)
        self.optimizer, self.ema = self.learner.optimizer, self.learner.ema
        self.control = ScoreControl(config.kl_coef)
        self.alarms = Alarms(config, model.device, needs, rewards.learned)
        self.steps = 0
        self.mid_step = False
        """True from a step's first change to its last: such a state cannot be resumed from."""
        self._rollouts_in_step = 0

    def rollout(self, prompts: Sequence[PromptRow], seed: int | None = None) -> ScoredRollout:
        """Samples replies and scores them. Every rank gives all the prompts, and gets them all."""
        prompts = rows_of(prompts, "prompts", self.model.text)
        seed = self.sampling_seed if seed is None else seed
        config, keeping = self.config, self.learner.keeping
        keeping.start_rollout()
        if config.resample_flat_groups:
            how = config, self.control, keeping.drop_groups
            rollout = without_flat_groups(self._draw, prompts, seed, *how)
        else:
            rollout = self._draw(prompts, seed)
        self._rollouts_in_step += 1
        return rollout

    @property
    def sampling_seed(self) -> int:
        """Of the next rollout."""
        return seed_for(self.config.seed, SAMPLING, self.steps, self._rollouts_in_step)

    def in_groups(self, prompts: Sequence[PromptRow]) -> list[PromptRow]:
        return [row for row in prompts for _ in range(self.objective.needs.replies_a_prompt)]

    def _draw(self, prompts: Sequence[PromptRow], seed: int) -> ScoredRollout:
        group = self.objective.needs.replies_a_prompt
        rows = self.in_groups(prompts)
        with self.learner.keeping.sampling(len(rows), group, self.steps, seed):
            return self.scorer.drawn(self.sampler, rows, self.policy, seed, group)

    def step(self, rollout: Rollout) -> dict[str, float]:
        """Learns from a batch of replies, and returns the step's metrics."""
        check_type("rollout", rollout, Rollout, "a Rollout, as from trainer.rollout(prompts)")
        config, learner = self.config, self.learner
        rollout = self.scorer.whole(rollout, self.policy)
        group_size = self.objective.needs.replies_a_prompt
        rollout.check_groups(group_size)
        few_kl = self.scorer.sampled_kl(rollout, self.policy)
        start = time.perf_counter()
        self.mid_step = True

        scores = self.control.shape_scores(config, rollout.scores, rollout.ended)
        signals = Signals.of(rollout, scores, self.control.kl_coef, self.model.placement.backend)
        targets = self.objective.advantages(signals)
        importance = config.importance_cap, config.importance_level, config.importance_mode
        batch = Experience.joining(rollout, signals, targets, *importance)
        learned = batch.finished(rollout.ended) if config.mask_unfinished else batch

        updates = []
        for rows in mini_batches(config, len(rollout), group_size, self.steps):
            updates.append(learner.backward(learned[rows]))
            if learner.moved_too_far(updates[-1]):
                break
            updates[-1] |= learner.update(self.steps, len(updates))
        learner.average()

        row = metrics.of_step(self.steps, rollout, batch, updates, few_kl, group_size)
        row |= {f"replies/{x}": y for x, y in reply_shares(rollout, self.scorer).items()}
        if (judged := len(rollout) - int(row["objective/unjudged"])) > 0:
            self.control.adapt_kl(config, row["objective/kl"], judged)
        self.alarms.watch(row, rollout)
        self.steps += 1
        self._rollouts_in_step = 0
        self.mid_step = False
        return row | metrics.costs(rollout, time.perf_counter() - start, self.model.device)

    def evaluate(
        self,
        prompts: Rows,
        adapter: str | None = None,
        *,
        samples: int = 1,
        temperature: float | None = None,
        min_p: float | None = None,
        pass_score: float = 1.0,
        pass_reward: str | None = None,
    ) -> dict[str, float]:
        """The held-out metrics of the policy, or of another adapter. Nothing is learned.

        A `temperature` of 0 is greedy. With several `samples` a prompt there is pass@k, where a
        reply passes with `pass_score` or more from the reward `pass_reward`, by default the first.
        """
        attempts = EvalSampling(samples, temperature, min_p, pass_score, pass_reward)
        prompts = rows_of(prompts, "prompts", self.model.text)
        self.limits.check(self.model.text, prompts)
        found = evaluate(self.sampler, self.scorer, prompts, adapter or self.policy, attempts)
        return {f"eval/{key}": value for key, value in found.summary().items()}

    def batches(self, prompts: Sequence[PromptRow]) -> Iterator[list[PromptRow]]:
        """The prompts of each remaining step."""
        group = self.objective.needs.replies_a_prompt
        return prompt_batches(self.config, prompts, group, self.steps)

    def state_dict(self, copy: bool = True) -> states.State:
        """All that an exact resume needs. Without `copy`, its tensors change with the next step."""
        if self.mid_step:
            raise TrainingError("the last step failed half-way; go back to an earlier state")
        values = {
            "steps": self.steps,
            "rollouts_in_step": self._rollouts_in_step,
            "control": asdict(self.control),
            "alarms": asdict(self.alarms.state),
        }
        return states.collect(self.model, self.learner.adapters, self.optimizer, values, copy)

    def load_state_dict(self, state: states.State) -> None:
        states.restore(self.model, self.learner.adapters, self.optimizer, state)
        self.steps = state["steps"]
        self._rollouts_in_step = state.get("rollouts_in_step", 0)
        self.control = ScoreControl(**state["control"])
        self.alarms.state = AlarmState.of(state["alarms"])
        self.mid_step = False
