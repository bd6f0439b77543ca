"""The worked values of tests/ops on the Triton backend, and what is special to it."""

import math

import pytest
import torch
from lazy_views import first_rows, run_on_lazy_views
from ops import test_values as shared
from torch.testing import assert_close

import fastppo
from fastppo.backends import CPU, choose
from fastppo.backends.triton import TritonBackend

# These name a CPU build, or draw more rows than the interpreter has time for.
ELSEWHERE = {"test_offsets_past_32_bits", "test_sampling_follows_the_distribution"}
globals().update(
    {
        name: test
        for name, test in vars(shared).items()
        if name[:5] == "test_" and name not in ELSEWHERE
    }
)
ON = {"backend": "triton"}


def test_cpu_tensors_go_to_triton_only_by_name():
    assert choose("logprobs", torch.device("cpu"))[0] == CPU.name
    assert choose("logprobs", torch.device("cpu"), "triton")[0] == "triton"


def test_an_interpreter_that_cannot_loop_is_named(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    monkeypatch.setattr("numpy.__version__", "2.4.1")
    with pytest.raises(fastppo.BackendError, match=r"numpy<2\.4"):
        _ = TritonBackend().kernels


def test_offsets_past_32_bits():
    # Only the pages that are touched take memory. The stride fits 32 bits; twice the stride not.
    storage = torch.empty(2**31 + 256, dtype=torch.bfloat16)
    x = storage.as_strided((3, 50), (2**30 + 7, 1)).copy_(torch.randn(3, 50))
    ids, routing, matrix = torch.tensor([3, 49, 0]), torch.zeros(3).long(), torch.randn(9, 50)
    adapters = [(torch.randn(2, 50), torch.randn(9, 2), 1.0)]
    for op in (
        lambda x: fastppo.logprobs(x, ids, **ON),
        lambda x: fastppo.kl_exact(x.T, x.T.flip(0), **ON),
        lambda x: fastppo.gae(x, x, None, **ON),
        lambda x: fastppo.whiten(x, **ON),
        lambda x: fastppo.multi_lora_linear(x, matrix, adapters, routing, **ON),
        lambda x: fastppo.linear_logprobs(matrix, x, torch.arange(9) % 3, **ON),
    ):
        assert_close(op(x), op(x.contiguous()), rtol=0, atol=0)


def test_leading_dimensions_that_do_not_merge():
    logits = torch.randn(4, 3, 5, 21).permute(2, 0, 1, 3)[:, ::2, 1:]
    targets = torch.randint(21, logits.shape[:-1])
    assert_close(fastppo.logprobs(logits, targets, **ON), fastppo.logprobs(logits, targets))


def test_a_target_outside_the_vocabulary_gives_nan(monkeypatch):
    monkeypatch.setattr("fastppo.ops.arguments.can_inspect", lambda tensor: False)  # as on a GPU
    logp = fastppo.logprobs(torch.randn(3, 5), torch.tensor([-100, 4, 5]), **ON)
    assert logp.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_exact_kl_with_impossible_tokens(temperature):
    p, q = torch.randn(2, 4, 5000)
    p[0, ::3] = q[1, 7] = p[2, 4096:] = q[2, 4096:] = -math.inf
    p[3, :4096] = q[3, :4096] = torch.finfo(torch.float32).min
    expected = fastppo.kl_exact(p.double(), q.double(), temperature=temperature)
    assert expected.isinf().tolist() == [False, True, False, False]
    assert_close(fastppo.kl_exact(p, q, temperature=temperature, **ON), expected.float())


def test_a_small_exact_kl_keeps_its_digits_under_large_logits():
    p = 3 * torch.randn(4, 9000) + 80
    q = p - 150 + 0.05 * torch.randn_like(p)
    expected = fastppo.kl_exact(p.double(), q.double()).float()
    assert_close(fastppo.kl_exact(p, q, **ON), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("options", [{"banned": torch.arange(-1, 7)}, {"temperature": 1.0}])
def test_a_row_with_nothing_to_draw_is_reported(options):
    logits = torch.randn(2, 5)
    logits[1, 2] = 0 if "banned" in options else math.nan
    with pytest.raises(fastppo.InputError, match="NaN or \\+inf, or leaves no token"):
        fastppo.sample(logits, top_k=2, top_p=0.5, **options, **ON)


def test_the_head_spans_several_chunks(monkeypatch):
    monkeypatch.setattr("fastppo.ops.head.GPU_CHUNK_SHARE", 0)
    monkeypatch.setattr("fastppo.ops.head.GPU_CHUNK_ROWS", 4)
    hidden, weight = torch.randn(11, 9, requires_grad=True), torch.randn(32, 9)
    targets, mask, upstream = torch.randint(32, (11,)), torch.rand(11) < 0.8, torch.randn(11)
    for leaves in ([hidden], [hidden, weight]):
        weight.requires_grad_(len(leaves) == 2)
        results = []
        for name in ("triton", "reference"):
            y = fastppo.linear_logprobs(hidden, weight, targets, mask=mask, backend=name)
            y = y + fastppo.linear_kl_exact(hidden, -hidden, weight, mask=mask, backend=name)
            results.append((y, *torch.autograd.grad(y, leaves, upstream)))
        assert_close(*results, atol=1e-4, rtol=1e-4)


def test_small_float16_gradients_do_not_underflow_against_the_scales():
    x = torch.randn(3, 40).half().requires_grad_()
    weight = fastppo.quantize(0.02 * torch.randn(600, 40))
    y = fastppo.multi_lora_linear(x, weight, [], torch.full((3,), -1), **ON)
    upstream = (1e-4 * torch.randn(3, 600)).half()
    expected = upstream.float() @ weight.dequantize()
    assert_close(torch.autograd.grad(y, x, upstream)[0].float(), expected, rtol=2e-3, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_int8_value_is_widened_exactly(dtype):
    values = torch.arange(-128, 128).to(torch.int8)[:, None]
    weight = fastppo.Int8Weight(values, torch.full((256,), 127.0))
    y = fastppo.multi_lora_linear(torch.ones(1, 1).to(dtype), weight, [], torch.tensor([-1]), **ON)
    assert y[0].tolist() == list(range(-128, 128))


def test_nan_reaches_its_own_row_only():
    x, adapters = torch.randn(5, 20), [(torch.randn(3, 20), torch.randn(7, 3), 1.0)]
    x[3, 7] = math.nan
    weight, routing = fastppo.quantize(torch.randn(7, 20)), torch.zeros(5).long()
    y = fastppo.multi_lora_linear(x.bfloat16(), weight, adapters, routing, **ON)
    assert y.isnan().any(1).tolist() == [row == 3 for row in range(5)]


def test_an_adapter_trains_when_the_input_takes_no_gradient():
    x, weight = torch.randn(9, 20), fastppo.quantize(torch.randn(7, 20))
    factors = [torch.randn(shape, requires_grad=True) for shape in ((3, 20), (7, 3)) * 2]
    adapters, routing = [(*factors[:2], 2.0), (*factors[2:], 2.0)], torch.arange(9) % 2 - 1
    grads = []
    for name in ("triton", "reference"):
        y = fastppo.multi_lora_linear(x, weight, adapters, routing, backend=name)
        grads.append(torch.autograd.grad(y.sum(), factors))
    assert_close(*grads, atol=1e-4, rtol=1e-5)


def test_int8_activations_are_refused_by_name():
    x, weight = torch.randn(1, 8), fastppo.quantize(torch.randn(4, 8))
    with pytest.raises(fastppo.BackendError, match="activations='float'"):
        fastppo.multi_lora_linear(x, weight, [], torch.tensor([-1]), activations="int8", **ON)


def test_the_ops_compile_into_one_graph():
    def step(logits, targets):
        return fastppo.whiten(fastppo.logprobs(logits, targets, **ON), **ON)

    inputs = torch.randn(4, 11), torch.randint(11, (4,))
    assert_close(torch.compile(step, fullgraph=True, backend="eager")(*inputs), step(*inputs))


@pytest.mark.parametrize(
    "case", {x.op: x for x in reversed(first_rows())}.values(), ids=lambda case: case.id
)
def test_lazy_views_keep_their_sign(case):
    result = run_on_lazy_views(case, "triton")
    assert result.passed, result
