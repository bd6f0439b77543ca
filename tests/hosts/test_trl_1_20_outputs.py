"""What a script sees of fastppo.trl: callbacks, checkpoints, saved models, trackers, the Hub."""

import json
import re
import shutil
import sys
from concurrent.futures import Future
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace

import engine_kit as kit
import pandas
import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from safetensors.torch import load_file
from torch.testing import assert_close

import fastppo
import fastppo.trl
from fastppo import InputError
from fastppo.errors import warn_once
from fastppo.model.native.forest_pass import ForestPass
from fastppo.train.batching.memory import TokenLimit

IDS = torch.tensor([[3, 4, 5, 6, 7]])
ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kit.saved_model(tmp_path_factory.mktemp("model"))


def weights(trainer):
    return {name: x.detach().clone() for name, x in trainer.model.adapter.tensors().items()}


def on_the_engine(trainer):
    return trainer.model.engine(IDS)["policy"].logprobs.detach()


@torch.no_grad()
def on_transformers(model):
    return model(input_ids=IDS).logits[:, :-1].log_softmax(2).gather(2, IDS[:, 1:, None])[..., 0]


class Listener(transformers.TrainerCallback):
    """Notes each event, and steers at some."""

    def __init__(self):
        self.heard = []

    def __getattribute__(self, name):
        if not name.startswith("on_") or name == "on_prediction_step":
            return object.__getattribute__(self, name)

        def hear(args, state, control, model, optimizer, **_):
            rate = optimizer and name.endswith("optimizer_step") and optimizer.param_groups[0]["lr"]
            has_gradient = any(x.grad is not None for x in model.parameters())
            moment = state.global_step, state.max_steps, state.epoch, state.num_train_epochs
            self.heard.append((name, *moment, rate or 0, has_gradient))
            if name == "on_step_end":
                control.should_save |= state.global_step == 1
                control.should_epoch_stop |= state.global_step == 3
                control.should_training_stop |= state.global_step == 6

        return hear


@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO"])
def test_callbacks_hear_and_steer_what_they_do_in_trl(folder, tmp_path, algorithm):
    options = {"max_steps": -1, "num_train_epochs": 3, "logging_steps": 2, "save_strategy": "epoch"}
    options |= {"eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True}
    found = []
    for kind in (getattr(x, f"{algorithm}Trainer") for x in (fastppo.trl, trl)):
        out, listener = tmp_path / str(len(found)), Listener()
        args = kit.config(out, algorithm, save_total_limit=2, **options)
        data = kit.prompts(8), kit.prompts(2)
        trainer = kind(folder, kit.checksum, args, *data, callbacks=[listener])
        result = trainer.train()
        logged = [set(row) - {"eval_model_preparation_time"} for row in trainer.state.log_history]
        kept = sorted(x.name for x in out.iterdir())
        found.append((listener.heard, logged, kept, result.global_step, sorted(result.metrics)))
    for ours, theirs in zip(*found, strict=True):
        assert ours == theirs
    assert found[0][2] == ["README.md", "checkpoint-3", "checkpoint-6"]


@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO"])
@pytest.mark.parametrize("group", [1, 4])
def test_an_evaluation_gives_trls_figures(folder, tmp_path, algorithm, group):
    options = {"num_generations_eval": group, "per_device_eval_batch_size": 4 * group, "beta": 0.1}
    own = kit.ours(folder, tmp_path, algorithm, **options)
    found = own.evaluate(kit.prompts(4))
    rollout = own.translation.last.rollout
    order = torch.randperm(4, generator=torch.Generator().manual_seed(own.args.seed))
    shuffled = rollout.take(torch.arange(4 * group).view(4, -1)[order].flatten().tolist())
    args = kit.config(tmp_path, algorithm, **options)
    theirs = kit.replaying(algorithm, [shuffled])(folder, kit.checksum, args, kit.prompts())
    expected = theirs.evaluate(kit.prompts(4))
    compared = [x for x in expected if not x.endswith(("time", "second", "entropy"))]
    assert {x: found[x] for x in compared} == pytest.approx(
        {x: expected[x] for x in compared}, abs=1e-5
    )
    named = own.evaluate({"first": kit.prompts(4), "second": kit.prompts(2)})
    assert named["eval_first_reward"] == found["eval_reward"] != named["eval_second_reward"]


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ({"base": "int8"}, {"warmup_steps": 3}),
        ({"peft_config": None}, {"weight_decay": 0.1, "beta": 0.1}),
        ({}, {"num_iterations": 2, "per_device_train_batch_size": 32}),
        ({"train_dataset": kit.prompts(7).to_iterable_dataset()}, {}),
    ],
    ids=["int8", "every weight", "a second epoch", "a stream"],
)
def test_a_resumed_run_has_the_same_bits(folder, tmp_path, parts, options):
    options = options | {"max_steps": 6, "save_strategy": "steps", "save_steps": 2}
    whole = kit.ours(folder, tmp_path, parts=parts, **options)
    whole.train()
    shutil.rmtree(tmp_path / "checkpoint-4")
    (tmp_path / "checkpoint-6" / "trainer_state.json").unlink()  # as a kill leaves it
    resumed = kit.ours(folder, tmp_path, parts=parts, **options)
    rollouts = kit.recording(resumed)
    resumed.train(resume_from_checkpoint=True)
    assert len(rollouts) == 4 // options.get("num_iterations", 1)
    assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    for name in ("loss", "learning_rate", "num_tokens", "epoch", "step"):
        ours, first = ([row.get(name) for row in x.state.log_history] for x in (resumed, whole))
        assert ours == first
    ended = kit.ours(folder, tmp_path, parts=parts, **options)
    assert ended.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6")).global_step == 6
    assert_close(weights(ended), weights(whole), rtol=0, atol=0)


