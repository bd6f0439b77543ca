"""fastppo.trl beside TRL's own trainers: the same rollouts give the same logs and weights."""

import engine_kit as kit
import peft
import pytest
import torch
import transformers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kit.saved_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def compare(folder, tmp_path, record_property, monkeypatch):
    kit.in_order(monkeypatch)

    def run(algorithm="GRPO", **options):
        own, theirs = kit.side_by_side(folder, tmp_path, algorithm, **options)
        logs, weights = kit.differences(own, theirs)
        record_property("differences", (logs, weights))
        assert weights < 1e-4
        assert all(row["grad_norm"] > 1e-3 for row in own.state.log_history[:-1])
        return own.state.log_history

    return run


@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "cispo"])
def test_grpo(compare, loss_type, beta):
    history = compare(loss_type=loss_type, beta=beta)
    assert [row["learning_rate"] for row in history[:3]] == pytest.approx(
        [0.01, 0.02 / 3, 0.01 / 3]
    )


@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_rloo(compare, beta):
    compare("RLOO", beta=beta)


STALE = {"num_iterations": 2, "steps_per_generation": 4, "max_steps": 5, "beta": 0.1}


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 0.05, "epsilon_high": 0.1, "delta": 1.2},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.01},
        {"loss_type": "cispo", "epsilon_high": 1.1, "use_bias_correction_kl": False},
        {"loss_type": "bnpo", "entropy_coef": 0.1, "scale_rewards": "batch"},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "scale_rewards": False},
        # In a micro-batch that is one token wide, TRL's logged KL would count masked tokens.
        {"loss_type": "sapo", "mask_truncated_completions": True, "pad_to_multiple_of": 2},
        {"loss_type": "vespo", "off_policy_mask_threshold": 0.01},
        {"algorithm": "RLOO", "normalize_advantages": True, "reward_clip_range": (0.2, 0.9)},
        {"algorithm": "RLOO", "mask_truncated_completions": True, "epsilon_high": 0.3},
    ],
    ids=lambda x: "-".join(map(str, x.values())),
)
def test_several_updates_on_a_generation(compare, options):
    history = compare(**STALE | options)
    clipped = [
        y for row in history for x, y in row.items() if x.endswith(("region_mean", "clip_ratio"))
    ]
    assert not clipped or max(clipped) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "max_steps": 5},
        {"gradient_accumulation_steps": 3, "steps_per_generation": 2, "num_train_epochs": 1.5},
        {"generation_batch_size": 12, "num_iterations": 2, "num_train_epochs": 0.5},
        {"per_device_train_batch_size": 12, "num_train_epochs": 2, "logging_steps": 3},
        {"per_device_train_batch_size": 16, "num_train_epochs": 2, "logging_strategy": "epoch"},
    ],
    ids=["two generations an update", "a short last update", "no alignment", "rows left", "epochs"],
)
def test_the_arithmetic_of_batches(compare, options):
    compare(**{"max_steps": -1, "learning_rate": 0.002} | options)


ADAMW = {"weight_decay": 0.5, "adam_beta1": 0.7, "adam_beta2": 0.9, "max_grad_norm": 0.05}


@pytest.mark.parametrize(
    "options",
    [
        {"lr_scheduler_type": "cosine", "warmup_steps": 2, "max_steps": 5},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0.004}},
        {
            "lr_scheduler_type": "constant_with_warmup",
            "warmup_steps": 0.3,
            "shuffle_dataset": False,
        },
    ],
    ids=lambda x: x["lr_scheduler_type"],
)
def test_schedules_and_adamw(compare, options):
    compare(**ADAMW | options)


def test_full_fine_tuning(compare):
    compare(parts=lambda: {"peft_config": None}, beta=0.1, learning_rate=0.002, **ADAMW)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": None, "task_type": "CAUSAL_LM", "rank_pattern": {"q_proj": 2}},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=["PEFT's targets", "a whole module"],
)
def test_other_lora_configs(compare, options):
    compare(parts=lambda: {"peft_config": kit.lora(**options)}, beta=0.1, learning_rate=0.002)


def test_an_adapter_that_is_given_is_its_own_reference(compare):
    def with_adapter(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, kit.lora(init_lora_weights=False, use_rslora=True))

    history = compare(
        parts=lambda: {"peft_config": None}, start=with_adapter, beta=0.5, learning_rate=0.001
    )
    assert history[0]["kl"] == 0 < history[1]["kl"]


async def sometimes(number, completion_ids, trainer_state, log_metric, **_):
    log_metric("seen/steps", trainer_state.global_step + trainer_state.epoch)
    rows = zip(number, completion_ids, strict=True)
    return [None if ids[0] % 3 == 0 else x * len(ids) / 50 for x, ids in rows]


def rarely(completions, **_):
    return [None if len(x) % 2 else len(x) / 20 for x in completions]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"algorithm": "RLOO", "normalize_advantages": True},
    ],
    ids=str,
)
def test_weighted_rewards_that_leave_replies_unjudged(compare, options):
    parts = {"reward_funcs": [sometimes, rarely]}
    compare(parts=parts.copy, reward_weights=[0.5, -2.0], beta=0.1, **options)


def test_reward_models_by_name_and_loaded(compare, tmp_path):
    kind = transformers.LlamaForSequenceClassification
    names = [kit.saved_model(tmp_path / f"judge-{seed}", seed, kind) for seed in (1, 2)]
    history = compare(parts=lambda: {"reward_funcs": [names[0], kind.from_pretrained(names[1])]})
    assert history[0]["rewards/judge-1/std"] > 0


def test_a_stream(compare):
    compare(parts=lambda: {"train_dataset": kit.prompts().to_iterable_dataset()})
