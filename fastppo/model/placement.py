from dataclasses import dataclass
from typing import Literal, get_args

import torch

from fastppo import ranks
from fastppo.backends import choose, half_dtype
from fastppo.errors import InputError
from fastppo.ops.multi_lora_linear import Activations

Base = Literal["int8", "bfloat16", "float32", "nf4"]
KVDtype = Literal["auto", "float32", "float16"]
BASES = get_args(Base)
QUANTISED = "int8", "nf4"


@dataclass(frozen=True)
class Placement:
    """Where the base lives and how it computes. Settings that cannot work fail here."""

    base: Base
    device: torch.device
    activations: Activations | None = None
    backend: str | None = None
    layer_devices: tuple[torch.device, ...] = ()
    """For a base that is spread: each layer's device. All else is on `device`."""
    kv_dtype: KVDtype | None = "auto"
    """None is that of the activations. A blueprint may make auto narrower."""

    def __post_init__(self) -> None:
        if self.base not in BASES:
            raise InputError(f"base is {self.base!r}, but must be one of {', '.join(BASES)}")
        if self.activations not in (None, "int8", "float"):
            raise InputError(f"activations is {self.activations!r}; use 'int8', 'float' or None")
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise InputError("the device is cuda, but torch finds no GPU; use the device cpu")
        if self.integer != (self.activations == "int8") and self.activations is not None:
            raise InputError(
                "int8 activations need an int8 base on the CPU kernels; leave activations unset"
            )
        if self.kv_dtype not in (None, *get_args(KVDtype)):
            raise InputError(f"kv_dtype is {self.kv_dtype!r}; use 'auto', 'float32' or 'float16'")
        if self.kv_dtype not in (None, "auto") and not self.on_cpu_kernels:
            raise InputError(
                "kv_dtype is for the CPU kernels, and elsewhere follows the base; drop it"
            )
        choose("attention", self.device, self.backend)  # a named backend must have every op

    @property
    def on_cpu_kernels(self) -> bool:
        return choose("multi_lora_linear", self.device, self.backend)[0] == "cpu"

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations that enter a linear. A GPU's tensor cores want half precision."""
        name = choose("multi_lora_linear", self.device, self.backend)[0]
        on_gpu = name not in ("cpu", "reference")
        return half_dtype(self.device) if on_gpu and self.base != "float32" else torch.float32

    @property
    def half_kv(self) -> bool:
        return self.kv_dtype == "float16"

    @property
    def integer(self) -> bool:
        return self.on_cpu_kernels and self.base == "int8" and self.activations != "float"


def resolve_device(device: torch.device | str | None) -> torch.device:
    """None is this rank's GPU if there is one, or else the CPU."""
    try:
        named = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"the device {device!r} is unknown; use cpu, cuda or cuda:N") from error
    if named.type == "cuda" and named.index is None and torch.cuda.is_available():
        return ranks.own_card()
    return named