def test_a_generations_first_update_takes_its_kept_activations(folder, tmp_path, monkeypatch):
    rows, layer = [], ForestPass.layer

    def counted(self, index, *rest):
        rows[-1] += self._computed * (index == 0 and torch.is_grad_enabled())
        return layer(self, index, *rest)

    monkeypatch.setattr(ForestPass, "layer", counted)
    found = []
    for free in (1 << 30, 0):
        rows.append(0)
        monkeypatch.setattr("fastppo.train.update.keeping.free_memory", lambda _, free=free: free)
        options = {"num_iterations": 2, "beta": 0.1}
        (trainer := kit.ours(folder, tmp_path, parts={"base": None}, **options)).train()
        found.append(weights(trainer))
    assert 0 < rows[0] < 0.6 * rows[1]  # two of the three updates are a generation's first
    assert_close(*found, rtol=0, atol=0)


def test_what_cannot_be_resumed_is_named(folder, tmp_path):
    with pytest.raises(InputError, match="has no checkpoint to resume from"):
        kit.ours(folder, tmp_path).train(True)
    options = {"max_steps": 1, "save_strategy": "steps"}
    trl.GRPOTrainer(folder, kit.checksum, kit.config(tmp_path, **options), kit.prompts()).train()
    with pytest.raises(InputError, match="written by TRL's own trainer"):
        kit.ours(folder, tmp_path).train(True)
    kit.ours(folder, out := tmp_path / "ours", **options).train()
    for parts, message in (
        ({"peft_config": None}, "match peft_config"),
        ({"peft_config": kit.lora(r=2)}, "other adapters"),
    ):
        with pytest.raises(InputError, match=message):
            kit.ours(folder, out, parts=parts).train(True)
    with pytest.raises(InputError, match="was made for"):
        kit.ours(kit.saved_model(tmp_path / "other", seed=1), out).train(True)


