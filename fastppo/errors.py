"""What fastppo raises and says. The command line prints these as one line, with no traceback."""

import functools
import logging
import os
import re
from typing import Any

log = logging.getLogger("fastppo")
_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)$", re.I)
_SHORTEST_SECRET = 8


class FastppoError(Exception):
    """A failure whose message names the cause and the fix."""


class InputError(FastppoError, ValueError):
    """An argument, file, model or setting that cannot be used."""


class BackendError(FastppoError, RuntimeError):
    """A backend that was asked for by name cannot run."""


class TrainingError(FastppoError, RuntimeError):
    """Training cannot go on. The weights are those of the last good update."""


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """`wanted` says in words what `kind` admits."""
    if not isinstance(value, kind):
        found = type(value)
        package = found.__module__.partition(".")[0]
        shown = found.__name__ + (f" from {package}" if package != "builtins" else "")
        raise InputError(f"{name} is of the type {shown}, but must be {wanted}")


@functools.cache
def warn_once(message: str) -> None:
    log.warning(message)


def redacted(text: str) -> str:
    """Without the keys that the environment holds. Servers and clients echo them in errors."""
    for name in filter(_SECRET_NAME.search, os.environ):
        for part in os.environ[name].split():
            if len(part) >= _SHORTEST_SECRET and not part.isdecimal():
                text = text.replace(part, f"[{name}]")
    return text


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of ours."""
    lines = redacted(str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__
