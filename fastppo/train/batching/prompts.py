"""The prompts of a run: checked up front, tokenised when drawn, in an order set by the seed."""

import functools
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from fastppo.config.defaults import SettledConfig
from fastppo.errors import InputError, warn_once
from fastppo.text import Prompt, Text, Variables, is_conversation, variables_of
from fastppo.text.template import as_messages
from fastppo.train.batching.memory import TokenLimit

PromptRow = Prompt | Mapping[str, Any]
"""A prompt, or a row with a "prompt" and other columns."""

_ADDED_TOKENS = 8  # room for what a tokenizer puts around plain text
_PLAIN_FIELDS = {"role", "content"}


def prompt_of(row: PromptRow) -> Prompt:
    if type(row) is dict and "prompt" in row:  # asking about Mapping takes seconds a million rows
        return row["prompt"]
    if isinstance(row, Mapping) and "prompt" not in row:
        raise InputError(f"a prompt row has the keys {list(row)}, but needs 'prompt'")
    return row["prompt"] if isinstance(row, Mapping) else row


def columns_of(rows: Sequence[PromptRow]) -> dict[str, list[Any]]:
    records = [row if isinstance(row, Mapping) else {} for row in rows]
    names = dict.fromkeys(name for record in records for name in record if name != "prompt")
    return {name: [record.get(name) for record in records] for name in names}


class PromptLimits(NamedTuple):
    context: int
    max_new_tokens: int
    max_prompt_tokens: int | None
    chat_template_kwargs: Variables | None = None
    memory: TokenLimit | None = None
    as_read: Callable[[PromptRow], PromptRow] | None = None
    """What a sampler makes of a row, as far as that is known beforehand."""

    @classmethod
    def of(
        cls, config: SettledConfig, context: int, memory: TokenLimit | None = None
    ) -> "PromptLimits":
        return cls(
            context,
            config.max_new_tokens,
            config.max_prompt_tokens,
            config.chat_template_kwargs,
            memory,
        )

    def render(self, text: Text, row: PromptRow) -> str:
        """The whole prompt, as rewards get it."""
        return text.render(prompt_of(row), variables_of(row, self.chat_template_kwargs))

    def _whole(self, text: Text, row: PromptRow) -> list[int]:
        """Of one that exceeds the context, a part that still does."""
        variables = variables_of(row, self.chat_template_kwargs)
        return text.encode(prompt_of(row), variables, self.max_prompt_tokens or self.context)

    def encode(self, text: Text, row: PromptRow) -> list[int]:
        ids = self._whole(text, row)
        return text.keep_end(ids, self.max_prompt_tokens or len(ids))

    def check(
        self, text: Text, rows: Sequence[PromptRow], place: Callable[[int], str] | None = None
    ) -> None:
        """Refuses prompts that leave no room for a reply, and counts those that will be cut."""
        place = place or "prompt {}".format
        room = self.context - self.max_new_tokens
        if len(rows) == 0:
            raise InputError("there are no prompts; give a list with at least one")
        if room < (self.max_prompt_tokens or 1):
            raise InputError(
                f"a context of {self.context} tokens cannot hold a prompt and "
                f"{self.max_new_tokens} new tokens; lower max_new_tokens or max_prompt_tokens"
            )
        limit = self.max_prompt_tokens or room
        affordable = self.memory.tokens - self.max_new_tokens if self.memory else limit
        cut = 0
        overheads: dict[tuple[str, ...], int] = {}
        for index, row in enumerate(rows):
            try:
                row = self.as_read(row) if self.as_read else row
                # A token is at least a byte, so most prompts are known to fit without tokenising.
                if 0 < self._size_bound(text, row, overheads) <= min(limit, affordable):
                    continue
                length = len(self._whole(text, row))
            except InputError as error:
                raise InputError(f"{place(index)}: {error}") from error
            most = self.max_prompt_tokens or self.context
            is_part = length > most and text.overlong_end(self.render(text, row), most)
            count = f"over {most}" if is_part else length
            if length == 0:
                raise InputError(f"{place(index)} has no tokens; remove it")
            if length > limit and not self.max_prompt_tokens:
                raise InputError(
                    f"{place(index)} has {count} tokens, and with {self.max_new_tokens} new ones "
                    f"exceeds the context of {self.context}; "
                    f"set max_prompt_tokens to {room} or less, or lower max_new_tokens"
                )
            if self.memory and min(length, limit) > affordable:
                raise InputError(
                    f"{place(index)} has {count} tokens, and with {self.max_new_tokens} new ones "
                    f"exceeds the {self.memory.tokens} that there is memory for; "
                    f"{self.memory.fix}, or lower max_prompt_tokens or max_new_tokens"
                )
            cut += length > limit
        if cut:
            warn_once(f"{cut} of {len(rows)} prompts exceed {limit} tokens and lose their start")
        if is_conversation(as_messages(prompt_of(rows[0]))) and text.turn_end is None:
            warn_once(
                f"no token is known to end a turn in the chat template of {text.template.name}, "
                "so replies may run past their turn; name the text that ends one with --stop"
            )

    def _size_bound(self, text: Text, row: PromptRow, overheads: dict[tuple[str, ...], int]) -> int:
        """At least the prompt's token count; 0 for an empty one."""
        prompt = as_messages(prompt_of(row))
        if isinstance(prompt, str):
            return len(prompt.encode(errors="replace")) + _ADDED_TOKENS if prompt.strip() else 0
        if not is_conversation(prompt):
            return len(prompt if isinstance(prompt, Sized) else text.encode(prompt))
        if variables_of(row, None) or any(set(x) != _PLAIN_FIELDS for x in prompt):
            return len(self.render(text, row).encode(errors="replace"))
        roles = tuple(message["role"] for message in prompt)
        if roles not in overheads:
            skeleton = [{"role": role, "content": "."} for role in roles]
            overheads[roles] = len(self.render(text, skeleton).encode())
        return overheads[roles] + sum(len(str(message["content"]).encode()) for message in prompt)


@functools.lru_cache(maxsize=64)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Order(NamedTuple):
    """Endless shuffled passes over `size` items. Any stretch follows from the seed alone."""

    size: int
    seed: int

    def take(self, start: int, count: int) -> list[int]:
        places = (divmod(position, self.size) for position in range(start, start + count))
        return [int(_shuffled(self.size, self.seed, epoch)[offset]) for epoch, offset in places]


SAMPLING, SHUFFLING, PRETRAINING, JUNK = range(4)
"""The trainer's paths of `seed_for` go on with one of these."""


def seed_for(*path: int) -> int:
    """An independent seed for each path, so that no random state has to be carried along."""
    return int(np.random.SeedSequence([len(path), *path]).generate_state(1, np.uint64)[0] >> 1)
