"""The fused decoder: one network for every family that an `Architecture` describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastppo.memory import saving
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.architecture import Architecture, Rotary
from fastppo.model.blocks.batch import Batch, Where, pack, without_tails
from fastppo.model.blocks.copier import Copier
from fastppo.model.blocks.experts import MixtureWeight
from fastppo.model.blocks.head import Head
from fastppo.model.blocks.kernels import Kernels
from fastppo.model.blocks.layer import Layer
from fastppo.model.blocks.linear import Linear
from fastppo.model.blocks.norm import Norm
from fastppo.model.blocks.passes import TensorPass
from fastppo.model.native.forest_pass import ForestPass
from fastppo.model.native.recorder import Recorder, can_record
from fastppo.model.network import Network, Packed
from fastppo.model.prefix import Past
from fastppo.ops.attention import attention
from fastppo.ops.forest import Tokens
from fastppo.ops.paged_attention import paged_attention
from fastppo.reference.attention import AttentionShape, Forest, HeadNorms, keys_and_values
from fastppo.reference.paged_attention import Pages, Places
from fastppo.weights import Weight

Angles = tuple[Tensor, Tensor]
"""(cos, sin)"""
Attend = Callable[[int, Tensor, Batch[Where], Angles | None, HeadNorms | None], Tensor]
"""(a layer's index, its qkv, the batch and angles on its device, norms to apply) -> its output."""


@dataclass(kw_only=True, eq=False)
class Decoder(Network):
    architecture: Architecture
    embedding: Tensor
    position_embedding: Tensor | None
    rotaries: list[Rotary]
    projections: list[Linear]
    layers: list[Layer]
    final_norm: Norm | None
    head: Head
    tied: bool
    """Whether the head's matrix is the embedding."""
    fingerprint: str
    dtype: torch.dtype
    """Of the activations that enter the layers' linears."""
    shares_prefixes = True

    @property
    def linears(self) -> list[Linear]:
        return [linear for layer in self.layers for linear in layer.linears] + self.projections

    @property
    def mixture_weights(self) -> list[MixtureWeight[Weight]]:
        return [x for layer in self.layers for x in layer.mlp.mixture_weights]

    def __post_init__(self) -> None:
        self.state_scale = self.architecture.output_scale

    @property
    def spread(self) -> bool:
        """Whether it lies on several devices."""
        return any(layer.device != self.device for layer in self.layers)

    @property
    def record_bytes(self) -> int | None:
        kernels = self.kernels()
        if not all(can_record(kernels, layer, ()) for layer in self.layers):
            return None
        recorded = [Recorder(layer, ()) for layer in self.layers]
        return (
            sum(x.record_bytes for x in recorded) if all(x.has_backward for x in recorded) else None
        )

    def kernels(self) -> Kernels:
        return Kernels.choose(self.head.backend, self.embedding)

    def angles(self, positions: Tensor) -> list[Angles]:
        return [rotary.at(positions) for rotary in self.rotaries]

    def hidden(
        self,
        packed: Packed,
        adapters: Sequence[Adapter | None],
        wanted: Sequence[Tensor],
        recompute: bool = False,
    ) -> Tensor:
        past = None
        before = packed.tokens[:0].numpy()
        if packed.prefix:
            extend = partial(self._extend, adapters, recompute)
            past = packed.prefix.use((self, *adapters), extend)
            before = packed.prefix.tokens
        sequences, wanted = without_tails(packed.tokens, packed.lengths, wanted, len(before))
        batch = pack(sequences, len(before), adapters, wanted, self.device)
        native = ForestPass(batch, before, past, gives_past=False)
        return self._run(batch, self._over_forest(past), native, recompute)[0]

    def append(self, batch: Batch[Places], cache: Sequence[Pages]) -> Tensor:
        """Writes the batch's tokens to the cache, and returns its wanted rows' hidden states."""
        kernels = self.kernels().attention

        def attend(
            index: int,
            qkv: Tensor,
            batch: Batch[Places],
            angles: Angles | None,
            norms: HeadNorms | None,
        ) -> Tensor:
            shape = self.layers[index].shape
            return paged_attention(kernels, qkv, batch.where, angles, shape, cache[index], norms)

        return self._run(batch, attend)[0]

    def _over_forest(self, past: Past | None) -> Attend[Forest]:
        kernels = self.kernels().attention

        def attend(
            index: int,
            qkv: Tensor,
            batch: Batch[Forest],
            angles: Angles | None,
            norms: HeadNorms | None,
        ) -> Tensor:
            shape = self.layers[index].shape
            return attention(
                kernels, qkv, batch.where, angles, shape, past[index] if past else None, norms
            )

        return attend

    def _extend(
        self,
        adapters: Sequence[Adapter | None],
        recompute: bool,
        past: Past | None,
        tokens: Tokens,
        start: int,
    ) -> Past:
        """The past, with the tokens from `start` on after it. Each adapter's rows stay together."""
        nothing = [torch.zeros(0, dtype=torch.int64)] * len(adapters)
        batch = pack([tokens], start, adapters, nothing, self.device)
        native = ForestPass(batch, tokens[:start], past, gives_past=True)
        _, added = self._run(batch, self._over_forest(past), native, recompute, keep=True)
        if past is None:
            return added
        return [
            torch.cat([x.unflatten(0, (len(adapters), -1)) for x in parts], 1).flatten(0, 1)
            for parts in zip(past, added, strict=True)
        ]

    def _run(
        self,
        batch: Batch[Where],
        attend: Attend[Where],
        native: ForestPass | None = None,
        recompute: bool = False,
        keep: bool = False,
    ) -> tuple[Tensor, Past]:
        """(the wanted rows' final hidden states, with `keep` the tokens' keys and values)."""
        kernels = self.kernels()
        x = self.embed(kernels, batch)
        angles = self.angles(batch.where.positions)
        past = []
        for index, layer in enumerate(self.layers):
            if layer.device != x.device:
                x = x.to(layer.device)
                batch = batch.to(layer.device)
                angles = [(cos.to(layer.device), sin.to(layer.device)) for cos, sin in angles]
            own = None if layer.rotary is None else angles[layer.rotary]
            step = partial(self._layer, index, kernels, batch, own, attend, keep)
            if native and (recorded := native.record(kernels, layer, layer is self.layers[-1])):
                step = partial(native.layer, index, recorded, layer is self.layers[-1], own)
            if recompute:
                with saving(x, len(self.layers)):
                    x, kept = checkpoint(step, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x, kept = step(x)
            past += kept
        return self.finish(kernels, x.to(self.device), batch), past

    def _layer(
        self,
        index: int,
        kernels: Kernels,
        batch: Batch[Where],
        angles: Angles | None,
        attend: Attend[Where],
        keep: bool,
        x: Tensor,
    ) -> tuple[Tensor, Past]:
        kept = []

        def attend_here(shape: AttentionShape, qkv: Tensor, norms: HeadNorms | None) -> Tensor:
            if keep:
                kept.append(keys_and_values(qkv, shape))
            return attend(index, qkv, batch, angles, norms)

        layer = self.layers[index]
        run = TensorPass(kernels, self.dtype, batch.routes, attend_here)
        normed, attended = layer.attend(run, x)
        if layer is self.layers[-1] and batch.wanted is not None:
            x, normed, attended = (y.index_select(0, batch.wanted) for y in (x, normed, attended))
            run = replace(run, routes=batch.wanted_routes)
        return layer.finish(run, x, normed, attended), kept

    def embed(self, kernels: Kernels, batch: Batch[Where]) -> Tensor:
        arch = self.architecture
        x = self.embedding.index_select(0, batch.tokens).float()
        if arch.embedding_scale != 1:
            x = x * arch.embedding_scale
        if self.projections:
            x = self.projections[0](kernels, x.to(self.dtype), batch.routes).float()
        if self.position_embedding is not None:
            x = x + self.position_embedding.index_select(0, batch.positions + arch.position_offset)
        return x

    def finish(self, kernels: Kernels, x: Tensor, batch: Batch[Where]) -> Tensor:
        if self.final_norm:
            x = self.final_norm(kernels, x)
        if self.projections:
            x = self.projections[1](kernels, x.to(self.dtype), batch.wanted_routes).float()
        scale = self.architecture.output_scale
        return x if scale == 1 else x * scale

    def trainable_copy(self, copier: Copier) -> "Decoder":
        names = self.architecture
        embedding = copier.tensor(self.embedding, f"{names.embedding}.weight")
        matrix = embedding if self.tied else copier.tensor(self.head.weight, f"{names.head}.weight")
        positions = self.position_embedding
        if positions is not None:
            positions = copier.tensor(positions, f"{names.positions}.weight")
        projections = [copier.linear(linear) for linear in self.projections]
        layers = [layer.trainable_copy(copier) for layer in self.layers]
        final_norm = copier.norm(self.final_norm) if self.final_norm else None
        bias = self.head.bias
        if bias is not None:
            bias = copier.tensor(bias, f"{names.head}.bias")
        return replace(
            self,
            embedding=embedding,
            position_embedding=positions,
            projections=projections,
            layers=layers,
            final_norm=final_norm,
            head=replace(self.head, weight=matrix, bias=bias, integer=False),
        )
