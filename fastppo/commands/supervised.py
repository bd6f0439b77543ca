"""`fastppo sft`, `reward` and `dpo`: one adapter, trained into a PEFT folder."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from fastppo.commands.dry_run import preview
from fastppo.commands.inputs.announcing import announce, announce_choices
from fastppo.commands.inputs.outline import Outline
from fastppo.commands.inputs.stored_policy import (
    as_trained,
    policy_settings,
    reference_of,
    revision_for,
)
from fastppo.config.fields import Row, filled, setting
from fastppo.config.model import Lora, ModelSettings
from fastppo.config.options import RunOptions
from fastppo.data import Table, read_examples, read_pairs
from fastppo.data.chat import in_template
from fastppo.errors import InputError
from fastppo.model.multi_adapter import REFERENCE
from fastppo.runs import paths, resuming
from fastppo.runs.folder import RunFolder
from fastppo.runs.loop import Run
from fastppo.runs.record import describe
from fastppo.runs.reporter import Reporter
from fastppo.runs.tracking import check_trackers
from fastppo.train import (
    DPOConfig,
    DPOTrainer,
    EnsembleTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)
from fastppo.train.jobs.supervised import SupervisedTraining, hold_out_choices, prompts_of
from fastppo.train.supervised.algorithm import AdapterAlgorithm
from fastppo.train.supervised.members import member_seed


@dataclass(frozen=True, kw_only=True)
class SFTRunSettings(ModelSettings):
    """Trains an adapter on examples, with the loss on replies only."""

    examples: str = setting(path=True, resume="free")
    """A file, or a Hugging Face data set: prompts with replies, conversations, or texts."""
    eval_examples: str | None = setting(None, path=True)
    """Held-out examples, in place of some of --examples."""
    reply_column: str | None = None
    """The replies' column, if it has no usual name."""
    every_turn: bool = setting(False, chosen=True)
    """Also train on the assistant's turns in a prompt, and on those that the file marks as not."""
    options: RunOptions = field(default_factory=RunOptions)
    training: SFTConfig = field(default_factory=SFTConfig)


@dataclass(frozen=True, kw_only=True)
class _PairSettings(ModelSettings):
    pairs: str = setting(path=True, resume="free")
    """A file, or a Hugging Face data set."""
    eval_pairs: str | None = setting(None, path=True)
    """Held-out pairs, in place of some of --pairs."""
    chosen_column: str | None = None
    """The better replies' column, if it has no usual name."""
    rejected_column: str | None = None
    """The same for the worse ones."""

    def read(self) -> list[Table]:
        sources = self.pairs, *filter(None, [self.eval_pairs])
        columns = self.prompt_column, self.chosen_column, self.rejected_column
        return [read_pairs(x, *columns, encoding=self.encoding) for x in sources]


