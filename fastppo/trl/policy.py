"""The model that a TRL script names or hands over, on this engine, and the way back."""

import copy
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from fastppo import hub, ranks
from fastppo.errors import InputError, warn_once
from fastppo.files import write_files
from fastppo.model import MultiAdapterModel
from fastppo.model.adapters.full import FullAdapter
from fastppo.model.io import full_format, peft_format, pretrained, saved
from fastppo.model.io.checkpoint import Checkpoint
from fastppo.model.multi_adapter import REFERENCE
from fastppo.model.parity import checked_blueprint
from fastppo.model.placement import BASES, QUANTISED, Base, Placement, resolve_device
from fastppo.patches.engine import BASE_VARIABLE
from fastppo.text import load_tokenizer
from fastppo.train.state import restore_weights

POLICY = "policy"


class Policy(nn.Module):
    """A trainer's `model`: the adapter "policy" of `engine`, with what scripts call on a model."""

    def __init__(self, engine: MultiAdapterModel, given: Any = None) -> None:
        """`given` is the script's own model, if it had loaded one."""
        super().__init__()
        self.adapter = engine.adapter(POLICY)
        self.config = copy.deepcopy(engine.config)
        self.name_or_path = engine.name
        # Not as submodules: the parameters are those that are trained.
        vars(self).update(engine=engine, _given=given, _current=given)

    engine: MultiAdapterModel
    _given: Any
    _current: Any

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"a model on fastppo's engine has no {name!r}; "
                "its as_transformers() gives the model of transformers or PEFT"
            ) from None

    @property
    def device(self) -> torch.device:
        return self.engine.device

    def save_pretrained(self, folder: str | os.PathLike[str], **_: object) -> None:
        """A PEFT folder, or without LoRA one for transformers."""
        write_files(Path(folder), self.engine.adapter_files(self.adapter))

    def restore(self, folder: Path) -> None:
        """Takes the weights that were saved there."""
        engine = self.engine
        if bool(peft_format.read_settings(folder)[1].get("full")) == self.adapter.is_lora:
            raise InputError(f"only one of {folder} and this trainer has LoRA; match peft_config")
        saved.check_whole(folder)
        peft_format.check_origin(folder, self.adapter, engine.origin, any_base=False)
        self.changed()
        if isinstance(self.adapter, FullAdapter):
            full_format.read_into(self.adapter, folder)
        else:
            stored = peft_format.read_adapter(folder, engine.network, engine.origin).tensors()
            weights = {f"{POLICY}/{name}": x.detach() for name, x in stored.items()}
            restore_weights(engine, {POLICY: self.adapter}, weights)

    def changed(self) -> None:
        """To be called when the weights have."""
        vars(self)["_current"] = None

    def as_transformers(self) -> Any:
        """With the present weights: the script's own model, or else one that is loaded now."""
        if self._current is None:
            with tempfile.TemporaryDirectory() as folder:
                self.save_pretrained(folder)
                vars(self)["_current"] = self._with_weights_in(folder)
        return self._current

    def _with_weights_in(self, folder: str) -> Any:
        model = self._given
        if model is None and self.adapter.is_lora:
            base = self._loaded(self.engine.name, revision=self.engine.revision)
            return peft.PeftModel.from_pretrained(base.to(self.device), folder)
        if model is None:
            return self._loaded(folder).to(self.device)
        if self.adapter.is_lora:
            weights = load_file(Path(folder, peft_format.WEIGHTS))
            peft.set_peft_model_state_dict(model, weights, model.active_adapter)
        else:
            model.load_state_dict(self._loaded(folder).state_dict())
        return model

    def _loaded(self, name: str, **options: object) -> Any:
        kind = getattr(transformers, (self.config.architectures or [""])[0], None)
        own_code = pretrained.has_own_code(self.config)
        return (kind or transformers.AutoModelForCausalLM).from_pretrained(
            name, use_safetensors=True, trust_remote_code=own_code, **options
        )

    def write_back(self) -> None:
        """TRL trains a loaded model in place, so a script may go on to use that one."""
        if self._given is not None:
            self.as_transformers()

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.as_transformers()(*arguments, **options)

    def generate(self, *arguments: Any, **options: Any) -> Any:
        return self.as_transformers().generate(*arguments, **options)

    def merge_and_unload(self, **options: Any) -> Any:
        merged = self.as_transformers().merge_and_unload(**options)
        vars(self).update(_given=None, _current=None)  # that one has lost its adapter
        return merged

    def push_to_hub(self, *arguments: Any, **options: Any) -> Any:
        return self.as_transformers().push_to_hub(*arguments, **options)

    def print_trainable_parameters(self) -> None:
        print(f"trainable params: {sum(x.numel() for x in self.adapter.factors):,}")


