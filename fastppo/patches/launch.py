"""Runs an unchanged script with the patches in force."""

import contextlib
import os
import runpy
import shutil
import sys
from typing import NamedTuple

from fastppo.errors import InputError
from fastppo.patches import engine, imports
from fastppo.patches.entries import Report
from fastppo.patches.session import patch

USAGE = "fastppo run [--check] [--engine [--base BASE]] (SCRIPT | -m MODULE) [ARGS]"
_TRAINERS = ", ".join(f"{name}Trainer" for name in engine.TRAINERS)
HELP = f"""usage: {USAGE}

--check   also compares the first real calls with the originals
--engine  runs TRL's {_TRAINERS} on fastppo's engine
--base    how that stores the frozen weights: int8, nf4, bfloat16 or float32; with LoRA, int8"""


class _Flags(NamedTuple):
    check: bool = False
    engine: bool = False
    base: str | None = None


def _parse(argv: list[str]) -> tuple[_Flags, list[str]]:
    """Ours come first. The rest is the script's, so argparse would read too much."""
    flags, rest = _Flags(), list(argv)
    while rest and rest[0].startswith("--"):
        name, _, value = rest.pop(0).partition("=")
        if name == "--base" and (value or rest):
            flags = flags._replace(base=value or rest.pop(0))
        elif name in ("--check", "--engine") and not value:
            flags = (
                flags._replace(engine=True) if name == "--engine" else flags._replace(check=True)
            )
        else:
            raise InputError(f"{name} is no flag of fastppo run, as given; usage: {USAGE}")
    if flags.base and not flags.engine:
        raise InputError(f"--base means nothing without --engine; usage: {USAGE}")
    if flags.engine and not imports.exists("trl"):
        raise InputError("--engine runs TRL's scripts, and needs it; run: pip install trl")
    return flags, rest


def _find_script(name: str) -> str:
    """A file, or a Python program on the PATH, such as torchrun."""
    if os.path.isfile(name):
        return name
    if program := shutil.which(name):
        with open(program, "rb") as file:
            line = file.readline(512)
        if line.startswith(b"#!") and b"python" in line:
            return program
        raise InputError(f"{program} is not a Python script; usage: {USAGE}")
    raise InputError(f"there is no script {name!r}; usage: {USAGE}")


def _summarise(report: Report, on_engine: bool) -> None:
    if on_engine and engine.built:
        return
    if on_engine:
        print(
            f"fastppo: this process made none of {_TRAINERS}, so only workers that it started "
            "can have used the engine",
            file=sys.stderr,
        )
    reached = [entry for entry in report if entry.state == "replaced"]
    lines = [str(entry) for entry in report if entry.state != "waiting"]
    if reached or any(entry.host_calls for entry in report):
        print("fastppo:", *lines, sep="\n  ", file=sys.stderr)
    elif not on_engine:
        print(
            "fastppo: replaced nothing in this process (workers patch themselves)", file=sys.stderr
        )


def run_script(argv: list[str]) -> int:
    """Does what `python ARGV` does, patched, and returns the exit status.

    An exception in the script passes through. The report goes to stderr at the end.
    """
    flags, argv = _parse(argv)
    as_module = argv[:1] == ["-m"]
    if as_module:
        argv = argv[1:]
    if not argv:
        raise InputError(f"no script was given; usage: {USAGE}")
    name = argv[0] if as_module else _find_script(argv[0])
    before = sys.argv, sys.path[:]
    sys.argv = [name, *argv[1:]]
    sys.path.insert(0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(name)))
    try:
        if as_module and not imports.exists(name):
            raise InputError(f"there is no module {name!r}; usage: {USAGE}")
        trainers = engine.in_place_of_trl(flags.base) if flags.engine else contextlib.nullcontext()
        with trainers, patch(check=flags.check) as report:
            try:
                if as_module:
                    runpy.run_module(name, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(name, run_name="__main__")
            finally:
                _summarise(report, flags.engine)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    finally:
        sys.argv, sys.path[:] = before
    return 0
