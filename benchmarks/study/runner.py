"""Makes one run: its pairs and reward model if it needs them, the training, and the judging."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from benchmarks.compare_trl import interpreter
from benchmarks.study.judge import judge
from benchmarks.study.pairs import PAIRS, sample_pairs
from benchmarks.study.plan import HERE, JUDGE, LABEL
from benchmarks.study.provenance import code_version
from fastppo.files import write_files
from fastppo.hardware import describe_machine
from fastppo.memory import KEEP_ALL_MEMORY

TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1"
# The studies show what the safeguards that are on by default guard against, so these are off.
PLAIN_REWARD = {
    "junk": [],
    "every_token": False,
    "epochs": 1,
    "hold_out": 0.1,
    "hold_out_by": "row",
}
PLAIN_RUN = {"calibrated": False, "hold_out": 0, "collapse_patience": 0, "keep_last": 0}
PLAIN_RUN |= {"group_size": 4, "split_groups": True, "chat_template": False}
COLUMNS = {
    "reward": "env/reward_mean",
    "kl": "objective/kl",
    "entropy": "objective/entropy",
    "length": "tokens/responses_len_mean",
    "seconds": "time/step",
    "peak_bytes": "memory/peak_bytes",
}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write_rows(path, rows):
    text = "".join(json.dumps(row) + "\n" for row in rows)
    write_files(path.parent, {path.name: text.encode()})


def call(*command, log, **variables):
    with open(log, "a") as file:
        environment = (
            os.environ | {"PYTHONPATH": str(HERE.parents[1])} | KEEP_ALL_MEMORY | variables
        )
        if subprocess.run(command, stdout=file, stderr=file, env=environment).returncode:
            sys.exit(f"{' '.join(map(str, command))} failed; see {log}")


def short(name):
    return name.rpartition("/")[2]


@dataclass(frozen=True)
class Runner:
    work: Path
    prompts: list[str]
    held_out: list[str]

    def reward_adapter(self, run, seed):
        """Each seed has its own: with one for all, its luck would pass for the precision's."""
        model, base = run.settings["model"], run.reward["base"]
        source, count = run.reward.get("pairs_from", model), run.reward.get("pairs", PAIRS)
        pairs = self.work / f"pairs-{short(source)}-{count}.jsonl"
        folder = self.work / f"reward-{short(model)}-{base}-{short(source)}-{count}-{seed}"
        with FileLock(f"{pairs}.lock"):
            if not pairs.exists():
                tokens = run.settings["max_new_tokens"]
                write_rows(pairs, sample_pairs(source, self.prompts, tokens, count))
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                aside = self.work / f"unfinished-{os.getpid()}"
                settings = {"model": model, "base": base, "pairs": str(pairs), "seed": seed}
                Path(f"{folder}.json").write_text(json.dumps(PLAIN_REWARD | settings))
                flags = "--config", f"{folder}.json", "--out", aside
                command = sys.executable, "-m", "fastppo", "reward", *flags
                call(*command, log=f"{folder}.log")
                aside.rename(folder)
        return folder

    def folder(self, run, seed):
        digest = hashlib.sha256(json.dumps(run.definition, sort_keys=True).encode()).hexdigest()
        return self.work / f"{run.name}-{seed}-{digest[:8]}"

    def train(self, run, seed, folder):
        """Returns the figures of each step. A run that was cut off goes on from its checkpoint."""
        write_rows(
            folder / "prompts.jsonl", ({"prompt": run.template.format(x)} for x in self.prompts)
        )
        settings = PLAIN_RUN | run.settings | {"seed": seed, "reward_label": LABEL, "probes": False}
        settings |= {"prompts": str(folder / "prompts.jsonl"), "out": str(folder / "run")}
        settings |= {"reward": [f"classifier:{JUDGE}"], "resume": True}
        columns, variables, found = dict(COLUMNS), {}, {}
        if run.reward:
            adapter = variables["STUDY_REWARD"] = self.reward_adapter(run, seed)
            separate = f"python:{HERE / 'separate_reward.py'}:score"
            settings["reward"].append(
                separate if run.reward.get("separate") else f"adapter:{adapter}"
            )
            settings["reward_weights"] = [0, 1]  # the classifier only watches
            columns |= {"reward": f"rewards/{JUDGE}", "learned_reward": "env/reward_mean"}
            found["reward_accuracy"] = read_rows(adapter / "metrics.jsonl")[-1]["eval/accuracy"]
        (folder / "settings.json").write_text(json.dumps(settings))

        if run.trainer == "trl":
            command = [interpreter("trl-0.11"), "-m", "benchmarks.study.trl_side"]
        else:
            launcher = f"{TORCHRUN} --nproc-per-node {run.ranks}"
            command = [sys.executable, *launcher.split() * (run.ranks > 1)]
            command += ["-m", "fastppo", "train", "--config"]
        call(*command, folder / "settings.json", log=folder / "log.txt", **variables)
        rows = read_rows(folder / "run" / "metrics.jsonl")
        found["alarms"] = sorted({x["kind"] for x in read_rows(folder / "run" / "alarms.jsonl")})
        return found | {name: [round(x[key], 3) for x in rows] for name, key in columns.items()}

    def make(self, run, seed):
        folder, policy = self.folder(run, seed), None
        folder.mkdir(exist_ok=True)
        found = {"code": code_version(), "machine": describe_machine()}
        if run.trainer != "none":
            found |= self.train(run, seed, folder)
            policy = folder / "run" / "policy"
        judged = judge(run, seed, policy, [run.template.format(x) for x in self.held_out])
        return found | {"held_out": {key: round(x, 3) for key, x in judged.items()}}
