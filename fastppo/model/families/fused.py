"""Builds the fused decoder for a family that an `Architecture` describes."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from fastppo.errors import warn_once
from fastppo.memory import release_freed_memory
from fastppo.model.architecture import Architecture
from fastppo.model.blocks.builder import Builder, check_shape, fingerprint, move_to_huge_pages
from fastppo.model.blocks.layer import Layer
from fastppo.model.blocks.mlp import DenseMlp, Mlp
from fastppo.model.blocks.norm import Norm
from fastppo.model.decoder import Decoder
from fastppo.model.families.blueprint import FAMILIES, Blueprint
from fastppo.model.families.mixtures import read_mixture
from fastppo.model.generate.paged import PagedDecoder
from fastppo.model.io.checkpoint import Checkpoint
from fastppo.model.placement import Placement

Describe = Callable[[PretrainedConfig], Architecture]


def decoder_family(model_type: str) -> Callable[[Describe], Describe]:
    """Registers a function that describes the configs of this `model_type`."""

    def register(describe: Describe) -> Describe:
        FAMILIES[model_type] = lambda config: DecoderBlueprint(config, describe(config))
        return describe

    return register


class DecoderBlueprint(Blueprint):
    auto_class = AutoModelForCausalLM
    peft_task = "CAUSAL_LM"
    continues_text = True
    can_spread = True

    def __init__(self, config: PretrainedConfig, architecture: Architecture) -> None:
        self.config = config
        self.architecture = architecture
        self.context = self.text_config.max_position_embeddings
        self.layers = architecture.layers
        self.embedding = architecture.embedding
        self.head = architecture.head
        self.transposed = architecture.transposed
        self.attention = architecture.attention

    def suit(self, placement: Placement) -> Placement:
        """Beside int8 activations, float16 keys and values add no error that can be measured."""
        halves = placement.integer and placement.kv_dtype == "auto"
        return replace(placement, kv_dtype="float16") if halves else placement

    def their_logits(self, model: PreTrainedModel, prompt: Tensor, reply: Tensor) -> Tensor:
        logits = model(input_ids=torch.cat([prompt, reply])[None], use_cache=False).logits
        return logits[0, len(prompt) - 1 : -1]

    def build(self, checkpoint: Checkpoint, placement: Placement) -> Decoder:
        arch = self.architecture
        width = self.width
        builder = Builder(checkpoint, placement, arch.norms, arch.transposed)

        stored = self.tables(checkpoint)
        tied = stored.head is None
        if self.tied and not tied:
            warn_once(
                "the config ties the head to the embedding, but the checkpoint holds a head that "
                "differs; that head is used"
            )
        embedding = builder.placed(stored.embedding)
        vocab, outer = embedding.shape
        check_shape(embedding.shape, vocab, outer if arch.projections else width)
        head = builder.head(
            embedding if stored.head is None else builder.placed(stored.head), arch.logit_softcap
        )
        del stored  # or the float head would stay in memory while the layers load
        check_shape(head.weight.shape, vocab, outer)
        embedding = checkpoint.left_on_disk(f"{arch.embedding}.weight", embedding)

        devices = placement.layer_devices or [placement.device] * len(arch.attention)
        layers = []
        for index, device in enumerate(devices):
            layers.append(self._layer(builder.on(device), index))
            release_freed_memory()  # the floats' holes would add up to nearly the int8 base again
        positions = builder.table(f"{arch.positions}.weight") if arch.positions else None
        projections = []
        if arch.projections:
            projections.append(builder.linear(arch.projections[:1], width, outer))
            projections.append(builder.linear(arch.projections[1:], outer, width))
        final_norm = builder.norm(arch.final_norm, width) if arch.final_norm else None
        checkpoint.check_all_used()
        if placement.integer:
            move_to_huge_pages([head.weight, *(x.weight for y in layers for x in y.linears)])

        rotaries = [
            rotary._replace(frequencies=rotary.frequencies.to(placement.device))
            for rotary in (arch.rotary, arch.sliding_rotary)
            if rotary
        ]
        first_norms = (layer.attention_norm or layer.output_norms[0] for layer in layers)
        return PagedDecoder(
            architecture=arch,
            embedding=embedding,
            position_embedding=positions,
            rotaries=rotaries,
            projections=projections,
            layers=layers,
            final_norm=final_norm,
            head=head,
            tied=tied,
            fingerprint=fingerprint(embedding, first_norms),
            dtype=placement.dtype,
        )

    def _layer(self, builder: Builder, index: int) -> Layer:
        arch = self.architecture
        names = arch.layer
        shape = arch.attention[index]._replace(half_kv=builder.placement.half_kv)
        width = self.width
        keys = shape.kv_heads * shape.head_dim
        queries = shape.group * keys

        def inside(*modules: str) -> list[str]:
            return [f"{arch.layers}.{index}.{module}" for module in modules]

        def norm(module: str, size: int = width) -> Norm:
            return builder.norm(inside(module)[0], size)

        attention_norm = norm(names.attention_norm) if names.attention_norm else None
        qkv = builder.linear(inside(*names.qkv), queries + 2 * keys, width)
        attention_out = builder.linear(inside(names.attention_out), width, queries)
        mlp_norm = norm(names.mlp_norm) if names.mlp_norm else None
        normed_widths = (queries, keys) if names.qk_norms_span_heads else (shape.head_dim,) * 2
        rotary = 1 if shape.window and arch.sliding_rotary else 0
        return Layer(
            shape=shape,
            rotary=rotary if shape.rotary_dim else None,
            parallel=arch.parallel,
            post_norm=arch.post_norm,
            branch_scale=arch.branch_scale,
            attention_norm=attention_norm,
            qkv=qkv,
            attention_out=attention_out,
            mlp_norm=mlp_norm,
            mlp=self._mlp(builder, index),
            qk_norms=list(map(norm, names.qk_norms or (), normed_widths)),
            output_norms=[norm(module) for module in names.output_norms or ()],
        )

    def _mlp(self, builder: Builder, index: int) -> Mlp:
        arch = self.architecture
        names = arch.layer
        width = self.width
        layer = f"{arch.layers}.{index}"
        if arch.mixture and index in arch.mixture.layers:
            return read_mixture(builder, arch.mixture, layer, width, arch.activation)
        up = builder.linear([f"{layer}.{module}" for module in names.mlp_in], None, width)
        halves = 2 if names.joined_gate else len(names.mlp_in)
        inner = up.weight.shape[0] // halves
        check_shape(up.weight.shape, inner * halves, width)
        down = builder.linear([f"{layer}.{names.mlp_out}"], width, inner)
        return DenseMlp(up, down, arch.activation)
