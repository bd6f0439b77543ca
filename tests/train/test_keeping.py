"""What generation keeps spares the first update its forward pass, and changes no result."""

import random

import pytest
import tiny
import torch

from fastppo import MultiAdapterModel, PPOConfig, PPOTrainer, memory
from fastppo.model.native import forest_pass
from fastppo.ops import head

VARIANTS = ["llama", "gemma2", "gpt2", "qwen3", "opt-350m", "gpt_neox"]
GROUPS = {"algorithm": "grpo", "batch_size": 8, "group_size": 4, "kl_coef": 0}
SIX = {"max_new_tokens": 6, "min_new_tokens": 6}


def reward(completion_ids):
    return [sum(x) % 7 for x in completion_ids]


@pytest.fixture
def computed(monkeypatch):
    """The rows that each training pass takes through its first layer."""
    rows, real = [], forest_pass.ForestPass.layer

    def counted(self, index, *rest):
        if index == 0 and torch.is_grad_enabled():
            rows.append(self._computed)
        return real(self, index, *rest)

    monkeypatch.setattr(forest_pass.ForestPass, "layer", counted)
    return rows


@pytest.mark.parametrize("seed", range(12))
def test_any_budget_gives_the_same_bits(tmp_path, computed, seed):
    draw = random.Random(seed)
    folder = tiny.save(tmp_path, VARIANTS[seed % 6], max_position_embeddings=160)
    tiny.tokenizer().save_pretrained(folder)
    system, *own = tiny.random_rows(*(draw.randint(1, 45) for _ in range(5)))
    prompts = [system + x for x in own]
    settings = {
        "algorithm": draw.choice(["grpo", "ppo"]),
        "batch_size": 8,
        "mini_batch_size": draw.choice([4, 8]),
        "max_new_tokens": draw.choice([1, 9, 40]),
        "temperature": draw.choice([0.1, 1.0]),  # the first makes equal replies
        "micro_batch_tokens": draw.choice([1, 60, None]),
        "generation_batch_size": draw.choice([3, 64]),
        "gradient_checkpointing": seed % 5 == 0,
        "entropy_coef": 0.01 * (seed % 4 == 0),
    }
    if settings["algorithm"] == "grpo":
        settings |= {"group_size": 4, "resample_flat_groups": seed % 2 == 0}
    weights, work = [], []
    for budget in (0, 1.5e-4, 1.0):
        torch.manual_seed(seed)
        model = MultiAdapterModel.from_pretrained(folder, "int8" if seed < 9 else "float32")
        policy = tiny.randomise(model.add_adapter("policy", rank=4))
        config = PPOConfig(**settings, steps=2, keep_activations_gb=budget)
        history = PPOTrainer(model, config, reward).train(prompts)
        assert [row["ppo/policy/first_ratio_error"] for row in history] == [0, 0]
        weights.append(torch.cat([x.flatten() for x in policy.parameters()]))
        work.append(sum(computed))
        computed.clear()
    assert torch.equal(weights[0], weights[1])
    assert torch.equal(weights[0], weights[2])
    assert work[0] > work[1] >= work[2] > 0


def rollout_of(model, **settings):
    trainer = PPOTrainer(model, PPOConfig(**GROUPS | SIX | settings), reward)
    return trainer, trainer.rollout(tiny.random_rows(20, 20))


def test_by_default_only_one_reply_and_each_first_token_is_computed(model, computed, monkeypatch):
    trainer, rollout = rollout_of(model)
    rows, real = [], head.ChunkedHead.logits
    monkeypatch.setattr(head.ChunkedHead, "logits", lambda x, y: rows.append(len(y)) or real(x, y))
    assert trainer.step(rollout)["ppo/policy/first_ratio_error"] == 0
    assert computed == [5]
    assert rows == [4 * 6, 8 + 5]  # the logged KL, and the update


def test_the_first_ratio_is_still_a_check(model, monkeypatch):
    trainer, rollout = rollout_of(model)
    model.network.layers[0].mlp_norm.weight.mul_(1.1)  # training now differs from generation
    assert trainer.step(rollout)["ppo/policy/first_ratio_error"] > 1e-3


def test_nothing_is_used_once_the_weights_have_changed(model, computed):
    trainer, rollout = rollout_of(model)
    model.adapter("policy").factors[-1].data[0, 0] += 1e-3
    trainer.step(rollout)
    assert computed[0] > 2 * 20 + 4 * 5


def test_only_the_first_mini_batch_is_kept(model, computed):
    trainer, rollout = rollout_of(model, mini_batch_size=4)
    assert trainer.learner.keeping._kept.written.sum() <= 20 + 4 * 5
    trainer.step(rollout)
    assert computed[0] == 5 < 20 < computed[1]


def test_a_flat_group_gives_its_room_to_the_one_that_replaces_it(model, computed):
    calls = []

    def flat_at_first(completion_ids):
        calls.append(None)
        return [0.0 if len(calls) == 1 else row for row in range(len(completion_ids))]

    one_batch = 2 * (20 + 4 * 5) * 3.6e-6
    config = PPOConfig(**GROUPS, **SIX, resample_flat_groups=True, keep_activations_gb=one_batch)
    trainer = PPOTrainer(model, config, flat_at_first)
    rollout = trainer.rollout(next(trainer.batches(tiny.random_rows(*[20] * 50))))
    assert len(trainer.learner.keeping._kept.written) < 2 * (20 + 4 * 5) + 20
    trainer.step(rollout)
    assert (len(calls), computed) == (2, [5])


@pytest.mark.parametrize(
    ("listing", "folder", "limit", "used", "idle"),
    [
        ("0::/pod/job", "pod", "memory.max", "memory.current", "inactive_file"),
        ("0::/", "", "memory.max", "memory.current", "inactive_file"),
        (
            "3:cpu:/\n2:memory:/docker/unmounted",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_free_memory_sees_a_containers_limit(
    tmp_path, monkeypatch, listing, folder, limit, used, idle
):
    files = {
        limit: "1000",
        used: "700",
        "memory.stat": f"anon 600\n{idle} 50",
        f"job/{limit}": "max",
    }
    files = {f"sys/fs/cgroup/{folder}/{name}": x for name, x in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert memory.free_memory(torch.device("cpu")) == 350
    (tmp_path / "sys/fs/cgroup" / folder / "memory.stat").unlink()
    assert memory.free_memory(torch.device("cpu")) == 300
