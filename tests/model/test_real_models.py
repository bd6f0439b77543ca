"""Accuracy on real checkpoints. The texts are the models' own, so no data set is needed."""

import peft_parity
import pytest
import tiny
import torch
import transformers

import fastppo
from fastppo import MultiAdapterModel, PPOConfig, PPOTrainer
from fastppo.model.native.forest_pass import ForestPass

OPENINGS = ["The film was", "I went to see", "This story begins", "In my opinion,"]


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def int8(name):
    return MultiAdapterModel.from_pretrained(name, device="cpu")


@pytest.fixture(scope="module")
def ids(int8):
    out = int8.generate(OPENINGS, None, 48, min_new_tokens=48, temperature=0.8, seed=0)
    return torch.tensor([(p + r)[:48] for p, r in zip(out.prompt_ids, out.reply_ids, strict=True)])


def test_float32_matches_three_peft_runs(name, ids, tmp_path):
    rows = [ids[0].tolist(), ids[1, :20].tolist()]
    gaps = peft_parity.gaps(name, tmp_path, *tiny.padded(rows), spread=0.01)
    assert max(gaps.values()) < 1e-3, gaps


def test_int8_is_as_close_to_float32_as_bitsandbytes(name, int8, ids):
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=settings, device_map="cpu", dtype=torch.float32
    )
    with torch.no_grad():
        expected, peer = (
            model(input_ids=ids).logits[:, :-1].flatten(0, 1)
            for model in (peft_parity.causal(name), theirs)
        )
    logits = int8.network.logits(int8(ids, adapters="reference")["reference"].hidden)
    assert fastppo.kl_exact(expected, logits).mean() < fastppo.kl_exact(expected, peer).mean()


def test_the_integer_backward_is_close_to_the_float_one(int8, ids, monkeypatch):
    adapter = tiny.randomise(int8.add_adapter("tried"), 0.005)
    # One sign for each reply, like advantages: an error that all tokens share then adds up.
    advantages = torch.tensor([1.0, 1.0, 1.0, -1.0])[:, None]

    def gradient():
        loss = (int8(ids, adapters="tried")["tried"].logprobs * advantages).sum()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(adapter.factors))])

    integer, kernels = gradient(), fastppo.backends.CPU.kernels
    monkeypatch.setattr(ForestPass, "record", lambda *_: None)  # layers on tensors
    real = kernels.linear
    monkeypatch.setattr(
        kernels,
        "linear",
        lambda x, w, back, rounds, *rest: real(x, w, back, rounds and not back, *rest),
    )
    monkeypatch.setattr(int8.network.head.weight, "for_gradients", None)
    exact = gradient()
    assert 0 < (integer - exact).norm() / exact.norm() < 0.05


def test_the_first_ratio_is_one_at_every_step(int8):
    int8.add_adapter("policy")
    config = PPOConfig(steps=2, batch_size=4, epochs=1, max_new_tokens=8, temperature=0.7)
    history = PPOTrainer(int8, config, lambda _, replies: list(map(len, replies))).train(OPENINGS)
    assert [row["ppo/policy/first_ratio_error"] for row in history] == [0, 0]
    assert history[1]["objective/kl"] != 0
