"""The backend of torch's own calls. They run on the CPU too."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import stand_ins
import tiny
import torch
from torch.testing import assert_close

import fastppo
from fastppo.backends import VENDOR, decoding, flash, vendor_attention
from fastppo.check import CASES, Case, attention_calls, run_case
from fastppo.model import placement
from fastppo.ops.paged_attention import new_pages, paged_attention
from fastppo.reference.attention import AttentionShape
from fastppo.reference.paged_attention import Places
from fastppo.train.update import optimizer

ROWS = [x for x in CASES if not x.cpu_only and not VENDOR.obstacle(x.op, torch.device("cpu"))]
HALF_ATTENTION = [x for x in ROWS if x.dtype == torch.bfloat16 and "attention" in x.op]


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(vendor_attention, "QUERY_BLOCK", 37)
    monkeypatch.setattr(vendor_attention, "GATHERED", 1 << 17)


@pytest.mark.parametrize(
    "case", ROWS + [replace(x, dtype=torch.float16) for x in HALF_ATTENTION], ids=lambda x: x.id
)
def test_case_matches_float64(case):
    result = run_case(case, "torch")
    assert result.passed, result


@pytest.mark.parametrize("case", [x for x in ROWS if "paged" in x.op], ids=lambda x: x.id)
def test_the_form_that_never_waits_matches_too(case):
    with decoding():
        result = run_case(case, "torch")
    assert result.passed, result


@pytest.mark.parametrize("slots", [[-1, 1, -1], [-1, -1, -1]])
def test_padding_writes_nothing_and_gives_zeros(slots):
    shape = AttentionShape(1, 2, 4, 8, 8, 12, 4, 0, False, 0, 0.5, 0.0)
    pages = new_pages(VENDOR.kernels, shape, 2, torch.float32, "cpu")
    expected = [x.normal_().clone() for x in pages]
    qkv, slots = torch.randn(3, 16), torch.tensor(slots)
    with decoding():
        places = Places(torch.tensor([[0], [1]]), slots, torch.zeros(3).long())
        out = paged_attention(VENDOR.kernels, qkv, places, None, shape, pages)
    if slots[1] == 1:
        expected[0][1, 0, 0], expected[1][1, 0, 0] = qkv[1, 8:].chunk(2)
    assert_close(list(pages), expected, rtol=0, atol=0)
    assert out.any(1).tolist() == (slots >= 0).tolist()


def test_a_card_without_bfloat16_keeps_small_gradients(llama, monkeypatch):
    """A gradient as small as that of a mean over many tokens, against float32's."""

    def gradient(**options):
        model = fastppo.MultiAdapterModel.from_pretrained(llama, device="cpu", **options)
        torch.manual_seed(0)
        weights = tiny.randomise(model.add_adapter("policy", rank=4, seed=0)).factors
        trainer = fastppo.SFTTrainer(model, adapter="policy")
        loss = 1e-6 * model(torch.arange(9)[None])["policy"].logprobs.sum()
        plan = type("OnePass", (), {"of_rank": lambda self: [None]})()
        trainer.optimizer.accumulate(plan, lambda micro: (loss, None))
        trainer.optimizer.step(1.0)
        state = trainer.optimizer.state()
        return torch.cat([state[f"{i + 2}.exp_avg"].flatten() for i in range(len(weights))])

    expected = gradient(activations="float")
    monkeypatch.setattr(placement, "half_dtype", lambda device: torch.float16)
    unscaled = gradient(backend="torch")
    monkeypatch.setattr(optimizer, "half_dtype", lambda device: torch.float16)
    errors = [
        (x - expected).norm() / expected.norm() for x in (gradient(backend="torch"), unscaled)
    ]
    assert errors[0] < 0.01 < errors[1]


@pytest.mark.parametrize("seed", range(12))
def test_flash_in_two_calls_matches_float64_on_any_forest(monkeypatch, seed):
    """Among them are pasts, copies, branches within branches, and rows that end inside others."""
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 12, random.integers(1, 7)).tolist()
    shared = [int(random.integers(min(pair) + 1)) for pair in pairwise(lengths)]
    options = {"lengths": lengths, "shared": shared, "past": seed % 3 * 2, "copies": 1 + seed % 2}
    for name, function in vars(flash.OVER_A_FOREST).items():
        monkeypatch.setattr(VENDOR.kernels, name, function)
    library = stand_ins.flash_attention()
    case = Case("attention", "own", partial(attention_calls.attention, **options), torch.bfloat16)
    result = run_case(case, "torch")
    library._destroy()
    assert result.passed, result
