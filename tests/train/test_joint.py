"""Learners that share a pass get the bits that they get alone."""

from itertools import count

import pytest
import tiny
import torch

from fastppo import MultiAdapterModel, PPOConfig, PPOTrainer, Rollout
from fastppo.train.update import joint
from fastppo.train.update.joint import backward_jointly, into_passes


def trainer_on(base, adapter=None, critic=None, **settings):
    model = base.sibling()
    torch.manual_seed(0)
    tiny.randomise(model.add_adapter("policy", **adapter or {}))
    if critic == "critic":
        tiny.randomise(model.add_adapter("critic", 2, head="critic"))
    settings = {"batch_size": 4, "mini_batch_size": 4, "micro_batch_tokens": 999} | settings
    return PPOTrainer(model, PPOConfig(learning_rate=1e-2, **settings), critic=critic)


def rollout(shared=0, length=5):
    torch.manual_seed(shared + length)
    (start,) = tiny.random_rows(shared)
    prompts = [start + own for own in tiny.random_rows(3, 1) for _ in range(2)]
    return Rollout.from_tokens(prompts, tiny.random_rows(length, 1, length + 2, 3), [1, 4, 2, 0])


def step_together(trainers, rollouts):
    """(each one's metrics, the learners in each pass)."""
    rows, sizes = {}, []

    def advance(work):
        rows[work] = yield from work

    works = [trainer.stepping(x) for trainer, x in zip(trainers, rollouts, strict=True)]
    going = list(map(advance, works))
    while dues := list(filter(None, (next(work, None) for work in going))):
        for together in into_passes(dues):
            sizes.append(len(together))
            if len(together) > 1:
                backward_jointly(together)
    return [rows[work] for work in works], sizes


def without_costs(row):
    return {key: x for key, x in row.items() if not key.startswith(("time", "memory"))}


def assert_each_as_alone(base, settings, shapes):
    trainers = [trainer_on(base, **own) for own in settings]
    rows, sizes = step_together(trainers, [rollout(*shape) for shape in shapes])
    for trainer, row, own, shape in zip(trainers, rows, settings, shapes, strict=True):
        alone = trainer_on(base, **own)
        assert without_costs(alone.step(rollout(*shape))) == without_costs(row)
        assert row["ppo/grad_norm"] > 0
        for ours, theirs in zip(trainer.model.parameters(), alone.model.parameters(), strict=True):
            assert torch.equal(ours, theirs)
    return sizes


@pytest.mark.parametrize("variant", tiny.variants())
def test_each_learner_has_the_bits_that_it_has_alone(tmp_path, variant):
    folder = tiny.save(tmp_path, variant, max_position_embeddings=128)
    settings = [
        {"adapter": {"rank": 3}, "temperature": 0.7, "entropy_coef": 0.1},
        {"critic": "critic", "epochs": 3},
        {"algorithm": "grpo", "group_size": 2, "mini_batch_size": 2, "epochs": 1},
        {"temperature": 0.7, "entropy_coef": 0.01},
    ]
    # The first forest is long enough for attention to cut it into stretches.
    shapes = [(20, 70), (0, 5), (9, 30), (1, 8)]
    base = MultiAdapterModel.from_pretrained(folder)
    assert assert_each_as_alone(base, settings, shapes) == [4, 4, 1]


def test_with_lora_on_experts_and_recomputed_layers(tmp_path):
    base = MultiAdapterModel.from_pretrained(tiny.save(tmp_path, "qwen3_moe"), "float32")
    targets = ["q_proj"], ["gate.weight", "gate_up_proj"], ["down_proj"]
    settings = [{"adapter": {"targets": x}, "gradient_checkpointing": True} for x in targets]
    assert assert_each_as_alone(base, settings, [(0, 5), (4, 9), (2, 2)]) == [3, 3]


@pytest.mark.parametrize(
    ("middle", "sizes"),
    [
        ({}, [3]),
        ({"micro_batch_tokens": 12}, [2, 1]),
        ({"micro_batch_tokens": 50}, [2, 1]),
        ({"micro_batch_size": 4}, [2, 1]),
        ({"gradient_checkpointing": True}, [2, 1]),
        ({"adapter": {"lora": False}}, [2, 1]),
    ],
)
def test_a_pass_keeps_within_the_settings_of_each_learner(llama, middle, sizes):
    base = MultiAdapterModel.from_pretrained(llama, "float32")
    settings = [{"epochs": 1} | own for own in ({}, middle, {})]
    assert assert_each_as_alone(base, settings, [(0, 5)] * 3) == sizes


def test_the_generic_network_takes_learners_in_turn(llama):
    base = MultiAdapterModel.from_pretrained(llama, "float32", network="generic")
    assert assert_each_as_alone(base, [{"epochs": 1}] * 2, [(0, 5)] * 2) == [1, 1]


def test_a_learner_is_charged_its_share_of_a_pass(model, monkeypatch):
    passes, now, real = count(1), [0.0], joint.score_jointly

    def slow(*arguments):
        now[0] = 12.0 * next(passes)
        return real(*arguments)

    monkeypatch.setattr(joint, "score_jointly", slow)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    rows, _ = step_together([trainer_on(model) for _ in range(3)], [rollout() for _ in range(3)])
    assert [row["time/optimize"] for row in rows] == [8.0] * 3
