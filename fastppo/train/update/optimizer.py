"""AdamW with a schedule and clipping, whose state is plain tensors."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastppo import ranks
from fastppo.backends import half_dtype
from fastppo.config.training import UpdateConfig, in_steps
from fastppo.errors import InputError, TrainingError, first_line
from fastppo.ops.lora_gradients import gradients_in_place
from fastppo.train.batching.passes import MicroBatch, Plan

T = TypeVar("T")
Groups = Sequence[tuple[Iterable[Tensor], float]]
FLOAT16_LOSS_SCALE = 1024
"""On a card with no bfloat16: the gradients of a mean over many tokens underflow float16."""


def schedule_factor(config: UpdateConfig, step: int, steps: int) -> float:
    """The share of the full learning rate at `step`, counted from 0, of `steps`."""
    warmup = in_steps(config.warmup_steps, steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    progress = min((step - warmup) / max(steps - warmup, 1), 1)
    factors = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return factors[config.schedule]


def check_finite(norm: float) -> float:
    if not math.isfinite(norm):
        raise TrainingError(
            "the gradient is not finite, so the update was not made; "
            "lower the learning rate, or scale the rewards down"
        )
    return norm


def new_adam(config: UpdateConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    first, second = map(float, config.adam_betas)
    options: dict[str, Any] = {"betas": (first, second), "eps": config.adam_epsilon}
    if config.optimizer == "adam":
        return torch.optim.Adam(groups, fused=True, **options)
    try:
        from bitsandbytes.optim import Adam8bit

        trial = torch.zeros(8192, device=groups[0]["params"][0].device, requires_grad=True)
        trial.grad = torch.ones_like(trial)
        Adam8bit([trial]).step()
    except Exception as error:
        raise InputError(
            f"bitsandbytes' 8-bit Adam does not run here ({first_line(error)}); "
            "upgrade bitsandbytes, or use the optimizer adam"
        ) from error
    return Adam8bit(groups, **options)


class Optimizer:
    sharded = False

    def __init__(self, config: UpdateConfig, groups: Groups) -> None:
        """`groups` holds (parameters, full learning rate).

        Each group is clipped by itself. A value head's gradient can be ten times the policy's, and
        swings from update to update: under one norm it would scale the policy's at random.
        """
        self.config = config
        self.updates = 0
        """Counts each one as it begins, so a caller can tell whether the weights have moved."""
        listed = [(list(parameters), rate) for parameters, rate in groups]
        self._rates = [rate for _, rate in listed]
        self._paused = [False] * len(listed)
        self.parameters = [x for parameters, _ in listed for x in parameters]
        narrow = any(half_dtype(x.device) == torch.float16 for x in self.parameters[:1])
        self._loss_scale = FLOAT16_LOSS_SCALE if narrow else 1
        ranks.copy_first(self.parameters)  # an unseeded adapter starts differently on each
        self.adam = new_adam(config, [{"params": group, "lr": rate} for group, rate in listed])

    def zero_grad(self) -> None:
        self.adam.zero_grad()

    def accumulate(self, plan: Plan, loss_of: Callable[[MicroBatch], tuple[Tensor, T]]) -> list[T]:
        """Adds the gradient of this rank's share of some rows, a micro-batch at a time.

        `loss_of(micro)` gives its part of the loss, and anything else, which is returned.
        """
        results = []
        with gradients_in_place() as queue:
            for micro in plan.of_rank():
                loss, result = loss_of(micro)
                (loss * self._loss_scale).backward()
                queue.flush()
                results.append(result)
        return results

    @contextlib.contextmanager
    def adding(self) -> Iterator[None]:
        """A backward in here adds to the gradient so far, though it begins by zeroing that."""
        held = [(x, x.grad.clone()) for x in self.parameters if x.grad is not None]
        yield
        for parameter, earlier in held:
            parameter.grad = earlier if parameter.grad is None else parameter.grad.add_(earlier)

    def step(self, *factors: float) -> float:
        """Updates each group at its factor times its rate, and returns the gradient's norm."""
        self._set_rates(factors)
        norm = self.clip()
        self.apply()
        self.zero_grad()
        return norm

    def _set_rates(self, factors: Sequence[float]) -> None:
        for group, rate, factor in zip(self.adam.param_groups, self._rates, factors, strict=True):
            group["lr"] = rate * factor
        self._paused = [factor == 0 for factor in factors]

    @torch.no_grad()
    def apply(self) -> None:
        """The rest of a `step` after `clip`, at the rates that `adam` has now."""
        for group in self.adam.param_groups if self.config.weight_decay else ():
            if matrices := [x for x in group["params"] if x.grad is not None and x.dim() > 1]:
                torch._foreach_mul_(matrices, 1 - group["lr"] * self.config.weight_decay)
        self.adam.step()

    def clip(self) -> float:
        """Adds the ranks' gradients up and clips them. Returns their norm before that."""
        if self._loss_scale != 1:
            for gradient in (x.grad for x in self.parameters if x.grad is not None):
                gradient /= self._loss_scale
        for group, paused in zip(self.adam.param_groups, self._paused, strict=True):
            if paused:  # it must not count in the norm or in Adam's moments
                for parameter in group["params"]:
                    parameter.grad = None
            else:
                ranks.add_up_gradients(group["params"])
        limit = self.config.max_grad_norm or math.inf
        norms = [
            torch.nn.utils.clip_grad_norm_(group["params"], limit, foreach=True)
            for group in self.adam.param_groups
        ]
        norm = check_finite(math.hypot(*(float(x) for x in norms)))
        self.updates += 1
        return norm

    def state(self) -> dict[str, Tensor]:
        """Counters become tensors too; `load` tells them by their names."""
        state = {}
        for index, parameter in enumerate(self.parameters):
            for key, value in self.adam.state.get(parameter, {}).items():
                suffix = "" if isinstance(value, Tensor) else ".number"
                state[f"{index}.{key}{suffix}"] = torch.as_tensor(value)
        return state

    def load(self, state: dict[str, Tensor]) -> None:
        self.adam.state.clear()
        for name, value in state.items():
            index, key, *number = name.split(".")
            parameter = self.parameters[int(index)]
            stored = value.item() if number else value.to(parameter.device, copy=True)
            self.adam.state[parameter][key] = stored
