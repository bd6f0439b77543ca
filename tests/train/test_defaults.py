"""The settings that follow the job, and what is measured of a batch's replies."""

import pytest
import tiny
import torch

import fastppo
from fastppo import MultiAdapterModel, PPOConfig, PPOTrainer, Rollout
from fastppo.config.defaults import JobTraits, settled
from fastppo.train.batching.batches import mini_batches
from fastppo.train.monitor.replies import loops
from fastppo.train.update.optimizer import schedule_factor


def length(prompts, replies):
    return [len(reply) for reply in replies]


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, (8, 32, 32)),
        ({"batch_size": 4}, (4, 4, 4)),
        ({"batch_size": 12}, (6, 12, 12)),
        ({"batch_size": 11}, (11, 11, 11)),
        ({"group_size": 6}, (6, 36, 36)),
        ({"group_size": 64}, (64, 64, 64)),
        ({"mini_batch_size": 4}, (4, 32, 4)),
        ({"mini_batch_size": 48}, (8, 48, 48)),
    ],
)
def test_a_groups_sizes_give_way_to_those_that_are_set(given, sizes):
    config = settled(PPOConfig(algorithm="grpo", **given))
    assert (config.group_size, config.batch_size, config.mini_batch_size) == sizes
    assert config.epochs == 1


@pytest.mark.parametrize(
    ("given", "job", "longest"),
    [
        ({}, JobTraits(8192, replies_end=True), 512),
        ({}, JobTraits(8192), 20),
        ({}, JobTraits(512, replies_end=True), 256),
        ({"max_prompt_tokens": 900}, JobTraits(1024, replies_end=True), 124),
        ({"min_new_tokens": 30}, JobTraits(), 30),
        ({"max_new_tokens": 7}, JobTraits(8192, replies_end=True), 7),
    ],
)
def test_a_reply_gets_room_to_finish(given, job, longest):
    assert settled(PPOConfig(**given), job).max_new_tokens == longest


def test_a_trainer_tells_a_chat_model_from_one_that_continues_text(model):
    assert PPOTrainer(model).config.max_new_tokens == model.context // 2
    model.tokenizer.chat_template = None
    assert PPOTrainer(model).config.max_new_tokens == 20


@pytest.mark.parametrize(
    ("given", "reward", "kl_coef"),
    [
        ({"algorithm": "grpo"}, length, 0),
        ({"algorithm": "rloo"}, [length, ("reward", 0)], 0),
        ({"algorithm": "grpo"}, "reward", 0.05),
        ({"algorithm": "rloo"}, [length, "reward"], 0.05),
        ({"algorithm": "grpo", "adaptive_kl_target": 3}, length, 0.05),
        ({"algorithm": "grpo", "kl_coef": 0.2}, length, 0.2),
        ({"algorithm": "rloo", "kl_kind": "full"}, length, 0.05),
        ({}, length, 0.05),
    ],
)
def test_groups_have_a_kl_term_only_for_a_learned_reward(model, given, reward, kl_coef):
    assert PPOTrainer(model, PPOConfig(**given), reward).config.kl_coef == kl_coef


def test_a_step_of_groups_is_one_update_with_no_value_loss(model):
    config = PPOConfig(algorithm="grpo", steps=1, max_new_tokens=3)
    (row,) = PPOTrainer(model, config, length).train(["w1", "w2"])
    assert row["ppo/updates"] == 1
    assert not [key for key in row if "val" in key]


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo"])
def test_the_exact_kl_is_logged_without_a_penalty(model, algorithm):
    config = PPOConfig(algorithm=algorithm, kl_kind="full", kl_coef=0, steps=1, max_new_tokens=3)
    (row,) = PPOTrainer(model, config, length).train(["w1", "w2"])
    assert row["objective/kl"] > 0


