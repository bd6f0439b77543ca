"""One decoder that serves every supported family."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastppo.model.adapter import Adapter
from fastppo.model.batch import Batch, pack
from fastppo.model.layers import Kernels, Layer, Linear, Norm
from fastppo.model.network import Network, Packed
from fastppo.reference.attention import LayerCache


@dataclass(frozen=True)
class Decoder(Network):
    position_embedding: Tensor | None
    frequencies: Tensor | None
    projections: list[Linear]
    layers: list[Layer]
    final_norm: Norm | None
    tied: bool
    """Whether the head's matrix is the embedding."""

    @property
    def linears(self) -> list[Linear]:
        inner = [(x.qkv, x.attention_out, x.mlp_in, x.mlp_out) for x in self.layers]
        return [linear for group in (*inner, self.projections) for linear in group]

    @property
    def spread(self) -> bool:
        """Whether it lies on several devices."""
        return any(layer.device != self.device for layer in self.layers)

    def run(
        self,
        packed: Packed,
        adapters: Sequence[Adapter | None],
        wanted: Sequence[Tensor],
        recompute: bool = False,
    ) -> Tensor:
        batch = pack(packed.tokens, packed.lengths, adapters, wanted, self.device)
        return self.hidden(batch, recompute=recompute)

    def hidden(
        self, batch: Batch, cache: list[LayerCache] | None = None, recompute: bool = False
    ) -> Tensor:
        """Final hidden states of the batch's wanted rows, in float32."""
        kernels = self.kernels()
        x, rotary = self.embed(kernels, batch), self.rotary(batch.positions)
        for index, layer in enumerate(self.layers):
            if (device := layer.device) != x.device:
                x, batch = x.to(device), batch.to(device)
                rotary = rotary and (rotary[0].to(device), rotary[1].to(device))
            is_last = index == len(self.layers) - 1
            inputs: Any = kernels, x, batch, rotary, cache[index] if cache else None, is_last
            if recompute:
                x = checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(*inputs)
        return self.finish(kernels, x.to(self.device), batch)

    def embed(self, kernels: Kernels, batch: Batch) -> Tensor:
        arch = self.architecture
        x = self.embedding.index_select(0, batch.tokens).float()
        if arch.embedding_scale != 1:
            x = x * arch.embedding_scale
        if self.projections:
            x = self.projections[0](kernels, x.to(self.dtype), batch.routes).float()
        if self.position_embedding is not None:
            x = x + self.position_embedding.index_select(0, batch.positions + arch.position_offset)
        return x

    def finish(self, kernels: Kernels, x: Tensor, batch: Batch) -> Tensor:
        if self.final_norm:
            x = self.final_norm(kernels, x)
        if self.projections:
            x = self.projections[1](kernels, x.to(self.dtype), batch.wanted_routes).float()
        return x

    def rotary(self, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.frequencies is None:
            return None
        # Through float64, because torch's float32 cosine may round by an element's place.
        angles = (positions[:, None] * self.frequencies).double()
        scale = self.architecture.rotary_scale
        return (angles.cos() * scale).float(), (angles.sin() * scale).float()
