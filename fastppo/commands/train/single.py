"""`fastppo train`: checks everything, builds the trainer, and runs it in a folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

from fastppo import ranks
from fastppo.commands.dry_run import preview
from fastppo.commands.inputs.announcing import announce, announce_choices
from fastppo.commands.inputs.outline import Outline
from fastppo.commands.inputs.rewards import LoadClassifier
from fastppo.commands.inputs.stored_policy import StoredPolicy, as_trained, revision_for
from fastppo.commands.inputs.user_files import UserFiles
from fastppo.commands.train import starting
from fastppo.commands.train.settings import TrainSettings
from fastppo.config.defaults import JobTraits, settled
from fastppo.config.fields import Row, filled
from fastppo.data import Table, read_prompts, read_texts
from fastppo.data.chat import in_template
from fastppo.model import MultiAdapterModel
from fastppo.runs import paths, resuming
from fastppo.runs.folder import RunFolder
from fastppo.runs.loop import Run
from fastppo.runs.record import describe
from fastppo.runs.reporter import Reporter
from fastppo.runs.tracking import check_trackers
from fastppo.train import ClassifierReward, PPOTrainer, Sampler
from fastppo.train.batching.prompts import columns_of
from fastppo.train.jobs.held_out import Judge
from fastppo.train.jobs.policy import PolicyTraining, PromptSplit, RewardTraits
from fastppo.train.monitor.evaluation import probe_reward
from fastppo.train.monitor.probes import show_probes
from fastppo.train.rewards import Rewards
from fastppo.train.update.sharding import wants_shards


def prepared(settings: TrainSettings) -> TrainSettings:
    """With what follows from the run's own folder, and from the adapters that it starts with."""
    folder = RunFolder(settings.out)
    settings = resuming.as_begun(settings, folder, settings.resume)
    adapters = [*starting.Start.of(settings, folder).folders, *settings.rewards.folders]
    settings = filled(settings, as_trained(adapters, settings.lora.lora))
    settings = filled(settings, {"base": settings.chosen_base, "chat_template": True})
    return replace(settings, revision=settings.revision or revision_for(settings.model, adapters))


class TrainingData(NamedTuple):
    """Each data file that is given, by its setting's name."""

    tables: dict[str, Table]
    digests: dict[str, str]
    outline: Outline

    @classmethod
    def read(cls, settings: TrainSettings, reporter: Reporter) -> "TrainingData":
        readers = {
            "prompts": partial(read_prompts, column=settings.prompt_column),
            "eval_prompts": partial(read_prompts, column=settings.prompt_column),
            "pretrain_texts": partial(read_texts, column=settings.text_column),
        }
        tables = {
            name: read(source, encoding=settings.encoding)
            for name, read in readers.items()
            if (source := getattr(settings, name)) or name == "prompts"
        }
        digests = {x: paths.digest_of_rows(y.rows, getattr(settings, x)) for x, y in tables.items()}
        outline = Outline.of(settings)
        for name, table in tables.items():
            if name != "pretrain_texts":
                tables[name] = in_template(table, outline.text, settings.chat_template)
            announce(tables[name], reporter)
        return cls(tables, digests, outline)


def _with_choices(
    settings: TrainSettings, data: TrainingData, start: starting.Start
) -> TrainSettings:
    """All but those of the held-out prompts."""
    settings = filled(settings, settings.rewards.choices())
    rewards = settings.rewards
    text = data.outline.text
    rows = data.tables["prompts"].rows
    in_turns = not text.continues_text or (text.answers and settings.chat_template)
    taught = start.reference and StoredPolicy(policy=start.reference).record().get("answers", True)
    conversations = not isinstance(rows[0]["prompt"], str)
    job = JobTraits(
        context=data.outline.blueprint.context,
        replies_end=bool(
            in_turns or conversations or taught or rewards.environment or settings.ppo.stop
        ),
        learned_reward=rewards.learned,
        samples_all=True,
        calibrated=any(
            rewards.calibrates(x) for x in rewards.adapters if f"adapter:{x}" in rewards.trained_on
        ),
    )
    choices = asdict(settled(settings.ppo, job))
    if choices["group_size"] == 1:
        del choices["group_size"]
    return filled(settings, choices)


def _describe(settings: TrainSettings, data: TrainingData, has_reference: bool) -> Row:
    """A resume refuses other training data, and notices other judges."""
    digests = dict(data.digests)
    judges = {"reward": paths.digest_of_mentions(settings.rewards.reward)}
    if settings.rewards.environment:
        judges["environment"] = paths.digest_of_mentions([settings.rewards.environment])
    if settings.teacher and settings.teacher.startswith("adapter:"):
        judges["teacher"] = paths.digest_of_mentions([settings.teacher])
    if settings.judging.judge:
        judges["judge"] = paths.digest_of_mentions(settings.judging.judge)
    if "eval_prompts" in digests:
        judges["eval_prompts"] = digests.pop("eval_prompts")
    facts = {f"{name}_digest": digest for name, digest in digests.items()}
    return describe(
        "train", settings, settings.out, **facts, judges=judges, has_reference=has_reference
    )


