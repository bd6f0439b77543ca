"""The prompts of each generation, in TRL's order."""

import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch

from fastppo.config.fields import Row
from fastppo.errors import InputError

_NO_PROMPT = [{"role": "user", "content": ""}]
"""What an environment's first observation is added to."""


def rows_of(dataset: Any, args: Any, episodes: bool) -> Iterator[Row]:
    for row in dataset:
        if not isinstance(row, dict) or not (episodes or "prompt" in row):
            raise InputError(f"a row of the data set is {repr(row)[:60]}; give each a 'prompt'")
        if row.get("image") is not None or row.get("images"):
            raise InputError("the data set has images, and fastppo's engine reads only text")
        if args.remove_unused_columns:
            row = {name: x for name, x in row.items() if name in ("prompt", "environment")}
        yield {"prompt": _NO_PROMPT} | row


class PromptSource:
    """An epoch leaves out the prompts that fill no whole generation. A stream is one long epoch."""

    def __init__(self, dataset: Any, args: Any, episodes: bool) -> None:
        self._size = args.generation_batch_size // args.num_generations
        if dataset is None and not (episodes and args.max_steps > 0):
            raise InputError("give a train_dataset, or an environment_factory and max_steps")
        if isinstance(dataset, Mapping | str) or not hasattr(
            [] if dataset is None else dataset, "__getitem__"
        ):
            raise InputError(
                f"train_dataset is a {type(dataset).__name__}; give one split of a data set"
            )
        self.dataset: Any = [{}] * self._size if dataset is None else dataset
        self._args, self._episodes = args, episodes
        self._stream: Iterator[tuple[int, list[Row]]] = iter(())
        self._order: tuple[int, list[int]] = -1, []
        self._taken = -1
        self.an_epoch = len(self.dataset) // self._size if isinstance(self.dataset, Sized) else None
        """Generations."""
        if self.an_epoch is None and args.max_steps <= 0:
            raise InputError("train_dataset is a stream, which has no length; set max_steps")
        if self.an_epoch == 0:
            raise self._too_few()
        next(self.rows(self.dataset), None)

    def _too_few(self) -> InputError:
        return InputError(
            f"train_dataset has fewer rows than the {self._size} prompts of one generation; "
            "lower the batch size, or raise num_generations"
        )

    def rows(self, dataset: Any) -> Iterator[Row]:
        return rows_of(dataset, self._args, self._episodes)

    def __getitem__(self, generation: int) -> list[Row]:
        """Generations are counted over all epochs."""
        if self.an_epoch is None:
            if self._taken < 0 or generation <= self._taken:
                self._stream = enumerate(self._streamed())
            self._taken = generation
            return next(rows for number, rows in self._stream if number == generation)
        epoch, number = divmod(generation, self.an_epoch)
        if self._order[0] != epoch:
            self._order = epoch, self._indices(epoch)
        taken = self._order[1][number * self._size : (number + 1) * self._size]
        return list(self.rows(self.dataset[index] for index in taken))

    def _indices(self, epoch: int) -> list[int]:
        order = torch.arange(len(self.dataset))
        generator = torch.Generator().manual_seed(self._args.seed)
        for _ in range(epoch + 1 if self._args.shuffle_dataset else 0):
            order = torch.randperm(len(order), generator=generator)
        return order.tolist()

    def _streamed(self) -> Iterator[list[Row]]:
        args = self._args
        dataset = self.dataset.shuffle(seed=args.seed) if args.shuffle_dataset else self.dataset
        for epoch in itertools.count():
            dataset.set_epoch(epoch)
            rows, given = self.rows(dataset), 0
            while len(batch := list(itertools.islice(rows, self._size))) == self._size:
                given += 1
                yield batch
            if not given:
                raise self._too_few()