def test_the_best_checkpoint_is_kept_and_loaded(folder, tmp_path):
    def best_at_two(completions, trainer_state, **_):
        return [len(x) / 1000 - abs(trainer_state.global_step - 2) for x in completions]

    options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "max_steps": 9}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "reward"}
    parts = {"reward_funcs": best_at_two, "eval_dataset": kit.prompts(2)}
    parts |= {"callbacks": [transformers.EarlyStoppingCallback(2)]}
    trainer = kit.ours(folder, tmp_path, parts=parts, save_total_limit=1, **options)
    assert trainer.train().global_step == 4
    assert [x.name for x in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    trainer.save_model()
    assert_close(*(load_file(x / ADAPTER) for x in (tmp_path, tmp_path / "checkpoint-2")))


@pytest.mark.parametrize("loaded", [False, True], ids=["by name", "loaded"])
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "every weight"])
def test_every_way_to_the_trained_model_gives_it(folder, tmp_path, lora, loaded):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder) if loaded else folder
    trainer = kit.ours(model, tmp_path, parts={} if lora else {"peft_config": None})
    before = on_transformers(trainer.model)
    assert_close(on_the_engine(trainer), before)
    trainer.train()
    expected = on_the_engine(trainer)
    assert (expected - before).abs().max() > 0.01
    if loaded:
        assert_close(on_transformers(model), expected)
    trainer.save_model(tmp_path / "saved")
    trainer.model.save_pretrained(tmp_path / "again")
    for saved in (tmp_path / "saved", tmp_path / "again"):
        opened = peft.PeftModel.from_pretrained(load(folder), saved) if lora else load(saved)
        assert_close(on_transformers(opened), expected)
        assert transformers.AutoTokenizer.from_pretrained(saved).encode("w3 w4") == [3, 4]
    assert_close(on_transformers(trainer.model), expected)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(trainer.model.generate(IDS, **options), opened.generate(IDS, **options))
    if lora:
        assert_close(on_transformers(trainer.model.merge_and_unload()), expected)


def test_a_loaded_model_has_what_was_learned_before_an_interruption(folder, tmp_path):
    def interrupting(trainer_state, **given):
        if trainer_state.global_step == 2:
            raise KeyboardInterrupt
        return kit.checksum(**given)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    before = on_transformers(model)
    trainer = kit.ours(model, tmp_path, parts={"reward_funcs": interrupting})
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert_close(on_transformers(model), on_the_engine(trainer))
    assert not torch.equal(on_transformers(model), before)
    with pytest.raises(AttributeError, match="as_transformers"):
        trainer.model.get_input_embeddings()


def test_prompts_that_do_not_fit_are_named_before_training(folder, tmp_path, monkeypatch):
    long = Dataset.from_dict({"prompt": ["w3", "w4 " * 2040]})
    for part in ("train_dataset", "eval_dataset"):
        with pytest.raises(InputError, match=r"prompt 1 has 2040 .* 2048; lower max_completion_le"):
            kit.ours(folder, tmp_path, parts={part: long})

    def short_of_memory(model, config):
        return TokenLimit(99 if config.gradient_checkpointing else 13, "recompute")

    assert not kit.ours(folder, tmp_path).translation.algorithm.config.gradient_checkpointing
    monkeypatch.setattr("fastppo.train.ppo.memory_limit", short_of_memory)
    assert kit.ours(folder, tmp_path).translation.algorithm.config.gradient_checkpointing
    with pytest.raises(InputError, match="memory for; recompute; lower max_completion_length"):
        kit.ours(folder, tmp_path, activation_checkpointing=False)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "phi"])
