"""What users hand a trainer as its rows: a list, a data set, a data frame, or a path."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from fastppo.errors import InputError, check_type, log
from fastppo.text import Text

Rows = Iterable[Any] | str | os.PathLike[str]
RowKind = Literal["prompts", "examples", "pairs"]


def rows_of(given: Any, kind: RowKind, text: Text) -> Sequence[Any]:
    """A path is read as the commands read it, so plain prompts go into the chat template."""
    if isinstance(given, str | os.PathLike):
        return _read(os.fspath(given), kind, text)
    if isinstance(given, Mapping):
        raise InputError(
            f"the {kind} are a mapping with the keys {list(given)[:4]}; "
            "give a list of rows, or one split of a data set"
        )
    if hasattr(given, "notna"):  # iterating over pandas' frame gives its columns' names
        frame = given.astype(object).where(given.notna(), None)
        return frame.to_dict("records") if frame.ndim > 1 else frame.tolist()
    if not hasattr(given, "__getitem__"):
        check_type(f"the source of {kind}", given, Iterable, "a list of rows, or a path")
    return given if hasattr(given, "__len__") and hasattr(given, "__getitem__") else list(given)


def _read(source: str, kind: RowKind, text: Text) -> Sequence[Any]:
    from fastppo import data  # only now, since the readers take a second to import
    from fastppo.data.arrow import is_data_set
    from fastppo.data.chat import in_template

    if not os.path.lexists(source) and not is_data_set(source):
        raise InputError(f"there is no file {source[:80]!r}; give a path, or a list of {kind}")
    table = in_template(getattr(data, f"read_{kind}")(source), text, wanted=True)
    log.info("%s", table.summary)
    table.warn_of_dropped()
    return table.rows
