"""The training loops: PPO and its relatives, DPO, the reward model and supervised fine-tuning."""

from fastppo.config.training import DPOConfig, PPOConfig, RewardConfig, SFTConfig
from fastppo.train.objectives import Distillation, Experience, Needs, Objective, Prediction, Signals
from fastppo.train.rewards import ClassifierReward, Ensemble
from fastppo.train.rollout import Rollout
from fastppo.train.samplers import Sampler, ServerSampler
from fastppo.train.trainers import (
    DPOTrainer,
    EnsembleTrainer,
    PPOTrainer,
    RewardTrainer,
    SFTTrainer,
)

__all__ = [
    "ClassifierReward",
    "DPOConfig",
    "DPOTrainer",
    "Distillation",
    "Ensemble",
    "EnsembleTrainer",
    "Experience",
    "Needs",
    "Objective",
    "PPOConfig",
    "PPOTrainer",
    "Prediction",
    "RewardConfig",
    "RewardTrainer",
    "Rollout",
    "SFTConfig",
    "SFTTrainer",
    "Sampler",
    "ServerSampler",
    "Signals",
]
