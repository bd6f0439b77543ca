"""Fused kernels and a thin PPO loop: policy, reference and reward adapters on one int8 base."""

import importlib
from typing import TYPE_CHECKING, Any

from fastppo.backends.choices import Choices as _Choices
from fastppo.errors import BackendError, FastppoError, InputError, TrainingError
from fastppo.ops import (
    Advantages,
    Int8Weight,
    PolicyStats,
    PPOStats,
    advantages,
    gae,
    kl_estimate,
    kl_exact,
    linear_kl_exact,
    linear_logprobs,
    linear_logprobs_and_entropy,
    logprobs,
    logprobs_and_entropy,
    multi_lora_linear,
    policy_loss,
    ppo_loss,
    quantize,
    sample,
    whiten,
)
from fastppo.version import __version__

if TYPE_CHECKING:
    from fastppo.check import check_kernels
    from fastppo.model import MultiAdapterModel, Network
    from fastppo.patches import patch, unpatch
    from fastppo.train import (
        ClassifierReward,
        Distillation,
        DPOConfig,
        DPOTrainer,
        Ensemble,
        EnsembleTrainer,
        Experience,
        Needs,
        Objective,
        PPOConfig,
        PPOTrainer,
        Prediction,
        RewardConfig,
        RewardTrainer,
        Rollout,
        Sampler,
        ServerSampler,
        SFTConfig,
        SFTTrainer,
        Signals,
    )

# Loaded on first use, so that the ops need only torch and numpy.
_LAZY = ("fastppo.patches", "fastppo.check", "fastppo.model", "fastppo.train")

__all__ = [
    "Advantages",
    "BackendError",
    "ClassifierReward",
    "DPOConfig",
    "DPOTrainer",
    "Distillation",
    "Ensemble",
    "EnsembleTrainer",
    "Experience",
    "FastppoError",
    "InputError",
    "Int8Weight",
    "MultiAdapterModel",
    "Needs",
    "Network",
    "Objective",
    "PPOConfig",
    "PPOStats",
    "PPOTrainer",
    "PolicyStats",
    "Prediction",
    "RewardConfig",
    "RewardTrainer",
    "Rollout",
    "SFTConfig",
    "SFTTrainer",
    "Sampler",
    "ServerSampler",
    "Signals",
    "TrainingError",
    "__version__",
    "advantages",
    "check_kernels",
    "gae",
    "kl_estimate",
    "kl_exact",
    "linear_kl_exact",
    "linear_logprobs",
    "linear_logprobs_and_entropy",
    "logprobs",
    "logprobs_and_entropy",
    "multi_lora_linear",
    "patch",
    "policy_loss",
    "ppo_loss",
    "quantize",
    "sample",
    "unpatch",
    "whiten",
]


def _trial(*arguments: Any) -> float | str:
    from fastppo.check.trials import trial

    return trial(*arguments)


# A card's kernels are tried through the ops, which lie above the backends. So they meet here.
_Choices.trial = _trial


def __getattr__(name: str) -> Any:
    for package in _LAZY if name in __all__ else ():
        if hasattr(module := importlib.import_module(package), name):
            return getattr(module, name)
    raise AttributeError(f"module 'fastppo' has no attribute {name!r}")
