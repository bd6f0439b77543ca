import math
from statistics import fmean

import pytest
import tiny
import torch
from torch.testing import assert_close

from fastppo import (
    InputError,
    MultiAdapterModel,
    PPOConfig,
    PPOTrainer,
    Rollout,
    Signals,
    TrainingError,
)

PROMPTS = ["good", "bad w1 w2", "w3 w4 w5 w6 w7"]
SMALL = {"steps": 2, "batch_size": 8, "max_new_tokens": 8}


def goodness(prompts, replies):
    return [reply.split().count("good") for reply in replies]


def trainer_for(model, reward=None, **settings):
    options = {key: settings.pop(key) for key in ("critic", "pretrain_texts") if key in settings}
    return PPOTrainer(model, PPOConfig(**SMALL | settings), reward, **options)


def ragged():
    lengths = [1, 9, 3, 14, 2, 6]
    rows = tiny.random_rows(*lengths[::-1]), tiny.random_rows(*lengths)
    return lambda: Rollout.from_tokens(*rows, [3, -1, 0, 2, 1, -2])


def gradient(trainer, rollout, monkeypatch):
    """The first update's gradient, with nothing changed."""
    seen = []

    def record(*factors):
        seen.append(torch.cat([x.grad.flatten() for x in trainer.optimizer.parameters]))
        return 0.0

    monkeypatch.setattr(trainer.optimizer, "step", record)
    trainer.step(rollout)
    return seen[0]


def weights(adapter):
    return torch.cat([x.detach().flatten() for x in adapter.parameters()])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kl_kind": "full", "whiten": "mini-batch", "score_scaling": "normalize"},
        {"kl_kind": "k3", "optimizer": "adam8bit", "critic": "critic", "entropy_coef": 0.01},
    ],
    ids=str,
)
def test_it_learns(llama, settings):
    model = MultiAdapterModel.from_pretrained(llama)
    model.add_adapter("policy", seed=0)
    model.add_adapter("critic", head="critic", seed=0)
    trainer = trainer_for(model, goodness, steps=25, batch_size=32, learning_rate=3e-3, **settings)
    history = trainer.train(PROMPTS)
    rewards = [row["env/reward_mean"] for row in history]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.75
    assert history[0]["objective/kl"] == 0
    assert {row["ppo/policy/first_ratio_error"] for row in history} == {0}


def test_only_the_policy_changes(model):
    model.copy_adapter("policy", "reference", trainable=False)

    def frozen():
        tensors = [x.weight.data.clone() for x in (*model.network.linears, model.network.head)]
        return [*tensors, weights(model.adapters["reward"]), weights(model.adapters["reference"])]

    before, policy = frozen(), weights(model.adapters["policy"])
    history = trainer_for(model, temperature=0.7).train(PROMPTS)
    assert_close(frozen(), before, rtol=0, atol=0)
    assert not torch.equal(weights(model.adapters["policy"]), policy)
    assert [row["objective/kl"] == 0 for row in history] == [True, False]
    assert history[1]["ppo/policy/first_ratio_error"] == 0


@pytest.mark.parametrize(
    "settings",
    [{"micro_batch_size": 1}, {"micro_batch_tokens": 20}, {"gradient_checkpointing": True}],
    ids=str,
)
def test_the_gradient_does_not_depend_on_micro_batches(llama, monkeypatch, settings):
    model, rollout = MultiAdapterModel.from_pretrained(llama, "float32"), ragged()
    tiny.randomise(model.add_adapter("policy"))
    whole, split = (
        gradient(trainer_for(model, entropy_coef=0.1, **x), rollout(), monkeypatch)
        for x in ({}, settings)
    )
    assert (whole - split).norm() < 1e-5 * whole.norm()


def test_the_entropy_bonus_and_importance_weights_reach_the_gradient(model, monkeypatch):
    rollout = ragged()
    plain = gradient(trainer_for(model), rollout(), monkeypatch)
    bonus = gradient(trainer_for(model, entropy_coef=1), rollout(), monkeypatch)
    assert (bonus - plain).norm() > 0.05 * plain.norm()

    unlikely = rollout()
    unlikely.sampler_logprobs = torch.full((6, 14), -50.0)
    policy_only = gradient(trainer_for(model, value_coef=0), rollout(), monkeypatch)
    capped = gradient(trainer_for(model, value_coef=0, importance_cap=2), unlikely, monkeypatch)
    assert_close(capped, 2 * policy_only)


