"""The trainers that users hold: each algorithm with a `train` that drives it through the loop."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fastppo.config.fields import Row, filled, setting
from fastppo.config.options import PolicyOptions, RunOptions
from fastppo.config.training import UpdateConfig
from fastppo.errors import InputError, log
from fastppo.model import MultiAdapterModel
from fastppo.run_files import REFERENCE
from fastppo.runs import paths, resuming
from fastppo.runs.folder import RunFolder
from fastppo.runs.loop import OnStep, Run, take_steps
from fastppo.runs.record import describe
from fastppo.runs.reporter import Reporter
from fastppo.runs.tracking import check_trackers
from fastppo.runs.training import Training
from fastppo.text import is_conversation
from fastppo.text.examples import Example, PreferencePair
from fastppo.text.template import as_messages
from fastppo.train.batching.prompts import columns_of, prompt_of
from fastppo.train.batching.rows import Rows, rows_of
from fastppo.train.jobs.policy import PolicyTraining, PromptSplit, RewardTraits
from fastppo.train.jobs.supervised import SupervisedTraining, hold_out_choices, prompts_of
from fastppo.train.ppo import PPOAlgorithm
from fastppo.train.supervised.algorithm import AdapterAlgorithm, Item
from fastppo.train.supervised.dpo import DPOAlgorithm
from fastppo.train.supervised.members import EnsembleAlgorithm
from fastppo.train.supervised.reward_model import RewardAlgorithm
from fastppo.train.supervised.sft import SFTAlgorithm

Out = str | os.PathLike[str] | None
Options = TypeVar("Options", bound=RunOptions)
History = list[dict[str, float]]


@dataclass(frozen=True, kw_only=True)
class _Call:
    """A call of `train`, under the names of the flags, as its run records it."""

    model: str = setting(path=True)
    revision: str | None
    base: str
    activations: str | None
    lora: bool
    chat_template: bool
    out: Path = setting(resume="free")
    resume: bool = setting(resume="free")
    options: RunOptions
    training: UpdateConfig

    @classmethod
    def on(cls, model: MultiAdapterModel, adapter: str, **others: Any) -> "_Call":
        return cls(
            model=model.name,
            revision=model.revision,
            base=model.base,
            activations=model.placement.activations,
            lora=model.adapter(adapter).is_lora,
            **others,
        )

    def run(
        self,
        command: str,
        training: Training,
        folder: RunFolder,
        facts: Row,
        on_step: OnStep | None,
    ) -> History:
        check_trackers(self.options.track)
        with resuming.claimed(folder, self, describe(command, self, self.out, **facts)) as record:
            return Run(training, folder, record, self.options, Reporter(), self.resume).run(on_step)


def _in_memory(training: Training, on_step: OnStep | None, *for_a_folder: object) -> History:
    if any(for_a_folder):
        raise InputError("resume, eval_rows and a run's options need a folder; add out=")
    return take_steps(lambda: training.trainer.steps < training.total, training.step, on_step)


class PPOTrainer(PPOAlgorithm):
    __doc__ = PPOAlgorithm.__doc__

    def train(
        self,
        prompts: Rows,
        on_step: OnStep | None = None,
        *,
        out: Out = None,
        resume: bool = False,
        eval_rows: Rows | None = None,
        **options: Any,
    ) -> History:
        """Runs up to `config.steps`, and returns each step's metrics.

        A path as `prompts` or `eval_rows` is read as `fastppo train` reads it.
        `on_step(metrics, rollout)` follows each step, and ends the training by returning True.
        With `out`, this is the run that `fastppo train` makes there: it holds prompts out, unless
        there are `eval_rows`. `options` are that command's flags for it, such as `save_every`.
        """
        model = self.model
        prompts = rows_of(prompts, "prompts", model.text)
        eval_rows = None if eval_rows is None else rows_of(eval_rows, "prompts", model.text)
        for rows in (prompts, *([] if eval_rows is None else [eval_rows])):
            self.limits.check(model.text, rows)
            if not self.sampler.adds_columns:
                self.scorer.rewards.columns_named(list(columns_of(rows)), episodes=True)
        if out is None:
            if self.steps >= self.config.steps:
                log.warning(
                    "no steps are left: the trainer has taken %d, and config.steps is %d; "
                    "load its state_dict into a trainer with more steps to go on",
                    self.steps,
                    self.config.steps,
                )
            training = PolicyTraining(self, PromptSplit(PolicyOptions(), prompts), Reporter())
            return _in_memory(training, on_step, resume, eval_rows is not None, options)

        folder = RunFolder(Path(out))
        prompts, given = list(prompts), list(() if eval_rows is None else eval_rows)
        rewards = self.scorer.rewards
        traits = RewardTraits(bool(rewards.sources), rewards.learned, bool(self.sampler.rewards))
        begun = resuming.as_begun(_options(PolicyOptions, options), folder, resume)
        split = PromptSplit.of(begun, self.config, traits, prompts, given, Reporter())
        call = _Call.on(
            model,
            self.policy,
            chat_template=is_conversation(as_messages(prompt_of(prompts[0]))),
            out=folder.path,
            resume=resume,
            options=split.options,
            training=self.config,
        )
        judges = {"reward": " ".join(rewards.names), "eval_prompts": paths.digest_of_rows(given)}
        facts: Row = {"prompts_digest": paths.digest_of_rows(prompts), "judges": judges}
        facts |= {"has_reference": REFERENCE in model.adapters}
        return call.run("train", PolicyTraining(self, split, Reporter()), folder, facts, on_step)


def _options(kind: type[Options], given: Mapping[str, Any]) -> Options:
    if unknown := given.keys() - (known := vars(kind()).keys()):
        raise InputError(f"train has no option {min(unknown)!r}; it has {', '.join(known)}")
    return kind(**given)


class _TrainsOnRows(AdapterAlgorithm[Item]):
    def train(
        self,
        rows: Rows,
        on_step: OnStep | None = None,
        *,
        out: Out = None,
        resume: bool = False,
        eval_rows: Rows | None = None,
        **options: Any,
    ) -> History:
        """Makes all the updates, and returns each one's metrics. A reward is then ready for PPO.

        `on_step(metrics)` and the other arguments are as in `PPOTrainer.train`.
        """
        given = (rows, *([] if eval_rows is None else [eval_rows]))
        tables = [list(rows_of(x, self.takes, self.model.text)) for x in given]
        if out is None:
            items = self.encode(tables[0])
            training = SupervisedTraining(self, items, (), Reporter())
            history = _in_memory(training, on_step, resume, eval_rows is not None, options)
            self.finish(items)
            return history

        folder = RunFolder(Path(out), is_adapter=True)
        encoded = list(map(self.encode, tables))
        prompts = prompts_of(tables[0])
        begun = resuming.as_begun(_options(RunOptions, options), folder, resume)
        chosen = filled(begun, hold_out_choices(begun, prompts, given=len(tables) > 1))
        training = SupervisedTraining.splitting(self, encoded, chosen, Reporter())
        first = as_messages(tables[0][0].get("prompt"))
        call = _Call.on(
            self.model,
            self.adapters[0],
            chat_template=not isinstance(first, str) or not first,
            out=folder.path,
            resume=resume,
            options=chosen,
            training=self.config,
        )
        facts: Row = {"rows_digest": paths.digest_of_rows(tables[0]), "answers": any(prompts)}
        facts |= {"judges": {"eval_rows": paths.digest_of_rows(tables[1:])}}
        facts |= {"has_reference": self.reference is not None}
        return call.run(self.command, training, folder, facts, on_step)


class SFTTrainer(SFTAlgorithm, _TrainsOnRows[Example]):
    __doc__ = SFTAlgorithm.__doc__


class RewardTrainer(RewardAlgorithm, _TrainsOnRows[PreferencePair]):
    __doc__ = RewardAlgorithm.__doc__


class DPOTrainer(DPOAlgorithm, _TrainsOnRows[PreferencePair]):
    __doc__ = DPOAlgorithm.__doc__


class EnsembleTrainer(EnsembleAlgorithm, _TrainsOnRows[PreferencePair]):
    __doc__ = EnsembleAlgorithm.__doc__
