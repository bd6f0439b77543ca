"""Reads each supported family's config into an `Architecture`."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fastppo.errors import InputError
from fastppo.model.architecture import Architecture, LayerNames
from fastppo.reference.attention import AttentionShape

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}


def _refuse(config: Any, feature: str) -> InputError:
    return InputError(
        f"this {config.model_type} model uses {feature}, which fastppo does not compute; "
        "choose a checkpoint without it"
    )


def _activation(config: Any, name: str) -> str:
    if name not in _ACTIVATIONS:
        raise _refuse(config, f"the activation {name!r}")
    return _ACTIVATIONS[name]


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _attention(
    config: Any, kv_heads: int | None = None, by_head: bool = False, **changes: Any
) -> tuple[AttentionShape, ...]:
    """qkv's columns are [all q | all k | all v], or with `by_head` [q k v] for each key head."""
    kv_heads, dim = kv_heads or config.num_attention_heads, head_dim(config)
    group = config.num_attention_heads // kv_heads
    queries = group * dim
    if by_head:
        columns = queries + 2 * dim, queries, queries + dim, queries + 2 * dim
    else:
        columns = queries, kv_heads * queries, kv_heads * (queries + dim), dim
    shape = AttentionShape(kv_heads, group, dim, *columns, 0, False, 0, dim**-0.5, 0.0)
    return (shape._replace(**changes),) * config.num_hidden_layers


def _rotary(config: Any) -> dict[str, Any]:
    """Frequencies from the family's own rotary module, so that RoPE scaling carries over."""
    family = config.model_type
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    name = next(name for name in vars(module) if name.endswith("RotaryEmbedding"))
    rotary = getattr(module, name)(config=config)
    if rotary.rope_type == "longrope":
        raise _refuse(config, "longrope, whose frequencies depend on the batch's longest row")
    return {"frequencies": rotary.inv_freq.float(), "rotary_scale": float(rotary.attention_scaling)}


def _llama(config: Any, activation: str = "", **changes: Any) -> Architecture:
    rotary = _rotary(config)
    shapes = _attention(
        config, config.num_key_value_heads, rotary_dim=2 * len(rotary["frequencies"]), **changes
    )
    window = 0 if config.model_type == "llama" else config.sliding_window or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(shapes)
    names = LayerNames(
        "input_layernorm",
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attn.o_proj",
        "post_attention_layernorm",
        ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.down_proj",
    )
    return Architecture(
        "model.embed_tokens",
        "model.layers",
        "model.norm",
        names,
        tuple(
            shape._replace(window=window if kind == "sliding_attention" else 0)
            for shape, kind in zip(shapes, kinds, strict=False)
        ),
        _activation(config, activation or config.hidden_act),
        config.rms_norm_eps,
        rms_norm=True,
        **rotary,
    )


def _qwen3(config: Any) -> Architecture:
    plain = _llama(config)
    norms = "self_attn.q_norm", "self_attn.k_norm"
    return replace(plain, layer=replace(plain.layer, qk_norms=norms))