def test_the_score_lands_on_the_first_end_token(model):
    end = tiny.END
    trainer = trainer_for(model, kl_coef=0, lam=1)
    rollout = Rollout.from_tokens([[1, 5], [1]], [[7, end, end], [7, 8, 9]], [2.5, 1])
    rollout = trainer.scorer.completed(rollout, "policy")
    signals = Signals.of(rollout, rollout.scores, 0, None)
    assert signals.mask.tolist() == [[1, 1, 0], [1, 1, 1]]
    assert_close(
        trainer.objective.advantages(signals).returns, torch.tensor([[2.5, 2.5, 0], [1, 1, 1]])
    )


def test_a_loss_mask_leaves_tokens_out(model):
    replies, mask = [[7, tiny.END, 9, 10, tiny.END], [7, 8]], [[1, 1, 0, 1, 0], [0, 0]]
    row = trainer_for(model).step(Rollout.from_tokens([[1], [1]], replies, loss_mask=mask))
    assert row["tokens/responses_len_mean"] == 1.5


def test_replies_that_are_a_lone_end_token(model):
    row = trainer_for(model).step(Rollout.from_tokens([[1, 5]] * 4, [[tiny.END]] * 4))
    assert all(map(math.isfinite, row.values()))


def test_full_kl_is_the_estimators_expectation(model):
    exact, sampled = (
        trainer_for(model, kl_kind=kind, batch_size=400, steps=1, learning_rate=1e-9).train(
            PROMPTS
        )[0]
        for kind in ("full", "k3")
    )
    assert exact["objective/kl"] == pytest.approx(sampled["objective/kl"], rel=0.2)


@pytest.mark.parametrize(("target", "factor"), [(1e-3, 1.02), (1e3, 0.98)])
def test_the_kl_coefficient_adapts(model, target, factor):
    settings = {"adaptive_kl_target": target, "adaptive_kl_horizon": 80, "kl_kind": "k2"}
    first, second = trainer_for(model, **settings).train(PROMPTS)
    assert second["objective/kl_coef"] == pytest.approx(first["objective/kl_coef"] * factor)


def test_a_target_kl_stops_the_step_early(model):
    history = trainer_for(model, epochs=9, learning_rate=0.05, target_kl=1e-4).train(PROMPTS)
    assert [row["ppo/updates"] for row in history] == [2, 2]


def test_scores_are_scaled_clipped_and_penalised(model):
    trainer = trainer_for(model, score_scaling="normalize", score_clip=1, missing_end_penalty=5)
    trainer.control.shape_scores(trainer.config, torch.tensor([1.0, 3]), None)
    shaped = trainer.control.shape_scores(
        trainer.config, torch.tensor([5.0, 7, 4]), [True, True, False]
    )
    assert shaped.tolist() == pytest.approx([5**-0.5, 1, -5])


def test_critic_warm_up_and_the_schedule(model):
    policy = model.adapters["policy"]
    factors, head = weights(policy.factors), policy.head_weight.clone()
    trainer = trainer_for(model, steps=4, critic_warmup_steps=2, schedule="linear")
    changed = []

    def note(row, rollout):
        changed.append(
            (
                not torch.equal(weights(policy.factors), factors),
                not torch.equal(policy.head_weight, head),
            )
        )

    history = trainer.train(PROMPTS, note)
    assert changed == [(False, True)] * 2 + [(True, True)] * 2
    assert [row["ppo/learning_rate"] for row in history] == pytest.approx([0, 0, 3e-4, 1.5e-4])


def test_the_policy_and_the_value_head_are_clipped_apart(model, monkeypatch):
    trainer, norms = trainer_for(model, max_grad_norm=1e-3), []

    def record():
        for group in trainer.optimizer.adam.param_groups:
            norms.append(torch.cat([x.grad.flatten() for x in group["params"]]).norm().item())

    monkeypatch.setattr(trainer.optimizer.adam, "step", record)
    assert trainer.step(ragged()())["ppo/grad_norm"] > 0.01
    assert norms == pytest.approx([1e-3] * 8, rel=1e-3)


def test_the_average_follows_the_policy(model):
    before = weights(model.adapters["policy"])
    trainer_for(model, steps=1, ema_decay=0.75).train(PROMPTS)
    expected = 0.75 * before + 0.25 * weights(model.adapters["policy"])
    assert_close(weights(model.adapters["policy-ema"]), expected)


