"""Builds the base from a checkpoint, and checks that the two agree."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastppo.errors import InputError
from fastppo.model.builder import Builder
from fastppo.model.checkpoint import Checkpoint
from fastppo.model.decoder import Decoder
from fastppo.model.families import describe
from fastppo.model.layers import Layer, Linear, Norm
from fastppo.model.network import Network
from fastppo.model.placement import Placement
from fastppo.model.t5 import T5, Block, Cross, Stack


def _fingerprint(embedding: Tensor, norms: Iterable[Norm]) -> str:
    """A hash of values that no base quantises, rounded to bfloat16 so that every base agrees."""
    samples = [embedding[:64].flatten(), *(norm.weight for norm in norms)]
    rounded = torch.cat([sample.to("cpu", torch.bfloat16) for sample in samples])
    return hashlib.sha256(rounded.view(torch.int16).numpy().tobytes()).hexdigest()[:16]


def _layer(builder: Builder, index: int) -> Layer:
    arch, placement = builder.architecture, builder.placement
    if placement.layer_devices:
        builder = replace(
            builder, placement=replace(placement, device=placement.layer_devices[index])
        )
    names, prefix = arch.layer, f"{arch.layers}.{index}."
    return Layer(
        arch,
        arch.attention[index],
        builder.norm(prefix + names.attention_norm),
        builder.linear(*(prefix + name for name in names.qkv)),
        builder.linear(prefix + names.attention_out),
        builder.norm(prefix + names.mlp_norm) if names.mlp_norm else None,
        builder.linear(*(prefix + name for name in names.mlp_in)),
        builder.linear(prefix + names.mlp_out),
        [builder.norm(prefix + name) for name in names.qk_norms or ()],
        [builder.norm(prefix + name) for name in names.output_norms or ()],
        placement.dtype,
    )


def _check_decoder(decoder: Decoder, config: Any) -> None:
    width, arch = config.hidden_size, decoder.architecture
    sizes: list[tuple[Any, Any]] = [(decoder.head.weight.shape, tuple(decoder.embedding.shape))]
    outer = decoder.embedding.shape[1]
    ends = [linear.weight.shape for linear in decoder.projections]
    sizes.append((ends, [(width, outer), (outer, width)]) if ends else (outer, width))
    norms = [(decoder.final_norm, width)]
    for layer in decoder.layers:
        shape, inner = layer.shape, layer.mlp_out.weight.shape[1]
        keys = shape.kv_heads * shape.head_dim
        sizes += [
            (layer.qkv.weight.shape, ((shape.group + 2) * keys, width)),
            (layer.attention_out.weight.shape, (width, shape.group * keys)),
            (layer.mlp_in.weight.shape, (len(arch.layer.mlp_in) * inner, width)),
            (layer.mlp_out.weight.shape, (width, inner)),
        ]
        norms += [(x, width) for x in (layer.attention_norm, layer.mlp_norm, *layer.output_norms)]
        norms += [(x, shape.head_dim) for x in layer.qk_norms]
    _check_sizes(sizes, norms, (*decoder.linears, decoder.head))


def _check_sizes(sizes: list[Any], norms: list[Any], linears: Iterable[Linear]) -> None:
    """The kernels trust these sizes, so weights that contradict their config stop here."""
    vectors = [(x, size) for norm, size in norms if norm for x in (norm.weight, norm.bias)]
    vectors += [(x.bias, x.weight.shape[0]) for x in linears]
    sizes += [(tuple(x.shape), (size,)) for x, size in vectors if x is not None]
    for found, needed in sizes:
        if found != needed:
            raise InputError(
                f"the checkpoint has a weight of shape {found} where its config implies {needed}; "
                "check that the config belongs to these weights"
            )


def _decoder(builder: Builder, config: Any) -> Decoder:
    arch, placement, tied = builder.architecture, builder.placement, config.tie_word_embeddings
    embedding = builder.table(f"{arch.embedding}.weight")
    head = builder.head(embedding if tied else builder.table("lm_head.weight", "embed_out.weight"))
    layers = [_layer(builder, index) for index in range(len(arch.attention))]
    fingerprint = _fingerprint(embedding, (layer.attention_norm for layer in layers))
    decoder = Decoder(
        *(arch, embedding, head, placement.backend, fingerprint, placement.dtype),
        builder.table(f"{arch.positions}.weight") if arch.positions else None,
        None if arch.frequencies is None else arch.frequencies.to(placement.device),
        [builder.linear(name) for name in arch.projections or ()],
        layers,
        builder.norm(arch.final_norm) if arch.final_norm else None,
        tied,
    )
    builder.checkpoint.check_all_used()
    _check_decoder(decoder, config)
    return decoder


def _t5(builder: Builder, config: Any) -> T5:
    arch, placement, names = builder.architecture, builder.placement, builder.architecture.layer
    width, heads = config.d_model, config.num_heads * config.d_kv
    sizes: list[Any] = []
    norms: list[Any] = []

    def linear(prefix: str, parts: Iterable[str], out: int, inner: int) -> Linear:
        built = builder.linear(*(prefix + part for part in parts))
        sizes.append((built.weight.shape, (len(built.parts) * out, inner)))
        return built

    def norm(name: str) -> Norm:
        norms.append((built := builder.norm(name), width))
        return built

    def block(prefix: str, crossing: bool) -> Block:
        own, other = f"{prefix}0.SelfAttention.", f"{prefix}1.EncDecAttention."
        mlp = f"{prefix}{1 + crossing}."
        cross = None
        if crossing:
            query, keys = linear(other, "q", heads, width), linear(other, "kv", heads, width)
            cross = Cross(
                norm(f"{prefix}1.layer_norm"), query, keys, linear(other, "o", width, heads)
            )
        return Block(
            norm(f"{prefix}0.{names.attention_norm}"),
            linear(own, names.qkv, heads, width),
            linear(own, [names.attention_out], width, heads),
            cross,
            norm(f"{mlp}{names.mlp_norm}"),
            linear(mlp, names.mlp_in, config.d_ff, width),
            linear(mlp, [names.mlp_out], width, config.d_ff),
        )

    def stack(name: str, count: int) -> Stack:
        key = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        biases, causal = builder.table(key).float(), name == "decoder"
        sizes.append((biases.shape, (config.relative_attention_num_buckets, config.num_heads)))
        blocks = [block(f"{name}.block.{index}.layer.", causal) for index in range(count)]
        final = norm(f"{name}.final_layer_norm")
        return Stack(blocks, final, biases, config.relative_attention_max_distance, causal)

    embedding = builder.table("shared.weight", "encoder.embed_tokens.weight")
    # transformers 5 calls every T5 tied, and then loads a head of its own if there is one.
    untied = "lm_head.weight" in builder.checkpoint
    head = builder.head(builder.table("lm_head.weight") if untied else embedding)
    sizes += [(head.weight.shape, embedding.shape), (embedding.shape[1], width)]
    stacks = stack("encoder", config.num_layers), stack("decoder", config.num_decoder_layers)
    builder.checkpoint.check_all_used()
    _check_sizes(sizes, norms, [head])
    fingerprint = _fingerprint(embedding, (built for built, _ in norms))
    scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    start = getattr(config, "decoder_start_token_id", None)
    return T5(
        *(arch, embedding, head, placement.backend, fingerprint, placement.dtype),
        *stacks,
        config.pad_token_id if start is None else start,
        width**-0.5 if scaled else 1.0,
    )


def build_network(config: Any, checkpoint: Checkpoint, placement: Placement) -> Network:
    builder = Builder(describe(config), checkpoint, placement, config.hidden_size)
    return (_t5 if builder.architecture.has_encoder else _decoder)(builder, config)


def check_quantisation(config: Any, base: str) -> None:
    """Of the checkpoints that are already quantised, only bitsandbytes' can be read."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return
    if not settings.get("load_in_8bit") and not settings.get("load_in_4bit"):
        method = settings.get("quant_method")
        raise InputError(f"this checkpoint is quantised as {method}; use its float original")
    held, needed = ("int8", "int8") if settings.get("load_in_8bit") else ("4-bit", "nf4")
    if base != needed:
        raise InputError(
            f"this checkpoint holds {held} weights, so base must be {needed}, not {base}"
        )
