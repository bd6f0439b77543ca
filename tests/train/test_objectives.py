"""The settings of the group objectives, through whole steps."""

import math
from statistics import fmean

import pytest
import tiny
import torch
from torch.testing import assert_close
from train.one_step import one_step

from fastppo import InputError, MultiAdapterModel, PPOConfig, PPOTrainer, Rollout
from fastppo.config.defaults import settled
from fastppo.train.objectives import OBJECTIVES, Signals
from fastppo.train.objectives.groups import Groups
from fastppo.train.objectives.importance import importance_weights

PROMPTS = [[3, 4]] * 3 + [[5]] * 3
SCORES = [1.0, 0, 3, 2, 2, 2.5]
GRPO = {"algorithm": "grpo", "group_size": 3}
FORMS = [("clip", "constant"), ("gspo", "reply"), ("cispo", "token")]


@pytest.fixture
def model(llama):
    """In float32, where a gradient is linear in the loss."""
    model = MultiAdapterModel.from_pretrained(llama, "float32", device="cpu")
    tiny.randomise(model.add_adapter("policy", rank=4))
    return model


def stale_rollout(model, ended=None, masked=(), scores=SCORES):
    """Sampled from another policy, so that ratios are clipped; one reply has a gap."""
    torch.manual_seed(1)
    replies = tiny.random_rows(3, 9, 2, 7, 4, 5)
    mask = [[row not in masked] * len(reply) for row, reply in enumerate(replies)]
    mask[1][3:6] = [False] * 3
    rollout = Rollout.from_tokens(PROMPTS, replies, scores, mask, ended=ended)
    rollout = PPOTrainer(model).scorer.completed(rollout, "policy")
    rollout.logprobs = rollout.logprobs + 0.4 * torch.randn(rollout.logprobs.shape)
    return rollout


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.parametrize(("loss", "aggregation"), FORMS)
def test_micro_batches_add_up_to_the_mini_batch(model, algorithm, loss, aggregation):
    settings = {"algorithm": algorithm, "group_size": 3, "loss": loss, "aggregation": aggregation}
    settings |= {"clip": 0.05, "clip_high": 1.1 if loss == "cispo" else 0.1}
    row, grads = one_step(model, stale_rollout(model), **settings)
    by_rows, their_grads = one_step(model, stale_rollout(model), **settings, micro_batch_size=1)
    assert row["ppo/policy/clipfrac"] > 0
    assert (row.get("ppo/loss/value", 0) > 0) == ("ppo/loss/value" in row) == (algorithm == "ppo")
    assert by_rows == pytest.approx(row, rel=1e-4, abs=1e-6)
    assert_close(their_grads, grads, rtol=1e-3, atol=1e-6)


def test_rows_that_take_no_pass_still_count_in_the_mean(model):
    """A flat group is left out of the passes, unless target_kl reads it."""
    settings = GRPO | {"aggregation": "reply", "kl_coef": 0}
    _, skipped = one_step(model, stale_rollout(model, scores=[1, 0, 3, 2, 2, 2]), **settings)
    rollout = stale_rollout(model, scores=[1, 0, 3, 2, 2, 2])
    assert_close(skipped, one_step(model, rollout, **settings, target_kl=99.0)[1])


def test_a_constant_mean_scales_the_policys_part_and_the_kls_alike(model):
    row, by_token = one_step(model, stale_rollout(model), **GRPO, kl_coef=1.0)
    _, constant = one_step(
        model, stale_rollout(model), **GRPO, kl_coef=1.0, aggregation="constant", max_new_tokens=20
    )
    share = row["tokens/responses_len_mean"] / 20
    assert_close(constant, [share * x for x in by_token])


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_clip_high_frees_the_upper_bound(model, algorithm):
    settings = {"algorithm": algorithm, "group_size": 3}
    rows = [one_step(model, stale_rollout(model), **settings, clip_high=x)[0] for x in (None, 9.0)]
    assert 0 < rows[1]["ppo/policy/clipfrac"] < rows[0]["ppo/policy/clipfrac"]


