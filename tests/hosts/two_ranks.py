"""Run by each of two ranks under `fastppo run --engine`: ours beside TRL's own, on DDP."""

import sys
from pathlib import Path

import engine_kit as kit
import pytest
import torch
import trl

import fastppo.trl

folder, out = sys.argv[1:]
assert trl.GRPOTrainer is fastppo.trl.GRPOTrainer
kit.in_order(pytest.MonkeyPatch())
STALE = {"num_iterations": 2, "steps_per_generation": 4, "per_device_train_batch_size": 2}
for algorithm, options in (
    ("GRPO", {"beta": 0.1}),
    ("GRPO", {"loss_type": "bnpo", **STALE}),
    ("RLOO", {"per_device_train_batch_size": 3}),  # a group lies on both ranks
):
    own, theirs = kit.side_by_side(folder, out, algorithm, **options)
    logs, weights = kit.differences(own, theirs)
    assert weights < 1e-4
    print(f"rank {own.args.process_index} of {own.args.world_size}: {logs:.0e} {weights:.0e}\n")

options = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
found = []
for resume in (None, Path(out, "checkpoint-2")):
    trainer = kit.ours(folder, out, parts={"eval_dataset": kit.prompts(3)}, **options)
    trainer.train(resume)
    found.append(trainer.model.adapter.tensors())
    trainer.accelerator.wait_for_everyone()
torch.testing.assert_close(*found, rtol=0, atol=0)
