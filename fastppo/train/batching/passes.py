"""Splits rows into micro-batches, so that what they begin with alike is computed once."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fastppo import ranks
from fastppo.config.training import UpdateConfig
from fastppo.model import MultiAdapterModel
from fastppo.model.prefix import Prefix
from fastppo.ops.forest import Tokens, sort_by_prefix

_SHORTEST_PREFIX = 16
"""Fewer tokens cost less to compute again than a pass of their own does."""


class Load(NamedTuple):
    """What a row, or a pair of them, puts through the model."""

    context: Tokens
    """Its first tokens, at which it needs no output. Other passes may share these."""
    size: int
    """The tokens that are computed, with those of the context."""


class MicroBatch(NamedTuple):
    rows: list[int]
    prefix: Prefix | None = None


class _Run(NamedTuple):
    """Of the rows in sorted order."""

    begin: int
    end: int
    prefix: Prefix | None

    @property
    def known(self) -> int:
        return len(self.prefix.tokens) if self.prefix else 0


class Plan:
    """A rank takes a run of the rows in sorted order, so most groups stay on one."""

    def __init__(
        self, config: UpdateConfig, model: MultiAdapterModel, loads: Sequence[Load]
    ) -> None:
        network = model.network
        recomputes_all = config.gradient_checkpointing and not network.shares_while_recomputing
        if recomputes_all or not network.shares_prefixes:
            loads = [Load(np.zeros(0, np.int64), load.size) for load in loads]
        self.loads = loads
        self._most_tokens = config.pass_tokens(model.device)
        self._most_rows = config.micro_batch_size or len(loads)
        self._order, self._shared = sort_by_prefix([load.context for load in loads])
        sizes = (loads[row].size for row in self._order)
        new = (size - shared for size, shared in zip(sizes, self._shared, strict=True))
        self._new_before = [0, *accumulate(new)]

    @property
    def tokens(self) -> int:
        """The distinct ones, of all rows."""
        return self._new_before[-1]

    def of_rank(self, rank: int | None = None, prefixes: bool = True) -> list[MicroBatch]:
        """By default this rank's. They must run in order, and all of them."""
        own = ranks.share(len(self.loads), rank)
        return self._cover(own.start, own.stop, prefixes)

    def of_all_rows(self) -> list[MicroBatch]:
        return self._cover(0, len(self.loads), prefixes=True)

    def _cover(self, begin: int, end: int, prefixes: bool) -> list[MicroBatch]:
        runs: list[_Run] = []
        for run in self._split(_Run(begin, end, None), prefixes):
            same_prefix = runs and runs[-1].prefix is run.prefix
            if same_prefix and self._fits(joined := run._replace(begin=runs[-1].begin)):
                runs[-1] = joined
            else:
                runs.append(run)
        for run in runs:
            if run.prefix:
                run.prefix.users += 1
        return [MicroBatch(self._order[run.begin : run.end], run.prefix) for run in runs]

    def _fits(self, run: _Run) -> bool:
        tokens = self._new_before[run.end] - self._new_before[run.begin] + self._shared[run.begin]
        return tokens - run.known <= self._most_tokens and run.end - run.begin <= self._most_rows

    def _split(self, whole: _Run, prefixes: bool) -> Iterator[_Run]:
        """Whole branches that fit in a pass, or single rows."""
        pending = [whole] if whole.begin < whole.end else []
        while pending:
            run = pending.pop()
            if run.end - run.begin == 1 or self._fits(run):
                yield run
                continue
            inside = range(run.begin + 1, run.end)
            depth = min(self._shared[index] for index in inside)
            prefix = run.prefix
            if prefixes and depth - run.known >= _SHORTEST_PREFIX:
                prefix = Prefix(self.loads[self._order[run.begin]].context[:depth], prefix)
            cuts = [index for index in inside if self._shared[index] == depth]
            bounds = pairwise([run.begin, *cuts, run.end])
            pending += reversed([_Run(begin, end, prefix) for begin, end in bounds])
