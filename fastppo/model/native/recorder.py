"""A `Layer` as one call to the CPU kernels, recorded from what it does.

The recording runs the same kernels in the same order, so its outputs have the bits of the pass on
tensors, without that pass's Python.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastppo.backends import CPU
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.blocks.batch import routes_for
from fastppo.model.blocks.experts import Experts, Router
from fastppo.model.blocks.kernels import Kernels
from fastppo.model.blocks.layer import Layer
from fastppo.model.blocks.linear import Linear
from fastppo.model.blocks.norm import Norm
from fastppo.model.blocks.passes import Choice, Pass
from fastppo.ops.grouped_linear import describe_stack
from fastppo.ops.multi_lora_linear import describe, describe_update
from fastppo.reference.activation import KINDS
from fastppo.reference.attention import AttentionShape
from fastppo.weights import PackedWeight, Stack

_INPUT = 0


def can_record(kernels: Kernels, layer: Layer, adapters: Sequence[Adapter | None]) -> bool:
    on_cpu = all(x is not None and x is CPU.kernels for x in kernels)
    # A recording holds each weight as the kernels read it, which would unpack them all.
    packed = any(isinstance(linear.weight, PackedWeight) for linear in layer.linears)
    stacks = [x.name for x in layer.mlp.mixture_weights if isinstance(x, Experts)]
    on_experts = any(name in x.pairs for x in adapters if x for name in stacks)
    return on_cpu and not packed and not (on_experts and len(adapters) > 1)


class Recorder(Pass[int]):
    """A matrix is its number in csrc/cpu/layer.h.

    The program holds addresses, so this object, which holds their owners, must outlive its use.
    LoRA on experts is recorded for the first adapter, and applies to every row.
    """

    def __init__(self, layer: Layer, adapters: Sequence[Adapter | None]) -> None:
        self.layer = layer
        self.program = CPU.kernels.Layer(
            layer.qkv.weight.shape[1], len(adapters), layer.qkv.integer
        )
        self.factors: list[Tensor] = []
        """LoRA's, in the order in which backward gives their gradients."""
        self.has_backward = not layer.mlp.mixture_weights
        """It has none through experts, and none for the layer's own weights."""
        self._adapters = adapters
        self._routes = [routes_for([adapter], [0]) for adapter in adapters]
        layer.finish(self, _INPUT, *layer.attend(self, _INPUT))

    @property
    def record_bytes(self) -> int:
        """What backward needs of one token."""
        return self.program.record_bytes()

    def narrow(self, x: int) -> int:
        return x

    def norm(self, norm: Norm, x: int, narrow: bool) -> int:
        return self._norms([norm], [len(norm.weight)], x)

    def norm_heads(self, norms: Sequence[Norm], shape: AttentionShape, qkv: int) -> int:
        return self._norms(norms, [shape.k_start, shape.v_start], qkv)

    def _norms(self, norms: Sequence[Norm], ends: list[int], x: int) -> int:
        for norm in norms:
            self._take_as_frozen(norm.weight, norm.bias)
        described = [(n.weight, n.bias, n.eps, n.center, len(n.weight)) for n in norms]
        return self.program.then_norm(x, described, ends)

    def linear(self, linear: Linear, x: int, residual: int | None = None) -> int:
        self._take_as_frozen(linear.weight, linear.bias)
        updates = [linear.updates(own) for own in self._routes]
        self.factors += [factor for own in updates for u in own for factor in (u.down, u.up)]
        loras = [[describe_update(u, None) for u in own] for own in updates]
        weight = describe(linear.weight)
        return self.program.then_linear(x, weight, linear.integer, linear.bias, residual, loras)

    def _take_as_frozen(self, *weights: object) -> None:
        self.has_backward &= not any(isinstance(x, Tensor) and x.requires_grad for x in weights)

    def attend(self, shape: AttentionShape, qkv: int) -> int:
        return self.program.then_attention(qkv, shape)

    def activate(self, kind: str, gated: bool, x: int) -> int:
        return self.program.then_activation(x, list(KINDS).index(kind), gated)

    def choose(self, router: Router, x: int) -> Choice[int]:
        logits = self.linear(router.linear, x)
        self.program.then_choose_experts(logits, router.top_k, router.normalise)
        return _RecordedChoice(self.program, next(iter(self._adapters), None))

    def add(self, stream: int, x: int, scale: float) -> int:
        return self.program.then_add(stream, x, scale)


@dataclass(frozen=True)
class _RecordedChoice(Choice[int]):
    """The program keeps the choice itself."""

    program: Any
    adapter: Adapter | None

    def linear(self, experts: Experts, x: int) -> int:
        y = self._product(x, experts.weight, experts.integer)
        if pair := self.adapter and self.adapter.pairs.get(experts.name):
            change = self._product(self._product(x, pair.down), pair.up.mT)
            return self.program.then_add(y, change, pair.scale)
        return y

    def mix(self, outputs: int, residual: int | None) -> int:
        return self.program.then_mix_experts(outputs, residual)

    def _product(self, x: int, stack: Stack, integer: bool = False) -> int:
        return self.program.then_grouped_linear(x, describe_stack(stack), integer)
