"""A stored policy, with whatever its run keeps beside it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fastppo import run_files
from fastppo.config.fields import Row
from fastppo.config.model import Machine, ModelSettings
from fastppo.errors import InputError, log
from fastppo.model import MultiAdapterModel
from fastppo.model.io import peft_format
from fastppo.model.io.saved import adapter_in, is_ensemble
from fastppo.model.multi_adapter import REFERENCE
from fastppo.model.placement import Base
from fastppo.runs import paths
from fastppo.runs.folder import RunFolder
from fastppo.runs.record import read_config
from fastppo.text import load_tokenizer
from fastppo.train import PPOConfig


def policy_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """`read_settings` of a folder that must hold a policy."""
    config, notes = peft_format.read_settings(adapter_in(folder))
    if config.get("task_type") == "SEQ_CLS":
        raise InputError(f"{folder} holds a reward or critic adapter; give a policy")
    return config, notes


def revision_for(model: str, adapters: Iterable[Path]) -> str | None:
    """The first revision of this model that one of the adapters names."""
    named = [
        peft_format.base_named(*peft_format.read_settings(adapter_in(folder)))
        for folder in adapters
    ]
    return next((revision for name, revision in named if name == model and revision), None)


def reference_of(settings: ModelSettings, sft: Path | None, folder: RunFolder) -> Path | None:
    """A resumed run has its own copy, whatever has become of the folder that it began from."""
    own = folder.path / REFERENCE
    if settings.resume and folder.checkpoint.exists() and own.is_dir():
        return own
    return sft and adapter_in(sft)


def as_trained(adapters: Iterable[Path], lora: bool) -> Row:
    """The settings that a new run takes over from its adapters: the first one's that has them."""
    found: Row = {}
    for folder in adapters:
        notes = peft_format.read_settings(adapter_in(folder))[1]
        stored = StoredPolicy(policy=folder).run_settings() | {"base": notes.get("base")}
        names = ["chat_template", "chat_template_kwargs"] + ["base"] * lora
        found = {name: stored[name] for name in names if stored.get(name) is not None} | found
    return found


@dataclass(frozen=True, kw_only=True)
class StoredPolicy:
    policy: Path
    """A run's folder, or an adapter's, such as RUN/best."""
    model: str | None = None
    """None is the model that the adapter was trained on."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub. None is the one that the adapter names."""
    base: Base | None = None
    """None is the base that it was trained on."""
    machine: Machine = field(default_factory=Machine)

    @property
    def folder(self) -> Path:
        return adapter_in(self.policy)

    @property
    def run(self) -> Path | None:
        home = self.folder.resolve().parent
        is_its_own = (self.folder / run_files.ADAPTER_RUN).is_file()
        in_a_run = self.folder.is_dir() and not is_its_own and run_files.is_a_policy_run(home)
        return home if in_a_run else None

    @property
    def home(self) -> Path | None:
        """The folder of the run that trained it, of whichever command."""
        inner = self.folder.resolve()
        homes = inner, inner.parent, *([inner.parent.parent] if is_ensemble(inner.parent) else [])
        return next((x for x in homes if (x / run_files.ADAPTER_RUN).is_file()), None) or self.run

    @property
    def reference(self) -> Path | None:
        """None is the bare base."""
        if (home := self.home) is None:
            return None
        if (path := home / REFERENCE).is_dir():
            return path
        if read_config(home).get("has_reference", self.run_settings().get("sft")):
            raise InputError(
                f"{path} is missing, and the policy was trained against it; restore it from a "
                "copy, or write it again with --resume on that run"
            )
        return None

    def record(self) -> Row:
        """Of the run that trained it, with paths that hold here. Nothing if there is none."""
        if (home := self.home) is None:
            return {}
        record = read_config(home)
        return record | {"settings": paths.located(record, home)}

    def run_settings(self) -> Row:
        return self.record().get("settings", {})

    def config(self) -> PPOConfig:
        """The run's settings, or else the defaults."""
        stored = self.run_settings()
        if not self.run:  # of SFT's settings, only this one bears on use
            return PPOConfig(chat_template_kwargs=stored.get("chat_template_kwargs"))
        known = {x.name: stored[x.name] for x in fields(PPOConfig) if x.name in stored}
        known["stop"] = tuple(known.get("stop", ()))
        return PPOConfig(**known)

    def load(self, any_base: bool = False) -> MultiAdapterModel:
        """The model, with "policy" and, if the run has them, "ema" and "reference"."""
        config, notes = policy_settings(self.folder)
        stored = self.run_settings()
        name = self.model or stored.get("model") or peft_format.base_named(config, notes)[0]
        if not name:
            raise InputError(f"{self.folder} does not say which model it adapts; add --model")
        folders = {"policy": self.folder, REFERENCE: self.reference, "ema": self._average(stored)}
        machine = self.machine
        if machine.activations is None and stored.get("activations") == "float":
            machine = replace(machine, activations="float")  # as it was trained
        revision = self.revision or revision_for(name, [self.folder])
        tokenizer = load_tokenizer(str(self.folder)) if notes.get("own_tokenizer") else None
        model = machine.load(name, self.base or notes.get("base", "int8"), revision, tokenizer)
        for role, path in folders.items():
            if path:
                model.load_adapter(role, path, any_base=any_base)
        return model

    def _average(self, stored: Row) -> Path | None:
        name = self.folder.resolve().name
        if self.run and (path := self.run / (name + run_files.EMA)).is_dir():
            return path
        if stored.get("ema_decay") is not None and name in (run_files.POLICY, run_files.BEST):
            log.warning("%s-ema is missing, so the moving average is left out", self.folder)
        return None
