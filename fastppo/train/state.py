"""A trainer's state: tensors, and values that JSON can hold, in one flat dictionary.

There is no random state in it: every draw follows from the seed and the step.
"""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor

from fastppo.errors import InputError, check_type
from fastppo.model import MultiAdapterModel
from fastppo.model.adapters.adapter import Adapter
from fastppo.runs.checkpoint import State
from fastppo.train.kernels import kernel_state, restore_kernels
from fastppo.train.update.optimizer import Optimizer

_OPTIMIZER = "optimizer/"


def weights_of(adapters: Mapping[str, Adapter]) -> dict[str, Tensor]:
    return {
        f"{role}/{name}": tensor.detach()
        for role, adapter in adapters.items()
        for name, tensor in adapter.tensors().items()
    }


def collect(
    model: MultiAdapterModel,
    adapters: Mapping[str, Adapter],
    optimizer: Optimizer,
    values: State,
    copy: bool,
) -> State:
    """Every rank must call this. With ZeRO-2, only the first gets the optimiser's whole state."""
    tensors = weights_of(adapters)
    tensors |= {_OPTIMIZER + name: x for name, x in optimizer.state().items()}
    if copy:
        tensors = {name: x.to("cpu", copy=True) for name, x in tensors.items()}
    origin = model.origin
    base = {"fingerprint": origin.fingerprint, "linears": origin.corners.digest}
    return {**tensors, **deepcopy(values), **base, **kernel_state(model)}


def restore_weights(
    model: MultiAdapterModel, adapters: Mapping[str, Adapter], stored: Mapping[str, Tensor]
) -> None:
    weights = weights_of(adapters)
    if {name: x.shape for name, x in stored.items()} != {n: x.shape for n, x in weights.items()}:
        raise _misfit(model)
    for name, weight in weights.items():
        weight.copy_(stored[name])


def check_state(state: object) -> None:
    check_type("state", state, Mapping, "what state_dict gave; for a run's folder, use resume=True")


def restore(
    model: MultiAdapterModel, adapters: Mapping[str, Adapter], optimizer: Optimizer, state: State
) -> None:
    """Changes nothing unless the state fits."""
    check_state(state)
    if state.get("fingerprint") != model.origin.fingerprint:
        raise _misfit(model)
    if model.origin.corners.differ_from(state.get("linears")):
        raise _misfit(model)
    tensors = {name: x for name, x in state.items() if torch.is_tensor(x)}
    moments = {name: tensors.pop(name) for name in list(tensors) if name.startswith(_OPTIMIZER)}
    restore_weights(model, adapters, tensors)
    optimizer.load({name.removeprefix(_OPTIMIZER): x for name, x in moments.items()})
    restore_kernels(model, state.get("kernels", {}))


def _misfit(model: MultiAdapterModel) -> InputError:
    return InputError(
        f"the checkpoint was made with another model or other adapters than "
        f"{model.name} and those given now; restore them, or start a new run"
    )
