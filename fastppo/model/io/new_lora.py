"""A new adapter's factors, from a rank and targets or from PEFT's `LoraConfig`."""

import copy
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch

from fastppo.errors import InputError, check_type, warn_once
from fastppo.model.adapters.adapter import ALL_LINEAR, DEFAULT_RANK, Pair, matching, new_pairs
from fastppo.model.io.checkpoint import HEADS
from fastppo.model.io.peft_format import beyond_lora, by_pattern, scale_of
from fastppo.model.network import Network

_TABLE = re.compile("|".join([*HEADS, "embed", "wte", "wpe", "shared$"]))
_THROUGH_PEFT = "make that adapter with PEFT, save it, and use load_adapter"


def pairs_for(
    network: Network,
    model_type: str,
    rank: Any,
    alpha: float | None,
    targets: str | Sequence[str] | None,
    generator: torch.Generator | None,
) -> dict[str, Pair]:
    """`rank` may also be "all-linear", or a `LoraConfig`."""
    if hasattr(rank, "peft_type"):
        if alpha is not None or targets is not None:
            raise InputError("a LoraConfig has its own alpha and targets; drop those arguments")
        return _of_config(network, model_type, rank, generator)
    if rank == ALL_LINEAR and targets is None:
        rank = DEFAULT_RANK
    check_type("rank", rank, Integral, f"a whole number, {ALL_LINEAR!r} or a peft.LoraConfig")
    check_type("alpha", alpha, Real | None, "a number")
    check_type("targets", targets, str | list | tuple | set | None, "a list of layers' names")
    named = [targets] if isinstance(targets, str) else list(targets or [ALL_LINEAR])
    mixtures = network.mixture_shapes
    if ALL_LINEAR in named:  # which takes in no router and no expert
        mixtures = {x: mixtures[x] for x in matching(mixtures, list(set(named) - {ALL_LINEAR}))}
    shapes = network.shapes | mixtures
    return new_pairs(shapes, rank, 2 * rank if alpha is None else alpha, named, generator)


def _of_config(
    network: Network, model_type: str, config: Any, generator: torch.Generator | None
) -> dict[str, Pair]:
    options = config.to_dict()
    if key := beyond_lora(options):
        shown = getattr(options[key], "value", options[key])
        raise InputError(
            f"the PEFT config sets {key}={shown!r}, which fastppo does not compute; "
            "use a plain LoraConfig"
        )
    if config.init_lora_weights not in (True, "gaussian"):
        raise InputError(f"for init_lora_weights={config.init_lora_weights!r}, {_THROUGH_PEFT}")
    if whole := set(config.modules_to_save or ()) - {"score", "classifier"}:
        raise InputError(f"for {min(whole)!r} in modules_to_save, {_THROUGH_PEFT}")
    if config.lora_dropout:
        warn_once("lora_dropout has no effect: in fastppo, dropout is off")

    shapes = network.shapes | network.mixture_shapes
    parameters = list(config.target_parameters or ())
    if unknown := [x for x in parameters if not matching(network.mixture_shapes, [x])]:
        raise InputError(
            f"{unknown[0]!r} is in target_parameters, which only the routers and experts of a "
            "fused family can be; remove it"
        )
    if network.mixture_shapes and not parameters:
        warn_once("the experts get no LoRA unless the LoraConfig's target_parameters names them")
    pairs = {}
    for name in _modules(network, model_type, config) + matching(shapes, parameters):
        rank = by_pattern(config.rank_pattern, name, config.r)
        ((down, up, _),) = new_pairs({name: shapes[name]}, rank, 1, None, generator).values()
        if config.init_lora_weights == "gaussian":
            down.normal_(std=1 / rank, generator=generator)
        pairs[name] = Pair(down, up, scale_of(options, name, rank))
    return pairs


def _modules(network: Network, model_type: str, config: Any) -> list[str]:
    """The linears that PEFT would adapt."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    config = copy.copy(config)
    if config.target_modules is None and config.target_parameters:
        return []
    if config.target_modules is None and model_type not in USUAL_TARGETS:
        raise InputError(f"PEFT has no default targets for {model_type}; set target_modules")
    given = USUAL_TARGETS[model_type] if config.target_modules is None else config.target_modules
    config.target_modules = set(network.shapes) if given == ALL_LINEAR else given
    listed = [] if isinstance(given, str) else sorted(given)
    absent = [x for x in listed if not matching(network.shapes, [x])]
    tables = [x for x in absent if _TABLE.search(x)]
    if tables := tables or [x for x in HEADS[:1] if check_target_module_exists(config, x)]:
        raise InputError(f"for LoRA on {tables[0]!r}, {_THROUGH_PEFT}")
    names = [x for x in network.shapes if check_target_module_exists(config, x)]
    if not names and not config.target_parameters:
        known = ", ".join(dict.fromkeys(x.rpartition(".")[2] for x in network.shapes))
        raise InputError(f"the LoraConfig's targets match no layer; this model has {known}")
    if absent:
        warn_once(f"the LoRA targets {', '.join(absent)} match no linear, and are left out")
    return names
