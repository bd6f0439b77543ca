"""What the rest of fastppo may ask of a base. Nothing outside asks which kind it has."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastppo.backends import decoding
from fastppo.model.adapters.adapter import Adapter, Pair, Shapes
from fastppo.model.blocks.copier import Copier
from fastppo.model.blocks.experts import MixtureWeight
from fastppo.model.blocks.head import Head
from fastppo.model.blocks.linear import Linear
from fastppo.model.prefix import Prefix
from fastppo.weights import Weight


class Packed(NamedTuple):
    """Sequences end to end, on the CPU."""

    tokens: Tensor
    lengths: Tensor
    prompt_lengths: Tensor | None = None
    """Where each reply begins, for a network that reads prompts and replies apart."""
    prefix: Prefix | None = None
    """What every sequence begins with, and other passes too. No wanted token lies in it."""


class Request(NamedTuple):
    """What one call of `generate` asks for. A row is an index into both lists."""

    prompts: list[list[int]]
    limits: list[int]
    """The most new tokens."""
    most_rows: int
    """In flight at once."""
    cache_bytes: int | None
    """None is half of the free memory."""
    owners: Sequence[int] = ()
    """With several adapters: the index of each row's."""
    seeds: Sequence[int] = ()
    """Each row's, where they were given one by one. A trainer knows its rows by them."""

    def owner(self, row: int) -> int:
        return self.owners[row] if self.owners else 0


class Drawn(NamedTuple):
    """One token for each row."""

    tokens: Tensor
    logprobs: Tensor
    values: Tensor


class Drawing(Protocol):
    """Draws from hidden states, with each row's `numbers`. It never waits for a GPU."""

    @property
    def key(self) -> Hashable:
        """For one network and adapter, drawings with equal keys launch the same work."""

    def __call__(self, hidden: Tensor, numbers: Tensor, logits: Tensor | None = None) -> Drawn:
        """`logits` are the network's, if the caller has them."""


class Decoding(Protocol):
    """The rows in flight, and their cache. Results are hidden states, [rows, width]."""

    def start(self, waiting: Mapping[int, list[int]]) -> Tensor:
        """Reads the first rows that there is room for: at least one, if none is in flight."""

    def make_room(self, rows: Sequence[int]) -> bool:
        """Whether each of these rows can take one more token."""

    def step(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        """Appends a token to each row. The result is valid until the next call."""

    def step_and_draw(
        self, rows: Sequence[int], tokens: Tensor, drawing: Drawing, numbers: Tensor
    ) -> Drawn:
        """Both in one call, so that a CUDA graph can hold both."""
        with decoding():
            return drawing(self.step(rows, tokens), numbers)

    def remember(self, row: int, tokens: Sequence[int]) -> None:
        """A hint before `release`: the row, which holds these tokens, may start again with more."""
        return

    def release(self, row: int) -> None: ...

    def finish(self) -> None:
        """After the last row's release."""
        return


class Network(Protocol):
    """A frozen base. Adapters are arguments of each call, and None is the bare base.

    Hidden states are final and float32: the head turns them into logits.
    """

    head: Head
    embedding: Tensor
    """[vocab, width]"""
    fingerprint: str
    """Tells one model's embedding and norms from another's, in whatever precision."""
    shares_prefixes: bool = False
    """Whether tokens that several sequences begin with cost it no more than once."""
    state_scale: float = 1.0
    """Its hidden states are this multiple of those that transformers' classifiers read."""
    shares_while_recomputing: bool = True
    decodes_as_it_scores: bool = True
    """On the CPU kernels: whether a row's results are the same in any batch and in decoding."""
    decodes_jointly: bool = False
    """Whether it has `joint_decoding`."""

    @property
    def linears(self) -> Sequence[Linear]:
        """Those that take LoRA."""

    @property
    def mixture_weights(self) -> Sequence[MixtureWeight[Weight]]:
        """Routers and experts, which take LoRA only where they are named."""
        return ()

    @property
    def record_bytes(self) -> int | None:
        """What backward needs of a token in all layers, where they run in the CPU's kernels."""
        return None

    def hidden(
        self,
        packed: Packed,
        adapters: Sequence[Adapter | None],
        wanted: Sequence[Tensor],
        recompute: bool = False,
    ) -> Tensor:
        """The states at each adapter's `wanted` indices into the tokens, one after another."""

    def decoding(self, adapter: Adapter | None, request: Request) -> Decoding:
        """Raises if a row could never fit."""

    def joint_decoding(self, adapters: Sequence[Adapter | None], request: Request) -> Decoding:
        """The same for rows of several adapters, which the request's `owners` choose from."""
        raise TypeError(f"{type(self).__name__} decodes one adapter at a time")

    def trainable_copy(self, copier: Copier) -> "Network":
        """The same network on weights that `copier` has made, for full fine-tuning."""

    @property
    def device(self) -> torch.device:
        """Of the inputs and the outputs. Layers may lie on others."""
        return self.embedding.device

    @property
    def vocab(self) -> int:
        """How many tokens it can both read and predict."""
        return min(len(self.embedding), self.head.weight.shape[0])

    @property
    def width(self) -> int:
        """Of the hidden states."""
        return self.head.weight.shape[1]

    @property
    def nbytes(self) -> int:
        """Of the matrices, which is nearly all. A tied head may be the embedding itself."""
        size = self.head.weight.nbytes + sum(linear.weight.nbytes for linear in self.linears)
        size += sum(x.weight.nbytes for x in self.mixture_weights)
        shared = self.head.weight.data.data_ptr() == self.embedding.data_ptr()
        return size if shared else size + self.embedding.nbytes

    @property
    def shapes(self) -> Shapes:
        return {
            name: (len(columns), linear.weight.shape[1])
            for linear in self.linears
            for name, columns in linear.parts.items()
        }

    @property
    def mixture_shapes(self) -> Shapes:
        return {x.name: tuple(x.weight.shape) for x in self.mixture_weights}

    def place(self, pairs: dict[str, Pair]) -> dict[str, Pair]:
        """Moves each pair of factors to its linear's device."""
        homes = {name: linear.weight.device for linear in self.linears for name in linear.parts}
        homes |= {x.name: x.weight.device for x in self.mixture_weights}
        return {
            name: Pair(down.to(homes[name]), up.to(homes[name]), scale)
            for name, (down, up, scale) in pairs.items()
        }

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab], before any soft cap. For few rows: the fused ops serve the rest."""
        return self.head(hidden)