def _gemma2(config: Any) -> Architecture:
    if getattr(config, "use_bidirectional_attention", False):
        raise _refuse(config, "bidirectional attention")
    scale, softcap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping or 0.0
    plain = _llama(config, config.hidden_activation, scale=scale, softcap=float(softcap))
    norms = "post_attention_layernorm", "post_feedforward_layernorm"
    return replace(
        plain,
        layer=replace(plain.layer, mlp_norm="pre_feedforward_layernorm", output_norms=norms),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


def _gpt2(config: Any) -> Architecture:
    scale = head_dim(config) ** -0.5 if config.scale_attn_weights else 1.0
    shapes = tuple(
        shape._replace(scale=scale / (i + 1 if config.scale_attn_by_inverse_layer_idx else 1))
        for i, shape in enumerate(_attention(config))
    )
    return Architecture(
        "transformer.wte",
        "transformer.h",
        "transformer.ln_f",
        LayerNames("ln_1", ("attn.c_attn",), "attn.c_proj", "ln_2", ("mlp.c_fc",), "mlp.c_proj"),
        shapes,
        _activation(config, config.activation_function),
        config.layer_norm_epsilon,
        positions="transformer.wpe",
        transposed=True,
    )


def _gptj(config: Any) -> Architecture:
    dim = config.rotary_dim or head_dim(config)
    qkv = "attn.q_proj", "attn.k_proj", "attn.v_proj"
    return Architecture(
        "transformer.wte",
        "transformer.h",
        "transformer.ln_f",
        LayerNames("ln_1", qkv, "attn.out_proj", None, ("mlp.fc_in",), "mlp.fc_out"),
        _attention(config, rotary_dim=dim, interleaved=True),
        _activation(config, config.activation_function),
        config.layer_norm_epsilon,
        parallel=True,
        frequencies=1 / 10000 ** (torch.arange(0, dim, 2) / dim),
    )


def _fused_qkv_names(attention: str, attention_norm: str, mlp_norm: str | None) -> LayerNames:
    qkv, mlp_in = (f"{attention}.query_key_value",), ("mlp.dense_h_to_4h",)
    return LayerNames(
        attention_norm, qkv, f"{attention}.dense", mlp_norm, mlp_in, "mlp.dense_4h_to_h"
    )


def _gpt_neox(config: Any) -> Architecture:
    rotary = _rotary(config)
    return Architecture(
        "gpt_neox.embed_in",
        "gpt_neox.layers",
        "gpt_neox.final_layer_norm",
        _fused_qkv_names("attention", "input_layernorm", "post_attention_layernorm"),
        _attention(config, by_head=True, rotary_dim=2 * len(rotary["frequencies"])),
        _activation(config, config.hidden_act),
        config.layer_norm_eps,
        parallel=config.use_parallel_residual,
        head="embed_out",
        **rotary,
    )


def _falcon(config: Any) -> Architecture:
    if config.alibi:
        raise _refuse(config, "ALiBi")
    new = config.new_decoder_architecture
    kv_heads = config.num_kv_heads if new else 1 if config.multi_query else None
    norms: tuple[str, str | None] = "input_layernorm", None
    if not config.parallel_attn:
        norms = "input_layernorm", "post_attention_layernorm"
    elif new and config.num_ln_in_parallel_attn != 1:
        norms = "ln_attn", "ln_mlp"
    return Architecture(
        "transformer.word_embeddings",
        "transformer.h",
        "transformer.ln_f",
        _fused_qkv_names("self_attention", *norms),
        _attention(config, kv_heads, by_head=True, rotary_dim=head_dim(config)),
        _activation(config, config.activation),
        config.layer_norm_epsilon,
        parallel=config.parallel_attn,
        **_rotary(config),
    )


def _opt(config: Any) -> Architecture:
    root, before = "model.decoder", config.do_layer_norm_before
    qkv = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    projected = config.word_embed_proj_dim != config.hidden_size
    return Architecture(
        f"{root}.embed_tokens",
        f"{root}.layers",
        f"{root}.final_layer_norm" if before and not config._remove_final_layer_norm else None,
        LayerNames(
            "self_attn_layer_norm", qkv, "self_attn.out_proj", "final_layer_norm", ("fc1",), "fc2"
        ),
        _attention(config),
        _activation(config, config.activation_function),
        1e-5,
        affine_norms=config.layer_norm_elementwise_affine,
        post_norm=not before,
        positions=f"{root}.embed_positions",
        position_offset=2,
        projections=(f"{root}.project_in", f"{root}.project_out") if projected else None,
    )


def _t5(config: Any) -> Architecture:
    """Names are relative to a block's sublayers, which the two stacks number differently."""
    inputs = ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
    mlp = tuple(f"DenseReluDense.{name}" for name in inputs), "DenseReluDense.wo"
    return Architecture(
        "shared",
        "block",
        None,
        LayerNames("layer_norm", ("q", "k", "v"), "o", "layer_norm", *mlp),
        _attention(config, head_dim=config.d_kv)[:1] * config.num_decoder_layers,
        _activation(config, config.dense_act_fn),
        config.layer_norm_epsilon,
        rms_norm=True,
        has_encoder=True,
    )


FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "falcon": _falcon,
    "gemma2": _gemma2,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "gptj": _gptj,
    "llama": _llama,
    "mistral": _llama,
    "opt": _opt,
    "qwen2": _llama,
    "qwen3": _qwen3,
    "t5": _t5,
}


def describe(config: Any) -> Architecture:
    if config.model_type not in FAMILIES:
        raise InputError(
            f"models of type {config.model_type!r} are not supported; "
            f"use one of these types: {', '.join(FAMILIES)}"
        )
    return FAMILIES[config.model_type](config)


def context_of(config: Any) -> int:
    """The most tokens in a prompt and its reply. T5's relative positions set no limit."""
    return 1 << 30 if config.is_encoder_decoder else config.max_position_embeddings
