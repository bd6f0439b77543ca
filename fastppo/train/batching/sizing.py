"""The sizes that follow the device: rows in flight, a pass's tokens and recomputation."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from fastppo import ranks
from fastppo.backends import is_card
from fastppo.config.training import PPOConfig, UpdateConfig
from fastppo.errors import log, warn_once
from fastppo.memory import card_memory, free_memory, waits_on_host
from fastppo.model import MultiAdapterModel
from fastppo.model.generate import storage
from fastppo.train.batching.memory import Passes, passes_of
from fastppo.train.batching.passes import MicroBatch, Plan
from fastppo.train.update.optimizer import Optimizer

Config = TypeVar("Config", bound=UpdateConfig)
T = TypeVar("T")

SPARE = 0.1
"""Of a card, for what the formula does not count: the allocator's gaps, graphs and workspaces."""
PASS_TOKENS = 24576, 20480, 16384, 12288, 8192, 6144, 4096, 3072, 2048
ROWS = 256, 192, 128, 96, 64, 48, 32, 24, 16, 8
"""Both are coarse, so that a little more or less free memory seldom changes a choice."""
_CPU_PASS_TOKENS = 2048, 1536, 1280, 1024, 768, 512
_CPU_RECORD_BYTES, _CPU_TENSOR_BYTES = 1 << 29, 1 << 27
"""What a pass on a CPU keeps for backward. Native layers gain from long passes, which transpose
the weights less often. Layers on tensors gain only in a model so small that Python leads."""
_SMALL_MODEL_TOKENS = 8192
"""If that many tokens fit, Python also leads in a decode step, so more rows should share one."""
_PROMPT_TOKENS = 512
"""Assumed where no setting bounds them. With longer ones, rows wait for the cache."""
_CACHE_SLACK = 1.25
_STATE_BYTES = 12
"""For a trained weight: its gradient and Adam's two moments."""


