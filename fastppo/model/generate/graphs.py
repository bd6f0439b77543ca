"""A decoding step and its sampling as a CUDA graph: one launch in place of hundreds."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count

import torch
from torch import Tensor

from fastppo.errors import first_line, warn_once
from fastppo.model.blocks.batch import to_device
from fastppo.model.network import Drawn

SMALLEST_BUCKET = 32
"""Up to this many rows a step's time goes on reading the weights, so padding is nearly free."""
MOST_GRAPHS = 16
"""Each holds its own logits, so the oldest goes when settings or adapters keep changing."""
Regions = tuple[int, ...]
"""The rows of a graph that each adapter has, one after another."""
_PADDING = 0, 0, -1, 0  # a token, its position, its slot and its random numbers
_ONE_CAPTURE_AT_A_TIME = threading.Lock()


def capture(run: Callable[[], Drawn], device: torch.device) -> tuple[Callable[[], None], Drawn]:
    """(replay, the tensors that each replay fills). `run` must have run once before."""
    # A capture that fails leaves its own stream current, so the caller's is entered again here.
    with _ONE_CAPTURE_AT_A_TIME, torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using the card meanwhile.
        capturing = torch.cuda.graph(
            graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
        )
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:
            output = run()
    return graph.replay, output


def _regions(counts: Sequence[int], slots: int) -> Regions:
    """A power of two for each adapter that has rows."""
    least = max(SMALLEST_BUCKET // len(counts), 1)
    return tuple(x and min(1 << (max(x, least) - 1).bit_length(), slots) for x in counts)


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None] | None = None
    drawn: Sequence[Tensor] = ()
    used: Sequence[int] | None = None
    """The places of the last replay's rows. The other inputs are padding."""

    def fill(self, given: Sequence[Tensor], places: list[int]) -> slice | Tensor:
        """Returns the index of those places."""
        index: slice | Tensor = slice(len(places))
        if places != list(range(len(places))):
            index = to_device(torch.tensor(places), given[0].device)
        stale = self.used is None or not set(self.used) <= set(places)
        for static, own, padding in zip(self.inputs, given, _PADDING, strict=True):
            if stale:
                static.fill_(padding)
            static[index] = own
        self.used = places
        return index


class Graphs:
    """Replays steps on static inputs, padded with rows whose slot is -1.

    A graph fixes each row's adapter, so every adapter has a region of the inputs to itself.
    It holds nothing of the model, so it can be kept for as long as the model lives.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._graphs: dict[tuple[Hashable, Regions], _Graph] = {}
        self.captures = True
        """False once a capture has failed."""

    def _regions_for(self, key: Hashable, counts: Sequence[int]) -> Regions:
        """A graph's that is there, if they have room and are less than twice too large."""
        wanted = _regions(counts, self._slots)
        known = (regions for own, regions in self._graphs if own == key)
        roomy = [x for x in known if all(map(int.__ge__, x, counts)) and sum(x) < 2 * sum(wanted)]
        return min(roomy, key=sum, default=wanted)

    def run(
        self,
        key: Hashable,
        step: Callable[..., Drawn],
        owners: Sequence[int],
        adapters: int,
        *given: Tensor,
    ) -> Drawn:
        """`step(regions, tokens, positions, slots, numbers)`, which running twice must not harm.

        Steps with equal keys do the same to the same memory. The result is valid until the next.
        """
        regions = self._regions_for(key, [owners.count(owner) for owner in range(adapters)])
        free = [count(start) for start in accumulate(regions, initial=0)]
        graph = self._graphs.get((key, regions)) or _Graph(
            [x.new_empty((sum(regions), *x.shape[1:])) for x in given]
        )
        index = graph.fill(given, [next(free[owner]) for owner in owners])
        if graph.replay is None:
            run = partial(step, regions, *graph.inputs)
            graph.drawn = run()  # kernels must be chosen, compiled and loaded before a capture
            try:
                graph.replay, graph.drawn = capture(run, given[0].device)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                warn_once(f"decoding without CUDA graphs, which is slower: {first_line(error)}")
                self.captures = False
                return Drawn._make(x[index] for x in graph.drawn)
            if len(self._graphs) == MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key, regions] = graph
        graph.replay()
        return Drawn._make(x[index] for x in graph.drawn)
