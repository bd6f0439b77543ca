"""The study's tables, from its stored results."""

import numpy as np

WINDOW = 5
LEVELS = 10, 15


def smooth(values):
    """The mean of each run of five steps."""
    return np.convolve(values, np.ones(WINDOW) / WINDOW, "valid")


def reward_at(result, kl):
    """The smoothed reward where the smoothed KL first reaches `kl`; NaN if it never does."""
    reached = np.maximum.accumulate(smooth(result["kl"]))
    return np.interp(kl, reached, smooth(result["reward"]), right=np.nan)


def cell(values, digits=2):
    """The seeds' mean, and their range. Empty unless every seed has a value."""
    values = np.array(list(values), dtype=float)
    if np.isnan(values).any():
        return ""
    spread = f" ({values.min():.{digits}f} to {values.max():.{digits}f})" * (len(values) > 1)
    return f"{values.mean():.{digits}f}{spread}"


def last(result, column):
    return smooth(result[column])[-1] if column in result else np.nan


def table(study, runs):
    header = ["Run", "Seeds", *(f"Reward at KL {level}" for level in LEVELS)]
    header += ["Last reward", "Last KL", "Held-out reward", "Held-out KL", "Perplexity"]
    rows, missing = [header, ["---"] * len(header)], []
    for run in runs:
        if not (found := study.results(run)):
            missing.append(run.label)
            continue
        seeds = f"{len(found)} of {len(run.seeds)}" if len(found) < len(run.seeds) else len(found)
        row = [run.label, str(seeds)]
        row += [
            cell(reward_at(x, level) if "kl" in x else np.nan for x in found) for level in LEVELS
        ]
        row += [cell(last(x, "reward") for x in found), cell((last(x, "kl") for x in found), 1)]
        held_out = {"reward_mean": 2, "kl": 1, "perplexity": 0}
        row += [cell((x["held_out"][key] for x in found), n) for key, n in held_out.items()]
        rows.append(row)
    lines = [f"| {' | '.join(row)} |" for row in rows] * (len(rows) > 2)
    return "\n".join(lines + [f"\nNot run yet: {'; '.join(missing)}."] * bool(missing)).strip()
