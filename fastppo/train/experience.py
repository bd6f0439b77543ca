"""A scored rollout, with the targets that the updates learn from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastppo.model.batch import to_device
from fastppo.train.algorithms import ALGORITHMS, Signals
from fastppo.train.config import PPOConfig
from fastppo.train.rollout import Rollout
from fastppo.train.scorer import sequences_of
from fastppo.train.sequences import Sequences


@dataclass(frozen=True)
class Experience:
    """Tensors are [batch, longest reply], on the model's device."""

    sequences: Sequences
    mask: Tensor
    logp: Tensor
    ref_logp: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    kl: Tensor
    weights: Tensor | None

    @classmethod
    def of(
        cls,
        rollout: Rollout,
        scores: Tensor,
        kl_coef: float,
        config: PPOConfig,
        backend: str | None,
    ) -> "Experience":
        logp, ref_logp = rollout.logprobs, rollout.ref_logprobs
        assert logp is not None
        assert ref_logp is not None
        with_values = config.algorithm == "ppo" and rollout.values is not None
        values: Any = rollout.values if with_values else torch.zeros_like(logp)
        sequences = sequences_of(rollout)
        mask = to_device(sequences.mask, logp.device)
        scores, kl = to_device(scores, logp.device), (kl_coef, config.kl_kind, rollout.exact_kl)
        signals = Signals(scores, logp, ref_logp, values, mask, *kl)
        targets = ALGORITHMS[config.algorithm].estimate(signals, config, backend)
        weights = None
        if config.importance_cap and rollout.sampler_logprobs is not None:
            gap = logp - rollout.sampler_logprobs.to(logp.device)
            weights = gap.exp().clamp_max(config.importance_cap)
        return cls(sequences, mask, logp, ref_logp, values, *targets, weights)

    def __getitem__(self, rows: slice | Tensor) -> "Experience":
        there = rows if isinstance(rows, slice) else to_device(rows, self.mask.device)
        tensors = (x if x is None else x[there] for x in list(vars(self).values())[1:])
        return Experience(self.sequences[rows], *tensors)  # type: ignore[arg-type]
