"""Log-probs straight from hidden states. Logits exist for one chunk of rows at a time.

With a frozen head, forward also computes each log-prob's derivative in its hidden state, so that
backward is a row scaling: two products in all. A gradient through the entropy, or for the head
itself, recomputes the logits instead.
"""

from typing import Any

import torch
from torch import Tensor

from fastppo.backends import KernelSet, kernels_for
from fastppo.ops import arguments as args
from fastppo.ops import head as heads
from fastppo.ops.arguments import Gradients
from fastppo.reference import linear_logprobs as reference
from fastppo.reference.precision import cast_gradient, first_order
from fastppo.weights import Weight


class _LinearLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Weight,
        bias: Tensor | None,
        targets: Tensor,
        softmax: tuple[float, float],
        with_entropy: bool,
        with_slope: bool,
        kernels: KernelSet,
    ) -> tuple[Tensor, Tensor | None]:
        tokens = len(hidden)
        head = heads.ChunkedHead(kernels, weight, bias, tokens)
        logp = args.empty(hidden, tokens)
        stats = args.empty(hidden, tokens, 2)
        entropy = args.empty(hidden, tokens) if with_entropy else None
        slope = args.empty(hidden, *hidden.shape) if with_slope else None
        ones = torch.ones_like(logp)
        for rows in head.chunks:
            logits = head.logits(hidden[rows])
            row_args = logits, targets[rows], None, *softmax
            kernels.logprobs(*row_args, logp[rows], heads.part(entropy, rows), stats[rows])
            if slope is not None:
                pull = heads.overwriting(logits, head.gradient_dtype(hidden, unit_upstream=True))
                kernels.logprobs_backward(*row_args, None, stats[rows], ones[rows], None, pull)
                head.back(pull, slope[rows])
                del pull  # or the next chunk's would be allocated beside it
        kept_entropy = None if entropy is None else entropy.clone()
        heads.save_head(ctx, weight, hidden, bias, targets, kept_entropy, stats, slope)
        ctx.softmax = softmax
        ctx.kernels = kernels
        ctx.set_materialize_grads(False)
        return logp, entropy

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_logp: Tensor | None, grad_entropy: Tensor | None) -> Gradients:
        weight, hidden, bias, targets, entropy, stats, slope = heads.saved_head(ctx)
        grad_logp = torch.zeros_like(stats[:, 0]) if grad_logp is None else grad_logp
        if slope is not None and grad_entropy is None:
            scaled = cast_gradient(slope * grad_logp[:, None], hidden.dtype)
            return scaled, None, None, None, None, None, None, None

        head = heads.ChunkedHead(ctx.kernels, weight, bias, len(hidden))
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        for_head = heads.HeadGradients(ctx.kernels, weight, bias, needs_weight, needs_bias)
        grad = args.empty(hidden, *hidden.shape) if needs_hidden else None
        for rows in head.chunks:
            logits = head.logits(hidden[rows])
            per_row = (heads.part(x, rows) for x in (entropy, stats, grad_logp, grad_entropy))
            pull = heads.overwriting(logits, head.gradient_dtype(hidden))
            ctx.kernels.logprobs_backward(logits, targets[rows], None, *ctx.softmax, *per_row, pull)
            for_head.add(pull, hidden[rows])
            if grad is not None:
                head.back(pull, grad[rows])
            del pull
        grad = None if grad is None else cast_gradient(grad, hidden.dtype)
        for_weight, for_bias = for_head.result()
        return grad, for_weight, for_bias, None, None, None, None, None


@args.eager_only
def _run(
    hidden: Tensor,
    weight: Weight,
    targets: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    mask: Tensor | None,
    backend: str | None,
    with_entropy: bool,
) -> tuple[Tensor, Tensor | None]:
    heads.check_head(hidden, weight, bias)
    args.check_softmax(temperature, softcap)
    shape = hidden.shape[:-1]
    args.check_shapes(shape, targets=targets, mask=mask)
    hidden = hidden.reshape(shape.numel(), hidden.shape[-1])
    targets = args.as_indices(targets, "targets").view(-1)
    mask = None if mask is None else mask.bool().reshape(-1)
    kernels = kernels_for("linear_logprobs", backend, hidden, weight, targets, bias, mask)
    args.check_targets(targets, mask, weight.shape[0])

    def fused(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        softmax = args.native_softmax(temperature, softcap)
        with_slope = args.wants_grad(hidden) and not args.wants_grad(weight, bias)
        return _LinearLogprobs.apply(
            hidden, weight, bias, targets, softmax, with_entropy, with_slope, kernels
        )

    logp: Tensor | None
    entropy: Tensor | None
    if kernels is None:
        logp, entropy = reference.linear_logprobs_and_entropy(
            hidden, weight, targets, bias, temperature, softcap, mask
        )
    else:
        logp, entropy = heads.on_live_rows(fused, kernels, mask, hidden, targets)
    assert logp is not None
    return logp.view(shape), None if entropy is None else entropy.view(shape)


def linear_logprobs(
    hidden: Tensor,
    weight: Weight,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`logprobs(hidden @ weight.T + bias, targets)`: hidden [..., width], weight [vocab, width]."""
    return _run(hidden, weight, targets, bias, temperature, softcap, mask, backend, False)[0]


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Weight,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_logprobs` and each row's entropy."""
    logp, entropy = _run(hidden, weight, targets, bias, temperature, softcap, mask, backend, True)
    assert entropy is not None
    return logp, entropy
