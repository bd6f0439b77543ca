"""For the studies of learning: runs fastppo's commands, and stores what they find."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from fastppo.hardware import describe_machine

JUDGE, LABEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE"
JUDGE_FLAGS = "--reward-label", LABEL, "--reward", f"classifier:{JUDGE}"
"""Further rewards may follow them."""
_WHAT_RUNS = "fastppo", "csrc", "kernels", "examples", "benchmarks/*.py"


def fastppo(work, *arguments):
    """Returns what it printed."""
    command = [sys.executable, "-m", "fastppo", *map(str, arguments)]
    done = subprocess.run(command, cwd=work, stdout=subprocess.PIPE, text=True, check=True)
    with (work / "log.txt").open("a") as log:
        log.write(done.stdout)
    return done.stdout


def evaluate(work, *flags):
    """The JSON of `fastppo eval`, with the last line that it printed."""
    with tempfile.TemporaryDirectory() as folder:
        said = fastppo(work, "eval", *flags, "--json", file := Path(folder, "eval.json"))
        return json.loads(file.read_text()) | {"verdict": said.splitlines()[-1]}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def origin():
    """The machine, and the commit, with a mark if the code that runs has changed since."""

    def git(*words):
        return subprocess.check_output(["git", *words], cwd=Path(__file__).parents[1], text=True)

    mark = " with uncommitted changes" * bool(git("status", "--porcelain", "--", *_WHAT_RUNS))
    code = git("rev-parse", "--short", "HEAD").strip() + mark
    return {"code": code, "machine": describe_machine()}


def store(path, found):
    """As JSON, with a line for each key."""
    path.parent.mkdir(exist_ok=True)
    lines = [f" {json.dumps(key)}: {json.dumps(x)}" for key, x in found.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def panels(count, **options):
    """(a figure, its axes), side by side."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    row = figure.subplots(1, count, **options)
    for axes in row:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row
