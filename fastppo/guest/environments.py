"""One environment in TRL's shape: `reset`, typed methods as tools, and perhaps `get_reward`."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from fastppo.errors import first_line
from fastppo.guest.running import Fault, OwnThread, finished, name_of, parameters, seed_all

_NOT_TOOLS = "reset", "get_reward"


class WithTools:
    """A factory whose environments also offer these functions, before their own methods."""

    def __init__(self, factory: Callable[[], Any], tools: Sequence[Callable[..., object]]) -> None:
        self._factory = factory
        self.tools = {name_of(tool): tool for tool in tools}
        self.name = name_of(factory)

    def __call__(self) -> Any:
        return self._factory()


class HostedEnvironment:
    """All that it does happens on one thread, as a database connection demands."""

    environment: Any

    def __init__(self, factory: Callable[[], object], threaded: bool) -> None:
        self._factory = factory
        self._thread = OwnThread() if threaded else None

    def _run(self, job: Callable[[], Any]) -> Future[Any] | Any:
        return self._thread.submit(job) if self._thread else job()

    def build(self) -> object:
        return self._run(lambda: setattr(self, "environment", self._factory()))

    def _tools(self) -> dict[str, Callable[..., object]]:
        names = (name for name, _ in inspect.getmembers(type(self.environment), inspect.isfunction))
        public = (name for name in names if not name.startswith("_") and name not in _NOT_TOOLS)
        shared = self._factory.tools if isinstance(self._factory, WithTools) else {}
        return shared | {name: getattr(self.environment, name) for name in public}

    def outline(self) -> tuple[str, list[dict[str, Any]], list[tuple[str, int, bool]], bool]:
        """(its class's name, its tools' schemas, reset's parameters, whether it has a reward)"""
        if not callable(reset := getattr(self.environment, "reset", None)):
            raise Fault("needs a method reset(self, **row)")
        name = type(self.environment).__name__
        schemas = list(map(_schema, self._tools().values()))
        return name, schemas, parameters(reset), hasattr(self.environment, "get_reward")

    def reset(self, row: Mapping[str, Any], seed: int) -> object:
        def observe() -> str:
            seed_all(seed)
            if not isinstance(seen := finished(self.environment.reset(**row)), str | None):
                raise Fault(f"must return text or None, but returned a {type(seen).__name__}")
            return _plain(seen or "")

        return self._run(observe)

    def call(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> object:
        """For each call: its result or its error as text, and the error's class, if any."""

        def answer(name: str, arguments: dict[str, Any]) -> tuple[str, str]:
            try:
                return _plain(str(finished(self._tools()[name](**arguments)))), ""
            except Fault:
                raise
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                return _plain(str(error)), type(error).__name__

        return self._run(lambda: [answer(*call) for call in calls])

    def get_reward(self) -> object:
        def score() -> float | None:
            return None if (x := finished(self.environment.get_reward())) is None else float(x)

        return self._run(score)

    def give_up(self) -> None:
        """Leaves a call that hangs behind."""
        self._thread = OwnThread()


def _plain(text: str) -> str:
    """The trainer could not import a subclass of str from the user's file."""
    return "".join(text)


def _schema(tool: Callable[..., object]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers has classes of its own, which have moved
        raise Fault(
            f"offers {name_of(tool)} as a tool, so that needs type hints and a docstring with "
            f"Args; or begin its name with _ ({first_line(error)})"
        ) from error
