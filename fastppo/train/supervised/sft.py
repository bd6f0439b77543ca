"""Supervised fine-tuning of an adapter, with the loss on replies only."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fastppo import ranks
from fastppo.config.training import SFTConfig
from fastppo.model import MultiAdapterModel
from fastppo.model.prefix import Prefix
from fastppo.text.examples import Example, Place, Row
from fastppo.train.batching.passes import Load
from fastppo.train.batching.sequences import Sequences
from fastppo.train.roles import config_for
from fastppo.train.supervised.algorithm import SupervisedAlgorithm


class SFTAlgorithm(SupervisedAlgorithm[Example]):
    """Rows hold "messages", or a "prompt" and a "reply"; perhaps also "tools"."""

    command = "sft"
    takes = "examples"

    def __init__(
        self, model: MultiAdapterModel, config: SFTConfig | None = None, adapter: str = "sft"
    ) -> None:
        super().__init__(model, config_for(model, config, SFTConfig), adapter, "value")

    def encode(self, rows: Iterable[Row], place: Place | None = None) -> list[Example]:
        return self.encoder.examples(rows, place)

    def size(self, item: Example) -> int:
        return len(item.ids)

    def load(self, item: Example) -> Load:
        first = [*item.learned, True].index(True, 1)
        return Load(np.array(item.ids[: first - 1], np.int64), len(item.ids))

    def weight(self, item: Example) -> int:
        return sum(item.learned[1:])

    def sums(self, prefix: Prefix | None, items: Sequence[Example]) -> dict[str, Tensor]:
        firsts = [x.ids[:1] for x in items]
        rests = [x.ids[1:] for x in items]
        batch = Sequences.of(firsts, rests, [x.learned[1:] for x in items], prefix)
        recompute = self.config.gradient_checkpointing
        out = batch.run(self.model, [self.adapter], gradient_checkpointing=recompute)
        return {"loss": -out[self.adapter].logprobs.sum()}

    @torch.no_grad()
    def measure(self, examples: Sequence[Example]) -> dict[str, float]:
        """The mean loss for each reply token."""
        total = 0.0
        for micro in self.plan(examples).of_rank():
            total += self.sums(micro.prefix, [examples[x] for x in micro.rows])["loss"].item()
        return {"eval/loss": sum(ranks.gather(total)) / sum(map(self.weight, examples))}