class SamplingLoad(NamedTuple):
    """What a rank samples in a step."""

    rows: int
    group: int
    tokens: int
    prompt_tokens: int | None
    most_rows: int | None
    cache_gb: float | None

    @classmethod
    def of(cls, config: PPOConfig, group: int | None = None) -> "SamplingLoad":
        """`group` is an objective's own."""
        sizes = config.sizes(group)
        return cls(
            rows=-(-sizes.batch // ranks.count()),
            group=sizes.group,
            tokens=config.max_new_tokens or 0,
            prompt_tokens=config.max_prompt_tokens,
            most_rows=config.generation_batch_size,
            cache_gb=config.kv_cache_gb,
        )

    @property
    def prompt(self) -> int:
        return self.prompt_tokens or _PROMPT_TOKENS

    @property
    def shared(self) -> int:
        return self.prompt if self.group > 1 else 0

    def cached(self, rows: int) -> int:
        """In tokens."""
        return -(-rows // self.group) * self.prompt + rows * self.tokens


class CardSizes(NamedTuple):
    tokens: int
    recompute: bool
    rows: int = 0
    idle_cache: int = 0
    """The bytes of KV cache that may stay, with their graphs, while the model trains."""

    def __str__(self) -> str:
        recomputed = ", recomputed in backward" * self.recompute
        rows = f"; up to {self.rows} replies in flight" * bool(self.rows)
        return f"{self.tokens:,} tokens in a pass{recomputed}{rows}"

    def put_into(self, config: Config) -> Config:
        rows: dict[str, Any] = {"generation_batch_size": self.rows} if self.rows else {}
        return replace(
            config, micro_batch_tokens=self.tokens, gradient_checkpointing=self.recompute, **rows
        )


def sizes_for(
    passes: Passes, free: float, trained: int, replies: SamplingLoad | None, adapters: int = 1
) -> CardSizes:
    """The fastest that fit in `free` bytes, where the config leaves them open.

    `trained` counts weights, and `adapters` those that are scored in one pass.
    """
    config = passes.config
    usable = int(free - SPARE * card_memory(passes.device)) - _STATE_BYTES * trained
    rows = cache = 0
    if replies:
        longest = replies.prompt + replies.tokens
        passes = replace(passes, longest=longest, shared=replies.shared, group=replies.group)
        budget = int((replies.cache_gb or 0) * 1e9) or usable // 2
        fitting = (x for x in ROWS if replies.cached(x) * passes.keys_and_values <= budget)
        rows = replies.most_rows or next(fitting, ROWS[-1])
        wanted = replies.cached(min(rows, replies.rows)) * passes.keys_and_values
        cache = min(int(_CACHE_SLACK * wanted), budget)

    ways = [True] if config.gradient_checkpointing else [False, True]
    lengths = [config.micro_batch_tokens] if config.micro_batch_tokens else PASS_TOKENS
    # Capturing the graphs again costs less than recomputing does.
    for recompute, kept, tokens in product(ways, (cache, 0), lengths):
        sizes = CardSizes(tokens, recompute, rows)
        own = replace(passes, config=sizes.put_into(config))
        peak = max(own.training, own.scoring(adapters), own.prefill if replies else 0)
        inputs = tokens * own.blueprint.depth * 4 * own.blueprint.width
        slower = recompute and tokens != lengths[-1] and waits_on_host(inputs, own.device)
        if kept + peak <= usable and not slower:
            return sizes._replace(idle_cache=usable - peak)
    return sizes


def _for_a_cpu(
    config: Config, model: MultiAdapterModel, adapter: str, replies: SamplingLoad | None
) -> Config:
    """By the model alone, so that a resumed run sums its gradients as it did."""
    record = model.adapter(adapter).runs_on(model.network).record_bytes
    floats = 4 * sum(sum(linear.weight.shape) for linear in model.network.linears)
    most = _CPU_RECORD_BYTES // record if record else _CPU_TENSOR_BYTES // max(floats, 1)
    fitting = next((x for x in _CPU_PASS_TOKENS if x <= most), None)
    chosen: dict[str, Any] = {"micro_batch_tokens": config.micro_batch_tokens or fitting}
    if replies and most >= _SMALL_MODEL_TOKENS:
        chosen["generation_batch_size"] = replies.most_rows or ROWS[0]
    return replace(config, **chosen)


def fitted(
    config: Config,
    model: MultiAdapterModel,
    adapter: str,
    longest: int = 0,
    replies: SamplingLoad | None = None,
) -> Config:
    """With the sizes that it leaves open chosen for the model's device. Every rank calls it."""
    if not is_card(model.device):
        return _for_a_cpu(config, model, adapter, replies)
    passes = passes_of(model, config, longest)
    devices = {linear.weight.device for linear in model.network.linears}
    free = min(ranks.gather(min(map(free_memory, devices))))
    trained = sum(x.numel() for x in model.adapter(adapter).parameters())
    sizes = sizes_for(passes, free, trained, replies, adapters=len(model.adapters) + 1)
    if replies:
        storage.allow_idle(model.network, sizes.idle_cache)
    warn_once(f"with {free / 1e9:.0f} GB of the GPU free: {sizes}")
    return sizes.put_into(config)


def _smaller(config: Config, plan: Plan, device: torch.device) -> Config | None:
    """Half the pass; or once that is down to a row, recomputation."""
    tokens = min(config.pass_tokens(device), plan.tokens)
    if tokens > max((load.size - len(load.context) for load in plan.loads), default=tokens):
        log.warning(f"out of memory: taking the update again in passes of {tokens // 2:,} tokens")
        return replace(config, micro_batch_tokens=tokens // 2)
    if not config.gradient_checkpointing:
        log.warning("out of memory: taking the update again with gradient_checkpointing")
        return replace(config, gradient_checkpointing=True)
    return None


class Updating(Protocol):
    model: MultiAdapterModel
    optimizer: Optimizer
    config: Any


def accumulate_within_memory(
    owner: Updating,
    plan_for: Callable[[UpdateConfig], Plan],
    loss_of: Callable[[MicroBatch], tuple[Tensor, T]],
) -> list[T]:
    """`Optimizer.accumulate` from zero. While the memory runs out, the owner's config shrinks.

    Ranks exchange nothing in between, so each does this by itself. With ZeRO-2 they do.
    """
    while True:
        owner.optimizer.zero_grad()
        plan = plan_for(owner.config)
        try:
            return owner.optimizer.accumulate(plan, loss_of)
        except torch.OutOfMemoryError:
            if owner.optimizer.sharded:
                raise
            if smaller := _smaller(owner.config, plan, owner.model.device):
                owner.config = smaller
            elif not storage.drop_idle(owner.model.network):
                raise
