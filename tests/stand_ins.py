"""What a card would do, on the CPU: torch's flash attention, and the capture of a CUDA graph."""

from itertools import pairwise
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def _sequences(q, k, v, layout, is_causal, scale, window_size_left, window_size_right):
    """Yields (queries, keys, scores [heads, queries, keys]).

    Query i sees keys i - left to i + right, where -1 is no limit, as `varlen_attn` documents.
    """
    assert (q.dtype, q.shape[2] % 8) == (torch.bfloat16, 0)
    assert all(x.stride(2) == 1 for x in (q, k, v))
    for bounds, longest, x in zip(layout[:2], layout[2:], (q, k), strict=True):
        assert (bounds.dtype, bounds[0], bounds[-1]) == (torch.int32, 0, len(x))
        assert 1 < longest >= bounds.diff().max()
    for rows, keys in zip(*(pairwise(x.tolist()) for x in layout[:2]), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), _by_query(k[keys], q)) * scale
        seen = torch.ones(scores.shape[1:], dtype=torch.bool)
        if is_causal or window_size_right >= 0:
            assert rows == keys
            seen = seen.tril(0 if is_causal else window_size_right)
        if window_size_left >= 0:
            seen = seen.triu(-window_size_left)
        yield rows, keys, scores.masked_fill(~seen, -torch.inf)


def _by_query(heads, q):
    return heads.repeat_interleave(q.shape[1] // heads.shape[1], 1).float()


def flash_attention():
    """A CPU kernel under torch's own schema and derivative, for as long as the result lives.

    As on a card, a query with no keys gets zeros and a log-sum of +inf, and backward takes the
    output and the log-sums that it is given.
    """

    def forward(q, k, v, *rest, **options):
        *layout, dropout, is_causal, _ = rest
        assert not dropout
        out, log_sums = torch.empty_like(q), torch.empty(q.shape[1], len(q))
        for rows, keys, scores in _sequences(q, k, v, layout, is_causal, **options):
            shares = scores.softmax(-1).to(q.dtype).float()
            out[rows] = torch.einsum("hqk,khd->qhd", shares, _by_query(v[keys], q))
            log_sums[:, rows] = scores.logsumexp(-1) if scores.shape[2] else torch.inf
        return out, log_sums, *(torch.empty(0) for _ in range(3))

    def backward(grad, q, k, v, out, log_sums, *rest, **options):
        *layout, _, is_causal, _, _ = rest
        grad_q, grad_k, grad_v = (torch.empty_like(x) for x in (q, k, v))
        for rows, keys, scores in _sequences(q, k, v, layout, is_causal, **options):
            upstream, shares = grad[rows].float(), (scores - log_sums[:, rows, None]).exp()
            pull = torch.einsum("qhd,khd->hqk", upstream, _by_query(v[keys], q))
            pull = shares * (pull - (upstream * out[rows]).sum(-1).T[..., None]) * options["scale"]
            grad_q[rows] = torch.einsum("hqk,khd->qhd", pull, _by_query(k[keys], q))
            for target, x, y in ((grad_k, pull, q[rows].float()), (grad_v, shares, upstream)):
                by_query = torch.einsum("hqk,qhd->khd", x, y)
                target[keys] = by_query.unflatten(1, (k.shape[1], -1)).sum(2)
        return grad_q, grad_k, grad_v

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, op, types, args=(), options=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read values"
        result = op(*args, **options or {})
        if op._schema.is_mutable:
            self.work.append(lambda: op(*args, **options or {}))
        elif not op.is_view and isinstance(result, torch.Tensor):
            self.work.append(lambda: result.copy_(op(*args, **options or {})))
        return result


def capture(run, device):
    """As in a graph, kernels run only at a replay, on the memory and the numbers of the capture."""
    from triton.runtime.interpreter import GridExecutor

    launch, recorder = GridExecutor.__call__, _Recorder()

    def record(*args, **options):
        recorder.work.append(lambda: launch(*args, **options))

    def replay():
        # As at any launch, lanes that a kernel discards may hold infinities and NaNs.
        with _disable_current_modes(), np.errstate(all="ignore"):
            for job in recorder.work:
                job()

    with recorder, mock.patch.object(GridExecutor, "__call__", record):
        output = run()
    return replay, output
