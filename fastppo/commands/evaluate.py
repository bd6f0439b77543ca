"""`fastppo eval`: a policy beside its reference, on held-out prompts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fastppo import ranks
from fastppo.check import check_kernels
from fastppo.commands.eval_tables import Summary, show
from fastppo.commands.inputs import trust
from fastppo.commands.inputs.announcing import announce
from fastppo.commands.inputs.rewards import RewardSpecs
from fastppo.commands.inputs.stored_policy import StoredPolicy
from fastppo.commands.inputs.user_files import UserFiles
from fastppo.config.defaults import JobTraits, settled
from fastppo.config.fields import Row, check_fields, filled, rules_of, setting
from fastppo.config.model import Machine, Switch
from fastppo.config.options import EvalSampling
from fastppo.data import Table, read_prompts
from fastppo.data.chat import in_template
from fastppo.errors import InputError, log
from fastppo.model.multi_adapter import REFERENCE
from fastppo.model.placement import Base
from fastppo.runs import outputs, paths
from fastppo.runs.reporter import Reporter
from fastppo.runs.splitting import count_among, split_prompts
from fastppo.train import PPOConfig
from fastppo.train.batching.prompts import PromptLimits, columns_of
from fastppo.train.jobs import samples
from fastppo.train.monitor import evaluation
from fastppo.train.monitor.evaluation import Evaluation
from fastppo.train.rewards import Rewards
from fastppo.train.samplers import choose_sampler
from fastppo.train.scorer import Scorer

FORMAT_VERSION = 1
_FEWEST_FRESH = 32


@dataclass(frozen=True, kw_only=True)
class RewardsOrTheRuns(RewardSpecs):
    """What a reply is paid for."""

    reward: tuple[str, ...] = ()
    """adapter:DIR, classifier:MODEL or python:FILE.py:FUNCTION. By default, the run's."""

    def __post_init__(self) -> None:
        if self.reward:
            super().__post_init__()

    def given_or(self, stored: Row) -> RewardSpecs:
        """The run's environment stays with another reward: the policy expects its tools."""
        if self.reward:
            return replace(self, environment=self.environment or stored.get("environment"))
        if not (stored.get("reward") or stored.get("environment") or self.environment):
            raise InputError("there is no run that names a reward; add --reward")
        chosen = {
            x.name: own if (own := getattr(self, x.name)) != x.default else stored.get(x.name)
            for x in fields(RewardSpecs)
        }
        given: Row = {
            x: tuple(y) if isinstance(y, list) else y for x, y in chosen.items() if y is not None
        }
        return RewardSpecs(**given)


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    """Compares a policy with its reference, or scores a plain model.

    Sampling follows the policy's run, if it has one.
    """

    policy: Path | None = None
    """A run's folder, or an adapter's, such as RUN/best. None scores --model by itself."""
    model: str | None = None
    """None is the model that the adapter was trained on."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub. None is the one that the adapter names."""
    base: Base | None = None
    """None is the base that the adapter was trained on, or int8."""
    machine: Machine = field(default_factory=Machine)
    prompts: str | None = None
    """A file, or a Hugging Face data set. None is those that the run held out."""
    trust_code: bool = False
    """Run the Python files that the policy's run names, even if you never have. Read them first."""
    chat_template: Switch = None
    """Put plain prompts into the chat template. By default, as the run did."""
    rewards: RewardsOrTheRuns = field(default_factory=RewardsOrTheRuns)
    prompt_column: str | None = None
    """The prompts' column, if it has no usual name."""
    encoding: str | None = None
    """Of a text file, such as cp1250. None is detected, and shown."""
    limit: int = setting(256, positive=True)
    """How many prompts are used, from the first."""
    samples: int = 1
    """Replies to each prompt. With several, pass@k is shown."""
    pass_score: float = setting(1.0, signed=True)
    """For pass@k: a reply with at least this reward passes."""
    pass_reward: str | None = None
    """The name of that reward, which counts without its weight. None is the first."""
    max_new_tokens: int | None = None
    """None is the run's."""
    max_prompt_tokens: int | None = None
    """None is the run's."""
    temperature: float | None = None
    """0 is greedy. None is the one that the run trained at."""
    min_p: float | None = None
    """None is the run's."""
    seed: int | None = None
    """None is the run's."""
    chat_template_kwargs: dict[str, Any] | None = None
    """For the chat template, as JSON. None is the run's, and '{}' is none."""
    json: Path | None = None
    """Write the figures and every reply here."""

    def __post_init__(self) -> None:
        check_fields(self)
        self.attempts()
        if not (self.policy or self.model):
            raise InputError("there is nothing to score; add --policy DIR, or --model")
        if self.json and self.json.is_dir():
            raise InputError(f"--json {self.json} is a folder; name a file")

    def attempts(self) -> EvalSampling:
        return EvalSampling(
            self.samples, self.temperature, self.min_p, self.pass_score, self.pass_reward
        )

    @property
    def stored(self) -> StoredPolicy | None:
        given = {x.name: getattr(self, x.name) for x in fields(StoredPolicy)}
        return StoredPolicy(**given) if self.policy else None


def _sampling(settings: EvalSettings) -> PPOConfig:
    """Greedy replies are scored at the run's temperature."""
    run = settings.stored.config() if settings.stored else PPOConfig()
    values: Row = {
        name: getattr(run, name) for name, rules in rules_of(run).items() if rules.in_eval
    }
    given = {name: x for name, x in vars(settings).items() if name in values and x is not None}
    values |= given | {"temperature": settings.temperature or run.temperature}
    return PPOConfig(**values)


