"""The loop that reward and SFT training share: shuffled batches, micro-batches, a schedule."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fastppo import ranks
from fastppo.errors import InputError
from fastppo.memory import peak_memory
from fastppo.model import MultiAdapterModel
from fastppo.model.adapter import HeadKind
from fastppo.train.config import SFTConfig
from fastppo.train.optimizer import micro_batches, schedule_factor
from fastppo.train.prompts import Order
from fastppo.train.sharding import optimizer_for

Item = TypeVar("Item")


class SupervisedTrainer(Generic[Item]):
    reported: tuple[str, ...] = ("loss",)
    """The keys of `sums`."""

    def __init__(
        self, model: MultiAdapterModel, config: SFTConfig, adapter: str, kind: HeadKind
    ) -> None:
        if model.config.is_encoder_decoder:
            raise InputError(
                f"{model.name} is an encoder-decoder; only PPO, GRPO and RLOO train one"
            )
        trained = model.adapter(adapter)
        if trained.kind != kind or not trained.trainable:
            raise InputError(f"the adapter {adapter!r} must be trainable, with head={kind!r}")
        model.check_kernels()
        self.model, self.config, self.adapter = model, config, adapter
        self.optimizer = optimizer_for(config, [(trained.parameters(), config.rate_for(trained))])

    def size(self, item: Item) -> int:
        """The tokens that an item puts through the model."""
        raise NotImplementedError

    def weight(self, item: Item) -> int:
        """What an item adds to the count that the loss is a mean over."""
        raise NotImplementedError

    def sums(self, items: Sequence[Item]) -> dict[str, Tensor]:
        """The summed "loss" of these items, and any other sums to report."""
        raise NotImplementedError

    def finish(self, items: Sequence[Item]) -> None:
        """Whatever follows the last update."""

    def micro_batches(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        """Of this rank's share of the items."""
        lengths = list(map(self.size, items))
        return [items[rows] for rows in micro_batches(self.config, lengths, self.model.device)]

    def _backward(self, batch: Sequence[Item]) -> dict[str, Tensor]:
        """Leaves this rank's part of the gradient in the adapter, and returns the batch's means."""
        count = sum(map(self.weight, batch))

        def loss_of(rows: slice) -> tuple[Tensor, dict[str, Tensor]]:
            sums = self.sums(batch[rows])
            return sums["loss"] / count, {key: x.detach() / count for key, x in sums.items()}

        means = {key: torch.zeros((), device=self.model.device) for key in self.reported}
        for part in self.optimizer.accumulate(list(map(self.size, batch)), loss_of):
            for key, value in part.items():
                means[key] += value
        ranks.add_up(list(means.values()))
        return means

    def total_steps(self, count: int) -> int:
        steps = self.config.epochs * -(-count // self.config.batch_size)
        return min(steps, self.config.max_steps or steps)

    def fit(
        self, items: Sequence[Item], on_step: Callable[[dict[str, Any]], None] | None = None
    ) -> list[dict[str, Any]]:
        """Trains on tokenised items, and returns each step's metrics."""
        config, history = self.config, []
        order, steps = Order(len(items), config.seed), self.total_steps(len(items))
        size = min(config.batch_size, len(items))
        for step in range(steps):
            start = time.perf_counter()
            batch = [items[index] for index in order.take(step * size, size)]
            means = self._backward(batch)
            norm = self.optimizer.step(schedule_factor(config, step, steps))
            seconds = time.perf_counter() - start
            history.append(
                {"step": step}
                | {f"train/{key}": float(value) for key, value in means.items()}
                | {"train/grad_norm": norm, "time/step": seconds}
                | {"time/tokens_per_second": sum(map(self.size, batch)) / seconds}
                | {"memory/peak_bytes": peak_memory(self.model.device)}
            )
            if on_step:
                on_step(history[-1])
        return history