def test_a_loaded_model_of_another_family(folder, tmp_path, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 23}
    sizes |= {"intermediate_size": 64, "num_key_value_heads": 4, "head_dim": 8, "eos_token_id": 1}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.AutoConfig.for_model(family, bos_token_id=None, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    targets = ["c_attn"] if family == "gpt2" else ["q_proj", "v_proj"]
    parts = {"processing_class": transformers.AutoTokenizer.from_pretrained(folder)}
    parts |= {"peft_config": kit.lora(target_modules=targets)}
    if family == "qwen3_moe":
        with pytest.raises(InputError, match="router_aux_loss_coef is None"):
            kit.ours(model, tmp_path, parts=parts)
    trainer = kit.ours(model, tmp_path, parts=parts, router_aux_loss_coef=0.0)
    before = on_transformers(model.eval())
    trainer.train()
    assert_close(on_transformers(model), on_the_engine(trainer))
    assert not torch.equal(on_transformers(model), before)


def test_the_base_is_int8_unless_something_says_otherwise(folder, tmp_path, caplog, monkeypatch):
    def base(options=None, **parts):
        trainer = kit.ours(folder, tmp_path, parts={"base": None} | parts, **options or {})
        return trainer.model.engine.base

    warn_once.cache_clear()
    assert base() == base({"model_init_kwargs": {"dtype": torch.float32}}) == "int8"
    assert caplog.text.count("--base float32") == 1
    assert base(peft_config=None) == "float32"
    assert base({"model_init_kwargs": {"dtype": "bfloat16"}}, peft_config=None) == "bfloat16"
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert base(quantization_config=four_bits) == "nf4"
    assert base({"model_init_kwargs": {"quantization_config": four_bits}}) == "nf4"
    assert base(quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True)) == "int8"
    with pytest.raises(InputError, match="add a peft_config"):
        base(quantization_config=four_bits, peft_config=None)
    monkeypatch.setenv("FASTPPO_BASE", "bfloat16")
    assert base() == "bfloat16"
    with pytest.raises(InputError, match="quantization_config says nf4"):
        base(quantization_config=four_bits)


@pytest.mark.parametrize("bits", ["4", "8"])
def test_a_model_that_bitsandbytes_has_loaded(folder, tmp_path, bits):
    settings = transformers.BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, device_map="cpu"
    )
    before = on_transformers(model)
    trainer = kit.ours(model, tmp_path, parts={"base": None})
    assert trainer.model.engine.base == {"4": "nf4", "8": "int8"}[bits]
    assert_close(on_the_engine(trainer), before, atol=0.15, rtol=0)
    trainer.train()
    assert_close(on_transformers(model), on_the_engine(trainer), atol=0.15, rtol=0)
    assert (on_transformers(model) - before).abs().max() > 0.15


def test_the_sampling_settings_are_followed(folder, tmp_path):
    def sampled(**options):
        trainer = kit.ours(folder, tmp_path, **options)
        trainer.evaluate(kit.prompts(4))
        return trainer.translation.last.rollout

    assert len({tuple(x) for x in sampled().reply_ids}) > 8
    cold = {"generation_kwargs": {"temperature": 1e-4}}
    for options in ({"top_k": 1}, {"top_p": 0.01}, {"min_p": 1.0}, cold):
        assert len({tuple(x) for x in sampled(**options).reply_ids}) <= 4
    exact = sampled(generation_kwargs={"min_new_tokens": 5, "max_new_tokens": 5})
    assert {len(x) for x in exact.reply_ids} == {5}
    stopped = sampled(generation_kwargs={"stop_strings": ["w9"]}).reply_ids
    assert any(9 in x for x in stopped)
    assert not any(9 in x[:-1] for x in stopped)


def test_rewards_get_trls_keywords(folder, tmp_path):
    seen = []

    def watch(**given):
        seen.append(given)
        return [0.0] * len(given["prompts"])

    data = kit.prompts().add_column("completion", ["not this"] * 16)
    for unused in (False, True):
        args = kit.config(tmp_path, max_steps=1, remove_unused_columns=unused)
        trainers = [x.GRPOTrainer(folder, watch, args, data) for x in (fastppo.trl, trl)]
        for trainer in trainers:
            trainer.train()
        ours, theirs = seen[-2:]
        assert ours.keys() == theirs.keys()
        assert ("number" in ours) != unused
        assert ours["trainer_state"] is trainers[0].state


