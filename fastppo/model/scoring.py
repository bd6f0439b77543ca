"""The one pass: padded rows in, each adapter's log-probs, values or scores out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastppo import ops
from fastppo.errors import InputError
from fastppo.model.adapter import Adapter
from fastppo.model.batch import to_device
from fastppo.model.network import Network, Packed
from fastppo.ops.arguments import as_indices, check_shapes


@dataclass(frozen=True)
class AdapterOutput:
    """One adapter's results. A field that does not apply to it is None."""

    logprobs: Any = None
    """[batch, length - 1]: of input_ids[:, 1:]; 0 at padding."""
    values: Any = None
    """The same shape: the value before each of those tokens."""
    entropy: Any = None
    """The same shape, if asked for."""
    scores: Any = None
    """[batch]: a reward adapter's head at the last real token."""
    token_scores: Any = None
    """[batch, length]: if asked for, the same head at each token of `output_mask`."""
    hidden: Any = None
    """[positions with an output, width]: the final hidden states behind `logprobs`."""


class Layout:
    """Where the real tokens of a padded batch lie. Held on the CPU."""

    def __init__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        output_mask: Tensor | None,
        token_scores: bool,
        reply_start: int | None = None,
    ) -> None:
        if input_ids.dim() != 2 or not input_ids.shape[1]:
            raise InputError(
                f"input_ids has shape {list(input_ids.shape)}, but needs [batch, length]"
            )
        check_shapes(input_ids.shape, attention_mask=attention_mask, output_mask=output_mask)
        ids = as_indices(input_ids, "input_ids").cpu()
        real = (
            torch.ones_like(ids).bool() if attention_mask is None else attention_mask.cpu().bool()
        )
        asked = real if output_mask is None else real & output_mask.cpu().bool()
        self.tokens, self.lengths, rank = ids[real], real.sum(1), real.cumsum(1)
        prompt_lengths = None
        if reply_start is not None:
            asked = asked & (torch.arange(ids.shape[1]) >= reply_start)
            prompt_lengths = real[:, :reply_start].sum(1)
        self.packed = Packed(self.tokens, self.lengths, prompt_lengths)
        self.predicted, self.last = asked & (rank > 1), real & (rank == self.lengths[:, None])
        self.scored = self.last | asked if token_scores else self.last
        self.targets = ids[self.predicted]
        self._packed_row = real.reshape(-1).cumsum(0).view(real.shape) - 1

    def wanted(self, adapter: Adapter | None) -> Tensor:
        """The packed rows that an adapter's outputs are read from. A row predicts the next one."""
        if adapter is not None and adapter.kind == "score":
            return self._packed_row[self.scored]
        return self._packed_row[self.predicted] - 1


def spread(packed: Tensor, where: Tensor) -> Tensor:
    """Puts one value at each true position of `where`, and 0 elsewhere."""
    places = to_device(where.reshape(-1).nonzero()[:, 0], packed.device)
    return packed.new_zeros(where.numel()).index_copy(0, places, packed).view(where.shape)


def score(
    base: Network,
    layout: Layout,
    adapters: Sequence[Adapter | None],
    temperature: float,
    with_entropy: bool,
    recompute: bool,
) -> list[AdapterOutput]:
    """LoRA adapters share one pass over the base. One with weights of its own has its own pass."""
    options = temperature, with_entropy, recompute
    sharing = [x for x in adapters if x is None or x.network is None]
    shared = iter(_one_pass(base, layout, sharing, *options) if sharing else ())
    return [
        _one_pass(x.network, layout, [x], *options)[0] if x and x.network else next(shared)
        for x in adapters
    ]


def _one_pass(
    decoder: Network,
    layout: Layout,
    adapters: Sequence[Adapter | None],
    temperature: float,
    with_entropy: bool,
    recompute: bool,
) -> list[AdapterOutput]:
    def read(adapter: Adapter | None, hidden: Tensor) -> AdapterOutput:
        hidden = hidden if adapter is not None and adapter.trainable else hidden.detach()
        if adapter is not None and adapter.kind == "score":
            scores = spread(adapter.read(hidden), layout.scored)
            last = to_device(layout.last.byte().argmax(1, keepdim=True), decoder.device)
            per_token = None if layout.scored is layout.last else scores
            return AdapterOutput(scores=scores.gather(1, last)[:, 0], token_scores=per_token)
        if adapter is not None and adapter.kind == "critic":
            return AdapterOutput(values=spread(adapter.read(hidden), layout.predicted[:, 1:]))

        inputs = hidden, decoder.head.weight, to_device(layout.targets, decoder.device)
        options, packed = decoder.head_options(temperature), {}
        if with_entropy:
            packed["logprobs"], packed["entropy"] = ops.linear_logprobs_and_entropy(
                *inputs, **options
            )
        else:
            packed["logprobs"] = ops.linear_logprobs(*inputs, **options)
        if adapter is not None:
            packed["values"] = adapter.read(hidden)
        fields = {name: spread(x, layout.predicted[:, 1:]) for name, x in packed.items()}
        return AdapterOutput(**fields, hidden=hidden)

    wanted = [layout.wanted(adapter) for adapter in adapters]
    learning = torch.is_grad_enabled() and any(x is not None and x.trainable for x in adapters)
    with torch.set_grad_enabled(learning):
        hidden = decoder.run(layout.packed, adapters, wanted, recompute and learning)
        return list(map(read, adapters, hidden.split([len(rows) for rows in wanted])))