def _quantised_base(settings: Any) -> Base | None:
    if not settings:
        return None
    settings = settings if isinstance(settings, Mapping) else settings.to_dict()
    if settings.get("load_in_8bit"):
        return "int8"
    if not settings.get("load_in_4bit"):
        raise InputError(
            f"quantization_config is of the kind {settings.get('quant_method')}; "
            "use a BitsAndBytesConfig with load_in_8bit or load_in_4bit, or drop it"
        )
    if settings.get("bnb_4bit_quant_type") != "nf4":
        warn_once("a 4-bit base is stored as nf4 on fastppo's engine, and not as fp4")
    return "nf4"


def _choose_base(asked: Any, quantised: Base | None, config: Any, dtype: Any, lora: bool) -> Base:
    if asked and quantised and asked != quantised:
        raise InputError(f"the base is {asked}, but quantization_config says {quantised}; drop one")
    possible = pretrained.bases_for(config)
    base = asked or quantised or (possible[0] if len(possible) == 1 else None)
    if base in QUANTISED and not lora:
        raise InputError(f"a base in {base} is frozen; add a peft_config, or do not quantise it")
    if base:
        return base
    if not lora:
        return "bfloat16" if str(dtype).endswith("bfloat16") else "float32"
    if ranks.first():
        warn_once(
            "with LoRA, fastppo keeps the frozen base in int8; to keep it in floats, use "
            "fastppo run --engine --base float32 (or bfloat16), or give the trainer base='float32'"
        )
    return "int8"


def _check_supported(config: Any, args: Any) -> None:
    text = config.get_text_config()
    coefficient = getattr(text, "router_aux_loss_coef", 0)
    if args.router_aux_loss_coef is None and coefficient and hasattr(text, "output_router_logits"):
        raise InputError(
            f"router_aux_loss_coef is None, which means the model's {coefficient}, and fastppo's "
            "engine has no loss for balancing experts; set it to 0, or use TRL's own trainer"
        )
    rates = (x for name, x in vars(text).items() if name.endswith(("dropout", "pdrop")))
    if not args.disable_dropout and any(isinstance(x, float) and x > 0 for x in rates):
        warn_once("the model's config asks for dropout, which is off on fastppo's engine")


def _base_weights(model: Any) -> dict[str, Tensor]:
    if not isinstance(model, peft.PeftModel):
        return model.state_dict()
    return {
        name.replace(".base_layer.", ".").replace(".original_module.", "."): x
        for name, x in model.get_base_model().state_dict().items()
        if ".lora_" not in name and ".modules_to_save." not in name
    }


def _config_of(model: Any) -> Any:
    """As it would be read from its file."""
    config = copy.deepcopy(model.config)
    if hasattr(settings := getattr(config, "quantization_config", None), "to_dict"):
        config.quantization_config = settings.to_dict()  # type: ignore[union-attr]
    return config


def from_loaded(model: Any, base: Base, device: str, tokenizer: Any) -> MultiAdapterModel:
    """A copy of a model of transformers, or of the base of a PEFT model."""
    config = _config_of(model)
    placement = Placement(base, resolve_device(device))
    blueprint = checked_blueprint(config, "auto", placement.on_cpu_kernels)
    pretrained.check_quantisation(config, base)
    weights = _base_weights(model)
    checkpoint = Checkpoint(weights, lambda key: weights[key].detach().to("cpu", copy=True))
    return MultiAdapterModel(
        config.name_or_path or f"a loaded {config.model_type}",
        config,
        blueprint.named(checkpoint),
        placement,
        tokenizer,
        generation=model.generation_config.to_diff_dict(),
        blueprint=blueprint,
    )


