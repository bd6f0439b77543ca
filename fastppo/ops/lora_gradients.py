"""The gradients of LoRA's factors on a GPU: a layer's in one launch, added where they lie."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fastppo.backends import KernelSet

TOGETHER = 14
"""Two for each linear of a usual layer. Until their launch they keep their operands alive."""


class _Waiting(NamedTuple):
    kernels: KernelSet
    low: Tensor
    x: Tensor
    factor: Tensor


class GradientQueue:
    def __init__(self) -> None:
        self.open = True
        """Once it is not, a late backward leaves its gradients to autograd."""
        # Each device has its own thread for backward.
        self._waiting: dict[torch.device, list[_Waiting]] = defaultdict(list)

    def add(self, kernels: KernelSet, low: Tensor, x: Tensor, factor: Tensor) -> None:
        """factor.grad += low.T @ x, at the latest in `flush`."""
        waiting = self._waiting[x.device]
        if any(other.factor is factor or other.x.dtype != x.dtype for other in waiting):
            self._launch(waiting)
        waiting.append(_Waiting(kernels, low, x, factor))
        if len(waiting) == TOGETHER:
            self._launch(waiting)

    @torch.no_grad()
    def flush(self) -> None:
        for waiting in filter(None, self._waiting.values()):
            self._launch(waiting)

    def _launch(self, waiting: list[_Waiting]) -> None:
        lacking = [x.factor for x in waiting if x.factor.grad is None]
        first = len(lacking) == len(waiting)
        for factor in lacking:
            factor.grad = (torch.empty_like if first else torch.zeros_like)(factor)
        products = [(low, x, factor.grad) for _, low, x, factor in waiting]
        waiting[0].kernels.lora_gradients(products, add=not first)
        waiting.clear()


_QUEUE = ContextVar[GradientQueue | None]("gradient queue", default=None)


@contextlib.contextmanager
def gradients_in_place() -> Iterator[GradientQueue]:
    """For forwards and their `backward()`. `.grad` is complete afterwards, or after `flush`.

    Autograd does not see these gradients, so hooks and `torch.autograd.grad` must stay outside.
    """
    queue = GradientQueue()
    token = _QUEUE.set(queue)
    try:
        yield queue
        queue.flush()
    finally:
        queue.open = False
        _QUEUE.reset(token)


def present_queue() -> GradientQueue | None:
    return _QUEUE.get()
