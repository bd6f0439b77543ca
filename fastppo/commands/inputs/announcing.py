"""Says how a command has understood its files, and what it has chosen."""

from dataclasses import asdict
from typing import Any

from fastppo.config.fields import flatten
from fastppo.data import Table
from fastppo.runs.reporter import Reporter
from fastppo.text import Text


def announce(table: Table, reporter: Reporter) -> Table:
    reporter.say(table.summary)
    table.warn_of_dropped()
    return table


def announce_choices(given: Any, settled: Any, text: Text, reporter: Reporter) -> list[str]:
    """Returns their names."""
    before, now = flatten(asdict(given)), flatten(asdict(settled))
    names = [name for name in now if now[name] != before[name] and name != "revision"]
    shown = [name for name in names if name != "chat_template" or text.template.available]
    reporter.say("Chosen for this run: " + ", ".join(f"{name}={now[name]}" for name in shown))
    return names
