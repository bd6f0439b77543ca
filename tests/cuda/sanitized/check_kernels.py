"""What the table does not see: launches, aliasing, extreme values, the linear's whole contract."""

import itertools
import math

import pytest
import torch
from ops import test_values as values
from torch.testing import assert_close

import fastppo
from fastppo.check.runner import TOLERANCE
from fastppo.ops.multi_lora_linear import describe
from fastppo.ops.paged_attention import new_pages, paged_attention
from fastppo.reference.attention import AttentionShape
from fastppo.reference.paged_attention import Places

DTYPES = list(TOLERANCE)

test_lanes_past_the_vocabulary = values.test_lanes_past_the_vocabulary_count_for_nothing
test_probability_zero_and_nan = values.test_a_target_of_probability_zero_and_a_nan_row
test_float16_gradient_saturates = values.test_a_float16_logit_gradient_saturates
test_kl_estimators = values.test_kl_estimators
test_large_masked_value = values.test_gae_ignores_a_large_masked_value
test_whitening_worked_value = values.test_whitening_worked_value
test_score_lands_on_the_last_token = values.test_the_score_lands_on_the_last_unmasked_token


def test_advantages_take_two_launches_with_their_whitening(emulated):
    per_token = torch.randn(3, 7, 1500)
    fastppo.advantages(torch.randn(7), *per_token, None, kl_coef=0.1, backend="cuda")
    assert emulated.launches.value == 2


def test_k3_keeps_its_digits_near_zero():
    d = torch.logspace(-6, 0, 40) * torch.tensor([[1], [-1]])
    kl = fastppo.kl_estimate(d, torch.zeros_like(d), kind="k3", backend="cuda")
    assert_close(kl.double(), torch.expm1(-d.double()) + d, rtol=5e-6, atol=0)


def test_a_mask_of_negative_zero_masks():
    ones, mask = torch.ones(3), torch.tensor([-0.0, 1e-40, -1])
    assert fastppo.kl_estimate(ones, 0 * ones, mask=mask, backend="cuda").tolist() == [0, 1, 1]


def test_a_target_outside_the_vocabulary_gives_nan_and_no_stray_read(emulated):
    logp, targets = torch.zeros(3), torch.tensor([-1, 9, 2**40])
    emulated.kernels.logprobs(torch.randn(3, 9), targets, None, 1, 0, logp, None, torch.empty(3, 2))
    assert logp.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_gradient_may_overwrite_the_logits(emulated, dtype):
    logits, targets = torch.randn(3, 9001).to(dtype).requires_grad_(), torch.tensor([0, 77, 9000])
    fastppo.logprobs(logits, targets, backend="cuda").sum().backward()
    buffer, stats = logits.detach().clone(), torch.empty(3, 2)
    row_args = buffer, targets, None, 1, 0
    emulated.kernels.logprobs(*row_args, torch.empty(3), None, stats)
    emulated.kernels.logprobs_backward(*row_args, None, stats, torch.ones(3), None, buffer)
    assert torch.equal(buffer, logits.grad)


def test_offsets_past_32_bits():
    # Only the pages that are touched take memory.
    storage = torch.empty(2**31 + 64, dtype=torch.bfloat16)
    logits = storage.as_strided((2, 50), (2**31 + 7, 1)).copy_(torch.randn(2, 50))
    targets = torch.tensor([3, 49])
    assert_close(
        fastppo.logprobs(logits, targets, backend="cuda"), fastppo.logprobs(logits, targets)
    )
    assert_close(fastppo.whiten(logits, backend="cuda"), fastppo.whiten(logits))


def linear(kernels, x, weight, updates=(), residual=None, dtype=torch.float32):
    """`updates` hold (first row, end row, first column, A, B transposed)."""
    loras = [
        (begin, end, len(down), 0.5, down, 0, x.shape[1], up, start, up.shape[1], None)
        for begin, end, start, down, up in updates
    ]
    y = torch.full((len(x), weight.shape[0]), math.nan, dtype=dtype)
    kernels.linear(x, describe(weight), False, False, None, residual, loras, y)
    return y


