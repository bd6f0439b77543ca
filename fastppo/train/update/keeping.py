"""Which replies keep their activations from generation, to spare their update its forward pass."""

import contextlib
from collections.abc import Iterator

from fastppo import ranks
from fastppo.config.defaults import SettledConfig
from fastppo.memory import free_memory
from fastppo.model import MultiAdapterModel
from fastppo.model.native.kept import Kept
from fastppo.ops.forest import common_length
from fastppo.train.batching.batches import mini_batches
from fastppo.train.batching.sequences import Sequences
from fastppo.train.rollout import ScoredRollout
from fastppo.train.samplers.sampler import row_seeds

_SHARE_OF_FREE_MEMORY = 1 / 3


class Keeping:
    """Only a step's first mini-batch meets the weights that sampled it."""

    def __init__(self, model: MultiAdapterModel, config: SettledConfig, policy: str) -> None:
        self._config = config
        self._kept = Kept(model.adapter(policy), config.temperature)
        self._budget = int((config.keep_activations_gb or 0) * 1e9)
        if config.keep_activations_gb is None and not config.gradient_checkpointing:
            self._budget = int(_SHARE_OF_FREE_MEMORY * free_memory(model.device))
        if ranks.count() > 1:  # a rank learns from other replies than those that it sampled
            self._budget = 0
        self._useful: list[list[int]] = []

    def start_rollout(self) -> None:
        self._kept.clear()
        self._useful = []

    def sampling(
        self, replies: int, group: int, step: int, seed: int
    ) -> contextlib.AbstractContextManager[None]:
        first = next(mini_batches(self._config, replies, group, step))
        return self._kept.filling(set(row_seeds(seed, first.tolist())), self._budget)

    def drop_groups(self, rollout: ScoredRollout, flat: list[bool]) -> None:
        """Makes room for those that are sampled in their place."""
        if not self._kept.holds_any:
            return
        group = len(rollout) // len(flat)
        rows = list(enumerate(map(list.__add__, rollout.prompt_ids, rollout.reply_ids)))
        self._useful += [tokens for row, tokens in rows if not flat[row // group]]
        self._kept.drop((tokens for row, tokens in rows if flat[row // group]), self._useful)

    @contextlib.contextmanager
    def learning(self, sequences: Sequences) -> Iterator[None]:
        """The first reply is computed again from where it parts from the others, and at least its
        last token. That keeps the first ratio a check."""
        with self._kept.serving():
            if self._kept.holds_any:
                rows = [row[row >= 0][:-1] for row in sequences.ids.numpy()]
                prompt = int((sequences.ids[0, : -sequences.mask.shape[1]] >= 0).sum())
                shared = max([prompt - 1, *(common_length(rows[0], x) for x in rows[1:])])
                path = self._kept.path(rows[0].tolist())
                self._kept.forget(path[min(shared, len(path) - 1) :])
            yield
