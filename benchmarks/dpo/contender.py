"""One trainer of the comparison. It reads its job, and then takes a step for each line it reads."""

import json
import sys
import tempfile
import time

import torch

import fastppo
from fastppo.memory import peak_memory

RESULTS, sys.stdout = sys.stdout, sys.stderr  # trainers print too
RANK = 16


def answer(**figures):
    print(json.dumps(figures), file=RESULTS, flush=True)


class Turns:
    def __init__(self):
        self.started = time.perf_counter()

    def next(self):
        """Ends this turn, and waits for another."""
        answer(seconds=time.perf_counter() - self.started)
        if not sys.stdin.readline():
            sys.exit()
        self.started = time.perf_counter()


def run_fastppo(job, turns, base):
    model = fastppo.MultiAdapterModel.from_pretrained(job["model"], base, device="cpu")
    model.add_adapter("policy", RANK, seed=job["seed"])
    settings = {name: job[name] for name in ("loss", "learning_rate", "seed")}
    config = fastppo.DPOConfig(**settings, schedule="constant", max_length=1024)
    trainer = fastppo.DPOTrainer(model, config)
    batches = list(map(trainer.encode, job["batches"]))
    turns.next()
    for batch in batches:
        trainer.step(batch)
        turns.next()
    found = {"tokens": sum(trainer.size(pair) for batch in batches for pair in batch)}
    if job["held_out"]:
        figures = trainer.evaluate(job["held_out"])
        found |= {"accuracy": figures["eval/accuracy"], "loss": figures["eval/loss"]}
    return found


def run_trl(job, turns, precision, in_a_pass):
    import datasets
    import peft
    import transformers
    import trl

    class InTurns(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            turns.next()

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(
            folder,
            model_init_kwargs={"dtype": getattr(torch, precision)},
            bf16=precision == "bfloat16",
            use_cpu=True,
            gradient_checkpointing=False,
            per_device_train_batch_size=int(in_a_pass),
            gradient_accumulation_steps=len(job["batches"][0]) // int(in_a_pass),
            per_device_eval_batch_size=1,
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            loss_type=job["loss"],
            learning_rate=job["learning_rate"],
            lr_scheduler_type="constant",
            seed=job["seed"],
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.DPOTrainer(
            job["model"],
            args=config,
            train_dataset=datasets.Dataset.from_list([x for own in job["batches"] for x in own]),
            peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
            callbacks=[InTurns()],
        )
        trainer.train()
        found = {"tokens": int(trainer._total_train_tokens)}
        if job["held_out"]:
            trainer.remove_callback(InTurns)
            figures = trainer.evaluate(datasets.Dataset.from_list(job["held_out"]))
            found |= {"accuracy": figures["eval_rewards/accuracies"], "loss": figures["eval_loss"]}
    return found


if __name__ == "__main__":
    trainer, *options = sys.argv[1:]
    run = run_fastppo if trainer == "fastppo" else run_trl
    found = run(json.loads(sys.stdin.readline()), Turns(), *options)
    answer(**found, peak_bytes=peak_memory(torch.device("cpu")))
