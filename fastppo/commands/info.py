from collections import Counter
from dataclasses import dataclass
from typing import Literal

import torch
import tyro

from fastppo import check, hub
from fastppo.backends import BACKENDS, choices_table, choose, settled
from fastppo.commands.dry_run.estimate import Estimate
from fastppo.config.model import Lora
from fastppo.errors import BackendError, InputError
from fastppo.hardware import describe_machine
from fastppo.model.families import NetworkChoice
from fastppo.model.io import pretrained
from fastppo.model.parity import checked_blueprint
from fastppo.model.placement import resolve_device
from fastppo.model.sizes import Sizes
from fastppo.runs.reporter import Reporter
from fastppo.train import PPOConfig

_ROW_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class InfoSettings:
    """Shows the backend that each op will use, or the network that a model will get, and why."""

    model: tyro.conf.Positional[str | None] = None
    """A name on the Hugging Face Hub, or a folder. Only its config is read."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""
    network: NetworkChoice = "auto"
    """As in the commands that train."""
    trust_remote_code: bool = False
    """Run the code that comes with a model which transformers lacks. Read it first."""
    device: str | None = None
    """Whose memory is estimated: cpu, or cuda even without a card. None is the one here."""
    check: bool = False
    """Run every op against its float64 reference, and fail on a mismatch."""
    backend: Literal["reference", "cpu", "triton", "cuda", "torch", "invariant"] | None = None
    """Check only this backend. None checks each one that can run here."""


def info(settings: InfoSettings, reporter: Reporter) -> None:
    if settings.backend and not settings.check:
        raise InputError("--backend chooses what --check runs; add --check")
    if settings.model is not None:
        if settings.check:
            raise InputError("--check is for the kernels, and takes no model; run the two apart")
        return _about_model(settings.model, settings, reporter)
    if settings != InfoSettings(check=settings.check, backend=settings.backend):
        raise InputError("these flags are about a model; name one, as in fastppo info MODEL")
    return _about_kernels(settings, reporter)


def _about_model(name: str, settings: InfoSettings, reporter: Reporter) -> None:
    device = resolve_device(settings.device)
    with hub.loading(name, settings.revision):
        config = pretrained.load_config(name, settings.revision, settings.trust_remote_code)
    blueprint = checked_blueprint(config, settings.network, on_cpu_kernels=False)
    bases = pretrained.bases_for(config)
    sizes = [Sizes(config, base, device, blueprint) for base in bases]
    reporter.say(
        f"{name}: {config.model_type}, with {sizes[0].weights / 1e6:,.0f} million weights "
        f"in {blueprint.depth} layers"
    )
    reporter.say(f"Network: {blueprint.kind}, since {blueprint.why}.")
    if blueprint.costs:
        reporter.say(blueprint.costs)
    if blueprint.text_config is not config:
        reporter.say("Only its text model is loaded and trained.")

    run = PPOConfig()
    longest = min(_ROW_TOKENS, blueprint.context)
    cached = min(run.sizes().batch, run.rows_in_flight) * longest
    columns = [Estimate(x, Lora(), run).memory(longest, cached=cached) for x in sizes]
    for column in columns:
        column["total"] = sum(column.values())
    rows = [(part, *(f"{x[part] / 1e9:.2f}" for x in columns)) for part in columns[0]]
    title = f"GB on {device.type}, with the default settings and rows of {longest} tokens"
    reporter.table(title, ("--base", *bases), rows)
    reporter.say("Python and torch come on top. For a run of your own, add --dry-run to it.")


def _about_kernels(settings: InfoSettings, reporter: Reporter) -> None:
    reporter.say(", ".join(f"{key}: {value}" for key, value in describe_machine().items()))
    rows = [(op, *choose(op, torch.device("cpu"))) for op in check.OPS]
    reporter.table("Ops on cpu tensors", ("op", "backend", "why"), rows)
    if torch.cuda.is_available():
        card = torch.device("cuda", torch.cuda.current_device())
        chosen = [(op, settled(op, card)) for op in check.OPS]
        reporter.table("Ops on cuda tensors", ("op", "backend"), chosen)
        reporter.table("Chosen on this card", ("for", "choice", "tried"), choices_table(card))
    reporter.table(
        "Backends", ("backend", "state"), [(x.name, x.reason) for x in BACKENDS.values()]
    )
    if not settings.check:
        return
    failures = []
    for label, results in check.check_backends(settings.backend):
        ran = [result for result in results if not result.skipped]
        failed = [result for result in ran if not result.passed]
        failures += [(label, x.case.id, x.where, f"{x.share:.3g}") for x in failed]
        reporter.say(f"{label}: {len(ran) - len(failed)} of {len(ran)} cases match float64")
        for reason, count in Counter(x.skipped for x in results if x.skipped).items():
            reporter.say(f"  {count} skipped: {reason}")
    if failures:
        reporter.table("Mismatches", ("backend", "case", "where", "error / limit"), failures)
        raise BackendError(f"{len(failures)} cases differ from the reference; do not train on this")
