"""The parts of a decoder. They hold no state that a call changes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastppo.model.architecture import Architecture
from fastppo.model.batch import Batch, Route
from fastppo.ops.activation import activation
from fastppo.ops.attention import attention
from fastppo.ops.multi_lora_linear import lora_linear
from fastppo.ops.norm import norm
from fastppo.reference.attention import AttentionShape, LayerCache
from fastppo.reference.multi_lora_linear import LowRank
from fastppo.weights import Weight


class Kernels(NamedTuple):
    """Each op's kernels for one pass, or None for its reference."""

    multi_lora_linear: Any
    attention: Any
    norm: Any
    activation: Any


@dataclass(frozen=True)
class Linear:
    """One product for one or more of transformers' linears that share an input."""

    weight: Weight
    bias: Tensor | None
    parts: dict[str, range]
    """Each original module's output columns."""
    integer: bool

    def updates(self, routes: list[Route]) -> list[LowRank]:
        return [
            LowRank(begin, end, columns.start, *pair)
            for adapter, begin, end in routes
            for name, columns in self.parts.items()
            if (pair := adapter.pairs.get(name))
        ]

    def __call__(
        self, kernels: Kernels, x: Tensor, routes: list[Route], residual: Tensor | None = None
    ) -> Tensor:
        updates = self.updates(routes)
        return lora_linear(
            kernels.multi_lora_linear, x, self.weight, updates, self.bias, residual, self.integer
        )


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    center: bool
    name: str | None
    """As in transformers. None for a norm that has no weights there."""

    def __call__(self, kernels: Kernels, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return norm(kernels.norm, x, self.weight, self.bias, self.eps, self.center, dtype)


@dataclass(frozen=True)
class Layer:
    architecture: Architecture
    shape: AttentionShape
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm | None
    mlp_in: Linear
    mlp_out: Linear
    qk_norms: list[Norm]
    output_norms: list[Norm]
    dtype: torch.dtype
    """Of the activations inside a branch. The residual stream is float32."""

    @property
    def device(self) -> torch.device:
        return self.attention_norm.weight.device

    @property
    def gated(self) -> bool:
        return len(self.mlp_in.parts) == 2

    def __call__(
        self,
        kernels: Kernels,
        x: Tensor,
        batch: Batch,
        rotary: tuple[Tensor, Tensor] | None,
        cache: LayerCache | None,
        is_last: bool,
    ) -> Tensor:
        arch, routes, dtype = self.architecture, batch.routes, self.dtype
        normed = x.to(dtype) if arch.post_norm else self.attention_norm(kernels, x, dtype)
        qkv = self.qkv(kernels, normed, routes)
        if self.qk_norms:
            qkv = self._norm_heads(kernels, qkv)
        attended = attention(
            kernels.attention, qkv, batch.cu_seqlens, rotary, self.shape, cache, batch.longest
        )
        if is_last and batch.wanted is not None:
            x, normed, attended = (y.index_select(0, batch.wanted) for y in (x, normed, attended))
            routes = batch.wanted_routes

        def join(branch: int, linear: Linear, y: Tensor, stream: Tensor) -> Tensor:
            if self.output_norms:
                y = linear(kernels, y, routes)
                return stream + self.output_norms[branch](kernels, y, stream.dtype)
            return linear(kernels, y, routes, stream)

        stream = join(0, self.attention_out, attended, x)
        if arch.post_norm:
            stream = self.attention_norm(kernels, stream)
            normed = stream.to(dtype)
        elif self.mlp_norm:
            normed = self.mlp_norm(kernels, x if arch.parallel else stream, dtype)
        inner = self.mlp_in(kernels, normed, routes)
        inner = activation(kernels.activation, inner, arch.activation, self.gated)
        stream = join(1, self.mlp_out, inner, stream)
        return self.mlp_norm(kernels, stream) if arch.post_norm and self.mlp_norm else stream

    def _norm_heads(self, kernels: Kernels, qkv: Tensor) -> Tensor:
        *queries_and_keys, values = qkv.tensor_split([self.shape.k_start, self.shape.v_start], 1)
        normed = [
            head_norm(kernels, x.reshape(-1, self.shape.head_dim).contiguous()).view(x.shape)
            for head_norm, x in zip(self.qk_norms, queries_and_keys, strict=True)
        ]
        return torch.cat([*normed, values], 1)
