"""The questions that a card answers, and the kernels that it may answer each with."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from fastppo.backends import flash
from fastppo.backends.cuda import CUDA, DECODE_ROWS, SPLITS_TO_TRY, takes_heads
from fastppo.backends.native import Backend, KernelSet, Variant
from fastppo.backends.triton import TRITON
from fastppo.backends.vendor import OPS as SHAPED
from fastppo.backends.vendor import VENDOR
from fastppo.reference.attention import AttentionShape

__all__ = ["SHAPED", "HeadsShape", "LinearShape", "Question", "candidates"]

PASS, BACKWARD, DECODING = "pass", "backward", "decoding"
FOREST, PACKED = "forest", "packed"
"""Attention's kinds of pass: sequences that share tokens, and those that flash takes whole."""


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def size_class(size: int) -> int:
    """Rounded up to three binary digits. One that spoils 16-byte loads stays odd."""
    step = 1 << max(size.bit_length() - 3, 4)
    return -(-size // step) * step - bool(size % 16)


class LinearShape(NamedTuple):
    out: int
    width: int
    weight: torch.dtype
    x: torch.dtype
    y: torch.dtype
    head: bool = False
    """The output head has neither LoRA nor a residual, and takes a chunk of a pass at a time."""

    def __str__(self) -> str:
        sides = f"{_short(self.x)} to {_short(self.y)}"
        matrix = f"{self.out} x {self.width} {_short(self.weight)}"
        return "head " * self.head + f"{matrix}, {sides}"


class HeadsShape(NamedTuple):
    attention: AttentionShape
    dtype: torch.dtype

    def __str__(self) -> str:
        x = self.attention
        heads = f"{x.kv_heads} x {x.group} heads of {x.head_dim} {_short(self.dtype)}"
        return heads + f", window {x.window}" * bool(x.window) + ", capped" * bool(x.softcap)


class Question(NamedTuple):
    """With no shape, it is about the op as a whole."""

    op: str
    phase: str = ""
    shape: Any = None
    rows: int = 0
    """In decoding: the most that are in flight."""

    def __str__(self) -> str:
        phase = f"{self.phase} {self.rows} rows" if self.rows else self.phase
        return f"{self.op} ({phase}, {self.shape})" if self.shape else self.op


def _of_op(op: str, device: torch.device) -> dict[str, KernelSet]:
    """Each is tried under its backend's name, so its kernels need not have loaded."""
    backends = (TRITON, VENDOR) if op in SHAPED else (CUDA, TRITON)
    able = [x.name for x in backends if not x.obstacle(op, device)]
    return dict.fromkeys(able if op in SHAPED else [*able, "reference"])


def _variants(
    backend: Backend, options: dict[str, dict[str, object]], *functions: str
) -> dict[str, KernelSet]:
    kernels = backend.kernels
    return {
        f"{backend.name}/{name}": Variant(
            kernels, flash=False, **{x: partial(getattr(kernels, x), **own) for x in functions}
        )
        for name, own in options.items()
    }


def _of_triton(question: Question) -> dict[str, KernelSet]:
    kernels, shape = TRITON.kernels, question.shape
    if question.op == "multi_lora_linear":
        deep = shape.head and question.phase == BACKWARD
        options = kernels.linear_options(question.rows, deep, shape.out, shape.x, shape.weight)
        return _variants(TRITON, options, "linear")
    if question.op == "attention":
        options = kernels.attention_options(shape.dtype, shape.attention)
        return _variants(TRITON, options, "attention", "attention_backward")
    options = kernels.paged_attention_options(question.phase == DECODING)
    return _variants(TRITON, options, "paged_attention")


def _of_cuda(question: Question, device: torch.device) -> dict[str, KernelSet]:
    shape = question.shape
    if question.phase != DECODING:
        return {}
    if isinstance(shape, LinearShape):
        able = shape.weight == torch.int8 and CUDA.decodes(shape.x, device)
        return {"cuda": Variant(CUDA.kernels, linear=CUDA.kernels.decode_linear)} if able else {}
    able = takes_heads(shape.attention, shape.dtype) and CUDA.decodes(shape.dtype, device)
    if not able or TRITON.obstacle("norm", device):  # it needs Triton, but for no product
        return {}
    options: dict[str, dict[str, object]] = {f"{n} splits": {"splits": n} for n in SPLITS_TO_TRY}
    return _variants(CUDA, options, "paged_attention")


def _of_flash(question: Question, device: torch.device) -> dict[str, KernelSet]:
    if question.phase == PACKED:
        return {"flash": VENDOR.kernels}
    if question.phase != FOREST or question.shape.attention.window:
        return {}
    suits = flash.suits(question.shape.attention, question.shape.dtype, device)
    return {"flash": flash.OVER_A_FOREST} if suits else {}


def candidates(
    question: Question, device: torch.device, trusted: Collection[str]
) -> dict[str, KernelSet]:
    """By name, the likeliest first. `trusted` are the backends that got the op as a whole right."""
    if not question.shape:
        return _of_op(question.op, device)
    triton = _of_triton(question) if "triton" in trusted else {}
    others = _of_flash(question, device) | _of_cuda(question, device)
    # With more rows, the CUDA linear's partial sums outweigh the weights.
    few_rows = question.op == "multi_lora_linear" and question.rows < DECODE_ROWS
    found = others | triton if few_rows or question.phase == PACKED else triton | others
    if "torch" in trusted:
        found["torch"] = Variant(VENDOR.kernels, flash=False)
    return found
