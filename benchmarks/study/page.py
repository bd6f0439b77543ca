"""Redraws the plots and the tables of README.md, from the stored results."""

import json
import re

import numpy as np

from benchmarks.results import panels
from benchmarks.study.runs import ARMS, HERE

WINDOW = 5


def results(arm, folder=HERE):
    return [json.loads(x.read_text()) for x in sorted(folder.glob(f"results/{arm}-*.json"))]


def smooth(values):
    return np.convolve(values, np.ones(WINDOW) / WINDOW, "valid")


def judge_at(result, kl):
    """Where the smoothed KL first reaches `kl`; NaN if it never does."""
    reached = np.maximum.accumulate(smooth(result["kl"]))
    return np.interp(kl, reached, smooth(result["judge"]), right=np.nan)


def held_out(key, form):
    return lambda result: format(result["held_out"]["policy"][key], form)


def first_collapse(result):
    steps = [step for step, kind in result["alarms"] if kind in ("repetition", "sameness")]
    return str(min(steps, default="none"))


ENDS = {"Held-out judge": held_out("reward_mean", ".2f"), "Held-out KL": held_out("kl", ".0f")}
PARTS = {
    "precision": (
        ("int8", "float32"),
        ("step", "judge"),
        {
            "Reward's accuracy": lambda x: f"{x['reward_accuracy']:.0%}",
            "Judge at KL 2": lambda x: f"{judge_at(x, 2):.2f}".replace("nan", "not reached"),
            **ENDS,
        },
    ),
    "gaming": (
        ("no-junk", "junk"),
        ("kl", "repetitive_share"),
        {
            **ENDS,
            "Replies that loop": held_out("repetitive_share", ".0%"),
            "Sameness": held_out("sameness", ".0%"),
            "Step of the alarm": first_collapse,
        },
    ),
}
"""(the arms, the second panel's axes, the table's columns)"""
TITLES = {
    "judge": "the judge's logit",
    "kl": "KL a reply",
    "step": "step",
    "repetitive_share": "share of replies that loop",
}


def plot(runs, curves):
    figure, row = panels(len(curves))
    for axes, (across, up) in zip(row, curves, strict=True):
        axes.set(xlabel=TITLES[across], ylabel=TITLES[up])
        for index, (label, seeds) in enumerate(runs.items()):
            for x in seeds:
                named = label if x is seeds[0] and axes is row[0] else None
                series = x | {"step": range(len(x["kl"]))}
                axes.plot(
                    smooth(series[across]), smooth(series[up]), color=f"C{index}", label=named
                )
    figure.legend(loc="outside upper center", ncols=len(runs), frameon=False)
    return figure


def table(runs, columns):
    """Each cell has a figure for each seed."""
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    rows += [[x, *(", ".join(map(cell, y)) for cell in columns.values())] for x, y in runs.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def publish(folder):
    page = folder / "README.md"
    text = page.read_text()
    for part, (arms, curve, columns) in PARTS.items():
        runs = {ARMS[arm].label: results(arm, folder) for arm in arms}
        plot(runs, [("kl", "judge"), curve]).savefig(folder / f"{part}.png", dpi=100)
        block = f"(?<=<!-- {part} -->\n).*?(?=<!-- end -->)"
        text = re.sub(block, f"\n{table(runs, columns)}\n\n", text, count=1, flags=re.DOTALL)
    page.write_text(text)
