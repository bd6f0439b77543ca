"""Installs a wheel in a new environment, and uses it with no compiler on the path.

python tests/installed_wheel.py WHEEL [REQUIREMENT...]
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

TESTS = Path(__file__).resolve().parent
FURNISH = f"""
import json, random, runpy
tiny = runpy.run_path({str(TESTS / "tiny.py")!r})
tiny["save"]("model")
rows = tiny["pairs"](100, random.Random(0))
open("pairs.jsonl", "w").writelines(json.dumps(row) + "\\n" for row in rows)
open("rules.py", "w").write("def good(prompts, replies): return [x.count('good') for x in replies]")
"""
WIDEST = "from fastppo import _cpu_baseline, _cuda; print(_cpu_baseline.supported_isas()[-1])"
COMMANDS = [
    "info --check",
    "dpo --model model --pairs pairs.jsonl --learning-rate 3e-3 --backend cpu --out dpo",
    "train --model model --prompts pairs.jsonl --reward python:rules.py:good --sft dpo "
    "--algorithm grpo --steps 2 --max-new-tokens 6 --backend cpu --out run",
]


def main(wheel, *requirements):
    with tempfile.TemporaryDirectory() as home:
        venv.create(f"{home}/env", symlinks=True, with_pip=True)
        programs = f"{home}/env/bin"
        environment = {x: y for x, y in os.environ.items() if not x.startswith(("PYTHON", "CXX"))}
        environment |= {"PATH": programs, "FASTPPO_HOME": home}

        def run(program, *arguments, **options):
            command = [f"{programs}/{program}", *arguments]
            return subprocess.run(command, cwd=home, env=environment, check=True, **options)

        needed = "pytest", *requirements  # tiny.py imports it
        run("pip", "install", "--quiet", "--no-compile", Path(wheel).resolve(), *needed)
        run("python", "-c", FURNISH)
        for line in COMMANDS:
            run("fastppo", *line.split())
        widest = run("python", "-c", WIDEST, capture_output=True, text=True).stdout.strip()
        used = json.loads(Path(home, "run/config.json").read_text())["machine"]["kernels"]
        assert used == widest, f"it trained on {used}, but this CPU runs {widest}"
        last = json.loads(Path(home, "dpo/metrics.jsonl").read_text().splitlines()[-1])
        assert last["eval/accuracy"] >= 0.8, last
    print(f"{wheel} passes its checks, and trains on the {used} kernels")


if __name__ == "__main__":
    main(*sys.argv[1:])
