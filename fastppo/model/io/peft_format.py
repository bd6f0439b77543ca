"""Adapters as PEFT folders. What PEFT has no place for goes in fastppo.json, beside its files."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fastppo.errors import InputError, first_line, warn_once
from fastppo.files import Files
from fastppo.hub import same_revision
from fastppo.model.adapters.adapter import Adapter, Calibration, HeadKind, Pair, matching
from fastppo.model.adapters.wide import WideAdapter
from fastppo.model.families import Blueprint
from fastppo.model.io.checkpoint import HEADS
from fastppo.model.io.conversion import IN_WRAPPER, in_wrapper
from fastppo.model.io.files import Tensors
from fastppo.model.io.fingerprint import Corners
from fastppo.model.io.peft_extras import factor_keys, read_extras
from fastppo.model.io.peft_parameters import (
    on_parameters,
    parameter_tensors,
    take_modules,
    take_parameters,
)
from fastppo.model.network import Network

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTES, VALUE_HEAD = "fastppo.json", "value_head.safetensors"
_PREFIX = "base_model.model."
_SCORE = "score.weight"

# Options that change nothing in a trained adapter's forward pass, or that `read_adapter` follows.
# Any other that is switched on is refused, so one that PEFT adds later cannot be silently ignored.
_UNDERSTOOD = {
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "target_parameters",
    "task_type",
    "use_rslora",
}
# The other initialisations also change the base's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Origin:
    """The base that an adapter was trained on."""

    model: str
    base: str
    fingerprint: str
    revision: str | None = None
    corners: Corners = field(default_factory=Corners, compare=False, repr=False)
    network: str = "fused"
    state_scale: float = 1.0


def notes_for(adapter: Adapter, origin: Origin) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "head": adapter.kind,
        "model": origin.model,
        "revision": origin.revision,
        "base": origin.base,
        "network": origin.network,
        "fingerprint": origin.fingerprint,
        "linears": origin.corners.notes(adapter.pairs),
    }


def value_head_file(adapter: Adapter) -> Tensors:
    return Tensors({"weight": adapter.head_weight, "bias": adapter.head_bias})


def _modules(tensors: dict[str, Tensor]) -> list[str]:
    return list(dict.fromkeys(key.rpartition(".")[0] for key in tensors))


def adapter_files(adapter: Adapter, origin: Origin, blueprint: Blueprint) -> Files:
    wide = adapter if isinstance(adapter, WideAdapter) else None
    whole = wide.whole if wide else {}
    tensors = {_PREFIX + key: x for key, x in whole.items()}
    parameters = on_parameters(adapter.pairs)
    for name in parameters:
        tensors |= {_PREFIX + key: x for key, x in parameter_tensors(name, adapter.pairs).items()}
    modules = {name: pair for name, pair in adapter.pairs.items() if name not in parameters}
    for name, pair in modules.items():
        a_key, b_key = factor_keys(name, is_table=wide is not None and name in wide.tables)
        tensors[_PREFIX + a_key] = pair.down
        tensors[_PREFIX + b_key] = pair.up.T
    sizes = {name: (p.rank, p.scale * p.rank) for name, p in adapter.pairs.items()}
    (rank, alpha), _ = Counter(sizes.values()).most_common(1)[0]
    has_score_head = adapter.kind != "value"
    to_save = _modules(whole) + (["score"] if has_score_head else [])
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if has_score_head else blueprint.peft_task,
        "base_model_name_or_path": origin.model,
        "revision": origin.revision,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: r for name, (r, _) in sizes.items() if r != rank},
        "alpha_pattern": {name: a for name, (_, a) in sizes.items() if a != alpha},
        "target_modules": list(modules),
        "fan_in_fan_out": blueprint.transposed,
        "modules_to_save": to_save or None,
    }
    if parameters:
        config["target_parameters"] = parameters
    notes = notes_for(adapter, origin)
    files: dict[str, bytes | Tensors] = {}
    if has_score_head:
        tensors[_PREFIX + _SCORE] = adapter.head_weight[None] * origin.state_scale
        notes["score_bias"] = adapter.head_bias.item()
        if adapter.calibration:
            notes["score_mean"], notes["score_spread"] = adapter.calibration
    else:
        files[VALUE_HEAD] = value_head_file(adapter)
    files[WEIGHTS] = Tensors(tensors)
    files[NOTES] = json.dumps(notes, indent=2).encode()
    files[CONFIG] = json.dumps(config, indent=2).encode()
    return files


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.suffix == ".json" else load_file(path)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"cannot read {path} ({first_line(error)}); save the adapter again"
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object; save the adapter again")
    return content


def read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """(PEFT's config, our notes). Needs no model, so it can fail before one is loaded."""
    notes = _read(folder / NOTES) if (folder / NOTES).exists() else {}
    if notes and notes.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {notes.get('format_version')}, and this fastppo reads "
            f"{FORMAT_VERSION}; upgrade fastppo"
        )
    if notes.get("full"):
        return {"task_type": "CAUSAL_LM"}, notes
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} has no {CONFIG}; give the folder of a PEFT LoRA adapter")
    if not (folder / WEIGHTS).is_file():
        raise InputError(
            f"{folder} has no {WEIGHTS}, and fastppo does not unpickle files; "
            "save the adapter with safe_serialization=True"
        )
    config = _read(folder / CONFIG)
    if key := beyond_lora(config):
        raise InputError(
            f"the adapter in {folder} sets {key}={config[key]!r}, which fastppo does not compute; "
            "use a plain LoRA adapter, or merge this one into its base"
        )
    return config, notes