def _trained_file(record: Row) -> Table | None:
    """The file that the policy was trained on, if it is still as it was."""
    stored = record.get("settings", {})
    name = next((x for x in ("prompts", "pairs") if x in stored), "examples")
    try:
        table = read_prompts(stored[name], stored.get("prompt_column"), stored.get("encoding"))
    except (KeyError, InputError):
        return None
    digest = paths.digest_of_rows(table.rows, stored[name])
    return table if record.get(f"{name}_digest", digest) == digest else None


def _prompts(settings: EvalSettings, record: Row) -> Table:
    """Those given, or else those that the run held out. Says whether the run has seen them."""
    stored = record.get("settings", {})
    whole = _trained_file(record)
    size = stored.get("hold_out") if record.get("command") == "train" else 0
    trained, held_out = (
        split_prompts(whole.rows, size, stored.get("hold_out_by")) if whole else ([], [])
    )
    if source := settings.prompts or stored.get("eval_prompts"):
        own = {} if settings.prompts else stored
        column = settings.prompt_column or own.get("prompt_column")
        table = read_prompts(source, column, settings.encoding or own.get("encoding"))
    elif whole and held_out:
        index_of = {id(row): index for index, row in enumerate(whole.rows)}
        table = whole.take([index_of[id(row)] for row in held_out])
    else:
        raise InputError("there are no held-out prompts of a run to be found; add --prompts")

    used = range(len(table.rows))
    if not settings.prompts and len(used) >= stored.get("eval_size", 0) + _FEWEST_FRESH:
        used = used[stored["eval_size"] :]
    elif not settings.prompts:
        log.warning("these prompts chose the run's best/, so they flatter it a little")
    table = table.take(used[: settings.limit])
    if record and whole is None and record.get("answers", True):
        log.warning("the run's training file has gone or changed, so these prompts may be in it")
    elif (settings.prompts or not held_out) and (count := count_among(table.rows, trained)):
        log.warning(
            "%d of the %d prompts are among those that the policy was trained on, so they flatter "
            "it; give other prompts",
            count,
            len(table.rows),
        )
    return table


def evaluate(settings: EvalSettings, reporter: Reporter) -> None:
    if settings.json:
        outputs.check_writable(settings.json.parent)
        mark = rb'\A\{\s*"format_version": \d+,\s*"summary"'
        outputs.check_replaceable(settings.json, "an earlier result of fastppo eval", mark)
    policy = settings.stored
    record = policy.record() if policy else {}
    stored = record.get("settings", {})
    table = _prompts(settings, record)
    config = _sampling(settings)
    specs = settings.rewards.given_or(stored)
    specs = filled(specs, specs.choices())
    if policy and not settings.trust_code:
        trust.check(set(specs.files) - set(settings.rewards.files), policy.policy)
    reporter.say(f"Reward: {' '.join(filter(None, (*specs.reward, specs.environment)))}")
    with specs.user_files(config.reward_timeout) as files:
        specs.check(list(columns_of(table.rows)), files)
        _evaluate(settings, record, table, config, specs, files, reporter)


def _evaluate(
    settings: EvalSettings,
    record: Row,
    table: Table,
    config: PPOConfig,
    specs: RewardSpecs,
    files: UserFiles,
    reporter: Reporter,
) -> None:
    policy = settings.stored
    stored = record.get("settings", {})
    if policy:
        reporter.say(f"Reference: {policy.reference or 'the bare base'}")
        model = policy.load(specs.any_base)
    else:
        model = settings.machine.load(
            str(settings.model), settings.base or "int8", settings.revision
        )
    in_turns = (
        stored.get("chat_template", True)
        if settings.chat_template is None
        else settings.chat_template
    )
    table = announce(in_template(table, model.text, in_turns), reporter)
    prompts = table.rows
    taught = record.get("command") in ("sft", "dpo") and record.get("answers", True)
    job = JobTraits.on(model, bool(specs.environment or taught))
    config = settled(config, job)
    names = [REFERENCE, *(name for name in ("policy", "ema") if name in model.adapters)]
    check_kernels(model.device, model.placement.backend)
    sampler = choose_sampler(model, config, environment=files.environment)
    sources = specs.load(model, files)
    rewards = Rewards(model, sources, further=sampler.rewards, timeout=config.reward_timeout)
    scorer = Scorer(model, config, rewards)
    limits = PromptLimits.of(config, model.context)._replace(as_read=sampler.as_read)
    limits.check(model.text, prompts, table.place)

    results = {}
    with reporter.progress("Sampling", len(names)) as advance:
        for name in names:
            found = evaluation.evaluate(sampler, scorer, prompts, name, settings.attempts())
            results[name if policy else "model"] = found
            advance({})
    summary = {name: result.summary() for name, result in results.items()}
    for name in names[1:]:
        summary[name] |= evaluation.compare(results[name].by_prompt, results[REFERENCE].by_prompt)
    if settings.json and ranks.first():
        outputs.write_text(settings.json, _as_json(summary, results))
    show(summary, results, reporter)


def _as_json(summary: Summary, results: Mapping[str, Evaluation]) -> str:
    first = next(iter(results.values())).rollout
    rows = [
        samples.prompt_fields(first, row)
        | {name: samples.reply_fields(x.rollout, row) for name, x in results.items()}
        for row in range(len(first))
    ]
    record = {"format_version": FORMAT_VERSION, "summary": summary, "samples": rows}
    return json.dumps(record, indent=1, default=str) + "\n"
