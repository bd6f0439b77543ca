"""fastppo.trl.DPOTrainer beside TRL's own: the same pairs give the same logs and weights."""

import dataclasses
import doctest
import inspect
import os
import random
import re
import socket
import subprocess
import sys

import engine_kit as kit
import peft
import pytest
import torch
import training
import transformers
import trl
from datasets import Dataset

import fastppo.trl
from fastppo import InputError

NOT_LOGGED = "entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy", "total_flos"
TIMED = "step_time", "runtime", "per_second", "preparation_time"
WORDS = training.texts(kit.SIZES, 30, 1)[0].split()
TEMPLATE = (
    f"{{% for m in messages %}}{WORDS[0]} {{{{ m.content }}}} {{{{ eos_token }}}} {{% endfor %}}"
    f"{{% if add_generation_prompt %}}{WORDS[0]} {{% endif %}}"
)


def saved_model(folder, seed=0):
    tokenizer = transformers.AutoTokenizer.from_pretrained(kit.saved_model(folder, seed))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def pairs(form="text", count=21, seed=0):
    draw = random.Random(seed)

    def words():
        return "".join(f" {x}" for x in draw.choices(WORDS, k=draw.randint(1, 6)))

    def row():
        prompt, sides = words(), {"chosen": words(), "rejected": words()}
        if form == "chat":
            asked = {"role": "user", "content": prompt}
            return {x: [asked, {"role": "assistant", "content": y}] for x, y in sides.items()}
        return sides | {"prompt": prompt if form == "text" else ""}

    return Dataset.from_list([row() for _ in range(count)])


def config(out, **options):
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {"max_steps": 3, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"learning_rate": 0.003, "adam_epsilon": 1e-5}
    return trl.DPOConfig(str(out), **kit.QUIET | settings | options)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def side_by_side(folder, out, parts=dict, **options):
    """Returns our trainer."""

    def trained(kind, **own):
        given = {"model": load(folder), "train_dataset": pairs(), "peft_config": kit.lora()}
        trainer = kind(args=config(out, **options), **given | parts() | own)
        trainer.train()
        return trainer

    ours, theirs = trained(fastppo.trl.DPOTrainer, base="float32"), trained(trl.DPOTrainer)
    for mine, other in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        left_out = (*NOT_LOGGED, *TIMED)
        expected = {x: y for x, y in other.items() if not x.endswith(left_out)}
        assert {x: mine[x] for x in expected} == pytest.approx(expected, abs=1e-4, rel=1e-5)
        assert mine.get("learning_rate") == other.get("learning_rate")
        assert mine.get("grad_norm", 1) > 1e-3
    weights = theirs.accelerator.unwrap_model(theirs.model).state_dict()
    for name, x in ours.model.as_transformers().state_dict().items():
        assert (x - weights[name]).abs().max() < 1e-4, name
    return ours


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("form", ["text", "chat", "no prompt"])
@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
def test_three_steps(folder, tmp_path, loss_type, form):
    side_by_side(folder, tmp_path, lambda: {"train_dataset": pairs(form)}, loss_type=loss_type)


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 4},
        {"max_steps": 5, "dataloader_drop_last": True, "data_seed": 3, "logging_steps": 2},
        {"max_length": 6, "train_sampling_strategy": "sequential", "beta": 0.5},
        {"loss_type": ["ipo", "sigmoid"], "loss_weights": [0.1, 2.0], "max_length": None},
        {"lr_scheduler_type": "cosine", "warmup_steps": 1, "weight_decay": 0.5},
    ],
    ids=["epochs", "drop last", "cut", "two losses", "adamw"],
)
def test_the_configs_meanings(folder, tmp_path, options):
    side_by_side(folder, tmp_path, **options)


def test_full_fine_tuning_against_another_model(folder, tmp_path):
    other = saved_model(tmp_path / "other", seed=1)
    side_by_side(folder, tmp_path, lambda: {"peft_config": None, "ref_model": load(other)})