def beyond_lora(config: dict[str, Any]) -> str | None:
    """The first of PEFT's options that makes it more than plain LoRA."""
    plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_INITS}
    for key, value in config.items():
        if not (value in plain[key] if key in plain else not value or key in _UNDERSTOOD):
            return key
    return None


def calibration_in(folder: Path) -> Calibration | None:
    notes = read_settings(folder)[1]
    if "score_spread" not in notes:
        return None
    found = Calibration(notes.get("score_mean", math.nan), notes["score_spread"])
    if not all(isinstance(x, int | float) and math.isfinite(x) for x in found) or found.spread <= 0:
        raise InputError(
            f"{folder / NOTES} has score_mean {found.mean} and score_spread {found.spread}, but "
            "needs two finite numbers, the second above 0; restore it"
        )
    return found


def _other_base(folder: Path, trained_on: str | None, origin: Origin, detail: str) -> InputError:
    return InputError(
        f"the adapter in {folder} was made for {trained_on or 'another model'}, not for "
        f"{_titled(origin.model, origin.revision)} ({detail}); "
        "use that model, or train an adapter for this one"
    )


def base_named(config: dict[str, Any], notes: dict[str, Any]) -> tuple[str, str | None]:
    """The model that an adapter was made for, or "", and its revision on the Hub."""
    name = notes.get("model") or config.get("base_model_name_or_path") or ""
    revision = notes.get("revision") or config.get("revision")
    return name, None if Path(name).exists() else revision


def _mismatch(
    config: dict[str, Any], notes: dict[str, Any], adapter: Adapter, origin: Origin
) -> str | None:
    """How the base differs from the adapter's own. Without our notes, only names can tell."""
    named, revision = base_named(config, notes)
    if notes and notes.get("network", "fused") != origin.network:
        # The two take their fingerprints from other weights.
        if "linears" not in notes or origin.corners.moved_from(notes["linears"], adapter.pairs):
            return "the linears are not those that it was trained on"
    elif notes:
        if notes.get("fingerprint") != origin.fingerprint:
            return "the weights differ"
        if "linears" in notes and origin.corners.contradict(notes["linears"], adapter.pairs):
            return "the linears are not those that it was trained on, as after a merge"
    elif named and Path(named).name.lower() != Path(origin.model).name.lower():
        return "the names differ"
    elif revision and named == origin.model:
        return None if same_revision(named, revision, origin.revision) else "the revisions differ"
    return None


def _titled(name: str, revision: str | None) -> str:
    return f"{name} at the revision {revision}" if revision else name


def check_origin(folder: Path, adapter: Adapter, origin: Origin, any_base: bool) -> None:
    config, notes = read_settings(folder)
    if mismatch := _mismatch(config, notes, adapter, origin):
        named, revision = base_named(config, notes)
        # A folder's name says nothing about the weights in it.
        local = any(Path(x).is_absolute() or Path(x).exists() for x in (named, origin.model))
        named = _titled(named, revision)
        if (notes or not local) and not any_base:
            raise _other_base(folder, named, origin, f"{mismatch}; any_base overrides this check")
        used = _titled(origin.model, origin.revision)
        warn_once(f"the adapter in {folder} was made for {named}, and is used on {used}")
    if notes.get("base", origin.base) != origin.base:
        warn_once(
            f"the adapter in {folder} was trained on a {notes['base']} base and is used on "
            f"{origin.base}, so its outputs drift; train it on {origin.base}"
        )


