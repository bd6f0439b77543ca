"""A decoder's part in generation: the prompts, then one more token for each live sequence."""

from typing import Any, Protocol

import torch
from torch import Tensor

from fastppo.backends import CPU, TRITON
from fastppo.model.adapter import Adapter
from fastppo.model.batch import Batch, pack, routes_for, split_by_tokens, to_device
from fastppo.model.decoder import Decoder
from fastppo.model.graphed_step import GraphedStep
from fastppo.model.kv_cache import KVCache
from fastppo.model.layers import Layer, Linear, Norm
from fastppo.ops.multi_lora_linear import describe, describe_update, is_gpu
from fastppo.reference.activation import KINDS
from fastppo.weights import PackedWeight

_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 512, 8192


class DecodeStep(Protocol):
    def __call__(self, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """Appends to the cache, and returns the final hidden states [rows, width]."""


class PlainStep:
    def __init__(self, decoder: Decoder, adapter: Adapter | None, cache: KVCache) -> None:
        self.decoder, self.adapter, self.cache = decoder, adapter, cache

    def batch(self, tokens: Tensor, positions: Tensor) -> Batch:
        routes = routes_for([self.adapter], [len(tokens)])
        cu_seqlens = torch.arange(len(tokens) + 1, device=tokens.device)
        return Batch(tokens, positions, cu_seqlens, routes, None, routes)

    def __call__(self, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        return self.decoder.hidden(self.batch(tokens, positions), self.cache.view(slots, positions))


class FusedStep(PlainStep):
    """The layers in one call to the CPU kernels; see csrc/cpu/decode.h."""

    def __init__(self, decoder: Decoder, adapter: Adapter | None, cache: KVCache) -> None:
        super().__init__(decoder, adapter, cache)
        self._kernels = decoder.kernels()
        pairs = zip(decoder.layers, cache.layers, strict=True)
        self._layers = CPU.kernels.DecodeStep([self._layer(x, *stored) for x, stored in pairs])

    def _linear(self, linear: Linear) -> Any:
        updates = linear.updates(routes_for([self.adapter], [0]))
        loras = [describe_update(update, None) for update in updates]
        return describe(linear.weight), linear.bias, linear.integer, loras

    def _layer(self, layer: Layer, keys: Tensor, values: Tensor) -> Any:
        def norms(*given: Norm | None) -> Any:
            return [(x.weight, x.bias, x.eps, x.center) for x in given if x]

        arch = layer.architecture
        return (
            *(layer.shape, keys, values),
            *map(self._linear, (layer.qkv, layer.attention_out, layer.mlp_in, layer.mlp_out)),
            norms(layer.attention_norm, layer.mlp_norm),
            norms(*layer.qk_norms),
            norms(*layer.output_norms),
            *(list(KINDS).index(arch.activation), layer.gated, arch.parallel, arch.post_norm),
        )

    def __call__(self, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        decoder, batch = self.decoder, self.batch(tokens, positions)
        x = decoder.embed(self._kernels, batch)
        rotary = decoder.rotary(positions) or (None, None)
        self._layers.run(x, batch.cu_seqlens, *rotary, slots, positions)
        return decoder.finish(self._kernels, x, batch)


def decode_step(decoder: Decoder, adapter: Adapter | None, cache: KVCache) -> DecodeStep:
    if all(map(is_gpu, decoder.kernels())) and not TRITON.interpreted and not decoder.spread:
        return GraphedStep(PlainStep(decoder, adapter, cache), cache.slots)
    on_cpu = all(x is not None and x is CPU.kernels for x in decoder.kernels())
    # The fused step holds every weight as the kernels read it, which would unpack them all.
    packed = isinstance(decoder.linears[0].weight, PackedWeight)
    return (FusedStep if on_cpu and not packed else PlainStep)(decoder, adapter, cache)


def _prefill(
    decoder: Decoder, adapter: Adapter | None, prompts: list[list[int]], cache: KVCache
) -> Tensor:
    """Equal prompts, such as a group's, are run once."""
    device, parts, firsts = decoder.device, [], dict[tuple[int, ...], int]()
    sources = [firsts.setdefault(tuple(prompt), row) for row, prompt in enumerate(prompts)]
    distinct, slots = list(firsts), torch.tensor(list(firsts.values()))
    most = _GPU_PREFILL_TOKENS if is_gpu(decoder.kernels().attention) else _PREFILL_TOKENS
    for rows in split_by_tokens([len(prompt) for prompt in distinct], most):
        tokens = torch.tensor([token for prompt in distinct[rows] for token in prompt])
        lengths = torch.tensor([len(prompt) for prompt in distinct[rows]])
        batch = pack(tokens, lengths, [adapter], [lengths.cumsum(0) - 1], device)
        view = cache.view(to_device(slots[rows], device), batch.positions)
        parts.append(decoder.hidden(batch, view))
    if len(distinct) == len(prompts):
        return torch.cat(parts)
    cache.copy_from(to_device(torch.tensor(sources), device))
    return torch.cat(parts)[to_device(torch.searchsorted(slots, torch.tensor(sources)), device)]


def begin(
    decoder: Decoder, adapter: Adapter | None, prompts: list[list[int]], steps: int
) -> tuple[Tensor, DecodeStep]:
    """(the hidden state that predicts each reply's first token, the step for the others)."""
    cache = KVCache(decoder, len(prompts), max(map(len, prompts)) + steps - 1)
    return _prefill(decoder, adapter, prompts, cache), decode_step(decoder, adapter, cache)
