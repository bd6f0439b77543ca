"""Gives each parameter of a reward function what its name says: ours, TRL's, verl's, OpenRLHF's."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, NamedTuple

from fastppo import ranks
from fastppo.errors import InputError
from fastppo.guest.rewards import RewardCall
from fastppo.names import column_for
from fastppo.text import Messages
from fastppo.text.template import Parsed, as_given, was_conversation
from fastppo.train.rollout import Rollout

Parameters = Sequence[tuple[str, int, bool]]
"""Each one's name, its kind in `inspect`, and whether it must be given."""
_SIGNATURES = (
    "(prompts, replies), TRL's (completions, **kwargs), verl's (data_source, solution_str, "
    "ground_truth, extra_info) or OpenRLHF's (queries, prompts, labels)"
)


class Progress(NamedTuple):
    step: int = 0
    steps: int = 0


Value = Callable[[Rollout, Progress], object]


def chats(rollout: Rollout) -> list[tuple[str | Messages, str | Messages]]:
    """Each prompt and its completion: as messages where the data has a conversation."""
    found: list[tuple[str | Messages, str | Messages]] = []
    pairs = zip(rollout.prompts or [], rollout.replies or [], strict=True)
    for row, (prompt, reply) in enumerate(pairs):
        if not was_conversation(prompt):
            found.append((as_given(prompt), reply))
        elif rollout.conversations:
            found.append((prompt.messages, rollout.conversations[row][len(prompt.messages) :]))
        elif isinstance(reply, Parsed):
            found.append((prompt.messages, [reply.message]))
        else:
            found.append((prompt.messages, [{"role": "assistant", "content": reply}]))
    return found


def _trainer_state(_: Rollout, progress: Progress) -> object:
    return SimpleNamespace(
        global_step=progress.step, max_steps=progress.steps, is_world_process_zero=ranks.first()
    )


def _always(value: object) -> Value:
    return lambda rollout, _: [value] * len(rollout)


_OURS: dict[str, Value] = {
    "prompts": lambda x, _: list(map(as_given, x.prompts or [])),
    "replies": lambda x, _: x.replies,
}
_TRL: dict[str, Value] = {
    "prompts": lambda x, _: [prompt for prompt, _ in chats(x)],
    "completions": lambda x, _: [completion for _, completion in chats(x)],
    "completion_ids": lambda x, _: x.reply_ids,
    "trainer_state": _trainer_state,
    "log_metric": _always(None),  # these two are made where the function runs
    "log_extra": _always(None),
    "environments": lambda x, _: [instance.reference for instance in x.environments],
}
_OPENRLHF: dict[str, Value] = {
    "prompts": lambda x, _: x.prompts,
    "queries": lambda x, _: list(map(str.__add__, x.prompts or [], x.replies or [])),
}
_TEXT = _OURS | {
    "queries": _OURS["prompts"],
    "responses": _OURS["replies"],
    "completions": _OURS["replies"],
    "fastppo_instances": lambda x, _: x.environments,
}


class _Offer(NamedTuple):
    value: Value
    column: str | None = None

    @classmethod
    def of_column(cls, name: str) -> "_Offer":
        return cls(lambda rollout, _: rollout.columns[name], name)


def _truth(cell: object) -> object:
    if not isinstance(cell, dict) or "ground_truth" not in cell:
        raise InputError(
            f'a row\'s reward_model is {repr(cell)[:60]}; write it as {{"ground_truth": ...}}'
        )
    return cell["ground_truth"]


def _verl(columns: Sequence[str], plural: str) -> dict[str, _Offer]:
    offers = {"solution_str": _Offer(_OURS["replies"])}
    if nested := column_for("reward_model", columns):
        offers["ground_truth"] = _Offer(lambda x, _: list(map(_truth, x.columns[nested])), nested)
    offers |= {"data_source": _Offer(_always("")), "extra_info": _Offer(_always({}))}
    for name in ("ground_truth", "data_source", "extra_info"):
        if column := column_for(name, columns):
            offers[name] = _Offer.of_column(column)
    return {name + plural: offer for name, offer in offers.items()}


