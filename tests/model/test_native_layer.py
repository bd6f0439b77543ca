"""The recorded layer's backward, in float32 and in 16 bits, beside PEFT in float64."""

import peft_parity
import pytest
import tiny
import torch

from fastppo import MultiAdapterModel
from fastppo.backends import CPU

ODD = {"gpt2": {"hidden_size": 44}, "mistral": {"sliding_window": 70}}
"""Heads of 11, and a window that starts inside a page."""
VARIANTS = ["llama", "gpt2", "mistral", "qwen3", "gemma2", "olmo2", "gpt_neox", "opt-350m"]


@pytest.fixture(scope="module", params=VARIANTS)
def case(request, tmp_path_factory):
    """(our model, rows that part after 270 tokens, their weights, PEFT's gradients by name)."""
    home, variant = tmp_path_factory.mktemp("native"), request.param
    tiny.save(home / "base", variant, max_position_embeddings=320, **ODD.get(variant, {}))
    theirs = peft_parity.adapted(peft_parity.causal(home / "base"), target_modules="all-linear")
    theirs.save_pretrained(home / "adapter")
    model = MultiAdapterModel.from_pretrained(home / "base", "float32")
    model.load_adapter("policy", home / "adapter", trainable=True)
    ids, weights = torch.randint(3, 60, (2, 301)), torch.randn(2, 300)
    ids[1, :270] = ids[0, :270]
    logp = theirs.double()(input_ids=ids).logits[:, :-1].log_softmax(-1)
    (logp.gather(-1, ids[:, 1:, None])[..., 0] * weights).sum().backward()
    grads = {name: x.grad for name, x in theirs.named_parameters() if x.requires_grad}
    return model, ids, weights, grads


@pytest.fixture
def poisoned():
    """Under this setting torch fills each new tensor with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def gradients(model, ids, weights, rounded, monkeypatch):
    """The weights stay floats, so only the records and the attention are `rounded`."""
    real, made = CPU.kernels.Layer, []
    with monkeypatch.context() as patch:
        patch.setattr(CPU.kernels, "Layer", lambda *x: made.append(x) or real(*x[:2], rounded))
        model.zero_grad()
        (model(ids)["policy"].logprobs * weights).sum().backward()
    assert len(made) == 2
    return {name: (x.down.grad, x.up.grad.T) for name, x in model.adapter("policy").pairs.items()}


@pytest.mark.parametrize(("rounded", "tolerance"), [(False, 2e-5), (True, 3e-3)])
def test_each_factors_gradient_is_pefts(case, isa, poisoned, monkeypatch, rounded, tolerance):
    model, ids, weights, expected = case
    for name, found in gradients(model, ids, weights, rounded, monkeypatch).items():
        for side, ours in zip("AB", found, strict=True):
            theirs = expected[f"base_model.model.{name}.lora_{side}.default.weight"]
            assert (ours - theirs).norm() < tolerance * theirs.norm(), (name, side)


def test_the_gradient_has_the_same_bits_on_any_threads(case, monkeypatch):
    found, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        try:
            pairs = gradients(*case[:3], True, monkeypatch).values()
        finally:
            torch.set_num_threads(before)
        found.append(torch.cat([x.flatten() for pair in pairs for x in pair]))
    assert torch.equal(*found)


@pytest.mark.parametrize("scale", [0.0, 1e-12, 1e12, torch.nan])
def test_rounding_follows_the_gradients_size(model, scale):
    ids, found = torch.randint(3, 60, (2, 40)), []
    for factor in (1.0, scale):
        loss = model(ids)["policy"].logprobs.sum() * factor
        grads = torch.autograd.grad(loss, list(model.adapter("policy").factors))
        found.append(torch.cat([x.flatten() for x in grads]).double())
    if scale != scale:
        assert found[1].isnan().all()
    else:
        assert (found[1] - scale * found[0]).norm() <= 0.02 * scale * found[0].norm()