def test_the_pretraining_term_is_learned(model):
    settings = {"pretrain_coef": 5, "pretrain_texts": ["w1 w2 w3 w4"], "learning_rate": 3e-3}
    history = trainer_for(model, steps=5, **settings).train(PROMPTS)
    assert history[-1]["ppo/loss/pretrain"] < 0.7 * history[0]["ppo/loss/pretrain"]


def test_a_critic_from_the_reward_or_on_a_smaller_model(model, tmp_path):
    small = MultiAdapterModel.from_pretrained(tiny.save(tmp_path, hidden_size=16))
    critics = {
        "critic": model.copy_adapter("reward", "critic", head="critic"),
        small: small.add_adapter("critic", head="critic"),
    }
    for critic, adapter in critics.items():
        before, head = weights(adapter), model.adapters["policy"].head_weight.clone()
        trainer_for(model, critic=critic).train(PROMPTS)
        assert not torch.equal(weights(adapter), before)
        assert torch.equal(model.adapters["policy"].head_weight, head)


def test_weighted_rewards_share_one_pass(model, monkeypatch):
    tiny.randomise(model.add_adapter("second", head="score"))
    passes, forward = [], model.forward
    monkeypatch.setattr(model, "forward", lambda *x, **k: passes.append(x[2]) or forward(*x, **k))

    def bonus(prompts, replies, level):
        return level

    trainer = trainer_for(model, [("reward", 1), ("second", -2), (bonus, 0.5)])
    rollout = trainer.rollout([{"prompt": "good", "level": 4, "unused": 0}])
    assert passes == [["reference", "reward", "second"]]
    out = forward(torch.tensor([rollout.prompt_ids[0] + rollout.reply_ids[0]]), None, passes[0])
    assert_close(rollout.scores, out["reward"].scores - 2 * out["second"].scores.detach() + 2)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda prompts, replies: [math.nan] * len(replies), "the reward is nan"),
        (lambda prompts, replies: 1 / 0, "raised ZeroDivisionError"),
        (lambda prompts, replies: [1.0], "one number for each of the 8 replies"),
    ],
)
def test_a_broken_reward_stops_before_any_change(model, reward, message):
    before, trainer = weights(model.adapters["policy"]), trainer_for(model, reward)
    with pytest.raises(TrainingError, match=message):
        trainer.train(PROMPTS)
    assert torch.equal(weights(model.adapters["policy"]), before)
    assert not trainer.mid_step


def test_a_gradient_that_is_not_finite_is_not_applied(model):
    model.adapters["policy"].head_bias.data.fill_(3e38)
    before = weights(model.adapters["policy"])
    with pytest.raises(TrainingError, match="not finite"):
        trainer_for(model, "reward", value_clip=None).train(PROMPTS)
    assert torch.equal(weights(model.adapters["policy"]), before)


def test_long_prompts_are_refused_or_cut_before_training(model, caplog):
    prompts = ["good", "w1 " * 90 + "bad"]
    with pytest.raises(InputError, match=r"prompt 1 has 92 tokens.*max_prompt_tokens to 88"):
        trainer_for(model).train(prompts)
    trainer = trainer_for(model, max_prompt_tokens=3)
    trainer.train(prompts)
    assert "1 of 2 prompts exceed 3 tokens" in caplog.text
    assert trainer.rollout(prompts[1:]).prompt_ids == [[tiny.START, 8, 4]]


def test_bent_sampling_is_warned_of(model, caplog):
    trainer_for(model, top_k=5)
    assert "biases the KL estimate" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 8, "mini_batch_size": 3}, "must divide"),
        ({"min_new_tokens": 30, "max_new_tokens": 20}, "min_new_tokens is 30"),
        ({"learning_rate": math.nan}, "learning_rate is nan"),
        ({"kl_coef": -1}, "0 or more"),
        ({"kl_kind": "k9"}, "must be one of"),
        ({"steps": 0}, "above 0"),
        ({"epochs": 1.5}, "whole number"),
        ({"warmup_steps": 1.5}, "whole number, or a share"),
        ({"algorithm": "grpo", "group_size": 8, "mini_batch_size": 4}, "would split groups"),
        ({"adaptive_kl_target": 6, "kl_coef": 0}, "must start above 0"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        PPOConfig(**settings)