def test_no_group_is_split_between_mini_batches():
    config = settled(PPOConfig(algorithm="grpo", group_size=4, mini_batch_size=8, epochs=2))
    updates = list(mini_batches(config, 32, 4, step=0))
    assert [(x // 4).unique(return_counts=True)[1].tolist() for x in updates] == [[4, 4]] * 8
    assert sorted(torch.cat(updates[:4]).tolist()) == list(range(32))
    assert not torch.equal(torch.cat(updates[:4]), torch.cat(updates[4:]))


def test_a_warm_up_below_one_is_a_share_of_the_run():
    share, count = (
        [schedule_factor(PPOConfig(warmup_steps=x), step, 45) for step in range(45)]
        for x in (0.1, 5)
    )
    assert share == count
    assert share[4] < share[5] == 1


def test_a_few_pairs_are_passed_over_several_times():
    config = fastppo.RewardConfig()
    assert [config.epochs_for(count) for count in (8, 120, 1700)] == [4, 3, 1]
    assert set(config.junk) == {"repeated", "empty", "cut-off", "off-topic"}


def test_pass_at_k_counts_one_reward(model):
    def correct(prompts, replies):
        return [0] * len(replies)

    def form(prompts, replies):
        return [1] * len(replies)

    trainer = PPOTrainer(model, PPOConfig(max_new_tokens=2), [correct, (form, 0.1), form])
    assert trainer.evaluate(["w1"], samples=2)["eval/pass@2"] == 0
    assert trainer.evaluate(["w1"], samples=2, pass_reward="form")["eval/pass@2"] == 1
    with pytest.raises(fastppo.InputError, match="one of correct, form"):
        trainer.evaluate(["w1"], samples=2, pass_reward="right")


def test_a_loop_is_told_from_a_long_text_that_reuses_its_words():
    assert loops([1, 2, 3] * 7)
    assert loops([*range(200), *[*range(300, 330)] * 10])
    assert not loops([1, 1, 1])
    assert not loops([token for number in range(100) for token in (1, 2, 3, 4, 100 + number)])


def shares(model, reward, replies, **columns):
    prompts = [[10 + row] for row in range(len(replies))]
    trainer = PPOTrainer(model, PPOConfig(batch_size=len(replies)), reward)
    row = trainer.step(Rollout.from_tokens(prompts, replies, columns=columns))
    return [round(row[f"replies/{x}"], 2) for x in ("sameness", "degenerate_share")]


def test_replies_that_copy_one_another_are_degenerate_unless_they_are_right(model):
    def checked(prompts, replies, answer):
        return [float(x.strip() == y) for x, y in zip(replies, answer, strict=True)]

    same = [[3, tiny.END]] * 4
    assert shares(model, "reward", same) == shares(model, length, same) == [1, 1]
    assert shares(model, checked, same, answer=["good"] * 3 + ["bad"]) == [1, 0.25]
    assert shares(model, lambda prompts, replies: [1, 1, 1, 0], same) == [1, 0.25]
    assert shares(model, lambda prompts, replies: [1, 1, 1, 1], same) == [1, 1]
    assert shares(model, "reward", [[20 + x, 30 + x] for x in range(4)]) == [0, 0]
    # A rule may ask for one form of reply, but a learned reward that does is being gamed.
    one_form = [[20, 21, 22, 23, 30 + x] for x in range(4)]
    assert shares(model, length, one_form) == [0.67, 0]
    assert shares(model, "reward", one_form) == [0.67, 1]


def test_a_saved_policy_carries_a_tokenizer_that_was_changed(llama, tmp_path):
    from fastppo.commands.inputs.stored_policy import StoredPolicy

    model = MultiAdapterModel.from_pretrained(llama)
    model.add_adapter("policy")
    model.tokenizer.chat_template = "{{ messages[0].content }} w9"
    model.save_adapter("policy", tmp_path)
    loaded = StoredPolicy(policy=tmp_path).load()
    assert loaded.text.render([{"role": "user", "content": "w1"}]) == "w1 w9"
