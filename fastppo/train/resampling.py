"""DAPO's dynamic sampling: a group whose scores are all equal gives way to another prompt's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fastppo.config.defaults import SettledConfig
from fastppo.train.batching.batches import spares_for
from fastppo.train.batching.prompts import PromptRow, seed_for
from fastppo.train.control import ScoreControl
from fastppo.train.objectives.groups import Groups
from fastppo.train.rollout import ScoredRollout

Draw = Callable[[Sequence[PromptRow], int], ScoredRollout]
"""Of (prompts, a seed): their groups, scored, from all ranks."""


def without_flat_groups(
    draw: Draw,
    prompts: Sequence[PromptRow],
    seed: int,
    config: SettledConfig,
    control: ScoreControl,
    dropped: Callable[[ScoredRollout, list[bool]], None],
) -> ScoredRollout:
    """Each round draws a spare prompt for each flat group. Those left at the end stay.

    All follows from `seed`, so a resumed run has nothing to remember.
    """
    parts = [draw(prompts, seed)]
    size = len(parts[0]) // len(prompts)

    def flat_in(part: ScoredRollout) -> list[bool]:
        """By the scores as the objective gets them. The running moments stay as they are."""
        scores = replace(control).shape_scores(config, part.scores, part.ended)
        dropped(part, flat := Groups.of(scores, ~scores.isnan(), size).flat.tolist())
        return flat

    sources = list(range(len(prompts)))  # for each place in the batch, its group among all drawn
    lacking = [place for place, flat in enumerate(flat_in(parts[0])) if flat]
    drawn = len(prompts)
    spares = spares_for(prompts)
    chooser = np.random.default_rng(seed)
    while lacking and len(parts) <= config.resample_rounds:
        chosen = chooser.choice(len(spares), len(lacking), replace=len(lacking) > len(spares))
        parts.append(draw([spares[i] for i in chosen.tolist()], seed_for(seed, len(parts), 0)))
        for flat in flat_in(parts[-1]):
            if not flat:
                sources[lacking.pop(0)] = drawn
            drawn += 1

    everything = ScoredRollout.joined(parts)
    rollout = everything.take([group * size + reply for group in sources for reply in range(size)])
    times = {key for part in parts for key in part.metrics if key.startswith("time/")}
    rollout.metrics = everything.metrics | {"objective/resampled_groups": drawn - len(prompts)}
    rollout.metrics |= {key: sum(part.metrics.get(key, 0) for part in parts) for key in times}
    if not (mean := everything.scores.nanmean()).isnan():
        rollout.metrics["env/sampled_reward_mean"] = mean.item()
    return rollout
