"""Everything that needs a card, in three calls of under ten minutes each: `make gpu-check`.

A call needs the tracked files, and neither the network nor an earlier call. With no card it builds,
runs the timings at tiny sizes on the CPU, and records the other parts as not run.
"""

import argparse
import importlib.util
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

try:
    import torch
except ImportError:
    sys.exit(f"{sys.executable} has no torch; install it, or name another Python with PYTHON=")

ROOT = Path(__file__).parents[2]
CALLS = {
    "correctness": {"build": 100, "tests": 350, "sanitizer": 120},
    "speed": {"build": 100, "compile": 70, "step": 160, "peers": 240},
    "candidates": {"build": 100, "compile": 100, "choices": 220, "kernels": 150},
}
"""Seconds set aside for each part, the most telling first. What one leaves goes to the later ones.

Nothing works without the build, so that may take all of the time.
"""
SECONDS = 570
SHARES = {part: seconds for call in CALLS.values() for part, seconds in call.items()}
NAME = "gpu-check.json"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rf", "--tb=line", "-p", "no:cacheprovider"]
KERNELS = (
    ("qwen3-8b", "logprobs sample kl-exact"),
    ("llama-3-8b", "advantages gae whiten kl-estimate ppo-loss policy-loss"),
    ("llama-3-8b", "multi-lora-linear"),
    ("llama-3-8b", "linear-logprobs linear-kl-exact"),
    ("llama-3-8b", "grouped-linear"),
)
"""Presets and cases of `fastppo bench`."""
STOPPING = threading.Event()


@dataclass(frozen=True)
class Part:
    commands: list[list[str]]
    """"{json}" in one stands for a file of results that it writes."""
    obstacle: str = ""
    in_turn: bool = False
    """One at a time, not side by side."""
    advice: str = ""
    """What it leaves out, and how to have that too."""


def lacking(*modules):
    """What to install, or ""."""
    names = [name for name in modules if importlib.util.find_spec(name) is None]
    return f"run: pip install {' '.join(names)}" if names else ""


def needing(part, *modules):
    fix = lacking(*modules)
    return Part([], f"a package is missing; {fix}") if fix else part


def cuda_tool(name):
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def shards(command, count):
    return [["env", f"FASTPPO_TEST_SHARD={i}/{count}", *command] for i in range(count)]


def sanitizer():
    tool = cuda_tool("compute-sanitizer")
    if tool is None:
        return Part(
            [], "compute-sanitizer was not found; install the CUDA toolkit, or set CUDA_HOME"
        )
    # torch's allocator would hide a stray access inside one of its large blocks.
    start = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, "--error-exitcode=1"]
    memory = [*start, "--tool=memcheck", "--padding=64", "--report-api-errors=no"]
    races = [*start, "--tool=racecheck", "--kernel-name", "kns=fastppo"]
    table = [*PYTEST, "tests/gpu/test_card.py", "-k"]
    return Part(
        [
            [*memory, *table, "on_cuda"],
            [*races, *table, "on_cuda and bfloat16"],
            *shards([*memory, *table, "on_triton and bfloat16"], 2),
        ]
    )


def script(name, *arguments):
    return [sys.executable, f"tests/gpu/{name}.py", *arguments]


def timings(rehearse):
    """A process for each group of cases, so that a fault in one spares the others."""
    groups = [("tiny", " ".join(cases for _, cases in KERNELS))] if rehearse else KERNELS
    runs = [script("timings", "{json}", preset, *cases.split()) for preset, cases in groups]
    return Part(runs, in_turn=True)


def build(rehearse):
    if not shutil.which(os.environ.get("CXX", "c++")):
        return Part([], "there is no C++ compiler; install g++, or set CXX")
    cpu = script("build_for_card", "cpu")
    if not (os.environ.get("CUDACXX") or cuda_tool("nvcc")):
        return Part([cpu], advice="no CUDA kernels: install the CUDA toolkit, or set CUDA_HOME")
    arch = "90" if rehearse else "".join(map(str, torch.cuda.get_device_capability()))
    return Part([["env", f"FASTPPO_CUDA_ARCHS={arch}", *script("build_for_card", "cuda")], cpu])


def steps(trainer, sizes):
    return [script("step", "{json}", trainer, size) for size in sizes]


def peers(sizes):
    """TRL takes the smaller size alone, for lack of time."""
    if fix := lacking("trl", "datasets"):
        return Part(steps("peft", sizes), in_turn=True, advice=f"for TRL's time too, {fix}")
    return Part(steps("peft", sizes) + steps("trl", sizes[:1]), in_turn=True)


