from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastppo.backends import CPU, KernelSet, kernels_for
from fastppo.backends.native import NativeLora, NativeWeight
from fastppo.errors import BackendError, InputError, warn_once
from fastppo.ops import arguments as args
from fastppo.ops.arguments import Gradients
from fastppo.ops.lora_gradients import TOGETHER, GradientQueue, present_queue
from fastppo.reference import multi_lora_linear as reference
from fastppo.reference.multi_lora_linear import LowRank
from fastppo.reference.precision import cast_gradient, first_order, widen
from fastppo.weights import FrozenWeight, PackedWeight, Weight

Activations = Literal["int8", "float"]


def check_weight(x: Tensor, weight: Weight, bias: Tensor | None, name: str) -> None:
    args.check_logits(x, name)
    args.check_floats(bias=bias, weight=None if isinstance(weight, FrozenWeight) else weight)
    if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
        raise InputError(
            f"weight has shape {list(weight.shape)}, but {name} {list(x.shape)} "
            f"needs [out, {x.shape[-1]}]"
        )
    args.check_shapes(tuple(weight.shape[:1]), bias=bias)


def describe(weight: Weight) -> NativeWeight:
    out, width = weight.shape
    if isinstance(weight, Tensor):
        return NativeWeight(weight, None, out, width)
    if isinstance(weight, PackedWeight):
        return NativeWeight(weight.values, None, out, width)
    return NativeWeight(weight.data, weight.scales, out, width)


def is_gpu(kernels: KernelSet) -> bool:
    """Whether these kernels multiply in half precision, and must never wait for a value."""
    return kernels is not None and kernels is not CPU.kernels


