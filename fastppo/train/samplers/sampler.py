"""The interface between the loop and whatever writes the replies."""

import time
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from fastppo.errors import InputError
from fastppo.train.batching.prompts import PromptRow, columns_of, seed_for
from fastppo.train.rewards import RewardFunction
from fastppo.train.rollout import Rollout

_TASK, _REWARDS = range(2)


@runtime_checkable
class Sampler(Protocol):
    """Subclass it, and pass an instance to `PPOTrainer`. Only `sample` must be written."""

    rewards: Sequence[RewardFunction] = ()
    """Its own, as an environment has. They are added to the others."""
    adds_columns: bool = True
    """If it may, the rewards' parameters cannot be checked before its first rollout."""
    context: int | None = None
    """The most tokens in a prompt and its reply, if it takes fewer than the model."""
    most_rows: int | None = None
    """An evaluation samples and scores no more than this many at a time."""

    def sample(self, prompts: Sequence[PromptRow], adapter: str, seeds: Sequence[int]) -> Rollout:
        """One reply to each prompt, in order, from the present weights of `adapter`.

        A group's prompt comes once for each reply, and each rank gets its own share. A run repeats
        and resumes exactly if a reply depends on its seed alone. `Rollout.from_tokens` makes the
        result; the trainer computes what that leaves out.
        """

    def sample_tasks(
        self, prompts: Sequence[PromptRow], adapter: str, seeds: Sequence[int], tasks: Sequence[int]
    ) -> Rollout:
        """For a sampler that draws its tasks too: a group's rows have equal seeds in `tasks`."""
        return self.sample(prompts, adapter, seeds)

    def at(self, temperature: float | None, min_p: float | None) -> "Sampler":
        """The same sampler with other settings, for evaluation. None keeps its own."""
        raise InputError(
            f"the sampler {type(self).__name__} has one way of sampling; give it a method "
            "at(temperature, min_p), or evaluate without those settings"
        )

    def as_read(self, row: PromptRow) -> PromptRow:
        """The row as it will prompt with it, for the check of lengths."""
        return row


def row_seeds(seed: int, rows: Sequence[int]) -> list[int]:
    return [seed_for(seed, row) for row in rows]


def sample_rows(
    sampler: Sampler,
    prompts: Sequence[PromptRow],
    adapter: str,
    seed: int,
    rows: slice = slice(None),
    group: int = 1,
) -> Rollout:
    """Replies to these `rows` of the prompts. A row's seed does not depend on which rank has it."""
    own = range(len(prompts))[rows]
    seeds = row_seeds(seed, own)
    if not seeds:
        return Rollout([], [])
    start = time.perf_counter()
    tasks = [seed_for(seed, row // group, _TASK) for row in own]
    rollout = sampler.sample_tasks(prompts[rows], adapter, seeds, tasks)
    if not isinstance(rollout, Rollout) or len(rollout) != len(seeds):
        raise InputError(
            f"the sampler {type(sampler).__name__} must return a Rollout with one reply for each "
            f"of the {len(seeds)} prompts; make it with Rollout.from_tokens"
        )
    rollout.seed = seed_for(seeds[0], _REWARDS)
    rollout.columns = {**columns_of(prompts[rows]), **rollout.columns}
    earlier = rollout.metrics.get("time/generate", 0)
    rollout.metrics["time/generate"] = earlier + time.perf_counter() - start
    return rollout
