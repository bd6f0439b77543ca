import math
import random

import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from fastppo import DPOConfig, DPOTrainer, InputError, MultiAdapterModel

LONG = "w1 " * 20
ROWS = [
    {"prompt": f"{LONG}w2", "chosen": " good w3 w4", "rejected": " bad"},
    {"prompt": f"{LONG}w5 w6", "chosen": " w7 good", "rejected": " w7 bad w8 w9"},
    {"chosen": "good", "rejected": "w2 bad"},
]


def plain_loss(llama, folder, pairs, config):
    """(the loss in float64, PEFT's model with its gradient), a row at a time."""

    def load(name):
        base = transformers.AutoModelForCausalLM.from_pretrained(llama)
        return peft.PeftModel.from_pretrained(base, folder / name, is_trainable=True).double()

    policy, reference = load("policy"), load("reference")

    def log_ratio(prompt, reply):
        ids = torch.tensor([prompt + reply])
        ours, theirs = (x(ids).logits[0, len(prompt) - 1 : -1] for x in (policy, reference))
        each = (ours.log_softmax(1) - theirs.log_softmax(1))[range(len(reply)), reply]
        return each.mean() if config.loss == "ipo" else each.sum()

    h = torch.stack(
        [log_ratio(x.prompt, x.chosen) - log_ratio(x.prompt, x.rejected) for x in pairs]
    )
    losses = (
        (h - 0.5 / config.beta) ** 2 if config.loss == "ipo" else -F.logsigmoid(config.beta * h)
    )
    losses.mean().backward()
    return losses.mean().item(), policy


@pytest.mark.parametrize(("loss", "tokens"), [("sigmoid", 8), ("ipo", 256)])
def test_the_loss_and_its_gradient_are_those_of_plain_pytorch(llama, tmp_path, loss, tokens):
    """Passes of 8 tokens make the rows' common start a prefix of its own."""
    model = MultiAdapterModel.from_pretrained(llama, "float32")
    for name in ("policy", "reference"):
        tiny.randomise(model.add_adapter(name, rank=3)).requires_grad_(name == "policy")
        model.save_adapter(name, tmp_path / name)
    config = DPOConfig(beta=0.3, loss=loss, micro_batch_tokens=tokens)
    trainer = DPOTrainer(model, config)
    pairs = trainer.encode(ROWS)
    assert any(micro.prefix for micro in trainer.plan(pairs).of_rank()) == (tokens == 8)
    expected, theirs = plain_loss(llama, tmp_path, pairs, config)

    assert trainer.evaluate(ROWS)["eval/loss"] == pytest.approx(expected, rel=1e-4)
    assert trainer._backward(pairs)["loss"].item() == pytest.approx(expected, rel=1e-4)
    for name, pair in model.adapter("policy").pairs.items():
        layer = theirs.base_model.model.get_submodule(name)
        wanted = layer.lora_A.default.weight.grad, layer.lora_B.default.weight.grad.T
        assert_close(
            (pair.down.grad, pair.up.grad), wanted, atol=1e-4, rtol=1e-3, check_dtype=False
        )


@pytest.mark.parametrize(("base", "lora"), [("int8", True), ("float32", False)])
def test_it_starts_at_its_reference_and_learns(llama, base, lora):
    model = MultiAdapterModel.from_pretrained(llama, base)
    model.add_adapter("policy", seed=0, lora=lora)
    pairs = tiny.pairs(120, random.Random(0))
    trainer = DPOTrainer(model, DPOConfig(learning_rate=3e-3))
    first, *_ = trainer.train(pairs[:80])
    assert (first["train/loss"], first["train/margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    found = trainer.evaluate(pairs[80:])
    assert found["eval/accuracy"] >= 0.9
    assert found["eval/loss"] < 0.65
    assert found["eval/margin"] > 0.1


def test_replies_end_as_they_are_sampled_and_a_cut_one_does_not(model):
    encode = DPOTrainer(model, DPOConfig(max_length=7)).encode
    turn = [{"role": "user", "content": "w1"}]
    rows = [
        {"prompt": turn, "chosen": "good", "rejected": "bad"},
        {"chosen": "good", "rejected": "bad " * 9},
    ]
    words = [[" ".join(tiny.WORDS[x] for x in part) for part in pair] for pair in encode(rows)]
    assert words == [
        ["<s> user w1 </s> assistant", "good </s>", "bad </s>"],
        ["<s>", "good </s>", "bad bad bad bad bad"],
    ]


def test_a_state_needs_the_reference_that_it_was_trained_against(model):
    state = DPOTrainer(model).state_dict()
    model.copy_adapter("policy", "reference")
    with pytest.raises(InputError, match="the reference is not the one"):
        DPOTrainer(model).load_state_dict(state)
    with pytest.raises(InputError, match="other than the trained one"):
        DPOTrainer(model, adapter="reference")
    with pytest.raises(InputError, match="beta is 0, but must be above 0"):
        DPOConfig(beta=0)
