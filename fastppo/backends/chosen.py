"""The kernels that a card has chosen, as one backend's would be called."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastppo.backends import candidates as asked
from fastppo.backends.candidates import HeadsShape, LinearShape, Question, size_class
from fastppo.backends.choices import Choices
from fastppo.backends.native import KernelSet, NativeLora, NativeWeight, Variant
from fastppo.backends.phase import decoding_rows
from fastppo.reference.attention import AttentionShape


def _forward(op: str, shape: LinearShape | HeadsShape) -> Question:
    rows = decoding_rows()
    return Question(op, asked.DECODING if rows else asked.PASS, shape, rows)


class ChosenKernels(Variant):
    """An op's chosen backend, with each product and each attention sent on by its shape."""

    def __init__(self, kernels: KernelSet, choices: Choices, head: bool = False) -> None:
        super().__init__(kernels)
        self.choices = choices
        self._head = head

    def linear(
        self,
        x: Tensor,
        weight: NativeWeight,
        transposed: bool,
        integer: bool,
        bias: Tensor | None,
        residual: Tensor | None,
        loras: Sequence[NativeLora],
        y: Tensor | None,
    ) -> None:
        result = x.dtype if y is None else y.dtype
        sizes = size_class(weight.out), size_class(weight.width)
        op, shape = (
            "multi_lora_linear",
            LinearShape(*sizes, weight.dtype, x.dtype, result, self._head),
        )
        question = Question(op, asked.BACKWARD, shape) if transposed else _forward(op, shape)
        while True:
            name, kernels = self.choices.best(question)
            try:
                return kernels.linear(x, weight, transposed, integer, bias, residual, loras, y)
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:
                # Triton compiles again for each arrangement of adapters.
                if len(self.choices.right(question)) == 1:
                    raise
                self.choices.drop(question, name, error)

    def paged_attention(self, qkv: Tensor, *args: Any) -> None:
        shape = next(x for x in args if isinstance(x, AttentionShape))
        question = _forward("paged_attention", HeadsShape(shape, qkv.dtype))
        self.choices.best(question)[1].paged_attention(qkv, *args)


def for_head(kernels: KernelSet) -> KernelSet:
    """For the output head's products, which a card tries as such."""
    if not isinstance(kernels, ChosenKernels):
        return kernels
    return ChosenKernels(kernels._kernels, kernels.choices, head=True)


def for_attention(
    kernels: KernelSet, shape: AttentionShape, dtype: torch.dtype, packed: bool
) -> KernelSet:
    """Settled before the forward, whose backward must run on the same kernels."""
    if not isinstance(kernels, ChosenKernels):
        return kernels
    phase = asked.PACKED if packed else asked.FOREST
    return kernels.choices.best(Question("attention", phase, HeadsShape(shape, dtype)))[1]
