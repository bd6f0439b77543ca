"""Rows, with where each came from and what was left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fastppo.errors import InputError, log

Row = dict[str, Any]


class Drop(Exception):
    """This row has nothing to learn from. The argument is the reason, under which it is counted."""


class BadRow(Exception):
    """This row is wrong. The argument is the cause and the fix; the table adds the place."""


def refuse_repeats(names: list[str], place: str) -> None:
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{place}: the name {twice[0]!r} appears twice. Rename or remove one.")


@dataclass
class Table:
    """What was read from one file or data set."""

    rows: list[Row] = field(repr=False)
    source: str
    dropped: dict[str, int] = field(default_factory=dict)
    """How many rows were left out, by reason."""
    notes: list[str] = field(default_factory=list)
    """How the source was understood: format, encoding, columns."""
    numbers: Sequence[int] = field(default=(), repr=False)
    """The line on which each row starts. Without them, rows count from 1."""
    unit: str = "row"
    systems: Sequence[str] = field(default=(), repr=False)
    """Each row's system prompt, if the file has a column of them."""

    @property
    def summary(self) -> str:
        return f"{self.source}: {len(self.rows):,} rows ({'; '.join(self.notes)})"

    def warn_of_dropped(self) -> None:
        if self.dropped:
            reasons = ", ".join(f"{count:,} ({reason})" for reason, count in self.dropped.items())
            log.warning("%s: rows left out: %s", self.source, reasons)

    def place(self, index: int) -> str:
        """Where `rows[index]` came from, such as "prompts.jsonl line 12"."""
        return f"{self.source} {self.unit} {self._numbers()[index]}"

    def convert(self, function: Callable[[Any], Row]) -> "Table":
        """A table of `function(row)`. The function may raise `Drop` or `BadRow`."""
        rows, numbers, dropped = [], [], dict(self.dropped)
        for row, number in zip(self.rows, self._numbers(), strict=True):
            try:
                rows.append(function(row))
                numbers.append(number)
            except Drop as reason:
                dropped[str(reason)] = dropped.get(str(reason), 0) + 1
            except BadRow as cause:
                raise InputError(f"{self.source} {self.unit} {number}: {cause}") from None
        if dropped and not rows:
            reasons = ", ".join(f"{reason}: {count}" for reason, count in dropped.items())
            fix = "Check that this is the right file, and that the right columns are named."
            raise InputError(f"{self.source}: every row was dropped ({reasons}). {fix}")
        return Table(rows, self.source, dropped, list(self.notes), numbers, self.unit)

    def take(self, indices: Sequence[int]) -> "Table":
        def pick(values: Sequence[Any]) -> list[Any]:
            return [values[index] for index in indices] if values else []

        return replace(
            self, rows=pick(self.rows), numbers=pick(self._numbers()), systems=pick(self.systems)
        )

    def _numbers(self) -> Sequence[int]:
        return self.numbers or range(1, len(self.rows) + 1)
