"""Puts the trainers of fastppo.trl in the place of TRL's, here and in the processes started later.

They are imported only when the script imports TRL's.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from fastppo.patches.imports import Watch

VARIABLE, BASE_VARIABLE = "FASTPPO_ENGINE", "FASTPPO_BASE"
TRAINERS = "GRPO", "RLOO", "DPO"
_MODULES = {f"trl.trainer.{name.lower()}_trainer": name for name in TRAINERS}
_originals: dict[str, Any] = {}
built: list[str] = []
"""The trainers that this process has made on the engine."""


def original(name: str) -> Any:
    """TRL's own class, for a name such as "GRPO"."""
    module = importlib.import_module(f"trl.trainer.{name.lower()}_trainer")
    return _originals.get(name) or getattr(module, f"{name}Trainer")


def _bind(name: str, kind: Any) -> None:
    """TRL's packages keep what they have once fetched from the module."""
    for home in ("trl", "trl.trainer", f"trl.trainer.{name.lower()}_trainer"):
        if f"{name}Trainer" in vars(module := sys.modules[home]):
            setattr(module, f"{name}Trainer", kind)


def _replace(module: ModuleType) -> None:
    name = _MODULES[module.__name__]
    ours = getattr(importlib.import_module("fastppo.trl"), f"{name}Trainer")
    _originals.setdefault(name, getattr(module, f"{name}Trainer"))
    _bind(name, ours)


_watch = Watch(_MODULES, _replace)


def resume() -> None:
    """In a worker, does what the process that started it had done."""
    if VARIABLE in os.environ and _watch not in sys.meta_path:
        _watch.start()


@contextlib.contextmanager
def in_place_of_trl(base: str | None = None) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (VARIABLE, BASE_VARIABLE)}
    os.environ.update({VARIABLE: "1"} | ({BASE_VARIABLE: base} if base else {}))
    built.clear()
    try:
        resume()
        yield
    finally:
        _watch.stop()
        while _originals:
            _bind(*_originals.popitem())
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
