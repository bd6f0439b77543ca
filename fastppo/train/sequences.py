"""Prompts and replies as one padded batch, on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastppo.model import AdapterOutput, MultiAdapterModel
from fastppo.model.batch import split_by_tokens
from fastppo.train.config import UpdateConfig


def _padded(rows: Sequence[Sequence[Any]], side: str) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.int64) for row in rows], True, -1, side)


@dataclass(frozen=True)
class Sequences:
    """Prompts are padded on the left and replies on the right, so all replies start together."""

    ids: Tensor
    """[batch, length], with -1 for padding."""
    mask: Tensor
    """[batch, longest reply]: the reply tokens that count."""

    @classmethod
    def of(
        cls,
        prompts: Sequence[Sequence[int]],
        replies: Sequence[Sequence[int]],
        loss_mask: Sequence[Sequence[bool]] | None = None,
    ) -> "Sequences":
        right = _padded(replies, "right")
        mask = right >= 0 if loss_mask is None else _padded(loss_mask, "right") > 0
        return cls(torch.cat([_padded(prompts, "left"), right], 1), mask)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Tensor) -> "Sequences":
        return Sequences(self.ids[rows], self.mask[rows])

    @property
    def lengths(self) -> Tensor:
        return (self.ids != -1).sum(1)

    def split(self, config: UpdateConfig, device: torch.device) -> list[slice]:
        """The micro-batches."""
        limits = config.pass_tokens(device), config.micro_batch_size
        return split_by_tokens(self.lengths.tolist(), *limits)

    def run(
        self, model: MultiAdapterModel, adapters: Sequence[str], **options: Any
    ) -> dict[str, AdapterOutput]:
        """The model's outputs, cut to the replies' columns."""
        start = self.ids.shape[1] - self.mask.shape[1]
        output_mask = F.pad(self.mask, (start, 0))
        options |= {"output_mask": output_mask, "reply_start": start}
        outputs = model(self.ids, self.ids != -1, adapters, **options)
        firsts = dict.fromkeys(("logprobs", "values", "entropy"), start - 1) | {
            "token_scores": start
        }
        return {
            name: AdapterOutput(
                **{
                    field: x[:, firsts[field] :] if field in firsts and x is not None else x
                    for field, x in vars(output).items()
                }
            )
            for name, output in outputs.items()
        }