@pytest.mark.parametrize(("loss", "aggregation"), FORMS)
def test_an_unfinished_reply_counts_in_its_group_but_not_in_the_loss(model, loss, aggregation):
    settings = GRPO | {"loss": loss, "aggregation": aggregation, "micro_batch_size": 1}
    ended = [False, True, True, True, False, True]
    row, grads = one_step(model, stale_rollout(model, ended), **settings, mask_unfinished=True)
    assert_close(grads, one_step(model, stale_rollout(model, masked=(0, 4)), **settings)[1])
    assert row["tokens/responses_len_mean"] == 27 / 6


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_step_with_no_finished_reply_has_no_gradient(model, algorithm):
    rollout = stale_rollout(model, [False] * 6)
    row, _ = one_step(model, rollout, algorithm=algorithm, group_size=3, mask_unfinished=True)
    assert row["ppo/grad_norm"] == 0


@pytest.mark.parametrize(
    ("scale", "spreads"),
    [("group", [1, 4]), ("batch", [math.sqrt(17.6)] * 2), ("none", [1, 1]), ("mean", [2, 8])],
)
def test_worked_advantage_scales(scale, spreads):
    zeros, mask = torch.zeros(6, 1), torch.ones(6, 1, dtype=torch.bool)
    scores = torch.tensor([1.0, 2, 3, 4, 8, 12])
    signals = Signals(scores=scores, logp=zeros, ref_logp=zeros, values=zeros, mask=mask, kl_coef=0)
    config = settled(PPOConfig(**GRPO, batch_size=6, advantage_scale=scale))
    found = OBJECTIVES["grpo"](config).advantages(signals).advantages.view(2, 3)
    expected = torch.tensor([[-1, 0, 1], [-4, 0, 4]]) / torch.tensor(spreads)[:, None]
    assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("scores", "first_group"),
    [
        ([1, 0, 0, 0, 0, 1, 1, 1], [3, -1, -1, -1]),
        ([1, 0, 0, 0, 0, 1, math.nan, 1], [3, -1, -1, -1]),
        ([1, 0, 0, 0, 0, 1, 0.5, 1], [1.5, -0.5, -0.5, -0.5]),
        ([1, 0, 0, 0, -1, 1, 1, 1], [1.5, -0.5, -0.5, -0.5]),
    ],
)
def test_by_default_only_a_step_of_passes_and_fails_is_divided_by_the_mean(scores, first_group):
    scores = torch.tensor(scores).float()
    found = Groups.of(scores, ~scores.isnan(), 4).above_mean(PPOConfig().advantage_scale)
    assert found[0].tolist() == pytest.approx(first_group, abs=1e-3)


def test_the_mean_weighs_a_rare_success_most_and_takes_no_score_below_0():
    scores = torch.tensor([1.0, 0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 9, 9])
    found = Groups.of(scores, scores < 9, 4).above_mean("mean")
    assert_close(found[:3], torch.tensor([[3, -1, -1, -1], [1 / 3] * 3 + [-1], [0] * 4]))
    assert found[3, :2].tolist() == [1, -1]
    with pytest.raises(InputError, match="scores of 0 or more, but one is -1"):
        Groups.of(scores - 1, None, 4).above_mean("mean")


@pytest.mark.parametrize(
    ("level", "mode", "expected"),
    [
        ("token", "truncate", [[2, 0.25], [1.5, 1.5]]),
        ("token", "mask", [[0, 0.25], [1.5, 1.5]]),
        ("reply", "truncate", [[0.75, 0.75], [2, 2]]),
        ("reply", "mask", [[0.75, 0.75], [0, 0]]),
    ],
)
def test_worked_importance_weights(level, mode, expected):
    ratios = torch.tensor([[3, math.nan, 0.25], [1.5, 99, 1.5]])
    mask = torch.tensor([[True, False, True]] * 2)
    weights = importance_weights(ratios.log(), torch.zeros(2, 3), mask, 2.0, level, mode)
    assert_close(weights[:, ::2], torch.tensor(expected).float())


def test_the_importance_settings_reach_the_loss(model):
    def gradient(**settings):
        rollout = stale_rollout(model)
        rollout.sampler_logprobs = rollout.logprobs - 0.4  # 1.49 a token, over 2 for each reply
        return one_step(model, rollout, **GRPO, kl_coef=0, **settings)[1]

    plain = gradient()
    by_reply = {"importance_cap": 2.0, "importance_level": "reply"}
    assert_close(gradient(importance_cap=2.0), [math.exp(0.4) * x for x in plain])
    assert_close(gradient(**by_reply), [2 * x for x in plain])
    assert not any(map(torch.any, gradient(**by_reply, importance_mode="mask")))