@pytest.mark.parametrize(("x_dtype", "y_dtype"), list(itertools.product(DTYPES, DTYPES)), ids=str)
@pytest.mark.parametrize(("width", "padding", "out"), [(80, 8, 140), (80, 1, 140), (77, 0, 139)])
def test_linear_with_a_residual_and_updates_to_some_columns(
    emulated, x_dtype, y_dtype, width, padding, out
):
    x = torch.full((11, width + padding), math.nan, dtype=x_dtype)[:, padding:].normal_()
    weight = fastppo.quantize(torch.randn(out, width))
    residual = torch.randn(11, out).to(y_dtype)
    spans = [(0, 5, 0, 64, 8), (0, 5, 64, 6, 9), (2, 2, 0, 8, 4), (6, 11, 70, 68, 16)]
    updates = [
        (begin, end, start, torch.randn(rank, width) / 8, torch.randn(rank, columns))
        for begin, end, start, columns, rank in spans
    ]
    expected = x.double() @ weight.dequantize(torch.float64).T + residual
    for begin, end, start, down, up in updates:
        update = 0.5 * x[begin:end].double() @ down.double().T @ up.double()
        expected[begin:end, start : start + up.shape[1]] += update
    y = linear(emulated.kernels, x, weight, updates, residual, y_dtype)
    assert (y - expected).abs().max() <= TOLERANCE[y_dtype] * expected.abs().max()
    assert emulated.launches.value == 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_int8_value_reaches_the_tensor_cores_exactly(emulated, dtype):
    levels = torch.arange(-128, 128, dtype=torch.int8)
    matrix = torch.stack([levels.roll(shift) for shift in range(16)], 1)
    weight = fastppo.Int8Weight(matrix, torch.full((256,), 127.0))
    y = linear(emulated.kernels, torch.eye(16, dtype=dtype), weight)
    assert torch.equal(y, matrix.T.float())


def test_float32_sums_do_not_drift_toward_zero(emulated):
    # The drift would grow with the depth, and pass the table's tolerance in a large matrix.
    x, weight = torch.rand(8, 512), fastppo.quantize(torch.rand(64, 512))
    exact = x.double() @ weight.dequantize(torch.float64).T
    assert abs((linear(emulated.kernels, x, weight) / exact - 1).mean()) < 3e-7


def test_a_row_has_the_same_bits_alone_and_beside_nan(emulated):
    x, weight = torch.randn(35, 592).bfloat16(), fastppo.quantize(torch.randn(40, 592))
    factors = torch.randn(5, 592), torch.randn(5, 40)
    x[1::2] = math.nan
    together = linear(emulated.kernels, x, weight, [(0, 35, 0, *factors)])
    for row in (0, 14, 34):
        alone = linear(emulated.kernels, x[row : row + 1], weight, [(0, 1, 0, *factors)])
        assert torch.equal(alone[0], together[row])


@pytest.mark.parametrize(
    ("rows", "updates", "launches"), [(64, 32, 2), (65, 1, 0), (3, 33, 0)], ids=str
)
def test_the_limits_of_the_decoding_linear(emulated, rows, updates, launches):
    x, weight = torch.randn(rows, 16), fastppo.quantize(torch.randn(8, 16))
    down, up = torch.randn(1, 16), torch.randn(1, 8)
    y = linear(emulated.kernels, x, weight, [(0, rows, 0, down, up)] * updates)
    expected = x @ (weight.dequantize().T + 0.5 * updates * down.T @ up)
    assert_close(y, expected, rtol=0, atol=2e-5 * expected.abs().max())
    assert emulated.launches.value == launches


def test_a_width_that_cannot_be_copied_in_vectors_is_said_once(emulated, caplog):
    for width in (16, 17, 18):
        linear(emulated.kernels, torch.randn(1, width), fastppo.quantize(torch.randn(3, width)))
        assert caplog.text.count("byte by byte") == (width > 16)


def test_a_shared_page_is_read_once_and_padding_gives_zeros(emulated):
    """`make gpu-budget` counts a T4's bytes by this rule."""
    shape = AttentionShape(1, 2, 16, 32, 32, 48, 16, 0, False, 0, 0.25, 0.0)
    pages = new_pages(emulated.kernels, shape, 5, torch.float16, "cpu")
    for stored in pages:
        stored.normal_()[2:, :, 7:] = math.nan
    tables, qkv = torch.tensor([[0, 1, 2], [0, 1, 3], [0, 1, 4]]), torch.randn(4, 64).half()
    places = Places(tables, torch.tensor([0, 1, -1, 2]), torch.tensor([70, 64, 0, 66]))
    emulated.loaded.value = 0
    out = paged_attention(emulated.kernels, qkv, places, None, shape, pages, None)
    assert out.isfinite().all()
    assert out.any(1).tolist() == [True, True, False, True]
    positions, queries, splits = 64 + 7 + 1 + 3, 3 * 2, 16
    assert emulated.loaded.value == (2 * positions + splits * queries) * 16 * 2
