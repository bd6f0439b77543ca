"""A PPO run's whole state, as one safetensors file with JSON in its header.

One file is replaced in one step, so a checkpoint is never half old and half new. There is no random
state in it: every draw follows from the seed and the step.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastppo.errors import InputError, first_line
from fastppo.model.adapter import Adapter
from fastppo.model.files import Tensors
from fastppo.train import PPOTrainer
from fastppo.train.alarms import AlarmState
from fastppo.train.control import Control

FORMAT_VERSION = 1
NAME = "checkpoint.safetensors"
_OPTIMIZER = "optimizer/"


def _weights(adapters: Mapping[str, Adapter]) -> dict[str, Tensor]:
    return {
        f"{role}/{name}": tensor
        for role, adapter in adapters.items()
        for name, tensor in adapter.tensors().items()
    }


def encode(
    trainer: PPOTrainer,
    adapters: Mapping[str, Adapter],
    optimizer_state: dict[str, Tensor],
    run: dict[str, Any],
) -> Tensors:
    """`run` is whatever else the caller needs back."""
    tensors = _weights(adapters)
    tensors |= {_OPTIMIZER + name: x for name, x in optimizer_state.items()}
    state = {
        "format_version": FORMAT_VERSION,
        "steps": trainer.steps,
        "fingerprint": trainer.model.origin.fingerprint,
        "control": asdict(trainer.control),
        "alarms": asdict(trainer.alarms.state),
        "run": run,
    }
    return Tensors(tensors, {"fastppo": json.dumps(state)})


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            state = json.loads((file.metadata() or {})["fastppo"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version = state["format_version"]
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole checkpoint ({first_line(error)}); restore it from a copy, "
            "or start a new run"
        ) from error
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this fastppo reads {FORMAT_VERSION}; "
            "upgrade fastppo"
        )
    return state, tensors


@torch.no_grad()
def restore(
    trainer: PPOTrainer,
    adapters: Mapping[str, Adapter],
    state: dict[str, Any],
    tensors: dict[str, Tensor],
) -> dict[str, Any]:
    """Returns the `run` that `encode` was given."""
    weights = _weights(adapters)
    stored = {name: x.shape for name, x in tensors.items() if not name.startswith(_OPTIMIZER)}
    fits = stored == {name: x.shape for name, x in weights.items()}
    if not fits or state["fingerprint"] != trainer.model.origin.fingerprint:
        raise InputError(
            f"the checkpoint was made with another model or other adapters than "
            f"{trainer.model.name} and those given now; restore them, or start a new run"
        )
    for name, weight in weights.items():
        weight.copy_(tensors.pop(name))
    trainer.optimizer.load({name.removeprefix(_OPTIMIZER): x for name, x in tensors.items()})
    trainer.steps, trainer.control = state["steps"], Control(**state["control"])
    trainer.alarms.state = AlarmState(**state["alarms"])
    return state["run"]
