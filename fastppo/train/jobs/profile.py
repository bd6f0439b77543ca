"""Where one PPO step's time and memory go."""

import contextlib
import cProfile
import pstats
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from fastppo.memory import extra_memory
from fastppo.runs.reporter import Reporter
from fastppo.train.batching.prompts import PromptRow
from fastppo.train.ppo import PPOAlgorithm
from fastppo.train.rollout import ScoredRollout

_CALLS_SHOWN = 14


@contextlib.contextmanager
def _timed_calls(device: torch.device, seconds: dict[str, float]) -> Iterator[None]:
    """Adds each kernel's own time to `seconds`."""
    if device.type == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as kernels:
            yield
        for event in kernels.key_averages():
            seconds[event.key[:70]] += event.self_device_time_total / 1e6
        return
    with cProfile.Profile() as calls:
        yield
    for (file, _, name), (_, _, own, *_) in vars(pstats.Stats(calls))["stats"].items():
        name = re.sub(r"<built-in method |<method |_cpu_\w+\.|'| of .*|>", "", name)
        known = {"run_backward": "torch's backward ops"}
        seconds[known.get(name, name) if file == "~" else "Python"] += own


def profiled_step(
    trainer: PPOAlgorithm, prompts: Sequence[PromptRow], reporter: Reporter
) -> tuple[dict[str, float], ScoredRollout]:
    model = trainer.model
    seconds = defaultdict[str, float](float)
    with _timed_calls(model.device, seconds):
        with extra_memory(model.device) as peak:
            rollout = trainer.rollout(prompts)
            sampling = peak()
        with extra_memory(model.device) as peak:
            row = trainer.step(rollout)
            optimising = peak()

    def shares(parts: Sequence[tuple[str, float]], total: float) -> list[tuple[str, str, str]]:
        return [(name, f"{taken:.3f}", f"{taken / total:.0%}") for name, taken in parts]

    phases = [(name, row[f"time/{name}"]) for name in ("generate", "score", "optimize")]
    title = f"Step {row['step']}"
    header = "", "seconds", "share"
    reporter.table(f"{title}, by phase", header, shares(phases, row["time/step"]))
    top = sorted(seconds.items(), key=lambda call: -call[1])[:_CALLS_SHOWN]
    reporter.table(f"{title}, by call", header, shares(top, sum(seconds.values())))
    sizes = {
        "frozen base": model.network.nbytes,
        "adapters": sum(x.nbytes for x in model.parameters()),
        "optimiser state": sum(x.nbytes for x in trainer.optimizer.state().values()),
        "extra while sampling and scoring": sampling,
        "extra while optimising": optimising,
    }
    cells = [(name, "unknown" if x is None else f"{x / 1e6:,.1f}") for name, x in sizes.items()]
    reporter.table(f"{title}, memory", ("", "MB"), cells)
    return row, rollout