def test_trackers_get_the_logs_and_the_completions(folder, tmp_path, monkeypatch, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def noting(completions, log_extra, **_):
        log_extra("size", list(map(len, completions)))
        return list(map(len, completions))

    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    options = {"report_to": "tensorboard", "log_completions": True, "log_unique_prompts": True}
    trainer = kit.ours(folder, tmp_path, parts={"reward_funcs": noting}, **options)
    tables = []
    mock = SimpleNamespace(run=1, log=tables.append, Table=lambda dataframe: dataframe)
    monkeypatch.setitem(sys.modules, "wandb", mock)
    trainer.args.report_to.append("wandb")
    trainer.train()
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    rewards = [row["reward"] for row in trainer.state.log_history[:3]]
    assert [x.value for x in board.Scalars("train/reward")] == pytest.approx(rewards)
    table = pandas.read_parquet(tmp_path / "completions" / "completions_00002.parquet")
    assert list(table) == ["step", "prompt", "completion", "noting", "size", "advantage"]
    assert table["noting"].mean() == table["size"].mean() == pytest.approx(rewards[1])
    assert list(tables[1]["completions"]["completion"]) == list(table["completion"][::4])
    assert "Advantage" in capsys.readouterr().out


def test_pushing_to_a_mock_of_the_hub(folder, tmp_path, monkeypatch):
    uploads = []

    def upload_folder(repo_id, folder_path, commit_message, path_in_repo=None, **_):
        files = {x.name for x in Path(folder_path).iterdir()}
        uploads.append((repo_id, commit_message, path_in_repo, files))
        (done := Future()).set_result(None)
        return done

    def create_repo(name, **_):
        return SimpleNamespace(repo_id=f"me/{name}")

    api = SimpleNamespace(create_repo=create_repo, upload_folder=upload_folder)
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: api)
    options = {"push_to_hub": True, "hub_model_id": "tuned", "hub_strategy": "checkpoint"}
    trainer = kit.ours(folder, tmp_path, save_strategy="steps", **options)
    trainer.train()
    trainer.push_to_hub(dataset_name="words")
    assert [x[:3] for x in uploads] == [
        ("me/tuned", "Training in progress, step 3", None),
        ("me/tuned", "Training in progress, step 3, checkpoint", "last-checkpoint"),
        ("me/tuned", "End of training", None),
    ]
    assert all({ADAPTER, "adapter_config.json", "tokenizer.json"} <= x[3] for x in uploads)
    assert "- fastppo" in (tmp_path / "README.md").read_text()
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 4


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_every_field_is_in_the_table_once(name):
    table = getattr(fastppo.trl, f"{name}Trainer").field_table
    declared = [x.name for x in fields(getattr(trl, f"{name}Config")) if x.init]
    assert sorted(table.names) == sorted(declared)


def test_an_honoured_field_is_read_and_one_without_effect_changes_nothing(folder, tmp_path):
    homes = [*Path(fastppo.trl.__file__).parent.glob("*.py")]
    books = Path(transformers.__file__).parent
    homes += [*books.glob("trainer*.py"), books / "training_args.py"]
    homes += [books / "integrations" / "integration_utils.py"]
    source = "".join(x.read_text() for x in homes)
    for kind in (fastppo.trl.GRPOTrainer, fastppo.trl.RLOOTrainer):
        read = re.findall(r'(?:args\.|self\.|args, ")(?=(\w+))', source)
        assert set(kind.field_table.honoured.split()) - set(read) == set()

    options = {"bf16": True, "gradient_checkpointing": False, "use_vllm": True, "use_cache": True}
    options |= {"pad_to_multiple_of": 8, "use_liger_kernel": True, "cast_lm_head_to_fp32": True}
    options |= {"label_smoothing_factor": 0.1, "dataloader_num_workers": 2, "torch_compile": True}
    found = []
    for given in ({}, options):
        (trainer := kit.ours(folder, tmp_path, **given)).train()
        found.append(weights(trainer))
    assert_close(*found, rtol=0, atol=0)