def parts(rehearse):
    workers = min(max((os.cpu_count() or 1) // 2, 1), 8)
    tests = [*PYTEST, "-m", "gpu", "tests/gpu/test_card.py", "tests/gpu/test_model.py"]
    shares = [script("choices", "{json}", "--share", str(i), str(workers)) for i in range(workers)]
    sizes = ["tiny"] if rehearse else ["1.7b", "8b"]
    model = "transformers", "accelerate", "psutil"
    on_a_card = {
        "compile": needing(Part(shares), *model, "triton", "pytest", "tyro"),
        "choices": needing(Part([script("choices", "{json}")]), *model, "triton", "pytest", "tyro"),
        "tests": needing(Part(shards(tests, workers)), *model, "triton", "pytest", "peft"),
        "sanitizer": needing(sanitizer(), *model, "triton", "pytest"),
    }
    return {
        "build": needing(build(rehearse), "ninja", "pybind11", "setuptools"),
        "step": needing(Part(steps("fastppo", sizes), in_turn=True), *model),
        "peers": needing(peers(sizes), *model, "peft"),
        "kernels": needing(timings(rehearse), *model),
        **(dict.fromkeys(on_a_card, Part([], no_card())) if rehearse else on_a_card),
    }


def no_card():
    if not torch.version.cuda:
        return f"it needs an NVIDIA card, and torch {torch.__version__} is built without CUDA"
    return "it needs an NVIDIA card, and torch finds none: check nvidia-smi"


def execute(command, deadline):
    """A command's status, the end of its output, and any results that it wrote."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        log = Path(folder, "log")
        words = [word.replace("{json}", str(results)) for word in command]
        with log.open("w") as file:
            options = {"stdout": file, "stderr": file, "cwd": ROOT, "env": environment}
            # In a group of its own, so that its compilers or its target end with it.
            process = subprocess.Popen(words, start_new_session=True, **options)
        while process.poll() is None and time.monotonic() < deadline and not STOPPING.wait(0.05):
            pass
        status = {0: "passed", None: "timed out"}.get(process.poll(), "failed")
        if status == "timed out":
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return {
            "command": shlex.join(command),
            "status": status,
            "output": log.read_text(errors="replace").splitlines()[-60:],
            "results": read_json(results),
        }


def run(part, seconds):
    if part.obstacle:
        return {"status": "not run", "why": part.obstacle}
    start = time.monotonic()
    with ThreadPoolExecutor(1 if part.in_turn else len(part.commands)) as pool:
        try:
            reports = list(pool.map(partial(execute, deadline=start + seconds), part.commands))
        except KeyboardInterrupt:
            STOPPING.set()
            raise
    return {
        "status": next((x["status"] for x in reports if x["status"] != "passed"), "passed"),
        "seconds": round(time.monotonic() - start, 1),
        "commands": reports,
    } | ({"advice": part.advice} if part.advice else {})


def read_json(path):
    """None if the file is missing or was cut short."""
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None


def describe(rehearse):
    """What the results belong to. Parts run earlier are kept only if all of this is the same."""
    facts = {"card": None, "torch": torch.__version__, "cuda": torch.version.cuda}
    facts["python"] = platform.python_version()
    if not rehearse:
        facts["card"] = torch.cuda.get_device_name()
        facts["capability"] = ".".join(map(str, torch.cuda.get_device_capability()))
    if shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty"]
        facts["commit"] = (
            subprocess.run(command, cwd=ROOT, capture_output=True).stdout.decode().strip()
        )
    return facts


def show(name, report):
    print(f"{name}: {report['status']} ({report.get('why') or str(report['seconds']) + ' s'})")
    for command in (x for x in report.get("commands", []) if x["status"] != "passed"):
        print(*(f"    {line}" for line in command["output"][-8:]), sep="\n")
    for results in (x["results"] for x in report.get("commands", [])):
        if isinstance(results, dict) and "trainer" in results:
            took = f"{results['seconds']:.1f} s" if "seconds" in results else "it did not finish"
            print(f"    {results['trainer']}, {results['job']}: {took}")
    if "advice" in report:
        print(f"    {report['advice']}")
    if report["status"] == "timed out":
        print(f"    Alone it has all of the time: make gpu-check PARTS={name}")
    sys.stdout.flush()


def call(shares, seconds, rehearse):
    """Yields (name, report) for each part. The kernels' trials start from nothing."""
    deadline, known, names = time.monotonic() + seconds, parts(rehearse), list(shares)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FASTPPO_CACHE=folder):
        for index, name in enumerate(names):
            later = [x for x in names[index + 1 :] if not known[x].obstacle and name != "build"]
            share = shares[name] / (shares[name] + sum(map(shares.get, later)))
            report = run(known[name], share * (deadline - time.monotonic()))
            if rehearse and report["status"] == "passed" and name != "build":
                why = "at tiny sizes on the CPU; no card was timed"
                report |= {"status": "rehearsed", "why": why}
            if name == "compile" and report["status"] == "timed out":
                report |= {"status": "passed", "advice": "the later parts compile what is left"}
            yield name, report


def main(argv=None):
    choices = f"the calls {', '.join(CALLS)}, or their parts {', '.join(SHARES)}"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {choices}; by default the three calls")
    parser.add_argument("--out", type=Path, default=Path(), help=f"the folder for {NAME}")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for each call")
    arguments = parser.parse_args(argv)
    named = arguments.parts or CALLS
    if unknown := set(named) - {*CALLS, *SHARES}:
        parser.error(f"there is no part {min(unknown)!r}; use {choices}")

    rehearse = not torch.cuda.is_available()
    calls = [{x: SHARES[x] for x in SHARES if x in named}, *(CALLS[x] for x in CALLS if x in named)]
    machine, path = describe(rehearse), arguments.out / NAME
    earlier = read_json(path) or {}
    done = {name: {"status": "not run", "why": "its turn has not come"} for name in SHARES}
    done |= earlier["parts"] if earlier.get("machine") == machine else {}
    arguments.out.mkdir(parents=True, exist_ok=True)
    statuses = set()
    for shares in filter(None, calls):
        for name, report in call(shares, arguments.seconds, rehearse):
            done[name] = report
            statuses.add(report["status"])
            show(name, report)
            passed = all(x["status"] == "passed" for x in done.values())
            whole = {"machine": machine, "passed": passed, "parts": done}
            path.write_text(json.dumps(whole, indent=1) + "\n")
    print(f"wrote {path}")
    return 1 if statuses & {"failed", "timed out"} else 0 if statuses == {"passed"} else 2


if __name__ == "__main__":
    sys.exit(main())
