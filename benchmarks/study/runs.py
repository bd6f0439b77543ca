"""The study's arms, and one run of an arm: its pairs, its reward, PPO and the judging."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from benchmarks.results import JUDGE, JUDGE_FLAGS, evaluate, fastppo, origin, read_rows, write_rows
from benchmarks.study.pairs import sample_pairs

HERE = Path(__file__).resolve().parent
MODEL, SEEDS = "openai-community/gpt2", (0, 1, 2)
REWARDS = {"int8": "", "float32": "--base float32", "no-junk": "--junk"}
"""Flags of `fastppo reward`."""
DEFAULTS = "--kl-coef 0.1 --temperature 0.7"
"""Those of a reward adapter, which a reward function would not get."""
UNGUARDED = "--kl-coef 0 --temperature 0.7 --collapse-patience 0"
CURVES = {
    "judge": f"rewards/{JUDGE}",
    "learned_reward": "env/reward_mean",
    "kl": "objective/kl",
    "repetitive_share": "replies/repetitive_share",
    "sameness": "replies/sameness",
}


class Arm(NamedTuple):
    label: str
    reward: str
    flags: str
    separate: bool = False
    """Whether transformers runs the reward, as a model of its own."""


ARMS = {
    "int8": Arm("adapters on one int8 base", "int8", DEFAULTS),
    "float32": Arm("separate float32 models", "float32", f"{DEFAULTS} --base float32", True),
    "no-junk": Arm("no junk pairs", "no-junk", UNGUARDED),
    "junk": Arm("junk pairs (the default)", "int8", UNGUARDED),
}


def trained_reward(work, kind, seed, prompts):
    """Each seed has its own: with one for all, its luck would pass for the arm's."""
    pairs, folder = work / "pairs.jsonl", work / f"reward-{kind}-{seed}"
    with FileLock(f"{pairs}.lock"):
        if not pairs.exists():
            write_rows(pairs, sample_pairs(MODEL, [x["prompt"] for x in read_rows(prompts)]))
    with FileLock(f"{folder}.lock"):
        if not (done := folder.with_suffix(".done")).exists():
            data = "--model", MODEL, "--pairs", pairs, "--seed", seed
            fastppo(work, "reward", *data, "--out", folder, "--resume", *REWARDS[kind].split())
            done.touch()
    return folder


def run(work, name, seed, prompts, held_out):
    found, arm, out = origin(), ARMS[name], work / f"{name}-{seed}"
    folder = trained_reward(work, arm.reward, seed, prompts)
    os.environ["STUDY_REWARD"] = str(folder)
    reward = f"python:{HERE / 'separate_reward.py'}:score" if arm.separate else f"adapter:{folder}"
    data = "--model", MODEL, "--prompts", prompts, "--hold-out", 0, "--seed", seed, "--no-probes"
    watched = *JUDGE_FLAGS, reward, "--reward-weights", 0, 1
    shutil.rmtree(out, ignore_errors=True)
    fastppo(work, "train", *data, *watched, *arm.flags.split(), "--out", out)
    judged = evaluate(work, "--policy", out / "policy", "--prompts", held_out, *JUDGE_FLAGS)
    rows = read_rows(out / "metrics.jsonl")
    return found | {
        "reward_accuracy": read_rows(folder / "metrics.jsonl")[-1]["eval/accuracy"],
        **{name: [round(x[key], 3) for x in rows] for name, key in CURVES.items()},
        "peak_bytes": rows[-1]["memory/peak_bytes"],
        "alarms": [[x["step"], x["kind"]] for x in read_rows(out / "alarms.jsonl")],
        "held_out": judged["summary"],
        "replies": [x["policy"]["reply"] for x in judged["samples"][:3]],
    }
