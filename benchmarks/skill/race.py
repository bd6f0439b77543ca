"""GRPO on the mazes as a plain TRL script: python race.py OUT SEED ROUNDS"""

import json
import sys
import time
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.skill import maze

UPDATES, REPLIES = 4, 256
out, seed, rounds = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
seconds = {}


class Clock(TrainerCallback):
    """After every second round it stops, and saves the adapter."""

    def on_train_begin(self, *_, **__):
        self.spent, self.since = 0, time.perf_counter()

    def on_step_end(self, args, state, *_, **__):
        if state.global_step % (2 * UPDATES) == 0:
            self.spent += time.perf_counter() - self.since
            seconds[replies := state.global_step * REPLIES] = round(self.spent, 1)
            trainer.save_model(out / str(replies))
            self.since = time.perf_counter()


config = GRPOConfig(
    str(out),
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    num_generations=16,
    per_device_train_batch_size=REPLIES,
    steps_per_generation=UPDATES,
    max_completion_length=maze.LONGEST_REPLY,
    learning_rate=5e-4,
    lr_scheduler_type="constant",
    max_steps=rounds * UPDATES,
    seed=seed,
    save_strategy="no",
    logging_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
rows = [json.loads(line) for line in Path("prompts.jsonl").read_text().splitlines()]
trainer = GRPOTrainer(
    "start",
    maze.solved,
    config,
    Dataset.from_list(rows),
    peft_config=LoraConfig(r=32, lora_alpha=64, target_modules="all-linear"),
    callbacks=[Clock()],
)
trainer.train()
(out / "seconds.json").write_text(json.dumps(seconds))
