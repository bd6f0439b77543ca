"""Checks and conversions that the ops share. Kernels trust what has passed through here."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from fastppo.errors import InputError, check_type

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
Gradients = tuple[Tensor | None, ...]
"""What a backward returns: one entry for each input of its forward."""

P = ParamSpec("P")
T = TypeVar("T")


def check_floats(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and (not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS):
            given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise InputError(f"{name} must be a float tensor, but is {given}")


def check_shapes(shape: Sequence[int], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not isinstance(tensor, Tensor):
            check_type(name, tensor, Tensor, "a tensor")
        if tensor is not None and tensor.shape != shape:
            raise InputError(f"{name} has shape {list(tensor.shape)}, but needs {list(shape)}")


def check_per_token(mask: Tensor | None, **tensors: Tensor | None) -> None:
    """Float tensors of one shape, and a mask of that shape."""
    check_floats(**tensors)
    first = next(tensor for tensor in tensors.values() if tensor is not None)
    check_shapes(first.shape, mask=mask, **tensors)


def check_logits(logits: Tensor, name: str = "logits") -> None:
    check_floats(**{name: logits})
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise InputError(f"{name} has shape {list(logits.shape)}, but needs a last size above 0")


def check_softmax(temperature: float, softcap: float | None) -> None:
    if not 0 < temperature < math.inf:
        raise InputError(
            f"temperature is {temperature}, but must be above 0; only sampling can be greedy"
        )
    if softcap is not None and not 0 < softcap < math.inf:
        raise InputError(f"softcap is {softcap}, but must be above 0, or None")


def native_softmax(temperature: float, softcap: float | None) -> tuple[float, float]:
    """(temperature, softcap) as the kernels take them: a cap of 0 is none."""
    return float(temperature), float(softcap or 0)


def check_discounts(gamma: float, lam: float) -> None:
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise InputError(f"gamma is {gamma} and lam is {lam}, but both must lie in [0, 1]")


def as_indices(indices: Tensor, name: str) -> Tensor:
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise InputError(f"{name} must be an integer tensor, but is {indices.dtype}")
    return indices.long().contiguous()


def as_row_mask(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.bool().contiguous()


def can_inspect(tensor: Tensor) -> bool:
    """Whether reading values is free: elsewhere it would wait for the device, or break a graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def check_targets(targets: Tensor, mask: Tensor | None, vocab: int) -> None:
    if not can_inspect(targets) or targets.numel() == 0:
        return
    low, high = torch.aminmax(targets if mask is None else targets * mask)
    if int(low) < 0 or int(high) >= vocab:
        raise InputError(
            f"target {int(low) if low < 0 else int(high)} is outside the vocabulary of {vocab}; "
            "to ignore a position, pass a mask that is 0 there"
        )


def empty(like: Tensor, *shape: int) -> Tensor:
    """A contiguous float32 output on `like`'s device."""
    return torch.empty(shape, dtype=torch.float32, device=like.device)


def wants_grad(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors
    )


def eager_only(op: Callable[P, T]) -> Callable[P, T]:
    """Under `torch.compile`, runs `op` outside the graph. Imports the compiler only then."""

    @functools.wraps(op)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        run = torch.compiler.disable(op) if torch.compiler.is_compiling() else op
        return run(*args, **kwargs)

    return wrapper
