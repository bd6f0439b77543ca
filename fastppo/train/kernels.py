"""Before the first step on a GPU: its kernels are checked, and all ranks take the same ones."""

import torch

from fastppo.backends import choices_on, is_card
from fastppo.check import check_kernels
from fastppo.model import MultiAdapterModel


def _chooses(model: MultiAdapterModel) -> bool:
    return model.placement.backend is None and is_card(model.device)


def settle_kernels(model: MultiAdapterModel, adapter: str, rows: int = 0) -> None:
    """Every rank must call this. `rows` are those that will decode together."""
    check_kernels(model.device, model.placement.backend)
    if _chooses(model):
        meet_every_shape(model, adapter, rows)
        choices_on(model.device).agree()


@torch.enable_grad()
def meet_every_shape(model: MultiAdapterModel, adapter: str, rows: int) -> None:
    """A shape is tried when it first comes: here, while there is room, and on every rank."""
    weights = list(model.adapter(adapter).parameters())
    for second_row in ([1, 0, 2], [0, 1, 2]):  # apart, then with a shared start
        out = model(torch.tensor([[0, 1, 1], second_row]), None, adapter, reply_start=1)[adapter]
        result = out.scores if out.logprobs is None else out.logprobs
        torch.autograd.grad(result.sum(), weights, allow_unused=True)
    if rows:
        model.generate([[0]] * rows, adapter, 2, min_new_tokens=2, seed=0, batch_size=rows)


def kernel_state(model: MultiAdapterModel) -> dict[str, dict[str, str]]:
    """The choices, for a checkpoint: other kernels would round in other ways."""
    return {"kernels": choices_on(model.device).made()} if _chooses(model) else {}


def restore_kernels(model: MultiAdapterModel, earlier: dict[str, str]) -> None:
    if _chooses(model):
        choices_on(model.device).pin(earlier)
