"""Text to token ids and back."""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from tokenizers.models import WordLevel
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from fastppo import hub
from fastppo.errors import InputError, check_type, first_line, warn_once
from fastppo.text.template import (
    Messages,
    Rendered,
    Template,
    UserTurn,
    Variables,
    as_messages,
    is_conversation,
)
from fastppo.text.turns import NextTurn, find_call_end, find_turn_end

Prompt = str | Messages | Sequence[int] | Tensor
"""Text, a conversation, or token ids."""
ListedTokens = int | Sequence[int] | None
"""As a config gives them."""

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_SEAM = "\ue000"
"""A private-use character. No token joins it to what follows, so that gets no prefix space."""
_CUT = "\ufdd0"
"""A noncharacter, which no text has a use for."""
_CONTEXT_CHARACTERS, _CONTEXT_TOKENS = 64, 4
_MOST_BYTES = 4  # of a character


def load_tokenizer(
    name: str, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase | None:
    """None for a model that has none, which then works on token ids alone."""
    if not any(hub.find(name, file, revision) for file in _TOKENIZER_FILES):
        hub.check_absent(name, "tokenizer", _TOKENIZER_FILES, revision)
        return None
    tokenizer = None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
        return tokenizer
    finally:
        # With its settings cached but not its vocabulary, a tokenizer fails or comes out empty.
        if tokenizer is None or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
            hub.check_absent(name, "tokenizer", ["tokenizer.json"], revision)


def token_list(tokens: ListedTokens) -> list[int]:
    if tokens is None:
        return []
    return [tokens] if isinstance(tokens, int) else list(tokens)


def as_prompts(given: Prompt | Iterable[Prompt]) -> list[Prompt]:
    """One prompt is a list of one."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        check_type("prompts", given, list, "a list of texts, conversations or lists of token ids")
    listed: list[Any] = given.tolist() if isinstance(given, Tensor) else list(given)
    is_one = is_conversation(listed) or (listed and isinstance(listed[0], Integral))
    return [listed] if is_one else listed


def _as_ids(prompt: Any) -> list[int]:
    if isinstance(prompt, Tensor):
        return prompt.tolist()
    with suppress(TypeError):
        return list(map(operator.index, prompt))
    raise InputError(
        f"a prompt is {reprlib.repr(prompt)}, but must be a text, a list of messages or token ids"
    )


class _Frame(NamedTuple):
    """What a tokenizer puts around a text."""

    opening: list[int]
    closing: list[int]


class Text:
    """A model's tokenizer and chat template. Without them, it passes token ids through."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        name: str,
        listed_ends: Sequence[ListedTokens] = (),
        continues_text: bool = True,
    ) -> None:
        """Without `continues_text` the model reads a text whole, as an encoder does."""
        self.tokenizer = tokenizer
        self.template = Template(tokenizer, name)
        self._name = name
        self.continues_text = continues_text
        named = getattr(tokenizer, "eos_token_id", None), *listed_ends
        listed = [token for tokens in named for token in token_list(tokens)]
        self.turn_end = self.call_end = None
        """These end a turn in the chat template: any, and one that calls a tool."""
        if self.template.available:
            added = set(self._added.values()) - {self._required().unk_token_id}
            self.turn_end = find_turn_end(self.template, self._bare, listed, added)
            listed += token_list(self.turn_end)
            self.call_end = find_call_end(self.template, self._bare, listed, added)
        self.end_tokens = list(dict.fromkeys(listed + token_list(self.call_end)))
        """Any of these ends a reply."""

    @cached_property
    def _added(self) -> dict[str, int]:
        """Some vocabularies add runs of white space as tokens too, which are left out."""
        return {
            x: id_ for x, id_ in self._required().get_added_vocab().items() if x.strip("▁ \t\n")
        }

    def _required(self) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise InputError(
                f"{self._name} has no tokenizer; pass one as tokenizer=, or use token ids"
            )
        return self.tokenizer

    @property
    def available(self) -> bool:
        return self.tokenizer is not None

    @property
    def answers(self) -> bool:
        """Whether the model replies to a prompt and then stops, rather than continuing it."""
        return self.template.available or not self.continues_text

    def holds_turns(self, text: str) -> bool:
        """Whether a text has been through the chat template."""
        if isinstance(text, Rendered) or not self.template.available:
            return isinstance(text, Rendered)
        return any(marker in text for marker in self._turn_markers)

    @cached_property
    def _turn_markers(self) -> set[str]:
        before, _, after = self.render([{"role": "user", "content": _SEAM}]).partition(_SEAM)
        added = self._required().get_added_vocab()
        # A question may well mention <think>, which is no special token.
        special = {x for x in added if not self.decode([added[x]]) and x in before + after}
        return set(filter(str.strip, {*special, after.strip()}))

    @property
    def end_token(self) -> int | None:
        """Ends a plain text, and whatever a reward adapter reads. The tokenizer's comes first."""
        return self.end_tokens[0] if self.available and self.end_tokens else None

    @property
    def size(self) -> int | None:
        """How many tokens there are. A model's head may have more rows."""
        return None if self.tokenizer is None else len(self.tokenizer)

    def vocabulary(self) -> dict[str, int] | None:
        return None if self.tokenizer is None else self.tokenizer.get_vocab()

    @property
    def vocabulary_files(self) -> list[str]:
        return list(self._required().vocab_files_names.values())

    def outline(self) -> object:
        """What users change in a tokenizer that they have loaded."""
        x = self.tokenizer
        return x and (len(x), str(x.chat_template), str(x.special_tokens_map))

    def save(self, folder: str) -> None:
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)

    def _bare(self, text: str) -> list[int]:
        tokenizer = self._required()
        try:
            return tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # the tokenizers library raises no narrower class
            raise InputError(
                f"the tokenizer of {self._name} refuses {text[:80]!r}: {first_line(error)}"
            ) from error

    @cached_property
    def _frame(self) -> _Frame:
        tokenizer = self._required()
        # Not every token's text is read back: BPE drops the letters that it lacks.
        for known in filter(str.strip, (self.decode([token]) for token in range(len(tokenizer)))):
            if word := self._bare(known):
                framed = tokenizer.encode(known)
                start = next(i for i in range(len(framed)) if framed[i : i + len(word)] == word)
                return _Frame(framed[:start], framed[start + len(word) :])
        raise InputError(
            f"the tokenizer of {self._name} reads none of its own tokens; "
            "copy the model's tokenizer files again"
        )

    def keep_end(self, ids: list[int], limit: int) -> list[int]:
        """Cuts a prompt from the left, sparing its start token."""
        if len(ids) <= limit:
            return ids
        starts = [*self._frame.opening, self._required().bos_token_id] if self.available else []
        if limit > 1 and ids[0] in starts:
            return ids[:1] + ids[len(ids) - limit + 1 :]
        return ids[len(ids) - limit :]

    def render(self, prompt: Prompt, variables: Variables | None = None) -> str:
        """The prompt as the model reads it."""
        if is_conversation(messages := as_messages(prompt)):
            self._required()
            rendered = self.template.prompt(messages, variables or {})
            rendered.plain = str(prompt) if isinstance(prompt, UserTurn) else None
            return rendered
        if not isinstance(prompt, str):
            return self.decode(self.encode(prompt))
        if variables and not isinstance(prompt, Rendered):
            warn_once(
                f"a plain text passes through no chat template, so {', '.join(variables)} has no "
                "effect on it; give the prompts as lists of messages"
            )
        return prompt

    def encode(
        self, prompt: Prompt, variables: Variables | None = None, most: int = 0
    ) -> list[int]:
        """Of a text that has over `most` tokens, only its first few and over `most` of its last."""
        if not isinstance(prompt, str) and not is_conversation(prompt):
            return _as_ids(prompt)
        text = self.render(prompt, variables)
        framed = not isinstance(text, Rendered)
        if most and (size := self.overlong_end(text, most)):
            text = text[:_CONTEXT_CHARACTERS] + text[-size:]
        return self.encode_text(text, framed)

    def encode_text(self, text: str, framed: bool) -> list[int]:
        """`framed` adds the tokenizer's own start and end tokens, unless the text has them.

        A template's text needs none. A text that the model continues must not be closed.
        """
        ids = self._bare(text)
        if not framed:
            return ids
        opening, closing = self._frame
        if ids[: len(opening)] != opening:
            ids = opening + ids
        if not self.continues_text and ids[len(ids) - len(closing) :] != closing:
            ids = ids + closing
        return ids

    def encode_reply(self, reply: str, prompt: str = "") -> list[int]:
        """Tokens that follow the prompt's own, and that decode with them to the two texts joined.

        Tokenised alone, a reply may gain a prefix space. Tokenised with its prompt, it may take
        over the prompt's last token, which the model would have been given in use.
        """
        if not prompt or not self.continues_text or self._only_whole_words:
            return self._bare(reply)
        context = prompt[-_CONTEXT_CHARACTERS:]
        before = self._bare(context)
        joined = self._bare(context + reply)
        if joined[: len(before)] == before:
            return joined[len(before) :]
        alone = self._bare(reply)
        unspaced = self._bare(_SEAM + reply)[len(self._bare(_SEAM)) :]
        wanted = self.decode(joined, keep_special=True)
        for ids in (alone, unspaced):
            if self.decode(before + ids, keep_special=True) == wanted:
                return ids
        warn_once(
            f"the tokenizer of {self._name} cannot join some replies to their prompts exactly; "
            "end those prompts at the end of a word"
        )
        return alone

    @property
    def _only_whole_words(self) -> bool:
        """Whether two words that touch would become one unknown token."""
        core = getattr(self.tokenizer, "backend_tokenizer", None)
        return core is not None and isinstance(core.model, WordLevel)

    def encode_following(
        self,
        prompt: Messages,
        reply_ids: Sequence[int],
        following: Messages,
        variables: Variables | None = None,
    ) -> list[int]:
        """The tokens between a sampled reply and the next one, given the messages that follow it.

        Appending them keeps the sampled tokens, which rendering the conversation again would not.
        """
        turn = NextTurn(self.template, prompt, variables or {})
        ids = self.encode_with_data(turn.after_reply(following, open_turn=True))
        if reply_ids[-1] not in self.end_tokens:
            return ids
        return ids[ids.index(self.turn_end) + 1 :] if self.turn_end in ids else ids

    def as_data(self, messages: Messages) -> Messages:
        """With a mark inside whatever spells an added token, for `encode_with_data`."""

        def marked(text: str) -> str:
            text = text.encode(errors="replace").decode()  # a lone surrogate
            for token in (x for x in self._added if len(x) > 1):
                while token in text:
                    text = text.replace(token, token[0] + _CUT + token[1:])
            return text

        return [{key: marked(x) for key, x in message.items()} for message in messages]

    def encode_with_data(self, text: str) -> list[int]:
        """Text that follows other tokens. No token spans a mark, so data stays ordinary text."""
        return [x for part in text.split(_CUT) for x in self.encode_reply(part, _SEAM)]

    def overlong_end(self, text: str, tokens: int) -> int | None:
        """How many of the last characters are already well over that many tokens, if not all are
        needed to tell. A huge text is never tokenised whole."""
        size = 8 * (tokens + _CONTEXT_CHARACTERS)
        while size < len(text) and len(self._bare(text[-size:])) < tokens + _CONTEXT_CHARACTERS:
            size *= 4
        return size if size < len(text) else None

    def parsed(
        self, before: Sequence[int], turn: Sequence[int], tools: object = None
    ) -> dict[str, Any] | None:
        """The message that the tokenizer's `response_template` reads, if it has one that can."""
        if not getattr(self.tokenizer, "response_template", None):
            return None
        try:
            found = self._required().parse_response(list(turn), prefix=list(before), tools=tools)
        except (ValueError, TypeError):
            return None
        return found and found | {"content": found.get("content") or ""}

    def as_scored(self, reply_ids: list[int]) -> list[int]:
        """A reply as a reward adapter reads it: whichever token ended it, `end_token` does."""
        if self.end_token is None or reply_ids[-1] not in self.end_tokens:
            return reply_ids
        return [*reply_ids[:-1], self.end_token]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self._required().decode(
            list(ids), skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
        )

    @cached_property
    def _not_content(self) -> set[int]:
        tokenizer = self._required()
        ids = tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id
        return {*self.end_tokens, *ids}

    def decode_reply(
        self, prompt_ids: Sequence[int], reply_ids: Sequence[int], keep_special: bool = False
    ) -> str:
        """Decoded after the prompt's end: alone, some tokenizers drop a reply's leading space.

        Special tokens stay, since they may delimit an answer. Only the start, end, padding and
        unknown tokens need `keep_special`.
        """
        hidden = set() if keep_special else self._not_content
        reply = [token for token in reply_ids if token not in hidden]
        for size in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + _MOST_BYTES):
            context = [token for token in prompt_ids[-size:] if token not in hidden]
            before = self.decode(context, keep_special=True)
            if not before.startswith("\ufffd"):  # part of a character spoils the bytes after it
                break
        whole = self.decode(context + reply, keep_special=True)
        if whole.startswith(before):
            return whole[len(before) :]
        return self.decode(reply, keep_special=True)
