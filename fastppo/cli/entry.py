"""Finds the command, parses its flags, and turns failures into one line."""

import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fastppo.cli.terminal import Terminal
from fastppo.commands.flags import parse
from fastppo.errors import InputError
from fastppo.runs.failures import exit_code, explain
from fastppo.version import __version__


class Command(NamedTuple):
    """Imported only when it runs. tyro's subcommands would import them all, and transformers."""

    summary: str
    module: str
    settings: str
    function: str


COMMANDS = {
    "demo": Command("watch GPT-2 learn, with no data set", "commands.demo", "DemoSettings", "demo"),
    "sft": Command("train an adapter on examples", "commands.supervised", "SFTRunSettings", "sft"),
    "reward": Command(
        "train a reward adapter on pairs", "commands.supervised", "RewardRunSettings", "reward"
    ),
    "dpo": Command("train a policy on pairs", "commands.supervised", "DPORunSettings", "dpo"),
    "train": Command(
        "train a policy with PPO, GRPO or RLOO", "commands.train", "TrainSettings", "train"
    ),
    "eval": Command(
        "score a policy beside its reference, or a model",
        "commands.evaluate",
        "EvalSettings",
        "evaluate",
    ),
    "export": Command(
        "merge a policy into a plain model", "commands.export", "ExportSettings", "export"
    ),
    "report": Command("draw runs on one HTML page", "commands.report", "ReportSettings", "report"),
    "bench": Command(
        "time the kernels beside their peers", "commands.bench", "BenchSettings", "bench"
    ),
    "info": Command(
        "show each op's backend, or a model's network", "commands.info", "InfoSettings", "info"
    ),
}


_RUN_SUMMARY = "run another trainer's script on our kernels, or on our engine"


def _usage() -> str:
    lines = [f"  {name:8}{command.summary}" for name, command in COMMANDS.items()]
    lines.append(f"  {'run':8}{_RUN_SUMMARY}")
    return "\n".join(["usage: fastppo COMMAND [FLAGS]", "", *lines, "", "Each takes --help."])


def _job(name: str, arguments: list[str], terminal: Terminal) -> Callable[[], None]:
    if name not in COMMANDS:
        raise InputError(f"there is no command {name!r}; use one of {', '.join(COMMANDS)}, run")
    command = COMMANDS[name]
    # Imports and data files make millions of lasting objects, which the collector would rescan.
    gc.set_threshold(100_000)
    module = importlib.import_module(f"fastppo.{command.module}")
    settings = parse(getattr(module, command.settings), f"fastppo {name}", arguments)
    return partial(getattr(module, command.function), settings, terminal)


def _run_script(arguments: list[str]) -> int:
    """Apart from the others, since the script's flags, output and exceptions are its own."""
    from fastppo.patches.launch import HELP, run_script

    if arguments in (["-h"], ["--help"]):
        print(HELP)
        return 0
    try:
        return run_script(arguments)
    except InputError as error:
        Terminal().fail(str(error))
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    name, *arguments = words or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name == "--version":
        print(f"fastppo {__version__}")
        return 0
    if name == "run":
        return _run_script(arguments)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    job = None
    with Terminal() as terminal:
        try:
            job = _job(name, arguments, terminal)
            job()
            return 0
        except BaseException as error:
            from_tyro = isinstance(error, SystemExit) and job is None
            message = None if from_tyro else explain(error)
            if message is None or os.environ.get("FASTPPO_TRACEBACK"):
                raise
            terminal.fail(message)
            return exit_code(error)
