"""Brings what an earlier release recorded up to date. No other code knows of the past."""

import os

from fastppo.config.fields import Row, flatten
from fastppo.runs import paths

_PATHS = (
    "model critic_model teacher sft start_from reward judge environment prompts eval_prompts "
    "pretrain_texts examples eval_examples pairs eval_pairs"
)


def upgraded(record: Row) -> Row:
    """A record as one is written today, with its settings flat."""
    record = {"paths": _PATHS.split(), **record, "settings": flatten(record.get("settings", {}))}
    if "places" not in record:
        record["places"] = _places_by_out(record)
    if "chosen" not in record and record.get("command") in ("train", "sft", "reward"):
        record |= {"settings": _as_it_ran(record), "logged_unread_columns": True}
    if record.get("command") == "train":
        _keep_advantage_scale(record["settings"])
    return record


def _keep_advantage_scale(settings: Row) -> None:
    """The default was group, and was recorded even for algorithms that do not read it."""
    if settings.get("algorithm") == "grpo":
        settings.setdefault("advantage_scale", "group")
    elif settings.get("advantage_scale") == "group":
        del settings["advantage_scale"]


def _places_by_out(record: Row) -> dict[str, list[str]]:
    """The first release kept no places, but its `out` tells where it was started."""
    out = record["settings"].get("out")
    named = filter(None, paths.named_in(record)) if isinstance(out, str) and out else ()
    return {path: [os.path.relpath(path, out)] for path in named}


def _as_it_ran(record: Row) -> Row:
    """Before runs chose any settings, these values were implied."""
    settings = dict(record["settings"])
    implied: Row = {"chat_template": False, "hold_out": 0, "hold_out_by": "row", "kv_dtype": None}
    if record["command"] == "sft":
        implied |= {"every_turn": True}
    if record["command"] == "reward":
        implied |= {"junk": [], "members": 1, "every_token": False}
        implied |= {"hold_out": 0 if settings.get("eval_pairs") else 0.1}
    if record["command"] == "train":
        implied |= {"split_groups": True, "collapse_patience": 0}
        implied |= {"calibrated": False, "disagreement_coef": 0.0}
        settings["reward_timeout"] = settings.get("reward_timeout") or 0.0
        if type(settings.get("batch_size")) is int and not settings.get("mini_batch_size"):
            settings["mini_batch_size"] = -(-settings["batch_size"] // 2)
        if settings.get("algorithm") == "distill":
            settings["kl_coef"] = 0.0
    return implied | settings
