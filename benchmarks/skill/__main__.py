"""A random model learns to solve mazes, by the public commands alone.

make bench-skill BENCH="--seed 0"  # ends with a line of JSON
make bench-skill BENCH="--seed 0 --scale group"  # GRPO in place of MaxRL
make bench-skill BENCH="--seed 0 --no-lora"
make bench-skill BENCH="--seed 0 --race trl"  # and then --race engine
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
import tyro

from benchmarks.compare_trl import ROOT, interpreter
from benchmarks.results import evaluate, fastppo, origin, panels, read_rows, store
from benchmarks.skill import maze
from fastppo import MultiAdapterModel
from fastppo.memory import KEEP_ALL_MEMORY

RESULTS = Path(__file__).with_name("results")
TASK = "--reward", f"python:{maze.__file__}:solved", "--max-new-tokens", maze.LONGEST_REPLY
SFT = "--no-lora --learning-rate 1e-3 --schedule constant --warmup-steps 20 --batch-size 32"
RL = "--algorithm grpo --group-size 16 --batch-size 1024 --mini-batch-size 256 --schedule linear"
SFT_STEPS, RL_STEPS, SAMPLES = 300, 300, 8
ROUNDS = {"trl": 24, "engine": 48}
LORA_RATE, FULL_RATE = 1e-3, 2e-4


def start(work, seed):
    """The model after SFT, in `start`. Every run of one seed begins there."""
    if (work / "start" / "model.safetensors").exists():
        return
    maze.write(work)
    maze.save_random_model(work / "random", seed)
    data = "--model", "random", "--examples", "examples.jsonl", "--hold-out", 0, "--seed", seed
    saving = "--max-steps", SFT_STEPS, "--save-every", SFT_STEPS, "--out", "start", "--resume"
    fastppo(work, "sft", *data, *SFT.split(), *saving)


def scored(work, name, *flags):
    """(the figures of the start and of the policy, their replies) on all held-out mazes."""
    mazes = "--prompts", "held-out.jsonl", "--limit", maze.HELD_OUT
    found = evaluate(work, "--policy", name, *mazes, *flags)
    return [found["summary"][x] for x in ("reference", "policy")], found["samples"]


def learn(work, name, seed, scale, lora, rate):
    """The last policy counts: held-out mazes choose nothing."""
    data = "--model", "start", "--prompts", "prompts.jsonl", "--hold-out", 0, "--seed", seed
    how = *RL.split(), "--advantage-scale", scale, *(("--lora-rank", 32) if lora else ["--no-lora"])
    how += "--learning-rate", rate or (LORA_RATE if lora else FULL_RATE)
    shutil.rmtree(work / name, ignore_errors=True)
    fastppo(work, "train", *data, *TASK, *how, "--steps", RL_STEPS, "--out", name)
    (before, after), samples = scored(work, name, "--samples", SAMPLES)
    greedy, _ = scored(work, name, "--temperature", 0)
    first = [x["reference"]["reply"] for x in samples]
    return {
        "before": before["pass@1"],
        "after": after["pass@1"],
        f"pass@{SAMPLES}": [x[f"pass@{SAMPLES}"] for x in (before, after)],
        "greedy": [x["reward_mean"] for x in greedy],
        "well_formed_before": fmean(map(maze.is_well_formed, first)),
        "ends_at_the_goal_before": fmean(map(maze.ends_at_the_goal, first)),
        "best_fixed_path": maze.best_fixed_path(maze.split()[0]),
        "curve": [round(x["env/reward_mean"], 3) for x in read_rows(work / name / "metrics.jsonl")],
    }


def race_in(work, name, trainer, seed):
    """One TRL script, as it is or on the engine. Each point is [replies, seconds, share solved]."""
    engine = ["-m", "fastppo", "run", "--engine"] * (trainer == "engine")
    script = Path(__file__).with_name("race.py"), name, str(seed), str(ROUNDS[trainer])
    environment = os.environ | KEEP_ALL_MEMORY | {"PYTHONPATH": str(ROOT)}
    command = interpreter("trl-1.20"), *engine, *script
    subprocess.run(command, cwd=work, env=environment, check=True, stdout=sys.stderr)

    model = MultiAdapterModel.from_pretrained(work / "start", "int8" if engine else "float32")
    mazes = [x["prompt"] for x in read_rows(work / "held-out.jsonl") for _ in range(4)]

    def solved(adapter):
        if adapter:
            model.load_adapter(adapter, work / name / adapter)
        replies = model.generate(mazes, adapter, maze.LONGEST_REPLY, seed=0).replies
        return round(fmean(maze.solved(mazes, replies)), 3)

    seconds = json.loads((work / name / "seconds.json").read_text())
    curve = [[0, 0, solved(None)], *([int(x), y, solved(x)] for x, y in seconds.items())]
    return {"before": curve[0][2], "after": curve[-1][2], "curve": curve}


def draw_race():
    figure, (by_time, by_replies) = panels(2, sharey=True)
    for trainer, label in (("engine", "fastppo run --engine"), ("trl", "TRL 1.20")):
        found = json.loads((RESULTS / f"race-{trainer}-seed0.json").read_text())
        replies, seconds, solved = np.array(found["curve"]).T
        by_time.plot(seconds / 60, 100 * solved, ".-", label=label)
        by_replies.plot(replies / 1000, 100 * solved, ".-")
    by_time.set(xlabel="minutes of training", ylabel="held-out mazes solved, %")
    by_replies.set(xlabel="thousands of replies")
    by_time.legend(frameon=False, loc="lower right")
    figure.savefig(RESULTS.with_name("race.png"), dpi=100)


def main(
    seed: int = 0,
    scale: Literal["mean", "group"] = "mean",
    lora: bool = True,
    rate: float | None = None,
    race: Literal["trl", "engine"] | None = None,
    work: Path = Path("runs/skill"),
) -> None:
    began = time.perf_counter()
    found = origin()
    (work := work.resolve() / f"seed{seed}").mkdir(parents=True, exist_ok=True)
    start(work, seed)
    if race:
        found |= race_in(work, name := f"race-{race}", race, seed)
    else:
        name = f"{'maxrl' if scale == 'mean' else 'grpo'}-{'lora' if lora else 'full'}"
        name += f"-{rate}" if rate else ""
        found |= learn(work, name, seed, scale, lora, rate)
    found["minutes"] = round((time.perf_counter() - began) / 60, 1)
    store(RESULTS / f"{name}-seed{seed}.json", found)
    if race and len(list(RESULTS.glob("race-*-seed0.json"))) == len(ROUNDS):
        draw_race()
    print(json.dumps({key: x for key, x in found.items() if key not in ("curve", "machine")}))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
