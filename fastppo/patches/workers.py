"""Carries the patches to other processes.

A child inherits two environment variables: the settings, and a PYTHONPATH that leads to
startup/sitecustomize.py. A Ray cluster that already runs inherits nothing, so `ray.init` is
given a setup hook for its workers.
"""

import functools
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fastppo.errors import warn_once
from fastppo.patches import engine
from fastppo.patches.imports import Watch

VARIABLE = "FASTPPO_PATCH"
STARTUP = str(Path(__file__).parent / "startup")
_HOOK = "worker_process_setup_hook"
Settings = dict[str, dict[str, bool]]
"""A host's package -> its options."""


def inherited() -> Settings:
    return json.loads(os.environ.get(VARIABLE, "{}"))


def _for_ray(runtime_env: Any) -> dict[str, Any]:
    runtime_env = dict(runtime_env or {})
    variables = {**(runtime_env.get("env_vars") or {}), VARIABLE: os.environ[VARIABLE]}
    variables |= {
        x: os.environ[x] for x in (engine.VARIABLE, engine.BASE_VARIABLE) if x in os.environ
    }
    if runtime_env.get(_HOOK):
        # There is room for one hook. This way needs fastppo at the same path on every node.
        variables["PYTHONPATH"] = (
            STARTUP + os.pathsep + variables.get("PYTHONPATH", "${PYTHONPATH}")
        )
    else:
        runtime_env[_HOOK] = "fastppo.patches.session.resume"
    return runtime_env | {"env_vars": variables}


class _Ray:
    def __init__(self) -> None:
        self._watch = Watch(["ray"], self._wrap)
        self._wrapped: list[tuple[Any, Any]] = []
        self._started = False

    def _wrap(self, ray: Any) -> None:
        original = ray.init

        @functools.wraps(original)
        def init(*args: Any, **kwargs: Any) -> Any:
            if VARIABLE in os.environ:
                kwargs["runtime_env"] = _for_ray(kwargs.get("runtime_env"))
            return original(*args, **kwargs)

        ray.init = init
        self._wrapped.append((ray, original))

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._watch.start()

    def stop(self) -> None:
        self._started = False
        self._watch.stop()
        while self._wrapped:
            ray, original = self._wrapped.pop()
            ray.init = original


_ray = _Ray()


def _warn_if_late(ray: ModuleType | None) -> None:
    if ray is not None and VARIABLE not in os.environ and ray.is_initialized():
        warn_once("Ray's workers will not be patched: call fastppo.patch() before ray.init()")


def publish(settings: Settings) -> None:
    """Sets what processes started from now on will patch. With no settings, leaves no trace."""
    given = os.environ.pop("PYTHONPATH", None)
    paths = [] if given is None else [path for path in given.split(os.pathsep) if path != STARTUP]
    if settings:
        _warn_if_late(sys.modules.get("ray"))
        os.environ[VARIABLE] = json.dumps(settings)
        paths = [STARTUP, *paths] if given else [STARTUP]
        _ray.start()
    else:
        os.environ.pop(VARIABLE, None)
        _ray.stop()
    if paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
