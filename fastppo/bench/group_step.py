"""A GRPO step on groups of replies to long prompts that share a system turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fastppo.model import MultiAdapterModel
from fastppo.train import PPOConfig, PPOTrainer, Rollout, Sampler
from fastppo.train.batching.prompts import PromptRow, prompt_of

Step = Callable[[], float]
"""Runs one step, and gives its mean reply length."""


@dataclass(frozen=True)
class GroupTask:
    """The defaults are the reference workload: LoRA on every linear, one update, no KL term."""

    prompts: int = 4
    group: int = 8
    system_tokens: int = 128
    own_tokens: int = 128
    shortest: int = 64
    longest: int = 64

    @property
    def lengths(self) -> list[int]:
        """Of each reply: even steps of the logarithm, dealt out so that each group has a tail."""
        count = self.prompts * self.group
        ratio = self.longest / self.shortest
        rising = [round(self.shortest * ratio ** (i / (count - 1))) for i in range(count)]
        return [length for first in range(self.prompts) for length in rising[first :: self.prompts]]

    @property
    def distinct_tokens(self) -> int:
        return self.system_tokens + self.prompts * self.own_tokens + sum(self.lengths)

    @property
    def label(self) -> str:
        spread = f"{self.shortest} to " if self.shortest != self.longest else ""
        prompt = self.system_tokens + self.own_tokens
        return f"{self.prompts} x {self.group} x ({prompt} + {spread}{self.longest} new)"

    def draw_prompts(self, vocab: int) -> list[list[int]]:
        system = torch.randint(10, vocab, (self.system_tokens,)).tolist()
        own = torch.randint(10, vocab, (self.prompts, self.own_tokens)).tolist()
        return [system + tokens for tokens in own]


LONG_REPLIES = GroupTask(2, 8, 16, 16, shortest=384, longest=384)


def reward(reply: Sequence[int]) -> float:
    """Differs within every group, so that no trainer can skip one."""
    return sum(reply) % 1009 / 1009


class _FixedLengths(Sampler):
    def __init__(self, model: MultiAdapterModel, lengths: list[int]) -> None:
        self.model = model
        self.lengths = lengths

    def sample(self, prompts: Sequence[PromptRow], adapter: str, seeds: Sequence[int]) -> Rollout:
        ids = [prompt_of(row) for row in prompts]
        out = self.model.generate(
            ids, adapter, self.lengths, min_new_tokens=max(self.lengths), seed=seeds
        )
        rollout = Rollout.from_tokens(
            out.prompt_ids, out.reply_ids, list(map(reward, out.reply_ids))
        )
        if self.model.decodes_as_it_scores:
            rollout.logprobs = out.logprobs
        return rollout


def trainer_for(
    model: MultiAdapterModel, task: GroupTask, gradient_checkpointing: bool = False
) -> PPOTrainer:
    if "grouped" not in model.adapters:
        model.add_adapter("grouped", 16, seed=0)
    replies = task.prompts * task.group
    config = PPOConfig(
        algorithm="grpo",
        group_size=task.group,
        batch_size=replies,
        mini_batch_size=replies,
        epochs=1,
        kl_coef=0,
        max_new_tokens=task.longest,
        gradient_checkpointing=gradient_checkpointing,
    )
    return PPOTrainer(
        model, config, [], policy="grouped", sampler=_FixedLengths(model, task.lengths)
    )


def build(model: MultiAdapterModel, task: GroupTask) -> Step:
    trainer = trainer_for(model, task)

    def step() -> float:
        rollout = trainer.rollout(task.draw_prompts(model.vocab_size))
        return trainer.step(rollout)["tokens/responses_len_mean"]

    return step
