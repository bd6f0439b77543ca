"""Tokenises preference pairs and SFT examples, and counts what is cut or left out."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fastppo.errors import InputError, check_type, log
from fastppo.text.template import Messages, Variables, as_messages, is_conversation, variables_of
from fastppo.text.tokens import Prompt, Text
from fastppo.text.turns import NextTurn

Row = Mapping[str, Any]
Place = Callable[[int], str]
"""Names the row of an index, for an error."""
Encoded = TypeVar("Encoded")


class PreferencePair(NamedTuple):
    """Each reply closes with the end token, unless it is `as_sampled`."""

    prompt: list[int]
    chosen: list[int]
    rejected: list[int]


class Example(NamedTuple):
    ids: list[int]
    learned: list[bool]
    """True at the tokens of replies."""

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.learned.index(True)]


@dataclass(frozen=True)
class Encoder:
    text: Text
    max_length: int
    chat_template_kwargs: Variables | None = None
    as_sampled: bool = False
    """For a policy: a pair's replies end as it would end them, and not where they are cut."""

    @property
    def end(self) -> int:
        if self.text.end_token is None:
            raise InputError("training on text needs a tokenizer with an end token")
        return self.text.end_token

    def fit(self, prompt: list[int], *replies: list[int]) -> list[list[int]]:
        """The prompt, then each reply with room for an end token. A prompt keeps up to half."""
        room = self.max_length - 1
        prompt = self.text.keep_end(prompt, max(room - max(map(len, replies)), room // 2))
        return [prompt, *(reply[: room - len(prompt)] for reply in replies)]

    def pairs(self, rows: Iterable[Row], place: Place | None = None) -> list[PreferencePair]:
        return self._all("pairs", self.pairs_of, rows, place)

    def examples(self, rows: Iterable[Row], place: Place | None = None) -> list[Example]:
        return self._all("examples", self.examples_of, rows, place)

    def pairs_of(self, row: Row, counts: Counter[str]) -> list[PreferencePair]:
        """The row's pair, unless it is left out."""
        sides = [row.get("chosen"), row.get("rejected")]
        if not all(map(_is_reply, sides)):
            raise InputError(
                "each pair needs 'chosen' and 'rejected': texts, or lists of one message"
            )
        variables = variables_of(row, self.chat_template_kwargs)
        given = _prompt_for(row, sides)
        prompt = self.text.encode(given, variables)
        replies = [self._reply(given, side, variables) for side in sides]
        if self.as_sampled:
            whole, ending = [prompt or [self.end], *replies], []
        else:  # both lose their own end token for the one that the reward adapter always reads
            whole, ending = [prompt, *(reply[:-1] for reply in replies)], [self.end]
        fits = len(whole[0]) + max(map(len, replies)) <= self.max_length
        prompt, chosen, rejected = cut = whole if fits else self.fit(*whole)
        if chosen == rejected:
            when = "cut" if cut != whole else "tokenised"
            counts[f"are identical once {when}, and are left out"] += 1
            return []
        counts["are cut"] += cut != whole
        return [PreferencePair(prompt, chosen + ending, rejected + ending)]

    def examples_of(self, row: Row, counts: Counter[str]) -> list[Example]:
        """One example, or several if the template rewrites the row's earlier turns."""
        variables = variables_of(row, self.chat_template_kwargs)
        if "messages" in row:
            examples = self._conversation(row["messages"], variables)
        else:
            examples = [self._exchange(row, variables)]
        counts["have no reply, and are left out"] += not examples
        counts["are split by turn, as the template rewrites earlier turns"] += len(examples) > 1
        counts["are cut"] += any(len(example.ids) > self.max_length for example in examples)
        return list(map(self._cut, examples))

    def _cut(self, example: Example) -> Example:
        if len(example.ids) <= self.max_length:
            return example
        start = example.learned.index(True)
        prompt, rest = self.fit(example.ids[:start], example.ids[start:])
        learned = example.learned[start : start + len(rest)]
        return Example(prompt + rest, [False] * len(prompt) + learned)

    def _exchange(self, row: Row, variables: Variables) -> Example:
        if not _is_reply(row.get("reply")):
            raise InputError("each example needs 'messages', or a 'prompt' and the text 'reply'")
        given = _prompt_for(row, [row["reply"]])
        # With no prompt, the end token stands before the first word, as it does in pretraining.
        prompt = self.text.encode(given, variables) or [self.end]
        reply = self._reply(given, row["reply"], variables)
        return Example(prompt + reply, [False] * len(prompt) + [True] * len(reply))

    def _conversation(self, messages: Messages, variables: Variables) -> list[Example]:
        """Each assistant turn follows the very tokens that the model would be given for it.

        A turn joins the example before it if those tokens begin with that whole example.
        """
        if not is_conversation(messages):
            raise InputError("'messages' must be a list of messages, each with a role and content")
        examples: list[Example] = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or turn == 0 or message.get("weight") == 0:
                continue
            prompt = self.text.encode(messages[:turn], variables)
            reply = self._reply(messages[:turn], [message], variables)
            learned = []
            if examples and prompt[: len(examples[-1].ids)] == examples[-1].ids:
                learned = examples.pop().learned
            learned = learned + [False] * (len(prompt) - len(learned)) + [True] * len(reply)
            examples.append(Example(prompt + reply, learned))
        return examples

    def _reply(self, prompt: Prompt, reply: Any, variables: Variables) -> list[int]:
        """What the model would have to sample after the prompt, through one end token."""
        text = self.text
        if not is_conversation(prompt):
            return self._closed(text.encode_reply(reply, text.render(prompt)), self.end)
        message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply[0]
        written = NextTurn(text.template, prompt, variables).reply(message)
        ids = text.encode_reply(written, text.render(prompt, variables))
        if message.get("tool_calls") and text.call_end is not None:
            return [*self._closed(ids, text.call_end)[:-1], text.call_end]
        if text.turn_end in ids:  # what follows it, such as a line break, is never sampled
            ids = ids[: len(ids) - ids[::-1].index(text.turn_end)]
        return self._closed(ids, self.end if text.turn_end is None else text.turn_end)

    def _closed(self, ids: list[int], end: int) -> list[int]:
        """Through the first of the end tokens that close `ids`, or else with `end` added."""
        closed = [*ids, end]
        for index in reversed(range(len(ids))):
            if ids[index] in self.text.end_tokens:
                closed = ids[: index + 1]
            elif self.text.decode([ids[index]], keep_special=True).strip():
                break
        return closed

    def _all(
        self,
        noun: str,
        encode: Callable[[Row, Counter[str]], list[Encoded]],
        rows: Iterable[Row],
        place: Place | None,
    ) -> list[Encoded]:
        place = place or "row {}".format
        kept: list[Encoded] = []
        counts = Counter[str]()
        for index, row in enumerate(rows):
            try:
                check_type("the row", row, Mapping, "a mapping from columns to values")
                kept += encode(row, counts)
            except InputError as error:
                raise InputError(f"{place(index)}: {error}") from error
        found = [f"{count} {noun} {what}" for what, count in counts.items() if count]
        summary = f"at a max_length of {self.max_length} tokens, {'; '.join(found)}"
        if not kept:
            raise InputError(f"there are no {noun} to train on" + (f": {summary}" if found else ""))
        if found:
            log.warning("%s (%d are used)", summary, len(kept))
        return kept


def _is_reply(value: object) -> bool:
    return isinstance(value, str) or (is_conversation(value) and len(value) == 1)


def _prompt_for(row: Row, replies: list[Any]) -> Prompt:
    """A reply that is a message can only answer a conversation."""
    prompt = as_messages(row.get("prompt") or "")
    if is_conversation(prompt) or all(isinstance(reply, str) for reply in replies):
        return prompt
    if not prompt or not isinstance(prompt, str):
        raise InputError("a reply that is a message needs a 'prompt': text, or a conversation")
    return [{"role": "user", "content": prompt}]
