"""Small jobs for fastppo.trl, and TRL's own trainers on the completions that ours sampled."""

import zlib

import peft
import torch
import training
import transformers
import trl
from datasets import Dataset

import fastppo.trl
from fastppo.patches import engine

SIZES = training.Sizes(vocab=23, layers=2, steps=4)
"""So few tokens that about half of the completions end."""
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}


def saved_model(folder, seed=0, kind=transformers.LlamaForCausalLM):
    model = training.llama(SIZES, seed, kind)
    model.config.pad_token_id = None  # transformers would not train that row of the embedding
    torch.nn.init.normal_(model.get_input_embeddings().weight[training.PAD], std=0.2)
    model.save_pretrained(folder)
    training.tokenizer(SIZES).save_pretrained(folder)
    return str(folder)


def prompts(count=16):
    texts = training.texts(SIZES, SIZES.prompt, 1)[:count]
    return Dataset.from_dict({"prompt": texts, "number": range(count)})


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)


def checksum(prompts, completions, completion_ids, **_):
    """Differs if anything that a reward reads does."""
    rows = zip(prompts, completions, completion_ids, strict=True)
    return [zlib.crc32(repr(row).encode()) / 2**32 for row in rows]


def config(out, algorithm="GRPO", **options):
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {"num_generations": 4, "max_completion_length": 12, "temperature": 0.8}
    settings |= {"max_steps": 3, "logging_steps": 1, "save_strategy": "no"}
    # With Adam's own epsilon, rounding in a gradient near 0 would become a whole step.
    settings |= {"learning_rate": 0.01, "adam_epsilon": 1e-5}
    return getattr(trl, f"{algorithm}Config")(str(out), **QUIET | settings | options)


def ours(model, out, algorithm="GRPO", parts=None, **options):
    parts = {"reward_funcs": checksum, "train_dataset": prompts(), "peft_config": lora()} | (
        parts or {}
    )
    kind = getattr(fastppo.trl, f"{algorithm}Trainer")
    return kind(model, args=config(out, algorithm, **options), **{"base": "float32"} | parts)


def recording(trainer):
    """The list to which its rollouts will be added."""
    algorithm, rollouts = trainer.translation.algorithm, []
    sample = algorithm.rollout

    def rollout(*arguments):
        rollouts.append(sample(*arguments))
        return rollouts[-1]

    algorithm.rollout = rollout
    return rollouts


def replaying(algorithm, rollouts):
    """TRL's class. It must ask for the same prompts, token for token."""

    class Replaying(engine.original(algorithm)):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            rollout = rollouts.pop(0)
            first = self.accelerator.process_index * len(prompt_ids)
            own = slice(first, first + len(prompt_ids))
            assert prompt_ids == rollout.prompt_ids[own]
            replies = rollout.reply_ids[own]
            return (replies, None, None) if algorithm == "GRPO" else replies

    return Replaying


def in_order(monkeypatch):
    """Neither trainer shuffles a generation into micro-batches: their generators differ."""

    def dealt(replies, args, generation):
        return torch.arange(replies).view(args.world_size, -1, args.per_device_train_batch_size)

    monkeypatch.setattr("fastppo.trl.generations.dealt", dealt)
    for name in ("grpo", "rloo"):
        monkeypatch.setattr(f"trl.trainer.{name}_trainer.shuffle_sequence_dict", lambda x: x)


def side_by_side(folder, out, algorithm="GRPO", parts=lambda: {}, start=lambda x: x, **options):
    """(our trainer, TRL's), trained from the same weights on the same rollouts."""

    def model():
        return start(transformers.AutoModelForCausalLM.from_pretrained(folder))

    own = ours(model(), out, algorithm, parts(), **options)
    rollouts = recording(own)
    own.train()
    given = {"reward_funcs": checksum, "train_dataset": prompts(), "peft_config": lora()} | parts()
    theirs = replaying(algorithm, rollouts)(
        model(), args=config(out, algorithm, **options), **given
    )
    theirs.train()
    assert not rollouts
    return own, theirs


def differences(own, theirs):
    """The largest in the logs, which must be small, and in the weights."""
    timings = {"step_time", "train_runtime", "train_samples_per_second", "train_steps_per_second"}
    estimated = set() if getattr(own.args, "entropy_coef", 0) else {"entropy"}
    worst = 0.0
    for mine, other in zip(own.state.log_history, theirs.state.log_history, strict=True):
        assert mine.keys() == other.keys(), mine.keys() ^ other.keys()
        for name in mine.keys() - timings - estimated:
            gap = 0.0 if mine[name] == other[name] else abs(mine[name] - other[name])
            assert gap <= (1e-12 if name == "learning_rate" else 1e-4), (
                name,
                mine["step"],
                mine[name],
                other[name],
            )
            worst = max(worst, gap)
    mine, other = own.model.as_transformers().state_dict(), theirs.model.state_dict()
    return worst, max((x - other[name]).abs().max().item() for name, x in mine.items())