def _labels(columns: Sequence[str]) -> dict[str, _Offer]:
    """OpenRLHF gives empty ones if the data has none."""
    column = next(filter(None, (column_for(x, columns) for x in ("labels", "label", "answer"))), "")
    if column:
        return {"labels": _Offer.of_column(column)}
    return {} if columns else {"labels": _Offer(_always(""))}


class ArgumentPlan(NamedTuple):
    """How one function is called on rows with certain columns."""

    offers: dict[str, _Offer]
    positional: list[str]
    columns_named: list[str]
    """Those that it has a parameter for. It may never read the rest of **kwargs."""
    singly: bool
    of_trl: bool

    @classmethod
    def of(
        cls, function: str, parameters: Parameters, columns: Sequence[str], episodes: bool
    ) -> "ArgumentPlan":
        """Raises if a parameter's name says nothing that could be given."""
        kinds = {kind for _, kind, _ in parameters}
        variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
        named = {name: required for name, kind, required in parameters if kind not in variadic}
        takes_all = Parameter.VAR_KEYWORD in kinds
        positional = [name for name, kind, _ in parameters if kind == Parameter.POSITIONAL_ONLY]
        if Parameter.VAR_POSITIONAL in kinds and not any(named.values()):
            positional = list(_OURS)  # no name says otherwise
            named = dict.fromkeys(positional, True)

        own = {x: _Offer(y) for x, y in _TRL.items() if episodes or x != "environments"}
        by_name = own | {name: _Offer(value) for name, value in _TEXT.items()}
        unasked: dict[str, _Offer] = {name: _Offer.of_column(name) for name in columns}
        # TRL could not call (prompts, completions) without **kwargs, so that is written for text.
        as_text = [*named][:2] == ["prompts", "completions"] and not takes_all
        as_text &= named.keys().isdisjoint([*_TRL][2:])
        # Beside one name for the replies, another is rather that of a column.
        first = next((x for x in ("replies", "completions", "completion_ids") if x in named), None)
        shadowed = {x for x in by_name if first and x not in (first, "prompts") and x in columns}
        says = named.keys() - shadowed
        of_trl = False
        if verl := says & {"solution_str", "solution_strs"}:
            by_name = unasked = _verl(columns, min(verl).removeprefix("solution_str"))
        elif says & {"replies", "responses"} or as_text:
            by_name |= {x: y for x, y in _labels(columns).items() if y.column}
        elif "queries" in says and not first:
            by_name |= {x: _Offer(y) for x, y in _OPENRLHF.items()} | _labels(columns)
        else:
            of_trl = True
            by_name |= own
            unasked |= own

        offers = {}
        for name, required in named.items():
            if name in by_name and name in says:
                offers[name] = by_name[name]
            elif column := column_for(name, columns):
                offers[name] = _Offer.of_column(column)
            elif required and name.startswith("_"):
                offers[name] = _Offer(_always(None))
            elif required:
                raise InputError(
                    f"the reward function {function} has a parameter {name!r}, which is no column "
                    f"of the prompts ({', '.join(columns) or 'there are none'}); write it as "
                    f"{_SIGNATURES}, with any columns by their names"
                )
        read = [offer.column for offer in offers.values() if offer.column]
        if takes_all:
            offers = {x: y for x, y in unasked.items() if x not in named} | offers
        positional = [name for name in positional if name in offers]
        return cls(offers, positional, read, "solution_str" in named, of_trl)

    def call(self, rollout: Rollout, progress: Progress, seed: int | None) -> RewardCall:
        """On copies: what a function does to its arguments reaches nothing else."""
        arguments = {name: copied(x.value(rollout, progress)) for name, x in self.offers.items()}
        return RewardCall(len(rollout), arguments, self.positional, self.singly, seed)


def copied(value: Any) -> Any:
    """Containers only: a column may also hold a client or a connection."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(x) for key, x in value.items()}
    return deepcopy(value) if isinstance(value, set | bytearray) else value
