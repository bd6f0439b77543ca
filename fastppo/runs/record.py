"""What a run records of itself: its settings, its inputs and why it ended."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastppo import ranks
from fastppo.config.fields import Row, flatten, rules_of
from fastppo.errors import InputError, first_line
from fastppo.hardware import describe_machine
from fastppo.run_files import ENDING, record_in
from fastppo.runs import paths
from fastppo.runs.migrations import upgraded

FORMAT_VERSION = 1


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def describe(command: str, settings: Any, folder: Path, **facts: Any) -> Row:
    values = as_json(asdict(settings))
    named = [name for name, rules in rules_of(settings).items() if rules.path]
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "world_size": ranks.count(),
        "model": settings.model,
        "chosen": [],
        **facts,
        "machine": describe_machine(),
        "paths": named,
        "places": paths.places({"paths": named, "settings": flatten(values)}, folder),
        "settings": values,
    }


def read_config(folder: Path) -> Row:
    fix = "Name a folder that `fastppo train`, `reward`, `sft` or `dpo` wrote with --out."
    path = record_in(folder)
    if not folder.is_dir():
        cause = (
            "this is a file, not a run's folder" if folder.exists() else "there is no such folder"
        )
        raise InputError(f"{folder}: {cause}. {fix}")
    if not path.is_file():
        raise InputError(f"{folder}: this is not a run: it has no config.json. {fix}")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: this is not valid JSON ({first_line(error)}). Restore it."
        ) from None
    version = config.get("format_version") if isinstance(config, dict) else None
    if type(version) is not int:
        raise InputError(f"{folder}: this is not a run: {path.name} has no format_version. {fix}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: format_version is {version}, and this fastppo reads up to {FORMAT_VERSION}. "
            "Upgrade fastppo."
        )
    if not isinstance(config.get("settings", {}), dict):
        raise InputError(f"{path}: its settings are not a JSON object. Restore it.")
    return upgraded(config)


def read_ending(folder: Path) -> Row:
    """Nothing for a run that is whole, or going on."""
    try:
        return dict(json.loads((folder / ENDING).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