def rows_of(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A matrix whose rows are contiguous."""
    x = x if x.dtype == dtype else cast_gradient(x, dtype)
    return x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)


def keep_narrowed(grad: Tensor, narrowed: Tensor | None) -> None:
    """A kernel has written a gradient in half precision too, which spares a linear the cast."""
    if narrowed is not None:
        vars(grad)["_narrowed"] = narrowed, grad._version


def _narrowed(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Autograd may have added to the gradient since, in place."""
    narrowed, version = vars(grad).pop("_narrowed", (grad, None))
    return narrowed if (narrowed.dtype, version) == (dtype, grad._version) else grad


def describe_update(update: LowRank, low: Tensor | None, backward: bool = False) -> NativeLora:
    begin, end, start, down, up, scale = update
    rank, width = down.shape
    columns = up.shape[1]
    if backward:
        return NativeLora(
            begin, end, rank, scale,
            shrink=up, shrink_start=start, shrink_columns=columns,
            expand=down, expand_start=0, expand_columns=width,
            low=low,
        )  # fmt: skip
    return NativeLora(
        begin, end, rank, scale,
        shrink=down, shrink_start=0, shrink_columns=width,
        expand=up, expand_start=start, expand_columns=columns,
        low=low,
    )  # fmt: skip


def _new_low(update: LowRank) -> Tensor:
    return args.empty(update.down, update.end - update.begin, len(update.down))


class _LinearCall(NamedTuple):
    """The arguments that autograd does not look into."""

    kernels: KernelSet
    weight: Weight
    updates: Sequence[LowRank]
    integer: bool
    dtype: torch.dtype


class _LinearNeeds(NamedTuple):
    """Which inputs of `_LoraLinear` want a gradient."""

    x: bool
    bias: bool
    residual: bool
    matrix: bool
    downs: Sequence[bool]
    ups: Sequence[bool]

    @classmethod
    def of(cls, ctx: Any) -> "_LinearNeeds":
        _, x, bias, residual, matrix, *factors = ctx.needs_input_grad
        return cls(x, bias, residual, matrix, downs=factors[::2], ups=factors[1::2])


_FactorProduct = tuple[Tensor, Tensor, Tensor]
"""(low, x, a factor), whose gradient is low.T @ x."""


def _factor_gradients(
    kernels: KernelSet, queue: GradientQueue | None, products: Sequence[_FactorProduct | None]
) -> list[Tensor | None]:
    """None for those that the queue takes."""
    grads: list[Tensor | None] = [None] * len(products)
    now = []
    for index, product in enumerate(products):
        if product is None:
            continue
        low, x, factor = product
        if queue and queue.open and factor.is_leaf:
            queue.add(kernels, low, x, factor)
        else:
            grads[index] = args.empty(low, *factor.shape)
            now.append((low, x, grads[index]))
    if is_gpu(kernels):
        for first in range(0, len(now), TOGETHER):
            kernels.lora_gradients(now[first : first + TOGETHER], add=False)
    else:
        for operands in now:
            kernels.lora_gradient(*operands)
    return grads


class _LoraLinear(torch.autograd.Function):
    """A trained weight comes again as `matrix`, and the updates' `factors` too, for autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        call: _LinearCall,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        matrix: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        kernels, weight, updates, integer, dtype = call
        needs = _LinearNeeds.of(ctx)
        lows = [_new_low(u) if needs.ups[i] else None for i, u in enumerate(updates)]
        loras = [describe_update(u, low) for u, low in zip(updates, lows, strict=True)]
        y = x.new_empty((len(x), weight.shape[0]), dtype=dtype)
        kernels.linear(x, describe(weight), False, integer, bias, residual, loras, y)
        keep_x = needs.matrix or any(needs.downs)
        ctx.save_for_backward(x if keep_x else None, matrix, *lows, *factors)
        ctx.call = call
        ctx.needs = needs
        ctx.dtype = x.dtype
        ctx.queue = present_queue() if is_gpu(kernels) else None
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, weight, updates, integer, _ = ctx.call
        needs: _LinearNeeds = ctx.needs
        grad_y = rows_of(_narrowed(grad, ctx.dtype), ctx.dtype)
        x, matrix, *lows = ctx.saved_tensors[: 2 + len(updates)]
        back_lows = [_new_low(update) for update in updates]
        loras = [
            describe_update(update, low, backward=True)
            for update, low in zip(updates, back_lows, strict=True)
        ]
        grad_x = grad_y.new_empty((len(grad_y), weight.shape[1])) if needs.x else None
        kernels.linear(grad_y, describe(weight), True, integer, None, None, loras, grad_x)

        products: list[_FactorProduct | None] = []
        for i, update in enumerate(updates):
            rows = slice(update.begin, update.end)
            upstream = grad_y[rows, update.start : update.start + update.up.shape[1]]
            products.append((back_lows[i], x[rows], update.down) if needs.downs[i] else None)
            products.append((lows[i], upstream, update.up) if needs.ups[i] else None)
        for_factors = _factor_gradients(kernels, ctx.queue, products)
        for_bias = grad_y.sum(0, dtype=torch.float32) if needs.bias else None
        for_residual = grad if needs.residual else None
        for_matrix = cast_gradient(grad_y.T @ x, matrix.dtype) if needs.matrix else None
        return None, grad_x, for_bias, for_residual, for_matrix, *for_factors


def lora_linear(
    kernels: KernelSet,
    x: Tensor,
    weight: Weight,
    updates: Sequence[LowRank],
    bias: Tensor | None,
    residual: Tensor | None,
    integer: bool,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The unchecked core, on rows that are grouped by adapter: x [tokens, in] -> [tokens, out].

    With kernels, every tensor but the weight must be float32 and contiguous (x, in its rows).
    On a GPU x and the residual may also be half precision. y has `dtype`, or else the residual's,
    or else x's.
    """
    if kernels is None:
        return reference.lora_linear(x, weight, updates, bias, residual, integer)
    dtype = dtype or (x if residual is None else residual).dtype
    if torch.is_grad_enabled():
        factors = [factor for update in updates for factor in (update.down, update.up)]
        matrix = weight if isinstance(weight, Tensor) else None
        call = _LinearCall(kernels, weight, updates, integer, dtype)
        return _LoraLinear.apply(call, x, bias, residual, matrix, *factors)
    y = x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)
    loras = [describe_update(update, None) for update in updates]
    kernels.linear(x, describe(weight), False, integer, bias, residual, loras, y)
    return y


