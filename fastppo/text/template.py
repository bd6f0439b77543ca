"""A model's chat template: messages, tools and settings in, text out."""

import inspect
import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

from transformers import PreTrainedTokenizerBase

from fastppo.errors import InputError, first_line, warn_once

Message = Mapping[str, Any]
Messages = Sequence[Message]
Prompt = TypeVar("Prompt")
Variables = Mapping[str, Any]
"""What a template reads beside the messages: `chat_template_kwargs`, and any "tools"."""

# These would steer transformers' call, and never reach the template.
_CALL = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
_RESERVED = {"messages", *_CALL} - {"tools", "documents"}
_RICH_FIELDS = "tool_calls", "reasoning_content"


def is_conversation(prompt: object) -> TypeGuard[Messages]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def check_variables(given: object) -> None:
    if given is None:
        return
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(
            f"chat_template_kwargs is {given!r}, but must map names to values, "
            'such as {"enable_thinking": false}'
        )
    if reserved := sorted(_RESERVED.intersection(given)):
        raise InputError(
            f"chat_template_kwargs holds {reserved[0]!r}, which fastppo sets itself; remove it"
        )


def variables_of(row: object, defaults: Variables | None) -> Variables:
    """A row's own `chat_template_kwargs` and `tools` win over the run's."""
    variables = dict(defaults or {})
    if isinstance(row, Mapping):
        own = row.get("chat_template_kwargs")
        check_variables(own)
        variables.update(own or {})
        if row.get("tools"):
            variables["tools"] = row["tools"]
    return variables


class UserTurn(str):
    """A plain prompt that a chat model reads as the user's turn. Users' code gets it as it is."""

    system: str = ""

    @classmethod
    def of(cls, text: str, system: str = "") -> "UserTurn":
        turn = cls(text)
        turn.system = system
        return turn


def as_messages(prompt: Prompt) -> Prompt | Messages:
    """Any other prompt than a `UserTurn` stays as it is."""
    if not isinstance(prompt, UserTurn):
        return prompt
    system = [{"role": "system", "content": prompt.system}] if prompt.system else []
    return [*system, {"role": "user", "content": str(prompt)}]


class Rendered(str):
    """A conversation's text, which remembers the conversation.

    A reward function can treat it as text, and a model with another template can render it anew.
    """

    messages: Messages
    variables: Variables
    plain: str | None = None
    """The text of the `UserTurn`, if it was made from one."""


def was_conversation(prompt: str) -> TypeGuard[Rendered]:
    return isinstance(prompt, Rendered) and prompt.plain is None


def as_given(prompt: str) -> str:
    """For a reward: a plain prompt without the template, though it remembers its conversation."""
    if not isinstance(prompt, Rendered) or prompt.plain is None:
        return prompt
    given = Rendered(prompt.plain)
    vars(given).update(vars(prompt))
    return given


class Parsed(str):
    """A reply's text, which remembers the message that its tokenizer reads in it."""

    message: Message


def _as_object(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        raise InputError(f"a call's arguments are not JSON: {arguments[:60]!r}") from None


def _as_text(arguments: Any) -> str:
    return json.dumps(_as_object(arguments), ensure_ascii=False)


def _with_arguments(message: Message, form: Callable[[Any], Any]) -> Message:
    def converted(call: Any) -> Any:
        if isinstance(call, Mapping) and "function" in call:
            return {**call, "function": converted(call["function"])}
        has_them = isinstance(call, Mapping) and "arguments" in call
        return {**call, "arguments": form(call["arguments"])} if has_them else call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(converted, calls))} if calls else message


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, name: str) -> None:
        self._tokenizer = tokenizer
        self.name = name

    @property
    def available(self) -> bool:
        return bool(getattr(self._tokenizer, "chat_template", None))

    def _required(self) -> PreTrainedTokenizerBase:
        if not self.available:
            raise InputError(
                f"the data holds conversations, but {self.name} has no chat template; "
                "use an instruction-tuned model, or plain text"
            )
        return self._tokenizer

    def render(self, messages: Messages, variables: Variables, *, open_turn: bool) -> str:
        """With `open_turn`, the text ends where the assistant starts to write."""
        if odd := [x for x in messages if not isinstance(x, Mapping) or "role" not in x]:
            raise InputError(f"a message is {reprlib.repr(odd[0])}, but needs a role and content")
        tokenizer = self._required()
        check_variables(variables)
        failures = []
        # Most templates take a call's arguments as an object, and a few as JSON text.
        for form in (_as_object, _as_text)[: 1 + any(x.get("tool_calls") for x in messages)]:
            conversation = [_with_arguments(message, form) for message in messages]
            try:
                return tokenizer.apply_chat_template(
                    conversation, tokenize=False, add_generation_prompt=open_turn, **variables
                )
            except Exception as error:  # a template may raise anything
                failures.append(error)
        raise InputError(
            f"the chat template of {self.name} refuses a conversation: {first_line(failures[0])}"
        ) from failures[0]

    def source(self, variables: Variables) -> str:
        return self._required().get_chat_template(None, variables.get("tools"))

    def prompt(self, messages: Messages, variables: Variables) -> Rendered:
        text = Rendered(self.render(messages, variables, open_turn=True))
        text.messages = messages
        text.variables = variables
        self.warn_of_unread(messages, variables)
        return text

    def warn_of_unread(self, messages: Messages, variables: Variables) -> None:
        """Jinja ignores what a template never names, such as a misspelt setting."""
        fields = [name for name in _RICH_FIELDS if any(x.get(name) for x in messages)]
        for name in [*variables, *fields]:
            if not re.search(rf"\b{re.escape(name)}\b", self.source(variables)):
                warn_once(
                    f"the chat template of {self.name} does not read {name!r}, "
                    "so the model does not see it"
                )
