"""The operations that a layer is written in, and the pass that runs them on tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from fastppo.model.blocks.batch import Route
from fastppo.model.blocks.experts import Experts, Router
from fastppo.model.blocks.kernels import Kernels
from fastppo.model.blocks.linear import Linear
from fastppo.model.blocks.norm import Norm
from fastppo.ops.activation import activation
from fastppo.ops.grouped_linear import grouped_linear
from fastppo.ops.multi_lora_linear import is_gpu
from fastppo.ops.router import choose_experts, mix_experts
from fastppo.reference.attention import AttentionShape, HeadNorms
from fastppo.reference.grouped_linear import ExpertGroups, group

X = TypeVar("X")
"""A matrix with a row for each token: a tensor, or its place in a native step."""


class Choice(Protocol[X]):
    """The experts that the tokens have chosen. Results have a row for each token's each expert."""

    def linear(self, experts: Experts, x: X) -> X: ...

    def mix(self, outputs: X, residual: X | None) -> X:
        """Back to a row for each token."""


class Pass(Protocol[X]):
    """The residual stream is float32. What enters a linear is narrow: half precision on a GPU."""

    def narrow(self, x: X) -> X: ...

    def norm(self, norm: Norm, x: X, narrow: bool) -> X: ...

    def linear(self, linear: Linear, x: X, residual: X | None = None) -> X: ...

    def norm_heads(self, norms: Sequence[Norm], shape: AttentionShape, qkv: X) -> X:
        """Queries through the first norm and keys through the second, in runs of its width."""

    def attend(self, shape: AttentionShape, qkv: X) -> X: ...

    def activate(self, kind: str, gated: bool, x: X) -> X: ...

    def choose(self, router: Router, x: X) -> Choice[X]: ...

    def add(self, stream: X, x: X, scale: float) -> X: ...


def _with_the_rotation(norms: Sequence[Norm], shape: AttentionShape) -> HeadNorms | None:
    """If a GPU can apply them there."""
    query, key = norms
    plain = not any(x.center or x.bias is not None or x.weight.requires_grad for x in norms)
    by_head = len(query.weight) == len(key.weight) == shape.head_dim
    return HeadNorms(query.weight, key.weight, query.eps) if plain and by_head else None


@dataclass
class TensorPass(Pass[Tensor]):
    """Of one layer."""

    kernels: Kernels
    dtype: torch.dtype
    routes: list[Route]
    attention: Callable[[AttentionShape, Tensor, HeadNorms | None], Tensor]
    _head_norms: HeadNorms | None = None
    """Those that are left to `attend`."""
    _streams: dict[Tensor, Tensor] = field(default_factory=dict)
    """For a stream that a norm has read: the same values, behind that norm in backward."""

    def narrow(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def norm(self, norm: Norm, x: Tensor, narrow: bool) -> Tensor:
        if not narrow:
            return norm(self.kernels, x, torch.float32)
        y, self._streams[x] = norm.of_stream(self.kernels, self._streams.get(x, x), self.dtype)
        return y

    def linear(self, linear: Linear, x: Tensor, residual: Tensor | None = None) -> Tensor:
        stream = None if residual is None else self._streams.get(residual, residual)
        return linear(self.kernels, x, self.routes, stream)

    def norm_heads(self, norms: Sequence[Norm], shape: AttentionShape, qkv: Tensor) -> Tensor:
        if is_gpu(self.kernels.attention) and (fused := _with_the_rotation(norms, shape)):
            self._head_norms = fused
            return qkv
        *queries_and_keys, values = qkv.tensor_split([shape.k_start, shape.v_start], 1)
        normed = [
            norm(self.kernels, x.reshape(-1, len(norm.weight)).contiguous()).view(x.shape)
            for norm, x in zip(norms, queries_and_keys, strict=True)
        ]
        return torch.cat([*normed, values], 1)

    def attend(self, shape: AttentionShape, qkv: Tensor) -> Tensor:
        return self.attention(shape, qkv, self._head_norms)

    def activate(self, kind: str, gated: bool, x: Tensor) -> Tensor:
        return activation(self.kernels.activation, x, kind, gated)

    def choose(self, router: Router, x: Tensor) -> "TensorChoice":
        # A linear's result takes its residual's dtype, and half precision would make ties.
        shape = len(x), router.weight.shape[0]
        zeros = None if x.dtype == torch.float32 else x.new_zeros(shape, dtype=torch.float32)
        logits = self.linear(router.linear, x, zeros)
        chosen, shares = choose_experts(self.kernels.router, logits, router.top_k, router.normalise)
        return TensorChoice(self.kernels, self.routes, chosen, shares, group(chosen, shape[1]))

    def add(self, stream: Tensor, x: Tensor, scale: float) -> Tensor:
        return self._streams.get(stream, stream) + (x if scale == 1 else x.float() * scale)


@dataclass(frozen=True)
class TensorChoice(Choice[Tensor]):
    kernels: Kernels
    routes: list[Route]
    chosen: Tensor
    shares: Tensor
    groups: ExpertGroups

    def linear(self, experts: Experts, x: Tensor) -> Tensor:
        """LoRA is two more grouped products, on each adapter's own rows."""
        kernels = self.kernels.grouped_linear
        tokens, top_k = self.chosen.shape
        y = grouped_linear(kernels, x, experts.weight, self.groups, experts.integer)
        rows = 1 if len(x) == tokens else top_k
        for adapter, begin, end in self.routes:
            if pair := adapter.pairs.get(experts.name):
                groups = self.groups
                if end - begin < tokens:
                    groups = group(self.chosen[begin:end], len(pair.down))
                low = grouped_linear(kernels, x[begin * rows : end * rows], pair.down, groups)
                change = grouped_linear(kernels, low, pair.up.mT, groups)
                y[begin * top_k : end * top_k] += change * pair.scale
        return y

    def mix(self, outputs: Tensor, residual: Tensor | None) -> Tensor:
        return mix_experts(self.kernels.router, outputs, self.shares, residual)
