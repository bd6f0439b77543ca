"""Samples in this process, with the model's own generation."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from fastppo.config.defaults import SettledConfig
from fastppo.errors import warn_once
from fastppo.model import MultiAdapterModel
from fastppo.model.generate.sampling import Generation, Turns
from fastppo.text import Text
from fastppo.train.batching.prompts import PromptLimits, PromptRow
from fastppo.train.rollout import Rollout
from fastppo.train.samplers.sampler import Sampler

T = TypeVar("T")
Local = TypeVar("Local", bound="LocalSampler")


class LocalSampler(Sampler):
    adds_columns = False

    def __init__(self, model: MultiAdapterModel, config: SettledConfig) -> None:
        self.model = model
        self.config = config
        self.sampling = config.sampling
        self.limits = PromptLimits.of(config, model.context)
        if config.top_k or config.top_p < 1 or config.min_p or config.min_new_tokens:
            warn_once(
                "top_k, top_p, min_p and min_new_tokens bend the sampling away from the policy, "
                "which biases the KL estimate; kl_kind 'full' or 'k3' cannot go negative"
            )

    def at(self: Local, temperature: float | None = None, min_p: float | None = None) -> Local:
        """The same sampler with other settings, for evaluation. A temperature of 0 is greedy."""
        other = copy.copy(self)
        if temperature is not None:
            other.sampling = replace(other.sampling, temperature=temperature)
        if min_p is not None:
            other.sampling = replace(other.sampling, min_p=min_p)
        return other

    def sample(self, prompts: Sequence[PromptRow], adapter: str, seeds: Sequence[int]) -> Rollout:
        return self._generate(prompts, adapter, seeds)

    def _generate(
        self,
        prompts: Sequence[PromptRow],
        adapter: str,
        seeds: Sequence[int],
        turns: Turns | None = None,
    ) -> Rollout:
        ids = list(map(list, self._once_a_group(self.limits.encode, prompts)))
        out = self.model.generate(ids, adapter, seed=seeds, turns=turns, **self.options)
        return self.as_rollout(prompts, out)

    def _once_a_group(
        self, read: Callable[[Text, PromptRow], T], prompts: Sequence[PromptRow]
    ) -> list[T]:
        """A group's rows are one object."""
        rows = list(prompts)
        found = {key: read(self.model.text, row) for key, row in {id(x): x for x in rows}.items()}
        return [found[id(row)] for row in rows]

    @property
    def options(self) -> dict[str, Any]:
        """For `generate`."""
        config = self.config
        return asdict(self.sampling) | {
            "stop": config.stop,
            "batch_size": config.rows_in_flight,
            "kv_cache_gb": config.kv_cache_gb,
        }

    def as_rollout(self, prompts: Sequence[PromptRow], out: Generation) -> Rollout:
        config = self.config
        rollout = Rollout(out.prompt_ids, out.reply_ids, loss_mask=out.sampled, ended=out.ended)
        if out.replies is not None:
            rollout.prompts = self._once_a_group(self.limits.render, prompts)
            rollout.replies = out.replies
        if (self.sampling.temperature or 1) != config.temperature:
            return rollout  # its log-probs are not those that the scorer means
        if self.model.decodes_as_it_scores:
            rollout.logprobs = out.logprobs
            rollout.values = out.values
        else:
            rollout.sampler_logprobs = out.logprobs
        return rollout
