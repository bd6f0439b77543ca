"""A policy's trainer with its prompts: what is held out, what is kept, and when to stop."""

from collections.abc import Sequence
from typing import NamedTuple

from fastppo.config.defaults import SettledConfig
from fastppo.config.fields import Row, filled
from fastppo.config.options import PolicyOptions
from fastppo.errors import InputError, log
from fastppo.files import Files
from fastppo.model.io.saved import checksum
from fastppo.run_files import ALARMS, BEST, EMA, POLICY, REFERENCE, SAMPLES, STEP
from fastppo.runs.checkpoint import State
from fastppo.runs.folder import RunFolder
from fastppo.runs.reporter import Reporter
from fastppo.runs.splitting import FEWEST_ROWS, count_among, hold_out_for, prompt_key, split_prompts
from fastppo.runs.training import Step, Training
from fastppo.train.batching.prompts import PromptRow
from fastppo.train.jobs import samples
from fastppo.train.jobs.held_out import GREEDY_PROMPTS, HeldOut, HeldOutState, Judge
from fastppo.train.jobs.profile import profiled_step
from fastppo.train.ppo import PPOAlgorithm
from fastppo.train.state import weights_of


class RewardTraits(NamedTuple):
    given: bool
    learned: bool
    episodes: bool


class PromptSplit(NamedTuple):
    options: PolicyOptions
    """With what was left open chosen."""
    trained: Sequence[PromptRow]
    scored: Sequence[PromptRow] = ()
    from_the_user: bool = False
    """Whether those that are scored were given apart."""

    @classmethod
    def of(
        cls,
        options: PolicyOptions,
        config: SettledConfig,
        reward: RewardTraits,
        rows: Sequence[PromptRow],
        given: Sequence[PromptRow],
        reporter: Reporter,
    ) -> "PromptSplit":
        if given and options.hold_out:
            raise InputError("--eval-prompts are the held-out prompts; drop --hold-out")
        choices = hold_out_for(list(map(prompt_key, rows)), rows_differ=reward.episodes)
        options = filled(options, choices | ({"hold_out": 0} if given or not reward.given else {}))
        trained, held_out = split_prompts(rows, options.hold_out, options.hold_out_by)
        if not (held_out := given or held_out):
            needs = f"a file of {FEWEST_ROWS} different prompts, --hold-out or --eval-prompts"
            reporter.say(
                "No prompts are held out, so nothing judges the run and there is no best/; "
                f"that takes {needs if reward.given else 'a --reward'}"
            )
            return cls(options, trained)
        options = filled(options, options.choices(config, len(held_out), reward.learned))
        scored = held_out[: options.eval_size]
        reporter.say(
            f"{len(held_out):,} prompts are held out; "
            f"{len(scored)} of them are scored every {options.eval_every} steps"
        )
        if given and (count := count_among(scored, trained)):
            log.warning(
                "%d of the %d held-out prompts are also trained on, so their reward flatters the "
                "policy; remove them from one of the files, or drop --eval-prompts",
                count,
                len(scored),
            )
        return cls(options, trained, scored, bool(given))


