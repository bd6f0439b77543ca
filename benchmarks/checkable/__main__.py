"""The README's GRPO line on reasoning-gym's chain_sum, beside prompts that need no training.

make bench-checkable BENCH="--part grpo"
make bench-checkable BENCH="--part prompts"
"""

import json
import subprocess
from pathlib import Path
from typing import Literal

import tyro

from benchmarks.checkable import task
from benchmarks.compare_trl import interpreter
from benchmarks.results import evaluate, fastppo, origin, read_rows, store, write_rows

MODEL, HELD_OUT = "HuggingFaceTB/SmolLM2-360M-Instruct", 256
REWARD = "--reward", f"python:{task.__file__}:correct"
EXAMPLES = "41 + 27 - 9", "8 - 53", "6 - 2 + 4", "72 - 85 - 30"


def worked(problem):
    """(a step for each operation, the answer)"""
    total, *rest = problem.split()
    steps = []
    for sign, term in zip(rest[::2], rest[1::2], strict=True):
        before, total = total, int(total) + int(sign + term)
        steps.append(f"{before} {sign} {term} = {total}")
    return "\n".join(steps), str(total)


def after_examples(question, reply):
    ask, turns = question.rpartition(": ")[0], []
    for problem in EXAMPLES:
        turns.append({"role": "user", "content": f"{ask}: {problem} ="})
        turns.append({"role": "assistant", "content": reply(problem)})
    return [*turns, {"role": "user", "content": question}]


PROMPTS = {
    "step by step": lambda x: f"{x}\nWork step by step, and end with the answer.",
    "examples, answer alone": lambda x: after_examples(x, lambda y: worked(y)[1]),
    "examples, restated": lambda x: after_examples(x, lambda y: f"{y} = {worked(y)[1]}"),
    "examples, worked": lambda x: after_examples(x, lambda y: worked(y)[0]),
}


def questions(work):
    """(held out, for training). No question is in both."""
    if not (path := work / "questions.json").exists():
        subprocess.run([interpreter("reasoning-gym"), task.__file__, path], check=True)
    rows = [{"prompt": x, "answer": y} for x, y in json.loads(path.read_text()).items()]
    return rows[:HELD_OUT], rows[HELD_OUT:]


def greedy(work, rows, *flags):
    write_rows(path := work / "held-out.jsonl", rows)
    found = evaluate(work, "--prompts", path, "--temperature", 0, *REWARD, *flags)
    names = list(found["summary"])
    right = {x: "".join(str(int(y[x]["reward"])) for y in found["samples"]) for x in names}
    replies = [x[names[-1]]["reply"] for x in found["samples"][:4]]
    return found["summary"] | {"right": right, "replies": replies}


def grpo(work, held_out, training):
    write_rows(work / "prompts.jsonl", training)
    data = "--model", MODEL, "--prompts", "prompts.jsonl", *REWARD
    fastppo(work, "train", *data, "--algorithm", "grpo", "--out", "run", "--resume")
    curve = [round(x["env/reward_mean"], 3) for x in read_rows(work / "run" / "metrics.jsonl")]
    return {"curve": curve} | greedy(work, held_out, "--policy", "run/best")


def prompts(work, held_out, _):
    return {
        name: greedy(work, [x | {"prompt": put(x["prompt"])} for x in held_out], "--model", MODEL)
        for name, put in PROMPTS.items()
    }


def main(part: Literal["grpo", "prompts"] = "grpo", work: Path = Path("runs/checkable")) -> None:
    (work := work.resolve() / part).mkdir(parents=True, exist_ok=True)
    found = origin() | (grpo if part == "grpo" else prompts)(work, *questions(work))
    store(Path(__file__).with_name("results") / f"{part}.json", found)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
