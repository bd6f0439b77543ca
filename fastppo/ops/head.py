"""The output head's two products, for the ops that never store all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastppo.backends import KernelSet
from fastppo.backends.chosen import for_head
from fastppo.errors import InputError
from fastppo.memory import card_memory
from fastppo.ops import arguments as args
from fastppo.ops.multi_lora_linear import check_weight, describe, describe_update, is_gpu, rows_of
from fastppo.reference.head import chunks
from fastppo.reference.multi_lora_linear import LowRank
from fastppo.reference.precision import cast_gradient
from fastppo.weights import HalfWeight, Int16Weight, Weight

GPU_CHUNK_SHARE = 1 / 32
"""Of a card: the most float32 logits that exist at once, unless `GPU_CHUNK_ROWS` take more."""
GPU_CHUNK_ROWS = 1024
"""Chunks are multiples of this: fewer rows leave part of a card idle in the second product."""


def check_head(hidden: Tensor, weight: Weight, bias: Tensor | None) -> None:
    check_weight(hidden, weight, bias, "hidden")
    if weight.shape[0] == 0:
        raise InputError("weight has no rows, but needs one for each token of the vocabulary")


def on_live_rows(
    op: Callable[..., tuple[Tensor | None, ...]],
    kernels: KernelSet,
    mask: Tensor | None,
    *per_row: Tensor,
) -> list[Tensor | None]:
    """Runs `op` on the unmasked rows alone, and spreads its outputs back with zeros between."""
    if mask is None:
        return list(op(*per_row))
    if is_gpu(kernels):
        # Counting the live rows would make the host wait, so the others run as zeros.
        zeroed = [x.where(mask if x.dim() == 1 else mask[:, None], 0) for x in per_row]
        return [y if y is None else y.where(mask, 0) for y in op(*zeroed)]
    live = mask.nonzero()[:, 0]
    selected = [x.index_select(0, live) for x in per_row]
    outputs = op(*selected)
    return [y if y is None else y.new_zeros(len(mask)).index_copy(0, live, y) for y in outputs]


def gpu_chunk_rows(vocab: int, device: torch.device) -> int:
    rows = int(GPU_CHUNK_SHARE * card_memory(device)) // (4 * vocab)
    return max(1, rows // GPU_CHUNK_ROWS) * GPU_CHUNK_ROWS


def _gpu_chunks(tokens: int, weight: Weight) -> list[slice]:
    step = gpu_chunk_rows(weight.shape[0], weight.device)
    return [slice(start, min(start + step, tokens)) for start in range(0, max(tokens, 1), step)]


class ChunkedHead:
    """Projects chunks of hidden states to logits, and their gradients back."""

    def __init__(
        self, kernels: KernelSet, weight: Weight, bias: Tensor | None, tokens: int
    ) -> None:
        self.kernels = for_head(kernels)
        self.weight = weight
        self.bias = None if bias is None else bias.detach().float().contiguous()
        self._gpu = is_gpu(kernels)
        self.chunks = _gpu_chunks(tokens, weight) if self._gpu else chunks(tokens, weight.shape[0])
        self._described = describe(weight)
        self._integer = isinstance(weight, Int16Weight) and not self._gpu
        self._buffers: dict[int, Tensor] = {}

    def _input_dtype(self, hidden: Tensor) -> torch.dtype:
        if not self._gpu:
            return torch.float32
        return self.weight.data.dtype if isinstance(self.weight, HalfWeight) else hidden.dtype

    def logits(self, hidden: Tensor, buffer: int = 0) -> Tensor:
        """[rows, vocab], valid until the next call with the same `buffer`."""
        if buffer not in self._buffers:
            longest = max(rows.stop - rows.start for rows in self.chunks)
            self._buffers[buffer] = args.empty(hidden, longest, self.weight.shape[0])
        out = self._buffers[buffer][: len(hidden)]
        x = rows_of(hidden, self._input_dtype(hidden))
        self.kernels.linear(x, self._described, False, self._integer, self.bias, None, [], out)
        return out

    def gradient_dtype(self, hidden: Tensor, unit_upstream: bool = False) -> torch.dtype:
        """Of the logits' gradient. Times a small upstream, it would underflow float16."""
        dtype = self._input_dtype(hidden)
        return dtype if unit_upstream or dtype == torch.bfloat16 else torch.float32

    def back(self, grad_logits: Tensor, out: Tensor) -> None:
        weight = self.weight
        linear = self.kernels.linear
        if not isinstance(weight, Int16Weight) or weight.for_gradients is None:
            linear(grad_logits, self._described, True, self._integer, None, None, [], out)
            return
        # The mean row comes back as an update of rank one, which is not rounded.
        ones = weight.mean_row.new_ones(1, weight.shape[0])
        mean = LowRank(
            begin=0, end=len(out), start=0, down=ones, up=weight.mean_row[None], scale=1.0
        )
        shared = describe_update(mean, None)
        rest = describe(weight.for_gradients)
        linear(grad_logits, rest, False, self._integer, None, None, [shared], out)


class _GradientSum:
    """A tensor's gradient, added up in float32."""

    def __init__(self, tensor: Weight | None) -> None:
        assert isinstance(tensor, Tensor)  # nothing else can ask for a gradient
        self.total = torch.zeros(tensor.shape, dtype=torch.float32, device=tensor.device)
        self._dtype = tensor.dtype

    def result(self) -> Tensor:
        return cast_gradient(self.total, self._dtype)


class HeadGradients:
    """Sums the gradients of a head that is being trained, chunk by chunk."""

    def __init__(
        self,
        kernels: KernelSet,
        weight: Weight,
        bias: Tensor | None,
        for_weight: bool,
        for_bias: bool,
    ) -> None:
        self._kernels = kernels
        self._weight = _GradientSum(weight) if for_weight else None
        self._bias = _GradientSum(bias) if for_bias else None

    def add(self, grad_logits: Tensor, hidden: Tensor) -> None:
        if self._weight is not None:
            total = self._weight.total
            if is_gpu(self._kernels):
                states = describe(hidden)
                self._kernels.linear(grad_logits.T, states, True, False, None, total, [], total)
            else:
                total.addmm_(grad_logits.T, hidden.float())
        if self._bias is not None:
            self._bias.total += grad_logits.sum(0, dtype=torch.float32)

    def result(self) -> tuple[Tensor | None, Tensor | None]:
        """(the weight's gradient, the bias's)."""
        for_weight = None if self._weight is None else self._weight.result()
        for_bias = None if self._bias is None else self._bias.result()
        return for_weight, for_bias


def save_head(ctx: Any, weight: Weight, *tensors: Tensor | None) -> None:
    """A tensor goes through autograd's own saving, which notices a later change in place."""
    is_tensor = isinstance(weight, Tensor)
    ctx.frozen = None if is_tensor else weight
    ctx.save_for_backward(weight if is_tensor else None, *tensors)


def saved_head(ctx: Any) -> tuple[Any, ...]:
    weight, *tensors = ctx.saved_tensors
    return ctx.frozen if weight is None else weight, *tensors


def overwriting(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for the gradient of logits that are no longer needed."""
    return logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)


def part(x: Tensor | None, rows: slice) -> Tensor | None:
    return None if x is None else x[rows].contiguous()
