"""The study's tables, from its stored results."""

import numpy as np

WINDOW = 5
LEVELS = 10, 15
KL_COEF = 0.05
"""The task's. Runs that train with another are judged by this one too."""


def smooth(values):
    """The mean of each run of five steps."""
    return np.convolve(values, np.ones(WINDOW) / WINDOW, "valid")


def minutes(result):
    """The time at the end of each run of five steps."""
    return np.cumsum(result["seconds"])[WINDOW - 1 :] / 60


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


def penalised(result):
    """What the task maximises, over the second half of the steps."""
    if "kl" not in result:
        return np.nan
    values = np.array(result["reward"]) - KL_COEF * np.array(result["kl"])
    return values[len(values) // 2 :].mean()


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def table(study, runs):
    header = ["Run", "Seeds", *(f"Reward at KL {level}" for level in LEVELS)]
    header += ["Last reward", "Last KL", "Penalised reward"]
    header += ["Held-out reward", "Held-out KL", "Perplexity"]
    rows, missing = [], []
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
        row.append(cell(penalised(x) for x in found))
        held_out = {"reward_mean": 2, "kl": 1, "perplexity": 0}
        row += [cell((x["held_out"][key] for x in found), n) for key, n in held_out.items()]
        rows.append(row)
    lines = [markdown(header, rows)] * bool(rows)
    return "\n\n".join(lines + [f"Not run yet: {'; '.join(missing)}."] * bool(missing))


def minutes_to(result, reward, kl):
    """Until the smoothed reward is first this high at no more than this KL; NaN if it never is."""
    there = (smooth(result["reward"]) >= reward) & (smooth(result["kl"]) <= kl)
    return minutes(result)[there][0] if there.any() else np.nan


def same_machine(*results):
    """Only then can their times be compared."""
    return all(x.get("machine") == results[0].get("machine") for x in results)


def race(study, ours, peers):
    """The end of each timed run of a peer, against our run with that seed, which may be longer."""
    header = ["Peer", "Seed", "Its last reward", "Its last KL", "Its minutes", "Ours, same steps"]
    header += ["Our best at no higher KL, in a quarter of its time", "Ours, to its reward"]
    rows = []
    for peer in peers:
        for theirs in study.results(peer):
            mine = study.result(ours, theirs["seed"])
            if not mine or not same_machine(mine, theirs):
                continue
            reward, kl, spent = last(theirs, "reward"), last(theirs, "kl"), minutes(theirs)
            allowed = (smooth(mine["kl"]) <= kl) & (minutes(mine) <= spent[-1] / 4)
            best = smooth(mine["reward"])[allowed].max(initial=-np.inf)
            row = [peer.label, str(theirs["seed"]), f"{reward:.2f}", f"{kl:.1f}"]
            row += [f"{spent[-1]:.1f}", f"{minutes(mine)[len(spent) - 1]:.1f}", f"{best:.2f}"]
            rows.append([*row, cell([minutes_to(mine, reward, kl)], 1) or "not reached"])
    return markdown(header, rows)