REFUSED = {
    "optim": "sgd",
    "optim_args": "momentum=0.9",
    "optim_target_modules": ["q_proj"],
    "model_init_kwargs": {"rope_theta": 5},
    "router_aux_loss_coef": 0.1,
    "neftune_noise_alpha": 5.0,
    "sync_ref_model": True,
    "debug": ["underflow_overflow"],
    "train_sampling_strategy": "sequential",
    "accelerator_config": SimpleNamespace(split_batches=True),
    "deepspeed": "zero3.json",
    "fsdp": True,
    "parallelism_config": SimpleNamespace(tp_size=2),
    "max_completion_length": None,
    "generation_kwargs": {"num_beams": 2},
    "repetition_penalty": 1.1,
    "vllm_structured_outputs_regex": "a+",
    "loss_type": "newer",
    "importance_sampling_level": "word",
    "scale_rewards": "rank",
    "multi_objective_aggregation": "product",
    "top_entropy_quantile": 0.2,
    "use_adaptive_entropy": True,
    "log_completions_hub_repo": "me/logs",
}


@pytest.mark.parametrize("name", fastppo.trl.GRPOTrainer.field_table.limited)
def test_a_field_is_refused_by_name_before_the_model_loads(tmp_path, name):
    args = kit.config(tmp_path)
    setattr(args, name, REFUSED[name])
    with pytest.raises(InputError, match=f"GRPOConfig has {name}="):
        fastppo.trl.GRPOTrainer(str(tmp_path / "absent"), kit.checksum, args, kit.prompts())


def test_a_field_that_trl_adds_is_refused_and_a_scripts_own_is_not(tmp_path):
    @dataclass
    class Newer(trl.GRPOConfig):
        sharpness: float = 1.0

    table = fastppo.trl.GRPOTrainer.field_table
    table.check(Newer(tmp_path, **kit.QUIET), Newer)
    table.check(changed := Newer(tmp_path, **kit.QUIET, sharpness=2.0), trl.GRPOConfig)
    with pytest.raises(InputError, match=r"sharpness=2\.0.*leave it at its default"):
        table.check(changed, Newer)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"optimizers": (object(), None)}, "optimizers cannot be given"),
        ({"rollout_func": print}, "rollout_func would sample"),
        ({"reward_funcs": None}, "there is no reward"),
        ({"reward_funcs": [3]}, "reward_funcs holds a int"),
        ({"reward_processing_classes": [None, None]}, "has 2 entries, but needs 1"),
        ({"tools": ["add"]}, "tools must be a list of functions"),
        ({"peft_config": peft.IA3Config()}, "use a LoraConfig"),
        ({"peft_config": kit.lora(use_dora=True)}, "use_dora"),
        ({"processing_class": object()}, "give a tokenizer"),
        ({"base": "float8"}, "base is 'float8'"),
        ({"train_dataset": None}, "give a train_dataset"),
        ({"train_dataset": {"train": kit.prompts()}}, "give one split"),
        ({"train_dataset": kit.prompts(1)}, "fewer rows than the 2 prompts"),
        ({"train_dataset": Dataset.from_dict({"text": ["a", "b"]})}, "give each a 'prompt'"),
        ({"train_dataset": [{"prompt": "w3", "image": "a.png"}] * 2}, "has images"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_argument_is_refused_before_the_model_loads(tmp_path, parts, message):
    with pytest.raises(InputError, match=message):
        kit.ours(str(tmp_path / "absent"), tmp_path, parts=parts)


def test_a_subclass_cannot_override_what_is_never_called(folder, tmp_path):
    class Logging(fastppo.trl.GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"mine": 1}, start_time)

    class OwnLoss(Logging):
        def _compute_loss(self, model, inputs):
            return 0

    parts = folder, kit.checksum, kit.config(tmp_path, max_steps=1), kit.prompts()
    (trainer := Logging(*parts)).train()
    assert trainer.state.log_history[0]["mine"] == 1
    with pytest.raises(InputError, match="OwnLoss overrides _compute_loss"):
        OwnLoss(*parts)