def uses_integers(kernels: KernelSet, weight: Weight, activations: Activations | None) -> bool:
    """Whether the base product rounds its activations. By default it does on the CPU kernels."""
    if activations not in (None, "int8", "float"):
        raise InputError(f"activations is {activations!r}, but must be 'int8', 'float' or None")
    quantised = isinstance(weight, FrozenWeight) and weight.levels > 0
    if activations == "int8" and not quantised:
        raise InputError("activations='int8' needs an int8 weight; call fastppo.quantize first")
    if activations is None:
        return quantised and kernels is not None and kernels is CPU.kernels
    return activations == "int8"


def _check_adapters(adapters: Sequence[tuple[Tensor, Tensor, float]], weight: Weight) -> None:
    out, width = weight.shape
    for index, (a, b, _) in enumerate(adapters):
        args.check_floats(A=a, B=b)
        if a.dim() != 2 or a.shape[1] != width or b.shape != (out, a.shape[0]):
            raise InputError(
                f"adapter {index} has A {list(a.shape)} and B {list(b.shape)}, "
                f"but the weight needs [rank, {width}] and [{out}, rank]"
            )


def _group_rows(routing: Tensor, adapters: int) -> tuple[Tensor | None, list[int]]:
    """An order that puts each adapter's rows together (None if they are), and the runs' bounds."""
    # In numpy, whose calls cost a tenth of torch's. On a GPU this is the one wait for the device.
    indices = routing.cpu().numpy()
    order = None if (indices[:-1] <= indices[1:]).all() else indices.argsort(kind="stable")
    ranked = indices if order is None else indices[order]
    below, *bounds = ranked.searchsorted(range(-1, adapters + 1)).tolist()
    if below or bounds[-1] < len(ranked):
        raise InputError(
            f"routing holds {ranked[0 if below else -1]}, but there are "
            f"{adapters} adapters; use their indices, or -1 for none"
        )
    return None if order is None else torch.from_numpy(order), bounds


@args.eager_only
def multi_lora_linear(
    x: Tensor,
    weight: Weight,
    adapters: Sequence[tuple[Tensor, Tensor, float]],
    routing: Tensor,
    *,
    bias: Tensor | None = None,
    activations: Activations | None = None,
    backend: str | None = None,
) -> Tensor:
    """x @ W.T + bias + scale * (x @ A.T) @ B.T, with each row's own adapter.

    x is [..., in]; `weight` is an `Int8Weight` or a float matrix [out, in]; `adapters` holds
    (A [rank, in], B [out, rank], scale), of any ranks; `routing` [...] is each row's adapter
    index, or -1 for none. The result has x's dtype. On the CPU an int8 weight is multiplied
    with int8 activations, forward and backward, unless `activations` is "float". On a GPU the
    host waits once, to read `routing`; leave that on the CPU and it does not wait at all.
    """
    check_weight(x, weight, bias, "x")
    _check_adapters(adapters, weight)
    args.check_shapes(x.shape[:-1], routing=routing)
    factors = [factor for a, b, _ in adapters for factor in (a, b)]
    kernels = kernels_for("multi_lora_linear", backend, x, weight, bias, *factors)
    integer = uses_integers(kernels, weight, activations)
    if integer and is_gpu(kernels):
        why = "int8 activations have no GPU kernels; pass activations='float'"
        if backend is not None:
            raise BackendError(f"the {backend} backend cannot run multi_lora_linear: {why}")
        warn_once(f"using the slower PyTorch reference path: {why}")
        kernels = None
    order, bounds = _group_rows(args.as_indices(routing, "routing").view(-1), len(adapters))
    order = None if order is None else order.to(x.device, non_blocking=True)

    rows = (x if is_gpu(kernels) else widen(x)).reshape(routing.numel(), x.shape[-1])
    rows = rows if order is None else rows.index_select(0, order)
    updates = [
        LowRank(begin, end, 0, widen(a).contiguous(), widen(b).T.contiguous(), float(scale))
        for (a, b, scale), begin, end in zip(adapters, bounds, bounds[1:], strict=False)
        if end > begin or args.wants_grad(a, b)
    ]
    bias = None if bias is None else widen(bias).contiguous()
    rows = rows if kernels is None else rows_of(rows, rows.dtype)
    y = lora_linear(kernels, rows, weight, updates, bias, None, integer)
    y = y if order is None else y.index_select(0, order.argsort())
    return y.to(x.dtype).view(*x.shape[:-1], weight.shape[0])
