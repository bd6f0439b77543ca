"""What SFT, reward training and DPO share: shuffled batches, micro-batches, a schedule."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fastppo import ranks
from fastppo.config.training import SFTConfig
from fastppo.errors import InputError, log
from fastppo.memory import peak_memory
from fastppo.model import MultiAdapterModel
from fastppo.model.adapters.adapter import Adapter, HeadKind
from fastppo.model.prefix import Prefix
from fastppo.text.examples import Encoder, Place, Row
from fastppo.train import state as states
from fastppo.train.batching.passes import Load, MicroBatch, Plan
from fastppo.train.batching.prompts import Order
from fastppo.train.batching.rows import RowKind, Rows, rows_of
from fastppo.train.batching.sizing import accumulate_within_memory, fitted
from fastppo.train.kernels import settle_kernels
from fastppo.train.monitor.probes import Probe
from fastppo.train.update.optimizer import Optimizer, schedule_factor
from fastppo.train.update.sharding import optimizer_for

Item = TypeVar("Item")


class AdapterAlgorithm(Generic[Item]):
    """Trains one adapter, or several side by side, on rows that it encodes as items."""

    command: str
    takes: RowKind = "pairs"
    model: MultiAdapterModel
    config: SFTConfig
    encoder: Encoder
    optimizer: Optimizer
    adapters: Sequence[str]
    steps: int
    """The updates of the last call of `train`, or those that a loaded state had."""
    reference: Adapter | None = None
    """A frozen adapter that the loss compares with."""
    passes_to_measure = 1
    """Forward passes for a held-out item. Training on one takes about two more."""

    def encode(self, rows: Iterable[Row], place: Place | None = None) -> list[Item]:
        raise NotImplementedError

    def total_steps(self, count: int) -> int:
        steps = self.config.epochs_for(count) * -(-count // self.config.batch_size)
        return min(steps, self.config.max_steps or steps)

    def rewind(self, total: int) -> None:
        """Counts the updates from 0 again, unless a state has just been loaded."""
        raise NotImplementedError

    def step(self, items: Sequence[Item]) -> dict[str, float]:
        """Makes the next update on these items, and returns its metrics."""
        raise NotImplementedError

    def finish(self, items: Sequence[Item]) -> None:
        """Whatever follows the last update."""

    def measure(self, items: Sequence[Item]) -> dict[str, float]:
        """Figures for items that are held out, with "eval/loss"."""
        raise NotImplementedError

    def evaluate(self, rows: Rows) -> dict[str, float]:
        return self.measure(self.encode(rows_of(rows, self.takes, self.model.text)))

    def probe(self, items: Sequence[Item]) -> list[Probe]:
        """What a reward pays for junk."""
        return []

    def state_dict(self, copy: bool = True) -> states.State:
        """All that an exact resume needs. Without `copy`, its tensors change with the next step."""
        raise NotImplementedError

    def load_state_dict(self, state: states.State) -> None:
        """The next call of `train`, with the same rows, goes on from this state."""
        raise NotImplementedError


class SupervisedAlgorithm(AdapterAlgorithm[Item]):
    reported: tuple[str, ...] = ("loss",)
    """The keys of `sums`."""

    def __init__(
        self, model: MultiAdapterModel, config: SFTConfig, adapter: str, kind: HeadKind
    ) -> None:
        if not model.blueprint.continues_text:
            raise InputError(
                f"{model.name} reads prompts and replies apart; only PPO, GRPO and RLOO train it"
            )
        trained = model.adapter(adapter)
        if trained.kind != kind or not trained.trainable:
            raise InputError(f"the adapter {adapter!r} must be trainable, with head={kind!r}")
        settle_kernels(model, adapter)
        self.model = model
        self.adapter = adapter
        self.adapters = [adapter]
        max_length = min(config.max_length, model.context)
        self.config = fitted(config, model, adapter, max_length)
        self.encoder = Encoder(model.text, max_length, config.chat_template_kwargs)
        self.steps = 0
        self._resuming = False
        self.optimizer = optimizer_for(config, [(trained.parameters(), config.rate_for(trained))])

    def size(self, item: Item) -> int:
        """An item's tokens."""
        raise NotImplementedError

    def load(self, item: Item) -> Load:
        """What it puts through the model."""
        raise NotImplementedError

    def weight(self, item: Item) -> int:
        """What an item adds to the count that the loss is a mean over."""
        raise NotImplementedError

    def sums(self, prefix: Prefix | None, items: Sequence[Item]) -> dict[str, Tensor]:
        """The summed "loss" of these items, and any other sums to report."""
        raise NotImplementedError

    def plan(self, items: Sequence[Item]) -> Plan:
        return Plan(self.config, self.model, list(map(self.load, items)))

    def _bundles(self, batch: Sequence[Item]) -> list[list[Item]]:
        """All that an update learns from. A bundle's items are much alike, and share a pass."""
        return [[item] for item in batch]

    def _bundle_load(self, bundle: Sequence[Item]) -> Load:
        return self.load(bundle[0])

    def _backward(self, batch: Sequence[Item]) -> dict[str, Tensor]:
        """Leaves this rank's part of the gradient in the adapter, and returns the batch's means."""
        bundles = self._bundles(batch)
        count = sum(self.weight(item) for bundle in bundles for item in bundle)

        def loss_of(micro: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
            sums = self.sums(micro.prefix, [x for row in micro.rows for x in bundles[row]])
            return sums["loss"] / count, {key: x.detach() / count for key, x in sums.items()}

        means = {key: torch.zeros((), device=self.model.device) for key in self.reported}
        plan_for = partial(Plan, model=self.model, loads=list(map(self._bundle_load, bundles)))
        for part in accumulate_within_memory(self, plan_for, loss_of):
            for key, value in part.items():
                means[key] += value
        ranks.add_up(list(means.values()))
        return means

    def state_dict(self, copy: bool = True) -> states.State:
        adapters = {"adapter": self.model.adapter(self.adapter)}
        return states.collect(self.model, adapters, self.optimizer, {"steps": self.steps}, copy)

    def load_state_dict(self, state: states.State) -> None:
        adapter = self.model.adapter(self.adapter)
        states.restore(self.model, {"adapter": adapter}, self.optimizer, state)
        adapter.requires_grad_(True)  # `finish` may have frozen it
        self.steps = state["steps"]
        self._resuming = True

    def rewind(self, total: int) -> None:
        if not self._resuming:
            self.steps = 0
        elif self.steps >= total:
            log.warning("the loaded state has made all %d updates; raise epochs to go on", total)
        self._resuming = False

    def step(self, items: Sequence[Item]) -> dict[str, float]:
        size = min(self.config.batch_size, len(items))
        batch = [
            items[i] for i in Order(len(items), self.config.seed).take(self.steps * size, size)
        ]
        start = time.perf_counter()
        means = self._backward(batch)
        norm = self.optimizer.step(
            schedule_factor(self.config, self.steps, self.total_steps(len(items)))
        )
        self.steps += 1
        self._resuming = False
        seconds = time.perf_counter() - start
        return {
            "step": self.steps - 1,
            **{f"train/{key}": float(value) for key, value in means.items()},
            "train/grad_norm": norm,
            "time/step": seconds,
            "time/tokens_per_second": sum(map(self.size, batch)) / seconds,
            "memory/peak_bytes": peak_memory(self.model.device),
        }