@dataclass(frozen=True)
class CheckedRun:
    """A run whose folder is claimed, and which has passed every check that needs no model."""

    settings: TrainSettings
    start: starting.Start
    tables: Mapping[str, Table]
    split: PromptSplit
    folder: RunFolder
    record: Row
    files: UserFiles
    reporter: Reporter

    @classmethod
    @contextmanager
    def claimed(
        cls, given: TrainSettings, settings: TrainSettings, data: TrainingData, reporter: Reporter
    ) -> Iterator["CheckedRun"]:
        """`settings` are `prepared` from those `given`."""
        check_trackers(settings.options.track)
        wants_shards(settings.ppo)
        folder = RunFolder(settings.out)
        start = starting.Start.of(settings, folder)
        settings = _with_choices(settings, data, start)
        tables = data.tables
        rewards = settings.rewards
        traits = RewardTraits(rewards.given, rewards.learned, bool(rewards.environment))
        rows = tables["prompts"].rows
        held_out = tables["eval_prompts"].rows if settings.eval_prompts else []
        split = PromptSplit.of(
            settings.options, settled(settings.ppo), traits, rows, held_out, reporter
        )
        settings = replace(settings, options=split.options)
        record = _describe(settings, data, start.reference is not None)
        record["chosen"] = announce_choices(given, settings, data.outline.text, reporter)
        starting.compare_rendering(settings)
        with (
            resuming.claimed(folder, settings, record, settings.dry_run) as record,
            rewards.user_files(settings.ppo.reward_timeout) as files,
        ):
            columns = list(columns_of((held_out or rows)[:1]))
            rewards.check([x for x in columns_of(rows[:1]) if x in columns], files)
            settings.judging.specs.check(columns, files)
            yield cls(settings, start, tables, split, folder, record, files, reporter)

    def preview(self) -> None:
        settings = self.settings
        table = self.tables["prompts"]
        preview.of_ppo(
            settings, settled(settings.ppo), table, settings.rewards, self.files, self.reporter
        )

    def build(
        self,
        model: MultiAdapterModel,
        sampler: Sampler | None = None,
        classifier: LoadClassifier = ClassifierReward,
    ) -> tuple[PolicyTraining, Run]:
        """On a model that has no adapters yet. Nothing is written."""
        settings = self.settings
        trainer = self._trainer(model, sampler, classifier)
        for table in filter(None, map(self.tables.get, ("prompts", "eval_prompts"))):
            trainer.limits.check(model.text, table.rows, table.place)

        judge = None
        if settings.judging.judge:
            specs = replace(settings.judging.specs, any_base=settings.rewards.any_base)
            sources = specs.load(model, self.files, classifier)
            rewards = Rewards(model, sources, timeout=settings.ppo.reward_timeout)
            judge = Judge(rewards, settings.judging.judge_patience)
        training = PolicyTraining(trainer, self.split, self.reporter, judge)
        run = Run(
            training, self.folder, self.record, settings.options, self.reporter, settings.resume
        )
        if trainer.steps == 0:
            self._probe(trainer)
        return training, run

    def _trainer(
        self, model: MultiAdapterModel, sampler: Sampler | None, classifier: LoadClassifier
    ) -> PPOTrainer:
        settings = self.settings
        self.start.add_policy(settings, model)
        rewards = settings.rewards.load(model, self.files, classifier)
        texts = self.tables["pretrain_texts"].rows if settings.pretrain_texts else []
        return PPOTrainer(
            model,
            settings.ppo,
            rewards,
            critic=starting.add_critic(settings, model),
            pretrain_texts=[row["text"] for row in texts],
            objective=starting.distillation(settings, model),
            sampler=sampler or settings.serving.connect(model, settings.ppo),
            environment=self.files.environment,
        )

    def _probe(self, trainer: PPOTrainer) -> None:
        has_episodes = self.settings.rewards.environment  # junk has none for it to judge
        if self.settings.probes and trainer.objective.needs.reward and not has_episodes:
            probing = partial(
                probe_reward, trainer.sampler, trainer.scorer, self.split.trained, "policy"
            )
            show_probes(ranks.on_first(probing), self.reporter)


def train(given: TrainSettings, reporter: Reporter) -> None:
    settings = prepared(given)
    data = TrainingData.read(settings, reporter)
    with CheckedRun.claimed(given, settings, data, reporter) as job:
        if settings.dry_run:
            job.preview()
            return
        _, run = job.build(settings.load_model(data.outline.tokenizer))
        run.run()
