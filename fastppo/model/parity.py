"""Checks at load that our network computes what transformers does for a config.

The config is shrunk to two narrow layers with random weights, so the check costs the same for any
model, and keeps every option that changes the arithmetic.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F

from fastppo.errors import InputError
from fastppo.model.build import build_network
from fastppo.model.checkpoint import Checkpoint
from fastppo.model.families import context_of, head_dim
from fastppo.model.network import Packed
from fastppo.model.placement import Placement
from fastppo.model.pretrained import auto_class

_TOKENS, _VOCAB, _WINDOW = 12, 50, 5


def _shrunk(config: Any) -> Any:
    small, heads = copy.deepcopy(config), config.num_attention_heads
    width = 4 * head_dim(config)
    changes: dict[str, Any] = {"num_hidden_layers": 2, "vocab_size": _VOCAB, "pad_token_id": 0}
    changes |= {"hidden_size": width, "num_attention_heads": 4}
    changes |= dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"), 48)
    changes |= {"d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    for name in ("num_key_value_heads", "num_kv_heads"):
        changes[name] = 4 if getattr(config, name, None) == heads else 2
    if hasattr(config, "word_embed_proj_dim"):
        changes["word_embed_proj_dim"] = (
            width if config.word_embed_proj_dim == config.hidden_size else 24
        )
    if kinds := getattr(config, "layer_types", None):
        changes["layer_types"] = (sorted(set(kinds)) * 2)[:2]
    if getattr(config, "sliding_window", None):
        changes["sliding_window"] = _WINDOW
    for name, value in changes.items():
        if hasattr(small, name):
            setattr(small, name, value)
    vars(small).pop("quantization_config", None)
    return small


@torch.no_grad()
def check_parity(config: Any, on_cpu_kernels: bool) -> None:
    small = _shrunk(config)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        theirs = (
            auto_class(config)
            .from_config(small, attn_implementation="eager", dtype=torch.float32)
            .eval()
        )
        for weight in theirs.parameters():
            weight += torch.randn_like(weight) * (0.2 if weight.dim() == 1 else 0.08)
        tokens = torch.randint(1, _VOCAB, (min(_TOKENS, context_of(config)),))
    packed, inputs, first = Packed(tokens, torch.tensor([len(tokens)])), {"input_ids": tokens}, 0
    if config.is_encoder_decoder:
        prompt, reply = tokens.chunk(2)
        packed, first = packed._replace(prompt_lengths=torch.tensor([len(prompt)])), len(prompt) - 1
        inputs = {"input_ids": prompt, "decoder_input_ids": F.pad(reply, (1, 0))}
    expected = theirs(**{name: x[None] for name, x in inputs.items()}, use_cache=False).logits[0]

    state, cpu = theirs.state_dict(), torch.device("cpu")
    placement = Placement("float32", cpu, backend="cpu" if on_cpu_kernels else "reference")
    ours = build_network(small, Checkpoint(state, state.__getitem__), placement)
    logits = ours.logits(ours.run(packed, [None], [torch.arange(first, len(tokens))]))
    if cap := ours.architecture.logit_softcap:
        logits = cap * torch.tanh(logits / cap)
    gap = float((logits - expected).abs().max() / expected.abs().max())
    if not gap < 1e-3:
        raise InputError(
            f"this {config.model_type} config uses an option that fastppo does not compute: "
            f"logits differ from transformers' by {gap:.1%}; choose another checkpoint"
        )