def test_an_adapter_that_is_given_is_its_own_reference(folder, tmp_path):
    def parts():
        torch.manual_seed(0)
        model = peft.get_peft_model(load(folder), kit.lora(init_lora_weights=False))
        return {"model": model, "peft_config": None}

    assert side_by_side(folder, tmp_path, parts).state.log_history[0]["rewards/margins"] == 0


def test_a_stream_and_an_evaluation(folder, tmp_path):
    def parts():
        stream = pairs(count=24).to_iterable_dataset()
        return {"train_dataset": stream, "eval_dataset": pairs("chat", 8, seed=1)}

    ours = side_by_side(folder, tmp_path, parts, eval_strategy="steps", eval_steps=2)
    assert ours.state.log_history[2]["eval_rewards/margins"] != 0


def test_a_resume_within_an_epoch_is_exact(folder, tmp_path):
    def trained(start=None):
        args = config(tmp_path, max_steps=7, save_strategy="steps", save_steps=4)
        trainer = fastppo.trl.DPOTrainer(folder, None, args, None, pairs(), peft_config=kit.lora())
        trainer.train(start)
        return trainer.model.state_dict()

    whole = trained()
    torch.testing.assert_close(trained(str(tmp_path / "checkpoint-4")), whole, rtol=0, atol=0)


def test_every_field_and_argument_is_accounted_for():
    names = fastppo.trl.DPOTrainer.field_table.names
    assert sorted(names) == sorted(x.name for x in dataclasses.fields(trl.DPOConfig))
    ours, theirs = (inspect.signature(x.DPOTrainer).parameters for x in (fastppo.trl, trl))
    assert list(ours) == [*theirs, "base"]


@pytest.mark.parametrize(
    ("options", "parts", "named"),
    [
        ({"loss_type": "hinge"}, {}, "loss_type"),
        ({"ld_alpha": 0.0}, {}, "ld_alpha"),
        ({"use_weighting": True}, {}, "use_weighting"),
        ({"f_divergence_type": "js_divergence"}, {}, "f_divergence_type"),
        ({"sync_ref_model": True}, {}, "sync_ref_model"),
        ({}, {"compute_metrics": dict}, "compute_metrics"),
        ({}, {"ref_model": "a name"}, "ref_model"),
        ({}, {"train_dataset": kit.prompts()}, "'chosen' and 'rejected'"),
        ({}, {"eval_dataset": [{}]}, "eval_dataset is of the type list"),
    ],
)
def test_the_rest_is_refused_before_the_model_loads(tmp_path, options, parts, named):
    given = {"train_dataset": pairs(), "args": config(tmp_path, **options)} | parts
    with pytest.raises(InputError, match=named):
        fastppo.trl.DPOTrainer(str(tmp_path / "no model"), **given)


def python(*arguments, cwd):
    here = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, cwd=cwd, env=os.environ | here, check=True, timeout=1200)


def test_the_quick_start(folder, tmp_path):
    """The example in the docstring of TRL's trainer, with another model and other data."""
    text = trl.DPOTrainer.__doc__.replace("```", "")
    script = "".join(x.source for x in doctest.DocTestParser().get_examples(text))
    names = {"trl-lib": "data", "Qwen": folder}
    script, changes = re.subn(r'"(trl-lib|Qwen)/.*?"', lambda x: repr(names[x[1]]), script)
    assert changes == 2
    (tmp_path / "script.py").write_text(script)
    pairs("chat").to_parquet(tmp_path / "data" / "train.parquet")
    python("-m", "fastppo", "run", "--engine", "script.py", cwd=tmp_path)
    (last,) = tmp_path.glob("*-DPO/checkpoint-9")
    assert (last / "fastppo.json").is_file()
    assert not torch.equal(load(last).lm_head.weight, load(folder).lm_head.weight)


def test_two_ranks(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = "--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting
    python(*launch, __file__, folder, "out", cwd=tmp_path)


if __name__ == "__main__":
    side_by_side(*sys.argv[1:], max_steps=-1, num_train_epochs=2)
