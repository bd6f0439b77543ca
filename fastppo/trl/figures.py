"""What TRL's GRPO and RLOO log, under its names."""

import importlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastppo.train.objectives import Prediction
from fastppo.train.rewards.arguments import chats
from fastppo.train.rollout import ScoredRollout
from fastppo.trl.losses import GroupLoss, WeightedReplies

_OF_TOOLS = {"calls_mean": "call_frequency", "failure_share": "failure_frequency"}


def _lengths(rollout: ScoredRollout) -> Tensor:
    """Without what tools wrote."""
    return rollout.sequences().mask.sum(1).double()


def tokens_in(rollout: ScoredRollout) -> int:
    return sum(map(len, rollout.prompt_ids)) + int(_lengths(rollout).sum())


def _mean_and_spread(scores: Tensor) -> tuple[float, float]:
    judged = scores[~scores.isnan()]
    return judged.mean().item(), judged.std().item() if len(judged) > 1 else math.nan


def of_rollout(rollout: ScoredRollout, ended: Tensor) -> dict[str, float]:
    lengths = _lengths(rollout)
    row = {"completions/clipped_ratio": (~ended).float().mean().item()}
    for kind, some in (("length", lengths), ("terminated_length", lengths[ended])):
        for name in ("mean", "min", "max"):
            row[f"completions/{name}_{kind}"] = getattr(some, name)().item() if len(some) else 0.0
    for name, scores in rollout.rewards.items():
        found = _mean_and_spread(torch.tensor(scores))
        row[f"rewards/{name}/mean"], row[f"rewards/{name}/std"] = found
    row["reward"], row["reward_std"] = _mean_and_spread(rollout.scores)
    for name, value in rollout.metrics.items():
        if name.startswith("rewards/logged/"):
            row[name.removeprefix("rewards/logged/")] = value
        elif theirs := _OF_TOOLS.get(name.removeprefix("tools/")):
            row[f"tools/{theirs}"] = value
    return row


def of_micro_batches(
    loss: GroupLoss, batch: WeightedReplies, predicted: Prediction, shape: Sequence[int]
) -> list[dict[str, float]]:
    """A row for each, over all ranks. `shape` is (ranks, micro-batches, replies)."""
    assert predicted.entropy is not None
    lengths = batch.mask.sum(1).view(*shape)

    def reduced(name: str, x: Tensor, of_tokens: bool) -> Tensor:
        counts = lengths if of_tokens else torch.ones_like(lengths)
        sums = (x.where(batch.mask, 0) if of_tokens else x).float().sum(1).view(*shape)
        if not name.endswith(("_min", "_max")):
            return sums.sum((0, 2)) / counts.sum((0, 2)).clamp_min(1)
        sign = 1 if name.endswith("_max") else -1
        signed = (sign * sums / counts).where(counts > 0, -math.inf).amax((0, 2))
        return (sign * signed).where(signed.isfinite(), math.nan)

    found = {"entropy": predicted.entropy} | loss.figures(batch, predicted)
    columns = [reduced(name, x, x.shape == batch.mask.shape) for name, x in found.items()]
    return [dict(zip(found, row, strict=True)) for row in torch.stack(columns, 1).tolist()]


def log_completions(rollout: ScoredRollout, advantages: Tensor, args: Any, step: int) -> None:
    """To the terminal, to completions/ in the output folder, and to trackers that have tables."""
    import pandas
    from datasets import Dataset
    from trl.trainer.utils import print_prompt_completions_sample, redact_secrets

    prompts, completions = (redact_secrets(list(x)) for x in zip(*chats(rollout), strict=True))
    logged = {x: y for x, y in rollout.columns.items() if x.startswith("logged/")}
    extra = {name.removeprefix("logged/"): redact_secrets(x) for name, x in logged.items()}
    rewards, gains = dict(rollout.rewards), advantages[:, 0].tolist()
    print_prompt_completions_sample(
        prompts, completions, rewards, gains, step, args.num_completions_to_print, extra
    )
    table = {"step": [step] * len(gains), "prompt": prompts, "completion": completions}
    table |= rewards | extra | {"advantage": gains}
    path = Path(args.output_dir, "completions", f"completions_{step:05d}.parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        Dataset.from_dict(table, on_mixed_types="use_json").to_parquet(file)
    frame = pandas.DataFrame(table)
    if args.log_unique_prompts:
        frame = frame[~frame["prompt"].map(str).duplicated()]
    for name in {"wandb", "trackio"}.intersection(args.report_to):
        tracker = importlib.import_module(name)
        if getattr(tracker, "run", True) is not None:
            tracker.log({"completions": tracker.Table(dataframe=frame)})
