"""Whether this thread is decoding. The caller says so: a count of rows would depend on a batch."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_FEWEST_ROWS, _MOST_ROWS = 32, 256
_ROWS = ContextVar("decoding", default=0)


@contextlib.contextmanager
def decoding(most_rows: int | None = None) -> Iterator[None]:
    """Inside, a GPU takes the kernels that are fastest for one token of each of `most_rows` rows.

    By default that is an outer call's, or 32.
    """
    rows = 1 << ((most_rows or _ROWS.get() or 1) - 1).bit_length()
    token = _ROWS.set(min(max(rows, _FEWEST_ROWS), _MOST_ROWS))
    try:
        yield
    finally:
        _ROWS.reset(token)


def decoding_rows() -> int:
    """A power of two, or 0 outside `decoding`."""
    return _ROWS.get()
