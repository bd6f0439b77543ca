"""Puts a file's plain prompts into a chat model's template, in the same way for every command."""

import re
from dataclasses import replace

from fastppo.data.table import Row, Table
from fastppo.errors import log
from fastppo.text import Text
from fastppo.text.template import UserTurn

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_JOINING_SPACE = re.compile(r"^ (?=\S)")
_REPLIES = "reply", "chosen", "rejected"


def in_template(table: Table, text: Text, wanted: bool | None) -> Table:
    if not (wanted and text.template.available):
        if any(table.systems):
            log.warning("%s: without a chat template, the system column is not used", table.source)
        return table
    systems = table.systems or [""] * len(table.rows)
    rows = [_as_turns(*pair, text) for pair in zip(table.rows, systems, strict=True)]
    notes = list(table.notes)
    if changed := sum(new is not old for new, old in zip(rows, table.rows, strict=True)):
        with_system = ", with the system column" if any(systems) else ""
        notes.append(f"{changed:,} go into the chat template{with_system}")
    return replace(table, rows=rows, notes=notes)


def _as_turns(row: Row, system: str, text: Text) -> Row:
    key = "messages" if "messages" in row and "prompt" not in row else "prompt"
    prompt = row[key]
    if isinstance(prompt, str):
        if not prompt or text.holds_turns(prompt):
            return row
        # In plain text, a space joins a reply to its prompt. A turn begins without one.
        replies = [x for x in _REPLIES if isinstance(row.get(x), str)]
        row = row | {x: _JOINING_SPACE.sub("", row[x]) for x in replies}
        if not (prompt.startswith("\n\nHuman:") and prompt.endswith("\n\nAssistant:")):
            return row | {key: UserTurn.of(prompt, system)}
        _, *parts, _, _ = _SPEAKER.split(prompt)  # a dialogue of HH-RLHF
        prompt = [
            {"role": "user" if speaker == "Human" else "assistant", "content": content}
            for speaker, content in zip(parts[::2], parts[1::2], strict=True)
        ]
        row = row | {key: prompt}
    if not system or prompt[0]["role"] in ("system", "developer"):
        return row
    return row | {key: [{"role": "system", "content": system}, *prompt]}