def by_pattern(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    """What PEFT's `rank_pattern` or `alpha_pattern` gives a module."""
    matches = (x for key, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(matches, default)


def scale_of(config: dict[str, Any], name: str, rank: int) -> float:
    alpha = by_pattern(config.get("alpha_pattern"), name, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def read_adapter(folder: Path, base: Network, origin: Origin) -> Adapter:
    shapes = base.shapes
    width = base.width
    config, notes = read_settings(folder)
    tensors = _read(folder / WEIGHTS)
    named = config.get("base_model_name_or_path")
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise InputError(f"{broken[0]} in {folder} holds NaN or infinity; use an earlier save")
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items()}
    if any(name.startswith(IN_WRAPPER) for name in shapes):
        tensors = {in_wrapper(key): tensor for key, tensor in tensors.items()}
        patterns = config.get("alpha_pattern") or {}
        config["alpha_pattern"] = {in_wrapper(key): alpha for key, alpha in patterns.items()}
    pairs = {}
    for name, (out, inner) in shapes.items():
        down, up = (tensors.pop(key, None) for key in factor_keys(name, is_table=False))
        if down is None and up is None:
            continue
        if down is None or up is None or (down.shape[1:], up.shape) != ((inner,), (out, len(down))):
            raise _other_base(folder, named, origin, f"{name} has another shape")
        pairs[name] = Pair(down, up.T, scale_of(config, name, len(down)))
    parameters = base.mixture_shapes
    for target in config.get("target_parameters") or []:
        if not matching(parameters, [target]):
            raise InputError(
                f"the adapter in {folder} has {target!r} in its target_parameters, which only the "
                "routers and experts of a fused family can be; merge it into its base"
            )
    if not config.get("target_parameters"):
        for mixture in base.mixture_weights:
            if pair := take_modules(tensors, mixture, partial(scale_of, config)):
                pairs[mixture.name] = pair
    for name, (down, up) in take_parameters(tensors, parameters).items():
        pairs[name] = Pair(down, up, scale_of(config, name, down.shape[-2]))
    pairs = base.place(pairs)

    score = tensors.pop(_SCORE, None)
    for key in tensors:
        if ".lora_A." in key and key.partition(".")[0] not in (*HEADS, "score"):
            raise _other_base(folder, named, origin, f"there is no layer for {key}")
    whole, factors = read_extras(folder, tensors, config.get("modules_to_save") or [], base)
    for name, (a, b) in factors.items():
        pairs[name] = Pair(a.to(base.device), b.T.to(base.device), scale_of(config, name, len(a)))
    if not pairs:
        raise InputError(f"the adapter in {folder} holds no LoRA weights; save it again")
    if config.get("ensure_weight_tying") and (whole or factors):
        warn_once(f"the adapter in {folder} ties its head to its embedding; they train apart here")
    if not config.get("layers_to_transform") and config.get("layers_to_transform") != 0:
        excluded = matching(shapes, config.get("exclude_modules") or []) + _modules(whole)
        targeted = matching(shapes, config.get("target_modules") or [])
        if absent := [name for name in targeted if name not in pairs and name not in excluded]:
            raise _other_base(folder, named, origin, f"it has no weights for {absent[0]}")

    head = {"weight": torch.zeros(width), "bias": torch.tensor(notes.get("score_bias", 0.0))}
    if score is not None:
        head["weight"] = score.float() / base.state_scale
    elif config.get("task_type") == "SEQ_CLS":
        raise InputError(f"the adapter in {folder} lacks its score head; save it with that head")
    elif (folder / VALUE_HEAD).exists():
        head |= _read(folder / VALUE_HEAD)
    if head["weight"].numel() != width:
        raise InputError(
            f"the head in {folder} has shape {list(head['weight'].shape)}, but needs [1, {width}]; "
            "train it on this model, with one label"
        )
    kind: HeadKind = "value" if score is None else notes.get("head", "score")
    weight = head["weight"].to(base.device)
    if not whole and not factors:
        return Adapter(pairs, kind, weight, head["bias"])
    warn_once(
        f"the adapter in {folder} changes {[*factors, *_modules(whole)][0]}, which is not a "
        "layer's LoRA, so it takes a pass of its own"
    )
    return WideAdapter(pairs, kind, weight, head["bias"], whole, list(factors))
