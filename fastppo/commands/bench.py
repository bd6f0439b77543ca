import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import transformers
import tyro

from fastppo.bench import CASES, Setup, results
from fastppo.bench.ceilings import emulated
from fastppo.bench.measure import Row, measure
from fastppo.bench.presets import PRESETS
from fastppo.bench.workload import OURS
from fastppo.config.fields import check_fields, setting
from fastppo.errors import InputError
from fastppo.hardware import describe_machine
from fastppo.memory import keep_all_memory
from fastppo.model.placement import Placement, resolve_device
from fastppo.runs.outputs import check_replaceable
from fastppo.runs.reporter import Reporter


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """Times fastppo beside its peers, in one process, after checking that they agree."""

    cases: tyro.conf.Positional[tuple[str, ...]] = ()
    """By default all: logprobs, kl-exact, sample, linear-logprobs, linear-kl-exact, kl-estimate,
    gae, whiten, advantages, ppo-loss, policy-loss, multi-lora-linear, grouped-linear, one-pass,
    generate, iteration, group-step."""
    preset: str = "reference"
    """The shapes: reference, smollm2-135m, gpt2, qwen3-0.6b, qwen3-1.7b, qwen3-8b, llama-3-8b,
    small-moe or tiny."""
    full: bool = False
    """The documented sizes and every peer, in place of a run that takes a few minutes."""
    tokens: int | None = setting(None, positive=True)
    """Rows for the ops over a vocabulary. None follows --full."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Of logits and activations. None is float32 on a CPU and bfloat16 on a GPU."""
    device: str | None = None
    """cpu, cuda or cuda:N. None is a GPU if there is one."""
    backend: Literal["reference", "cpu", "triton", "cuda", "torch", "invariant"] | None = None
    """None is the fastest for each op."""
    compile: bool = True
    """Include torch.compile among the peers."""
    json: Path | None = None
    """Write the results here."""
    plot: Path | None = None
    """Draw the ratios into this .png, .svg or .pdf."""
    compare: Path | None = None
    """Show the change since an earlier --json file."""

    def __post_init__(self) -> None:
        check_fields(self)
        for kind, given, known in (("case", self.cases, CASES), ("preset", [self.preset], PRESETS)):
            if unknown := [name for name in given if name not in known]:
                raise InputError(
                    f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}"
                )
        for path in filter(None, (self.json, self.plot)):
            if path.is_dir() or not path.absolute().parent.is_dir():
                raise InputError(f"cannot write {path}; give a file in a folder that exists")
        if self.json:
            mark = rb'\A\{\s*"format_version": \d+,\s*"fastppo"'
            check_replaceable(self.json, "an earlier result of fastppo bench", mark)


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    if seconds * 1e3 >= 1:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us"


def _show(row: Row, reporter: Reporter) -> None:
    cells = []
    for name, timing in row.timings.items():
        spread = f"±{(timing.high - timing.low) / 2 / timing.median:.0%}"
        memory = "" if timing.extra_bytes is None else f"{timing.extra_bytes / 1e6:,.0f} MB"
        ratio = "" if name == OURS else f"{row.ratio(name):.2f}x"
        if name == row.best_peer:
            ratio += " (best)"
        cells.append((name, _time(timing.median), spread, memory, ratio))
    title = f"{row.case}: {row.label}"
    if row.floor:
        title += f"  [{row.floor / row.timings[OURS].median:.0%} of {row.ceiling}]"
    reporter.table(title, ("", "median", "spread", "extra memory", "fastppo is"), cells)


def _show_changes(old: list[Row], new: list[Row], reporter: Reporter) -> None:
    """Times drift with the machine, so the ratio to the same peer stands beside them."""
    before = {(row.case, row.label): row for row in old}
    cells = []
    for row in new:
        if was := before.get((row.case, row.label)):
            then = was.timings[OURS]
            now = row.timings[OURS]
            peer = row.best_peer
            change = f"{now.median / then.median - 1:+.0%}"
            if now.low <= then.high and then.low <= now.high:
                change += " (within the spread)"
            ratios = (
                f"{was.ratio(peer):.2f}x to {row.ratio(peer):.2f}x" if peer in was.timings else ""
            )
            cells.append(
                (f"{row.case}: {row.label}", _time(then.median), _time(now.median), change, ratios)
            )
    title = f"Changes in the {len(cells)} of {len(new)} rows that both runs have"
    reporter.table(title, ("", "before", "now", "time", "against the best peer"), cells)


def bench(settings: BenchSettings, reporter: Reporter) -> None:
    old = results.read_json(settings.compare) if settings.compare else None
    if settings.plot:
        results.check_plot(settings.plot)
    device = Placement("int8", resolve_device(settings.device)).device
    dtype = settings.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    setup = Setup(
        preset=PRESETS[settings.preset],
        device=device,
        dtype=getattr(torch, dtype),
        full=settings.full,
        tokens=settings.tokens,
        compile=settings.compile,
        backend=settings.backend,
    )
    about = describe_machine() | {"device": str(device), "dtype": dtype, "preset": settings.preset}
    reporter.say(", ".join(f"{key}: {value}" for key, value in about.items()))
    if emulated(device, torch.bfloat16):
        reporter.say("Peers run in float32 alone: torch's bfloat16 product is far slower here.")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of a cast at every call
    transformers.logging.disable_progress_bar()
    keep_all_memory()

    rows = []
    skipped: dict[tuple[str, str], list[str]] = defaultdict(list)
    for case in settings.cases or CASES:
        torch.manual_seed(0)
        for workload in CASES[case](setup):
            rows.append(measure(case, workload, device, budget=4 if settings.full else 0.5))
            _show(rows[-1], reporter)
            for peer in rows[-1].skipped.items():
                skipped[peer].append(case)
            if settings.json:  # after each row, so that a stopped run keeps what it has
                results.write_json(settings.json, about, rows)
    if skipped:
        cells = [(*peer, ", ".join(dict.fromkeys(cases))) for peer, cases in skipped.items()]
        reporter.table("Peers that were skipped", ("peer", "why", "cases"), cells)
    if old:
        old_about, old_rows = old
        differing = [key for key, value in about.items() if old_about.get(key) != value]
        if differing:
            reporter.say(f"{settings.compare} was measured with another {', '.join(differing)}")
        _show_changes(old_rows, rows, reporter)
    if settings.plot:
        machine = (
            about.get("gpu")
            if device.type == "cuda"
            else f"{about['cpu']}, {about['threads']} threads, {about['kernels']}"
        )
        results.write_plot(settings.plot, f"fastppo on {machine}", rows)
