"""The GPU kernels' functions again, made of torch's own calls: cuBLAS and its attention.

They need no compiler. In half precision they round the dequantised weights and the adapters'
factors to it, as a model under autocast does.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from fastppo.backends import vendor_attention
from fastppo.backends.native import NativeLora, NativeWeight
from fastppo.reference.precision import cast_gradient
from fastppo.weights import untile

OPS = frozenset({"multi_lora_linear", "attention", "paged_attention"})
"""For every other op, the reference is such a path already."""


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In float32, whatever the operands' dtype."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


def _for_factors(x: Tensor) -> Tensor:
    """A new adapter's products are far too small for float16."""
    return x.float() if x.dtype == torch.float16 else x


def _matrix(weight: NativeWeight, dtype: torch.dtype) -> Tensor:
    data, scales, out, width = weight
    data = untile(data, (out, width)) if data.dim() == 4 else data
    if scales is None:
        return data.to(dtype)
    return torch.mul(data, scales[:, None], out=data.new_empty(data.shape, dtype=dtype))


def _shrink(x: Tensor, u: NativeLora) -> Tensor:
    part = _for_factors(x[u.begin : u.end].narrow(1, u.shrink_start, u.shrink_columns))
    return torch.mul(_product(part, u.shrink.to(part.dtype).T), u.scale, out=u.low)


def linear(
    x: Tensor,
    weight: NativeWeight,
    transposed: bool,
    integer: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    loras: Sequence[NativeLora],
    y: Tensor | None,
) -> None:
    assert not integer, "int8 activations are for the CPU"
    lows = [_shrink(x, u) for u in loras]
    if y is None:
        return
    matrix = _matrix(weight, x.dtype)
    matrix = matrix if transposed else matrix.T
    in_place = y.dtype == x.dtype != torch.float16 and residual is None
    total = torch.mm(x, matrix, out=y) if in_place else _product(x, matrix)
    for u, low in zip(loras, lows, strict=True):
        part = total[u.begin : u.end].narrow(1, u.expand_start, u.expand_columns)
        part.addmm_(low.to(total.dtype), u.expand.to(total.dtype))
    for extra in (bias, residual):
        if extra is not None:
            total += extra
    if not in_place:
        y.copy_(cast_gradient(total, y.dtype) if transposed else total)


def lora_gradients(products: Sequence[tuple[Tensor, Tensor, Tensor]], add: bool) -> None:
    for low, x, grad in products:
        x = _for_factors(x)
        (grad.add_ if add else grad.copy_)(_product(low.to(x.dtype).T, x))


class VendorBackend:
    name = "torch"
    device_type = "cuda"
    reason = "torch's own products and attention, on dequantised weights"
    kernels = SimpleNamespace(
        linear=linear,
        lora_gradients=lora_gradients,
        rotate=vendor_attention.rotate,
        rotate_backward=vendor_attention.rotate_backward,
        attention=vendor_attention.attention,
        attention_backward=vendor_attention.attention_backward,
        paged_attention=vendor_attention.paged_attention,
    )

    def obstacle(self, op: str, device: torch.device) -> str | None:
        return None if op in OPS else "the reference is this op in torch's own calls"


VENDOR = VendorBackend()