def _take_adapter(engine: MultiAdapterModel, model: Any) -> None:
    name = model.active_adapter
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
        inner = "" if name == "default" else name
        engine.load_adapter(POLICY, Path(folder, inner), trainable=True, any_base=True)


def _check_arguments(model: Any, peft_config: Any, tokenizer: Any) -> Any:
    """Returns the LoRA settings, if there are any."""
    if not isinstance(model, str | os.PathLike | transformers.PreTrainedModel | peft.PeftModel):
        raise InputError(
            f"model is a {type(model).__name__}; give a name, or a model of transformers or PEFT"
        )
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase | None):
        raise InputError(
            f"processing_class is a {type(tokenizer).__name__}, and fastppo's engine reads only "
            "text; give a tokenizer"
        )
    if isinstance(model, peft.PeftModel):
        if peft_config is not None:
            raise InputError("the model has a PEFT adapter already; merge it, or drop peft_config")
        peft_config = model.active_peft_config
    if not isinstance(peft_config, peft.LoraConfig | None):
        raise InputError(f"peft_config is a {type(peft_config).__name__}; use a LoraConfig")
    if peft_config is not None and (key := peft_format.beyond_lora(peft_config.to_dict())):
        raise InputError(
            f"the LoraConfig has {key}={getattr(peft_config, key)!r}, which fastppo's engine does "
            "not compute; drop it, or use TRL's own trainer"
        )
    if peft_config is not None and peft_config.lora_dropout:
        warn_once("lora_dropout has no effect: in fastppo, dropout is off")
    return peft_config


def load_policy(
    model: Any,
    args: Any,
    tokenizer: Any,
    quantization_config: Any,
    peft_config: Any,
    base: Base | None,
    with_reference: bool,
) -> Policy:
    """As in TRL, the reference is the model as it is given, with any adapter that it has."""
    lora = _check_arguments(model, peft_config, tokenizer)
    if (base := base or os.environ.get(BASE_VARIABLE) or None) not in (None, *BASES):  # type: ignore[assignment]
        raise InputError(f"base is {base!r}, but must be one of {', '.join(BASES)}")
    device = "cuda" if args.device.type == "cuda" else "cpu"
    options = args.model_init_kwargs or {}
    trusted = options.get("trust_remote_code", args.trust_remote_code)
    if isinstance(model, str | os.PathLike):
        name, revision = os.fspath(model), options.get("revision")
        with hub.loading(name, revision):
            config = pretrained.load_config(name, revision, trusted)
        _check_supported(config, args)
        quantised = _quantised_base(quantization_config or options.get("quantization_config"))
        dtype = options.get("dtype") or options.get("torch_dtype")
        dtype = config.dtype if dtype == "auto" else dtype
        engine = MultiAdapterModel.from_pretrained(
            name,
            _choose_base(base, quantised, config, dtype, lora is not None),
            device=device,
            tokenizer=tokenizer,
            revision=revision,
            trust_remote_code=trusted,
        )
        if lora is None:
            engine.add_adapter(POLICY, lora=False)
        else:
            engine.add_adapter(POLICY, lora, seed=args.seed)
        return Policy(engine)

    if options or quantization_config:
        warn_once("the model is loaded, so model_init_kwargs and quantization_config are not read")
    _check_supported(model.config, args)
    if tokenizer is None:
        if not (name := model.config.name_or_path):
            raise InputError(
                "the model has no name to find its tokenizer by; give processing_class"
            )
        with hub.loading(name):
            tokenizer = load_tokenizer(name, None, trusted)
    base = _choose_base(base, None, _config_of(model), model.dtype, lora is not None)
    engine = from_loaded(model, base, device, tokenizer)
    if lora is None:
        engine.add_adapter(POLICY, lora=False)
        return Policy(engine, model)
    if peft_config is not None:
        model = peft.get_peft_model(model, peft_config)
    _take_adapter(engine, model)
    if peft_config is None and with_reference:
        engine.copy_adapter(POLICY, REFERENCE, trainable=False)
    return Policy(engine, model)