@dataclass(frozen=True, kw_only=True)
class RewardRunSettings(_PairSettings):
    """Trains a reward adapter on preference pairs, on the base that PPO will use."""

    members: int = setting(1, positive=True, most=64)
    """Several make an ensemble: each has its own seed and data order, and a folder in OUT."""
    options: RunOptions = field(default_factory=RunOptions)
    training: RewardConfig = field(default_factory=RewardConfig)

    def __post_init__(self) -> None:
        if not self.lora.lora:
            raise InputError(
                "a reward model is a LoRA adapter on the policy's base; drop --no-lora"
            )
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class DPORunSettings(_PairSettings):
    """Trains a policy on preference pairs, with no reward model and no sampling."""

    sft: Path | None = setting(None, path=True)
    """An adapter or a run that the policy starts from, and that is the reference."""
    options: RunOptions = field(default_factory=RunOptions)
    training: DPOConfig = field(default_factory=DPOConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sft and self.lora != Lora():
            raise InputError(
                "with --sft the policy has that adapter's shape; drop the --lora flags"
            )


AdapterSettings = TypeVar("AdapterSettings", SFTRunSettings, RewardRunSettings, DPORunSettings)


def _train(
    given: AdapterSettings,
    command: str,
    data: str,
    tables: list[Table],
    show: Callable[[AdapterSettings, Table, Reporter], None],
    build: Callable[[AdapterSettings], AdapterAlgorithm[Any]],
    reporter: Reporter,
    own_choices: Row | None = None,
) -> None:
    """`data` is the setting that the first table was read from. A second one is held out."""
    check_trackers(given.options.track)
    folder = RunFolder(given.out, is_adapter=True)
    rows = tables[0].rows
    prompts = prompts_of(rows)
    choices = hold_out_choices(given.options, prompts, given=len(tables) > 1)
    choices |= {"base": given.chosen_base, "chat_template": True}
    choices |= {"epochs": given.training.epochs_for(len(rows))} | (own_choices or {})
    settings = filled(resuming.as_begun(given, folder, given.resume), choices)
    facts: Row = {f"{data}_digest": paths.digest_of_rows(rows, getattr(settings, data))}
    if len(tables) > 1:
        facts["judges"] = {f"eval_{data}": paths.digest_of_rows(tables[1].rows, tables[1].source)}
    text = Outline.of(settings).text
    tables = [announce(in_template(x, text, settings.chat_template), reporter) for x in tables]
    facts |= {"answers": any(prompts), "chosen": announce_choices(given, settings, text, reporter)}
    record = describe(command, settings, settings.out, **facts)
    with resuming.claimed(folder, settings, record, settings.dry_run) as record:
        if settings.dry_run:
            show(settings, tables[0], reporter)
            return
        trainer = build(settings)
        encoded = [trainer.encode(table.rows, table.place) for table in tables]
        training = SupervisedTraining.splitting(trainer, encoded, settings.options, reporter)
        Run(training, folder, record, settings.options, reporter, settings.resume).run()


def _sft_trainer(settings: SFTRunSettings) -> SFTTrainer:
    model = settings.load_model()
    settings.lora.add(model, "sft", "value", settings.training.seed)
    return SFTTrainer(model, settings.training)


def sft(settings: SFTRunSettings, reporter: Reporter) -> None:
    def show(settings: SFTRunSettings, table: Table, reporter: Reporter) -> None:
        preview.of_sft(settings, settings.training, table, reporter)

    sources = settings.examples, *filter(None, [settings.eval_examples])
    columns = settings.prompt_column, settings.reply_column
    folder = RunFolder(settings.out, is_adapter=True)
    every_turn = resuming.as_begun(settings, folder, settings.resume).every_turn
    tables = [read_examples(x, *columns, settings.encoding, every_turn) for x in sources]
    _train(settings, "sft", "examples", tables, show, _sft_trainer, reporter)


def _reward_trainer(settings: RewardRunSettings) -> RewardTrainer | EnsembleTrainer:
    model = settings.load_model()
    config = settings.training
    names = [f"reward.{index}" for index in range(settings.members)]
    for index, name in enumerate(names):
        settings.lora.add(model, name, "score", member_seed(config.seed, index))
    if settings.members == 1:
        return RewardTrainer(model, config, *names)
    return EnsembleTrainer(model, config, names)


def reward(settings: RewardRunSettings, reporter: Reporter) -> None:
    def show(settings: RewardRunSettings, table: Table, reporter: Reporter) -> None:
        # With its gradient and moments, a further member weighs as much as four frozen adapters.
        preview.of_pairs(settings, settings.training, table, reporter, 4 * (settings.members - 1))

    _train(settings, "reward", "pairs", settings.read(), show, _reward_trainer, reporter)


def dpo(settings: DPORunSettings, reporter: Reporter) -> None:
    reference = reference_of(settings, settings.sft, RunFolder(settings.out, is_adapter=True))

    def show(settings: DPORunSettings, table: Table, reporter: Reporter) -> None:
        frozen = int(reference is not None)
        preview.of_pairs(settings, settings.training, table, reporter, frozen, as_sampled=True)

    def build(settings: DPORunSettings) -> DPOTrainer:
        model = settings.load_model()
        if reference:
            model.load_adapter(REFERENCE, reference)
            model.copy_adapter(REFERENCE, "policy")
        else:
            settings.lora.add(model, "policy", "value", settings.training.seed)
        return DPOTrainer(model, settings.training)

    lora = settings.lora.lora
    choices: Row = {}
    if reference:
        lora = not policy_settings(reference)[1].get("full")
        choices = as_trained([reference], lora=True)
        revision = settings.revision or revision_for(settings.model, [reference])
        settings = replace(settings, revision=revision)
    choices["learning_rate"] = settings.training.rate(lora)
    _train(settings, "dpo", "pairs", settings.read(), show, build, reporter, choices)