class PolicyTraining(Training):
    several_updates = True

    def __init__(
        self,
        trainer: PPOAlgorithm,
        prompts: PromptSplit,
        reporter: Reporter,
        judge: Judge | None = None,
    ) -> None:
        self.trainer: PPOAlgorithm = trainer
        self.label = trainer.config.algorithm.upper()
        self.total = trainer.config.steps
        self.prompts = prompts
        self.options = prompts.options
        self.reporter = reporter
        self._profiled: int | None = None

        model = trainer.model
        # Each of these is a subfolder of the run, by its key.
        self._policies = {POLICY: model.adapter(trainer.policy)}
        if trainer.ema:
            self._policies[POLICY + EMA] = model.adapter(trainer.ema)
        self._reference = {x: model.adapter(x) for x in [REFERENCE] if x in model.adapters}
        self._reference_sum = checksum(weights_of(self._reference))
        self.held_out = None
        if prompts.scored:
            sampling = self.options.eval_sampling()
            sampling.check_reward(trainer.scorer.rewards.names)
            spare = prompts.trained[:GREEDY_PROMPTS]
            self.held_out = HeldOut(trainer, self._policies, prompts.scored, sampling, judge, spare)

    @property
    def learning(self) -> bool:
        return self.trainer.mid_step

    def next_batch(self) -> list[PromptRow]:
        return next(self.trainer.batches(self.prompts.trained))

    def step(self) -> Step:
        trainer = self.trainer
        if trainer.steps == self._profiled:
            row, rollout = profiled_step(trainer, self.next_batch(), self.reporter)
        else:
            rollout = trainer.rollout(self.next_batch())
            row = trainer.step(rollout)
        alarms = [alarm._asdict() for alarm in trainer.alarms.latest]
        return Step(
            row, (rollout,), {SAMPLES: samples.of_step(row["step"], rollout), ALARMS: alarms}
        )

    def begin(self, folder: RunFolder) -> None:
        if self.options.profile:
            self._profiled = min(self.trainer.steps + 1, self.total - 1)
        for name, adapter in self._reference.items():  # so that the run needs no other folder
            folder.write(self.trainer.model.adapter_files(adapter), name)
        if self.held_out and not self.held_out.begun:
            self.held_out.start(must_judge=self.prompts.from_the_user)

    def evaluate(self, step: int) -> Row:
        if not self.held_out:
            return {}
        figures = self.held_out.start_metrics(step)
        done = self.trainer.steps
        if done % (self.options.eval_every or self.total) == 0 or done == self.total:
            figures |= self.held_out.score()
        return figures | self.held_out.time_taken()

    def snapshot(self) -> Files:
        return self.trainer.model.adapter_files(self._policies[POLICY])

    def publish(self, folder: RunFolder) -> None:
        best = self.held_out.best if self.held_out else {}
        for name, adapter in (self._policies | best).items():
            folder.write(self.trainer.model.adapter_files(adapter), name)

    def state(self) -> tuple[State, Row]:
        tensors, values = self.held_out.state() if self.held_out else ({}, {})
        return tensors, values | {"reference": self._reference_sum}

    def load(self, tensors: State, values: Row) -> None:
        if values.get("reference", self._reference_sum) != self._reference_sum:
            raise InputError(
                "the reference is not the one that the run was trained against; "
                f"restore the run's {REFERENCE}/ from a copy"
            )
        if self.held_out:
            self.held_out.load(tensors, values)

    def judge_anew(self, folder: RunFolder) -> str:
        if not (self.held_out and self.held_out.begun):
            return ""
        aside = f"{BEST}-until-{self.trainer.steps}"
        for name, adapter in self.held_out.best.items():
            if not (folder.path / (kept := name.replace(BEST, aside))).exists():
                folder.write(self.trainer.model.adapter_files(adapter), kept)
        self.held_out.standing = HeldOutState()
        return f", so the best is chosen anew; the earlier is {folder.path / aside}"

    def finish(self, folder: RunFolder) -> Row:
        return {}

    @property
    def collapsed(self) -> bool:
        return bool(
            self.trainer.alarms.state.collapsed_steps or (self.held_out and self.held_out.collapsed)
        )

    @property
    def stop_cause(self) -> str | None:
        steps = self.trainer.alarms.state.collapsed_steps
        steps = max(steps, self.held_out.collapsed_steps if self.held_out else 0)
        if self.trainer.steps >= self.total:
            return None
        if 0 < self.options.collapse_patience <= steps:
            return (
                f"the policy has collapsed: for {steps} steps its replies have looped, been alike "
                "or lost their reward; --resume --collapse-patience 0 goes on all the same"
            )
        if self.held_out and self.held_out.gamed:
            return (
                "the trained reward climbs while the judge falls, so it is being gamed; "
                "--resume --judge-patience 0 goes on all the same"
            )
        return None

    def conclusion(self, folder: RunFolder) -> list[str]:
        out = folder.path
        lines = [f"Wrote {out / POLICY}"]
        if self.collapsed:
            last = self.trainer.steps - self.trainer.alarms.state.collapsed_steps - 1
            standing = self.held_out.standing if self.held_out else HeldOutState(sound_step=last)
            steps = range((standing.best_step or 0) + 1, min(last, standing.sound_step) + 1)
            sound = [out / f"{STEP}{x}" for x in folder.kept_steps() if x in steps]
            if not sound and not self.held_out:
                return [*lines, "It has collapsed, and no sound policy was saved after the start"]
            use = sound[-1] if sound else out / BEST
            lines.append(f"It has collapsed. The last sound policy is {use}")
        if not self.held_out:
            return lines
        return [*lines, *self.held_out.verdict(), f"Use {out / BEST}"]
