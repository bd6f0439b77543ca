"""Recorded layers over a forest, for scoring and training: each is one node of autograd's graph."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastppo.model.blocks.batch import Batch
from fastppo.model.blocks.kernels import Kernels
from fastppo.model.blocks.layer import Layer
from fastppo.model.native.kept import NONE, ROOT, Kept, kept_for
from fastppo.model.native.recorder import Recorder, can_record
from fastppo.model.prefix import Past
from fastppo.ops.arguments import Gradients, wants_grad
from fastppo.ops.forest import Tokens
from fastppo.reference.attention import Forest
from fastppo.reference.precision import first_order

_LINE_FLOATS = 16


def _stream_like(x: Tensor) -> Tensor:
    """From numpy. torch asks glibc for aligned blocks, and one of those does not fit in the hole
    that the last layer's has left, so the heap would grow with every layer."""
    room = torch.from_numpy(np.empty(x.numel() + _LINE_FLOATS, np.float32))
    start = -room.data_ptr() // 4 % _LINE_FLOATS
    return room[start : start + x.numel()].view(x.shape).detach()


class _LayerCall(NamedTuple):
    recorded: Recorder
    where: tuple[Any, ...]
    """(trees, runs, kept), as csrc/cpu/layer.h takes them."""
    computed: int
    """The rows that are not kept."""
    gives_past: bool
    outputs: tuple[Tensor, Tensor] | None
    """In the last layer: (the kept rows, their outputs). No other layer needs those."""

    def forward(self, x: Tensor, past: Tensor | None, fresh: Tensor | None) -> tuple[Tensor, ...]:
        shape = self.recorded.layer.shape
        y = _stream_like(x)
        own = x.new_empty((len(x), shape.kv_heads, 2, shape.head_dim)) if self.gives_past else None
        self.recorded.program.layer_forward(x, past, *self.where, fresh, y, own)
        if self.outputs:
            y.index_copy_(0, *self.outputs)
        return (y,) if own is None else (y, own)


class _RecordedLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _LayerCall, x: Tensor, past: Tensor | None, *factors: Tensor
    ) -> tuple[Tensor, ...]:
        fresh = x.new_empty((call.computed, call.recorded.record_bytes), dtype=torch.uint8)
        outputs = call.forward(x, past, fresh)
        ctx.call = call
        ctx.save_for_backward(fresh, past, *factors)
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_y: Tensor, grad_own: Tensor | None = None) -> Gradients:
        fresh, past, *factors = ctx.saved_tensors
        _, for_x, _, *for_factors = ctx.needs_input_grad
        grad_y = grad_y.contiguous()
        grad_own = None if grad_own is None else grad_own.contiguous()
        grad_x = _stream_like(grad_y) if for_x else None
        grad_past = None if past is None else torch.empty_like(past)
        grads = [
            torch.empty_like(x) if y else None for x, y in zip(factors, for_factors, strict=True)
        ]
        ctx.call.recorded.program.layer_backward(
            grad_y, grad_own, past, *ctx.call.where, fresh, grad_x, grad_past, grads
        )
        return None, grad_x, grad_past, *grads


class ForestPass:
    """Of one batch, whose tokens follow those `before`."""

    def __init__(
        self, batch: Batch[Forest], before: Tokens, past: Past | None, gives_past: bool
    ) -> None:
        self._batch, self._past, self._gives_past = batch, past, gives_past
        self._adapters = [route.adapter for route in batch.routes]
        self._runs = [(index, x.begin, x.end) for index, x in enumerate(batch.routes)]
        self._kept: Kept | None = None
        self._slots: Tensor | None = None
        self._computed = rows = len(batch.tokens)
        first_token = len(batch.where.parents) - rows
        for adapter, begin, end in batch.routes:
            if not self._kept and (kept := kept_for(adapter)) and torch.is_grad_enabled():
                start = [ROOT, *kept.find(before.tolist(), range(-1, len(before) - 1))][-1]
                parents = batch.where.parents[first_token:][begin:end] - first_token - begin
                found = kept.find(batch.tokens[begin:end].tolist(), parents.tolist(), start)
                if hits := len(found) - found.count(NONE):
                    self._kept, self._computed = kept, rows - hits
                    self._slots = torch.tensor([NONE] * begin + found + [NONE] * (rows - end))

    def record(self, kernels: Kernels, layer: Layer, last: bool) -> Recorder | None:
        """None where the pass on tensors must serve, or saves work by leaving rows out."""
        only_scoring = not torch.is_grad_enabled()
        if (
            layer.mlp.mixture_weights
            or (last and only_scoring)
            or not can_record(kernels, layer, ())
        ):
            return None
        recorded = Recorder(layer, self._adapters)
        return recorded if recorded.has_backward or only_scoring else None

    def layer(
        self,
        index: int,
        recorded: Recorder,
        last: bool,
        angles: tuple[Tensor, Tensor] | None,
        x: Tensor,
    ) -> tuple[Tensor, Past]:
        """(the rows' outputs, from the last layer the wanted ones; any keys and values)."""
        records = outputs = None
        if self._kept and self._slots is not None:
            records = self._kept.records[index]
            if last:
                rows = (self._slots >= 0).nonzero()[:, 0]
                outputs = rows, self._kept.streams[self._slots[rows]]
        forest = self._batch.where
        trees = forest.parents, forest.positions, *(angles or (None, None))
        where = trees, self._runs, (records, self._slots)
        call = _LayerCall(recorded, where, self._computed, self._gives_past, outputs)
        past = self._past[index] if self._past else None
        if wants_grad(x, past, *recorded.factors):
            y, *own = _RecordedLayer.apply(call, x, past, *recorded.factors)
        else:
            y, *own = call.forward(x, past, None)
        wanted = self._batch.wanted
        return y.index_select(0, wanted) if last and wanted is not None else y, own
