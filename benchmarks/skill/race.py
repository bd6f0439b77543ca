"""GRPO on the mazes as a plain TRL script: python race.py OUT SEED"""

import json
import sys
import time
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.skill import maze

ROUNDS, UPDATES, REPLIES = 24, 4, 256
out, seed = sys.argv[1], int(sys.argv[2])
shares, curve = [], []


def solved(prompts, completions, **_):
    rewards = maze.solved(prompts, completions)
    shares.append(sum(rewards) / len(rewards))
    return rewards


class Clock(TrainerCallback):
    """Notes [seconds, the share solved] of each round, whose mazes are new to the policy."""

    def on_train_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, args, state, *_, **__):
        if state.global_step % UPDATES == 0:
            curve.append([round(time.perf_counter() - self.start, 1), round(shares[-1], 3)])


config = GRPOConfig(
    out,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    num_generations=16,
    per_device_train_batch_size=REPLIES,
    steps_per_generation=UPDATES,
    max_completion_length=maze.LONGEST_REPLY,
    learning_rate=1e-3,
    max_steps=ROUNDS * UPDATES,
    seed=seed,
    save_strategy="no",
    logging_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
rows = [json.loads(line) for line in Path("prompts.jsonl").read_text().splitlines()]
trainer = GRPOTrainer(
    "start",
    solved,
    config,
    Dataset.from_list(rows),
    peft_config=LoraConfig(r=32, lora_alpha=64, target_modules="all-linear"),
    callbacks=[Clock()],
)
trainer.train()
trainer.save_model()
Path(f"{out}.json").write_text(json.dumps(curve))
