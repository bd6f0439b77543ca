"""The sizes that follow a card, and what happens when the memory runs out all the same."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import tiny
import torch
from gpu.reference_step import JOBS

import fastppo
from fastppo.commands.dry_run.estimate import Estimate
from fastppo.config.model import Lora
from fastppo.model.sizes import Sizes
from fastppo.text.examples import Example
from fastppo.train.batching.sizing import SamplingLoad

GRPO = fastppo.PPOConfig(algorithm="grpo", batch_size=128, max_new_tokens=1024)


@cache
def sizes_of(name):
    return Sizes(JOBS[name].model, "int8", torch.device("cuda"))


@pytest.fixture
def chosen(monkeypatch):
    def on(gigabytes, name, config=GRPO):
        card = type("Card", (), {"total_memory": gigabytes * 10**9})
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        return Estimate(sizes_of(name), Lora(), config).card_sizes(0, 0, SamplingLoad.of(config))

    return on


def test_a_larger_card_never_gets_less_and_a_small_one_recomputes(chosen):
    sizes = [chosen(gigabytes, "8b") for gigabytes in (16, 24, 40, 80, 140)]
    assert all(a.rows <= b.rows and a.recompute >= b.recompute for a, b in pairwise(sizes))
    assert (sizes[1].recompute, sizes[3].recompute) == (True, False)
    assert sizes[3].rows >= 128
    assert sizes[3].idle_cache > 139_264 * 147_456  # the step's tokens, and the bytes of each


def test_settings_that_are_given_stand(chosen):
    given = {"micro_batch_tokens": 777, "gradient_checkpointing": True, "generation_batch_size": 5}
    config = replace(GRPO, **given)
    assert chosen(80, "8b", config).put_into(config) == config


def test_the_cache_makes_way_for_a_row_that_needs_its_room(chosen):
    sizes = chosen(24, "8b", replace(GRPO, max_prompt_tokens=19000))
    assert sizes.recompute
    assert sizes.idle_cache < 20_000 * 147_456


def gradient(llama, monkeypatch, fits, kind="grpo", **settings):
    """A pass for which `fits(rows, recompute)` is false leaves a wrong gradient, and fails."""
    model = fastppo.MultiAdapterModel.from_pretrained(llama, device="cpu", activations="float")
    torch.manual_seed(0)
    tiny.randomise(model.add_adapter("policy", rank=2, seed=0))
    forward = model.forward

    def limited(ids, *args, **options):
        out = forward(ids, *args, **options)
        if torch.is_grad_enabled() and not fits(len(ids), options["gradient_checkpointing"]):
            factor = model.adapter("policy").factors[0]
            factor.grad = torch.ones_like(factor)
            raise torch.OutOfMemoryError
        return out

    monkeypatch.setattr(model, "forward", limited)
    if kind == "sft":
        trainer = fastppo.SFTTrainer(model, fastppo.SFTConfig(**settings), adapter="policy")
        trainer.step([Example([3 + row] * 9, [False] + [True] * 8) for row in range(4)])
    else:
        config = fastppo.PPOConfig(algorithm="grpo", batch_size=4, group_size=2, **settings)
        trainer = fastppo.PPOTrainer(model, config)
        prompts, replies = [[5, 6]] * 2 + [[7, 8]] * 2, [[3 + row] * 9 for row in range(4)]
        trainer.step(fastppo.Rollout.from_tokens(prompts, replies, [1.0, 0.0, 0.5, 2.0]))
    state = trainer.optimizer.state().items()
    return torch.cat([x.flatten() for key, x in state if key.endswith("exp_avg")])


@pytest.mark.parametrize("kind", ["grpo", "sft"])
@pytest.mark.parametrize(
    ("fits", "said"),
    [
        (lambda rows, recompute: rows == 1, "again in passes of"),
        (lambda rows, recompute: recompute, "again with gradient_checkpointing"),
    ],
)
def test_an_update_is_taken_again_with_the_same_result(
    llama, monkeypatch, caplog, kind, fits, said
):
    expected = gradient(llama, monkeypatch, lambda *_: True, kind)
    torch.testing.assert_close(gradient(llama, monkeypatch, fits, kind), expected)
    assert said in [x for x in caplog.messages if "out of memory" in x][-1]


def test_what_cannot_fit_raises(llama, monkeypatch):
    with pytest.raises(torch.OutOfMemoryError):
        gradient(llama, monkeypatch, lambda *_: False)