ROWS = [{"prompt": f"w{i}", "number": i} for i in range(12)]
RESAMPLING = GRPO | {"batch_size": 12, "max_new_tokens": 5, "resample_flat_groups": True}


def odd_prompts_differ(prompts, replies, number):
    return [n % 2 * sum(map(ord, x)) / 100 for n, x in zip(number, replies, strict=True)]


def test_flat_groups_give_way_to_those_of_other_prompts(model):
    trainer = PPOTrainer(model, PPOConfig(**RESAMPLING, resample_rounds=20), odd_prompts_differ)
    batch = next(trainer.batches(ROWS))
    kept = {place: row["number"] for place, row in enumerate(batch) if row["number"] % 2}
    assert 0 < len(kept) < 4
    rollout = trainer.rollout(batch)
    numbers = rollout.columns["number"]
    assert all(numbers[3 * place] == number for place, number in kept.items())
    assert rollout.prompts == [f"w{n}" for n in numbers]
    assert_close(rollout.scores, torch.tensor(odd_prompts_differ([], rollout.replies, numbers)))
    row = trainer.step(rollout)
    assert (row["objective/flat_groups"], row["ppo/policy/first_ratio_error"]) == (0, 0)
    assert row["objective/resampled_groups"] >= 4 - len(kept)
    assert row["env/sampled_reward_mean"] < row["env/reward_mean"]
    assert trainer.control.score_count == 12


def test_resampling_is_bounded(model):
    sizes = []

    def nothing(prompts, replies):
        sizes.append(len(replies))
        return [0] * len(replies)

    (row,) = PPOTrainer(model, PPOConfig(**RESAMPLING, steps=1), nothing).train(ROWS[:2])
    assert sizes == [12] * 4
    assert (row["objective/flat_groups"], row["objective/resampled_groups"]) == (1, 12)


def test_a_run_that_resamples_resumes_exactly(model):
    config = PPOConfig(**RESAMPLING, steps=3, score_scaling="scale")
    whole, states = PPOTrainer(model, config, odd_prompts_differ), []
    history = whole.train(ROWS, lambda *_: states.append(whole.state_dict()))
    assert all(row["objective/resampled_groups"] for row in history[1:])
    resumed = PPOTrainer(model, config, odd_prompts_differ)
    resumed.load_state_dict(states[0])
    resumed.train(ROWS)
    for name, x in resumed.state_dict().items():
        assert torch.equal(x, states[-1][name]) if torch.is_tensor(x) else x == states[-1][name]


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "aggregation"), FORMS)
def test_each_loss_learns(llama, loss, aggregation):
    def goodness(prompts, replies):
        return [reply.split().count("good") for reply in replies]

    model = MultiAdapterModel.from_pretrained(llama)
    model.add_adapter("policy", seed=0)
    settings = {"steps": 25, "max_new_tokens": 8, "learning_rate": 3e-3, "kl_coef": 0}
    config = PPOConfig(algorithm="grpo", loss=loss, aggregation=aggregation, **settings)
    rewards = [row["env/reward_mean"] for row in PPOTrainer(model, config, goodness).train(ROWS)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.75


@pytest.mark.slow
def test_distillation_nears_the_teacher(model):
    tiny.randomise(model.add_adapter("teacher", rank=4), 0.2).requires_grad_(False)
    settings = {"steps": 8, "batch_size": 256, "max_new_tokens": 1, "learning_rate": 1e-2}
    history = PPOTrainer(model, PPOConfig(algorithm="distill", epochs=1, **settings)).train(["w1"])
    kl = [row["distillation/kl"] for row in history]
    assert abs(fmean(kl[-3:])) < 0.5 * kl[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "dapo"}, "must be one of"),
        ({"loss": "cispo", "clip_high": 0.28}, "cap on the ratio itself"),
        ({"advantage_scale": "none"}, "advantage_scale is for grpo"),
        (GRPO | {"advantage_scale": "mean", "missing_end_penalty": 1.0}, "scores of 0 or more"),
        ({"resample_flat_groups": True}, "is for grpo and rloo"),
        ({"algorithm": "grpo", "resample_rounds": 9}, "without resample_flat_groups"),
        ({"importance_mode": "mask"}, "without importance_cap"),
        ({"algorithm": "distill", "kl_coef": 0.3}, "no KL penalty"),
        ({"algorithm": "distill", "lam": 0.5}, "lam is for ppo"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        PPOConfig(**settings)
