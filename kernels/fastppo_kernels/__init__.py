"""fastppo's Triton kernels, with the arguments that csrc/cpu/kernels.h declares.

Each function writes into outputs that `fastppo.ops` has checked and allocated. None waits for the
device or copies to it, so CUDA graphs can capture them all.
"""

from fastppo_kernels.activation import activation, activation_backward
from fastppo_kernels.advantages import advantages
from fastppo_kernels.attention import attention, attention_backward, attention_options
from fastppo_kernels.gae import gae
from fastppo_kernels.grouped_linear import grouped_gradient, grouped_linear
from fastppo_kernels.kl_estimate import kl_estimate
from fastppo_kernels.kl_exact import kl_exact, kl_exact_backward
from fastppo_kernels.launch import INTERPRETED
from fastppo_kernels.logprobs import logprobs, logprobs_backward
from fastppo_kernels.lora import lora_gradients
from fastppo_kernels.multi_lora_linear import linear, linear_options
from fastppo_kernels.norm import norm, norm_backward
from fastppo_kernels.paged_attention import (
    attend_to_pages,
    join_splits,
    paged_attention,
    paged_attention_options,
)
from fastppo_kernels.policy_loss import policy_loss
from fastppo_kernels.rotary import PagedCache, rotate, rotate_backward, rotate_into_cache
from fastppo_kernels.router import choose_experts, mix_experts
from fastppo_kernels.sample import sample
from fastppo_kernels.tiles import invariant_tile
from fastppo_kernels.value_loss import value_loss
from fastppo_kernels.whiten import moments, whiten

__all__ = [
    "INTERPRETED",
    "PagedCache",
    "activation",
    "activation_backward",
    "advantages",
    "attend_to_pages",
    "attention",
    "attention_backward",
    "attention_options",
    "choose_experts",
    "gae",
    "grouped_gradient",
    "grouped_linear",
    "invariant_tile",
    "join_splits",
    "kl_estimate",
    "kl_exact",
    "kl_exact_backward",
    "linear",
    "linear_options",
    "logprobs",
    "logprobs_backward",
    "lora_gradients",
    "mix_experts",
    "moments",
    "norm",
    "norm_backward",
    "paged_attention",
    "paged_attention_options",
    "policy_loss",
    "rotate",
    "rotate_backward",
    "rotate_into_cache",
    "sample",
    "value_loss",
    "whiten",
]
