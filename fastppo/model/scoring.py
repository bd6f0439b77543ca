"""The one pass: padded rows in, each adapter's log-probs, values or scores out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastppo import ops
from fastppo.errors import InputError
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.blocks.batch import to_device
from fastppo.model.blocks.head import Head
from fastppo.model.native.kept import Kept, kept_for
from fastppo.model.network import Network, Packed
from fastppo.model.prefix import Prefix
from fastppo.ops.arguments import as_indices, check_shapes

MaybeTensor = Tensor | Any
"""A tensor or None. Callers know which from what they asked for, so none has to check."""


@dataclass(frozen=True)
class AdapterOutput:
    """One adapter's results. A field that does not apply to it is None."""

    logprobs: MaybeTensor = None
    """[batch, length - 1]: of input_ids[:, 1:]; 0 at padding."""
    values: MaybeTensor = None
    """The same shape: the value before each of those tokens."""
    entropy: MaybeTensor = None
    """The same shape, if asked for."""
    scores: MaybeTensor = None
    """[batch]: a reward adapter's head at the last real token."""
    token_scores: MaybeTensor = None
    """[batch, length]: if asked for, the same head at each token of `output_mask`."""
    hidden: MaybeTensor = None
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
        prefix: Prefix | None = None,
        targets: Tensor | None = None,
    ) -> None:
        if input_ids.dim() != 2 or not input_ids.shape[1]:
            raise InputError(
                f"input_ids has shape {list(input_ids.shape)}, but needs [batch, length]"
            )
        check_shapes(
            input_ids.shape, attention_mask=attention_mask, output_mask=output_mask, targets=targets
        )
        ids = as_indices(input_ids, "input_ids").cpu()
        real = torch.ones_like(ids) if attention_mask is None else attention_mask.cpu()
        real = real.bool()
        asked = real if output_mask is None else real & output_mask.cpu().bool()
        prompt_lengths = None
        if reply_start is not None:
            asked = asked & (torch.arange(ids.shape[1]) >= reply_start)
            prompt_lengths = real[:, :reply_start].sum(1)
        self.packed = Packed(ids[real], real.sum(1), prompt_lengths, prefix)
        rank = real.cumsum(1)
        self.predicted = asked & (rank > 1)
        self.last = real & (rank == self.packed.lengths[:, None])
        self.scored = self.last | asked if token_scores else self.last
        scored_ids = ids if targets is None else as_indices(targets, "targets").cpu()
        self.targets = scored_ids[self.predicted]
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
    networks = [adapter.runs_on(base) if adapter else base for adapter in adapters]
    outputs: dict[int, AdapterOutput] = {}
    for network in dict.fromkeys(networks):
        places = [index for index, x in enumerate(networks) if x is network]
        sharing = [adapters[index] for index in places]
        wanted = [layout.wanted(adapter) for adapter in sharing]
        learning = torch.is_grad_enabled() and any(x and x.trainable for x in sharing)
        packed = layout.packed
        if not all(x.keeps_its_network for x in sharing if x):
            packed = packed._replace(prefix=None)
        with torch.set_grad_enabled(learning):
            hidden = network.hidden(packed, sharing, wanted, recompute and learning)
            parts = hidden.split([len(rows) for rows in wanted])
            for index, part in zip(places, parts, strict=True):
                outputs[index] = _read(
                    network.head, layout, adapters[index], part, temperature, with_entropy
                )
    return [outputs[index] for index in range(len(adapters))]


def _read(
    head: Head,
    layout: Layout,
    adapter: Adapter | None,
    hidden: Tensor,
    temperature: float,
    with_entropy: bool,
) -> AdapterOutput:
    """What an adapter's kind of head makes of its hidden states."""
    hidden = hidden if adapter and adapter.trainable else hidden.detach()
    if adapter and adapter.kind == "score":
        scores = spread(adapter.read(hidden), layout.scored)
        last = to_device(layout.last.byte().argmax(1, keepdim=True), hidden.device)
        per_token = None if layout.scored is layout.last else scores
        return AdapterOutput(scores=scores.gather(1, last)[:, 0], token_scores=per_token)
    predicted = layout.predicted[:, 1:]
    if adapter and adapter.kind == "critic":
        return AdapterOutput(values=spread(adapter.read(hidden), predicted))

    targets = to_device(layout.targets, hidden.device)
    options = head.options(temperature)
    entropy = None
    if with_entropy:
        logp, entropy = ops.linear_logprobs_and_entropy(hidden, head.weight, targets, **options)
    elif (kept := kept_for(adapter)) and kept.temperature == temperature and hidden.requires_grad:
        logp = _with_kept(
            kept, layout, hidden, lambda x, y: ops.linear_logprobs(x, head.weight, y, **options)
        )
    else:
        logp = ops.linear_logprobs(hidden, head.weight, targets, **options)
    return AdapterOutput(
        logprobs=spread(logp, predicted),
        entropy=None if entropy is None else spread(entropy, predicted),
        values=spread(adapter.read(hidden), predicted) if adapter else None,
        hidden=hidden,
    )


def _with_kept(
    kept: Kept, layout: Layout, hidden: Tensor, logprobs: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Rows whose target generation drew skip the head: it has kept their log-probs and slopes."""
    tokens, lengths = layout.packed[:2]
    parents = torch.arange(len(tokens)) - 1
    parents[(lengths.cumsum(0) - lengths)[lengths > 0]] = -1
    slots = torch.tensor(kept.find(tokens.tolist(), parents.tolist()))[layout.wanted(kept.adapter)]
    known = slots >= 0
    if not known.any():
        return logprobs(hidden, layout.targets)
    known &= kept.drawn[slots] == layout.targets
    slots, own = slots[known], hidden[known]
    logp = hidden.new_empty(len(hidden))
    logp[known] = kept.logprobs[slots] + ((own - own.detach()) * kept.slopes[slots]).sum(1)
    logp[~known] = logprobs(hidden[~known], layout.targets[~known])
    return logp
