"""ZeRO-2 through accelerate and DeepSpeed: each rank keeps a part of the gradient and of Adam.

Only the first group, the policy, is sharded. A critic is small, and is clipped apart, which one
DeepSpeed engine cannot do.
"""

import importlib.util
import math
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fastppo import ranks
from fastppo.config.training import UpdateConfig
from fastppo.errors import InputError, warn_once
from fastppo.train.batching.passes import MicroBatch, Plan
from fastppo.train.update.optimizer import Groups, Optimizer, T, check_finite, new_adam

_MOMENTS = "exp_avg", "exp_avg_sq"
_BUCKET = 50_000_000


def wants_shards(config: UpdateConfig) -> bool:
    """By the config or by `accelerate launch --use_deepspeed`. Raises if it cannot be done."""
    launched = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    if not (config.zero2 or launched):
        return False
    if (stage := os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")) != "2" and launched:
        raise InputError(f"the launcher asks for ZeRO stage {stage}; only stage 2 is supported")
    if config.optimizer != "adam":
        raise InputError(f"ZeRO-2 shards plain Adam, not {config.optimizer}; drop one of the two")
    if config.weight_decay:
        raise InputError("ZeRO-2's shards would decay biases and norms too; drop weight_decay")
    if ranks.count() == 1:
        warn_once("there is one rank, so ZeRO-2 has nothing to shard, and is off")
        return False
    if importlib.util.find_spec("deepspeed") is None:
        raise InputError("ZeRO-2 needs DeepSpeed; run: pip install deepspeed")
    if launched:
        warn_once(
            "fastppo sets ZeRO-2 up itself: the launcher's other DeepSpeed options are not read"
        )
    return True


def optimizer_for(config: UpdateConfig, groups: Groups) -> Optimizer:
    return (ShardedOptimizer if wants_shards(config) else Optimizer)(config, groups)


@cache
def _accelerator() -> Any:
    """accelerate allows one a process, and is steered by variables that must not outlast this."""
    from accelerate import Accelerator, DeepSpeedPlugin

    zero = {"stage": 2, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET}
    settings = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1}
    before = dict(os.environ)
    try:
        for name in [name for name in before if name.startswith("ACCELERATE_")]:
            del os.environ[name]
        os.environ.setdefault("LOCAL_RANK", "0")
        return Accelerator(mixed_precision="no", deepspeed_plugin=DeepSpeedPlugin(settings))
    finally:
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        os.environ.update(before)


class ShardedOptimizer(Optimizer):
    sharded = True

    def __init__(self, config: UpdateConfig, groups: Groups) -> None:
        (first, self._rate), *rest = groups
        # Adam must have a group, so an empty one stands where the sharded weights would.
        self._sharded = list(first)
        super().__init__(config, [([], self._rate), *rest])
        self._loss_scale = 1  # `accumulate` applies none
        self._plain = self.parameters
        self.parameters = self._sharded + self.parameters
        ranks.copy_first(self._sharded)
        accelerator = _accelerator()
        adam = new_adam(config, [{"params": self._sharded, "lr": self._rate}])
        accelerator.deepspeed_plugin.deepspeed_config["gradient_clipping"] = config.max_grad_norm
        self._engine, _ = accelerator.prepare(nn.ParameterList(self._sharded), adam)
        self._zero = self._engine.optimizer
        self._shard_adam = adam

    def zero_grad(self) -> None:
        super().zero_grad()
        for held in (self._zero.averaged_gradients, self._zero.all_grad_tensors):
            held.update(dict.fromkeys(held))

    def accumulate(self, plan: Plan, loss_of: Callable[[MicroBatch], tuple[Tensor, T]]) -> list[T]:
        """Every backward exchanges gradients, so a rank with fewer passes adds weightless ones.

        DeepSpeed packs gradients in the order they arrive, which must be the same on every rank.
        A backward that goes on through a prefix changes that order, so there are none here.
        """
        if any(micro.prefix for micro in plan.of_rank()):
            warn_once(
                "with ZeRO-2 a shared prompt is computed again in each micro-batch; "
                "raise micro_batch_tokens until a group fits in one"
            )
        count = ranks.count()
        everyone = [plan.of_rank(rank, prefixes=False) for rank in range(count)]
        own = everyone[ranks.index()]
        results = []
        for micro in own:
            loss, result = loss_of(micro)
            self._engine.backward(loss * count)  # DeepSpeed averages over ranks, and we add
            results.append(result)
        sizes = [load.size for load in plan.loads]
        shortest = MicroBatch([sizes.index(min(sizes))])
        for _ in range(max(map(len, everyone)) - len(own)):
            self._engine.backward(loss_of(shortest)[0] * 0)
        return results

    def step(self, *factors: float) -> float:
        for parameter in self._plain:
            if parameter.grad is not None:
                parameter.grad /= ranks.count()
        self._set_rates(factors)
        norm = self.clip()
        if factors[0]:
            self._shard_adam.param_groups[0]["lr"] = self._rate * factors[0]
            self._engine.step()
            norm = check_finite(math.hypot(norm, self._engine.get_global_grad_norm()))
        self.apply()
        self.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        """As an unsharded optimiser's. Every rank must call this; only the first gets it all."""
        from deepspeed.utils import safe_get_full_optimizer_state

        state = super().state()
        for shard in self._shard_adam.state.values():
            for index, parameter in enumerate(self._sharded):
                whole = {key: safe_get_full_optimizer_state(parameter, key) for key in _MOMENTS}
                if ranks.first():
                    whole["step"] = shard["step"]
                    state |= {f"{index}.{key}": x.cpu() for key, x in whole.items()}
        return state

    def load(self, state: dict[str, Tensor]) -> None:
        """Also takes up the parameters' present values, of which DeepSpeed keeps a copy."""
        from deepspeed.utils import safe_set_full_optimizer_state

        own = {name for name in state if int(name.partition(".")[0]) < len(self._sharded)}
        super().load({name: x for name, x in state.items() if name not in own})
        self._zero.refresh_fp32_params()
        if not own:
            return
        (flat,) = self._shard_adam.param_groups[0]["params"]
        shard = self._shard_adam.state[flat]
        shard["step"] = state["0.step"].to(flat.device, copy=True)
        for key in _MOMENTS:
            shard.setdefault(key, torch.zeros_like(flat))
        self._zero._lazy_init_hp_params_optimizer_state()
        for index, key, *_ in (name.split(".") for name in sorted(own)):
            if key in _MOMENTS:
                stored = state[f"{index}.{key}"].to(flat.device)
                safe_set_full_optimizer_state(self._sharded[int(index)], stored, key)
