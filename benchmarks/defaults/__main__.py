"""The README's commands with no further flags, and what `fastppo eval` makes of their results.

make bench-defaults BENCH="sums --seed 0"
make bench-defaults BENCH="reviews --seed 0 --pairs FILE --prompts FILE [--first 120]"
make bench-defaults  # prints the tables of docs/performance.md
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.results import JUDGE_FLAGS, evaluate, fastppo, origin, read_rows, store

SUMS = Path(__file__).parents[2] / "examples" / "sums.py"
RESULTS = Path(__file__).with_name("results")


def evaluated(work, *flags):
    found = evaluate(work, "--policy", "run/best", *flags)
    replies = [row["policy"]["reply"] for row in found["samples"]]
    return found["summary"] | {
        "verdict": found["verdict"],
        "distinct_replies": len(set(replies)) / len(replies),
    }


def trained(work, *flags):
    start = time.perf_counter()
    said = fastppo(work, "train", *flags, "--out", "run", "--resume")
    rows = read_rows(work / "run" / "metrics.jsonl")
    return {
        "seconds": round(time.perf_counter() - start),
        "step_seconds": round(sum(row["time/step"] for row in rows)),
        "evaluation_seconds": round(sum(row.get("time/evaluate", 0) for row in rows)),
        "steps": len(rows),
        "conclusion": said[said.rindex("Wrote") :].splitlines()[1:],
        "alarms": [row["kind"] for row in read_rows(work / "run" / "alarms.jsonl")],
        "held_out": [
            {key: round(x, 3) for key, x in row.items() if key.startswith(("step", "eval/"))}
            for row in rows
            if any(key.startswith("eval/") for key in row)
        ],
    }


def sums(work, seed, flags):
    if not (work / "sums.jsonl").exists():
        subprocess.run([sys.executable, SUMS], cwd=work, check=True)
    model = "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--seed", seed
    task = "--prompts", "sums.jsonl", "--reward", f"python:{SUMS}:correct", "--algorithm", "grpo"
    found = trained(work, *model, *task, *flags)
    if flags:
        return found
    return found | {"eval": evaluated(work), "twice": evaluated(work, "--max-new-tokens", 1024)}


def reviews(work, seed, flags, pairs, prompts, first):
    if first:
        lines = pairs.read_bytes().splitlines(keepends=True)[:first]
        (pairs := work / "pairs.jsonl").write_bytes(b"".join(lines))
    model = "--model", "openai-community/gpt2", "--seed", seed
    if not (work / "rm" / "best").exists():
        fastppo(work, "reward", *model, "--pairs", pairs.resolve(), "--out", "rm", "--resume")
    return {
        "reward": read_rows(work / "rm" / "metrics.jsonl")[-1],
        **trained(work, *model, "--prompts", prompts.resolve(), "--reward", "adapter:rm", *flags),
        "eval": evaluated(work, *JUDGE_FLAGS),
        "greedy": evaluated(work, *JUDGE_FLAGS, "--temperature", 0),
    }


def gain(found):
    return "{difference:+.2f} ± {difference_error:.2f}".format(**found["policy"])


def both(found, key, form):
    return " → ".join(format(found[side][key], form) for side in ("reference", "policy"))


def tables():
    for path in sorted(RESULTS.glob("*.json")):
        found = json.loads(path.read_text())
        cells = [path.stem, found["steps"]]
        if "eval" in found:
            cells += [both(found["eval"], "reward_mean", ".2f"), gain(found["eval"])]
        if "twice" in found:
            cells += [gain(found["twice"]), both(found["eval"], "cut_share", ".0%")]
        if "greedy" in found:
            cells += [both(found["greedy"], x, ".0%") for x in ("repetitive_share", "sameness")]
        print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("task", nargs="?", choices=["sums", "reviews"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pairs", type=Path)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--first", type=int, help="use only this many pairs")
    parser.add_argument("--work", type=Path, default=Path("runs/defaults"))
    given, flags = parser.parse_known_args()  # any others go to train, to compare with a default
    if not given.task:
        return tables()
    parts = given.task, given.first, *(x.strip("-") for x in flags), f"seed{given.seed}"
    name = "-".join(map(str, filter(None, parts)))
    work = given.work.resolve() / name
    work.mkdir(parents=True, exist_ok=True)
    found = origin()
    if given.task == "sums":
        found |= sums(work, given.seed, flags)
    else:
        found |= reviews(work, given.seed, flags, given.pairs, given.prompts, given.first)
    return store(RESULTS / f"{name}.json", found)


if __name__ == "__main__":
    main()
