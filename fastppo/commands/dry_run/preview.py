"""--dry-run: the rows as the model will read them, and the memory. It loads no weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fastppo import hub, ranks
from fastppo.backends import is_card
from fastppo.commands.dry_run.estimate import Estimate
from fastppo.commands.inputs.outline import Outline
from fastppo.commands.inputs.rewards import RewardSpecs
from fastppo.commands.inputs.user_files import UserFiles
from fastppo.config.defaults import SettledConfig
from fastppo.config.model import ModelSettings
from fastppo.config.training import SFTConfig, UpdateConfig
from fastppo.data import Table
from fastppo.memory import peak_memory
from fastppo.model.io import pretrained
from fastppo.model.placement import resolve_device
from fastppo.model.sizes import Sizes
from fastppo.runs.reporter import Reporter, shorten
from fastppo.text.classifier import ClassifierText
from fastppo.text.examples import Encoder, Example
from fastppo.text.marking import CLOSE, OPEN, end_tokens_line, marked
from fastppo.train.batching.prompts import PromptLimits, PromptRow, columns_of
from fastppo.train.batching.sizing import SamplingLoad
from fastppo.train.environments.pool import EnvironmentPool
from fastppo.train.rewards import Progress, RewardFunction
from fastppo.train.rewards.function import FunctionReward, ask
from fastppo.train.rollout import Rollout

_ROWS_SHOWN, _PROMPTS_MEASURED = 5, 2000
_FIRST_ROW = "The first row as the model gets it"
_SOME_REPLY = "REPLY"


class _Preview:
    def __init__(self, job: ModelSettings, reporter: Reporter) -> None:
        self.job = job
        self.reporter = reporter
        self.config, self.blueprint, self.text, _ = Outline.of(job)
        self.context = self.blueprint.context

    def encoder(self, config: SFTConfig) -> Encoder:
        return Encoder(self.text, min(config.max_length, self.context), config.chat_template_kwargs)

    def show(self, title: str, example: Example, role: str = "trained") -> None:
        """One whole sequence."""
        count = f"{len(example.ids)} tokens"
        if any(example.learned):
            count += f", of which {OPEN}{sum(example.learned)}{CLOSE} are {role}"
        self.reporter.say(f"\n{title} ({count}):\n{marked(self.text, example)}")

    def end_tokens(self) -> None:
        self.reporter.say(f"\n{end_tokens_line(self.text)}")

    def classifier(self, name: str, prompt: str) -> None:
        with hub.loading(name):
            reader = ClassifierText(name, pretrained.load_config(name))
        ids = reader.encode(prompt, _SOME_REPLY)
        shown = marked(reader.text, Example(ids, [False] * len(ids)))
        self.reporter.say(f"\nWith the reply {_SOME_REPLY}, as {name} gets it:\n{shown}")

    def rows(self, header: Sequence[str], rows: Sequence[Sequence[Sequence[int]]]) -> None:
        """Each cell is token ids."""
        cells = [
            [shorten(self.text.decode(ids, keep_special=True)) for ids in row]
            for row in rows[:_ROWS_SHOWN]
        ]
        self.reporter.table("The first rows, as the model reads them", header, cells)

    def memory(
        self,
        config: UpdateConfig,
        longest: int,
        frozen: int = 0,
        replies: SamplingLoad | None = None,
        rows: int = 0,
    ) -> None:
        """`rows` of the `replies` are in flight, unless a GPU chooses otherwise."""
        device = resolve_device(self.job.machine.device)
        sizes = Sizes(self.config, self.job.chosen_base, device, self.blueprint)
        estimate = Estimate(sizes, self.job.lora, config, ranks.count())
        if is_card(device):
            chosen = estimate.card_sizes(longest, frozen, replies)
            self.reporter.say(f"\nOn this GPU: {chosen}")
            estimate, rows = estimate.with_sizes(chosen), chosen.rows
        if replies is None:
            parts = estimate.memory(longest, frozen)
        else:
            actual = replies._replace(prompt_tokens=longest - replies.tokens)
            cached = actual.cached(min(rows, replies.rows))
            budget = replies.cache_gb and replies.cache_gb * 1e9
            parts = estimate.memory(longest, frozen, cached, actual.shared, budget)
        if device.type == "cpu":
            parts["Python, torch and the data"] = peak_memory(device)
        parts["total"] = sum(parts.values())
        title = f"Estimated memory on {device}, without a classifier, a teacher or a critic's model"
        self.reporter.table(title, ("", "GB"), [(x, f"{y / 1e9:.2f}") for x, y in parts.items()])


def of_ppo(
    job: ModelSettings,
    config: SettledConfig,
    table: Table,
    rewards: RewardSpecs,
    files: UserFiles,
    reporter: Reporter,
) -> None:
    preview = _Preview(job, reporter)
    limits = PromptLimits.of(config, preview.context)
    environment = files.environment
    pool = EnvironmentPool(preview.text, config, environment) if environment else None
    limits = limits._replace(as_read=pool.as_read if pool else None)
    limits.check(preview.text, table.rows, table.place)
    rows: Sequence[PromptRow] = table.rows[:_PROMPTS_MEASURED]
    judges: list[RewardFunction] = [*rewards.functions(files)]
    environments = []
    if pool:
        episodes = pool.begin(rows[:_ROWS_SHOWN], range(len(rows))[:_ROWS_SHOWN])
        rows = [episode.row for episode in episodes]
        judges += pool.rewards
        environments = [episodes[0].instance]
    prompts = [limits.encode(preview.text, row) for row in rows]
    preview.rows(["prompt"], [[ids] for ids in prompts])
    preview.show(_FIRST_ROW, Example(prompts[0], [False] * len(prompts[0])))
    reporter.say(
        f"{OPEN}The reply is sampled and trained: {config.max_new_tokens} tokens at most{CLOSE}"
    )
    preview.end_tokens()
    if config.stop:
        reporter.say(f"Stop strings: {', '.join(map(repr, config.stop))}")
    for name in rewards.classifiers:
        preview.classifier(name, limits.render(preview.text, rows[0]))
    _try_rewards(preview, config, rows[0], judges, environments)
    longest = max(map(len, prompts)) + config.max_new_tokens
    frozen = len(rewards.folders) + bool(config.ema_decay)
    preview.memory(config, longest, frozen, SamplingLoad.of(config), config.rows_in_flight)


def _try_rewards(
    preview: _Preview,
    config: SettledConfig,
    row: PromptRow,
    functions: Sequence[RewardFunction],
    environments: Sequence[object],
) -> None:
    """Calls each function once, as training would."""
    text = preview.text
    limits = PromptLimits.of(config, preview.context)
    prompt = limits.render(text, row)
    rollout = Rollout([limits.encode(text, row)], [text.encode_reply(_SOME_REPLY, prompt)])
    rollout.prompts = [prompt]
    rollout.replies = [_SOME_REPLY]
    rollout.columns = columns_of([row])
    rollout.environments = environments
    judges = list(map(FunctionReward, functions))
    answers = ask(judges, rollout, Progress(0, config.steps), config.reward_timeout)
    for judge, (score,) in zip(judges, answers, strict=True):
        given = "no score" if score.isnan() else f"{score:g}"
        preview.reporter.say(f"For the first row and {_SOME_REPLY}, {judge.name} gives {given}")


def of_sft(job: ModelSettings, config: SFTConfig, table: Table, reporter: Reporter) -> None:
    preview = _Preview(job, reporter)
    encoder = preview.encoder(config)
    examples = encoder.examples(table.rows, table.place)
    rows = [
        (ids, [token for token, keep in zip(ids, learned, strict=True) if keep])
        for ids, learned in examples[:_ROWS_SHOWN]
    ]
    preview.rows(["example", "the part that is learned"], rows)
    first = next(filter(None, (encoder.examples_of(row, Counter()) for row in table.rows)))
    for number, example in enumerate(first, 1):
        part = f", part {number} of {len(first)}" if len(first) > 1 else ""
        preview.show(_FIRST_ROW + part, example)
    preview.end_tokens()
    preview.memory(config, max(len(example.ids) for example in examples))


def of_pairs(
    job: ModelSettings,
    config: SFTConfig,
    table: Table,
    reporter: Reporter,
    frozen: int,
    as_sampled: bool = False,
) -> None:
    """`frozen` counts the other adapters in memory."""
    preview = _Preview(job, reporter)
    pairs = replace(preview.encoder(config), as_sampled=as_sampled).pairs(table.rows, table.place)
    preview.rows(["prompt", "chosen", "rejected"], pairs)
    prompt = pairs[0].prompt
    role = "trained" if as_sampled else "the reply, scored at its end"
    for side, reply in (("chosen", pairs[0].chosen), ("rejected", pairs[0].rejected)):
        example = Example(prompt + reply, [False] * len(prompt) + [True] * len(reply))
        preview.show(f"{_FIRST_ROW}, {side}", example, role)
    preview.end_tokens()
    longest = max(len(pair.prompt) + sum(map(len, pair)) for pair in pairs)
    preview.memory(config, longest, frozen)
