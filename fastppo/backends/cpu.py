"""Loads the build of the C++ kernels that suits this CPU."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fastppo.errors import BackendError, first_line, warn_once

ISAS = ("baseline", "dotprod", "avx2", "avxvnni", "avx512bw", "avx512")
"""Narrowest first. `dotprod` is Arm's, and those after it are x86's."""
_REBUILD = "reinstall fastppo with FASTPPO_BUILD=all and --no-cache-dir, on a recent compiler"


@functools.cache
def _torch_threads() -> tuple[int, int]:
    """The addresses of torch's parallel-for and thread count."""
    try:
        folder = Path(torch.__file__).parent / "lib"
        library = ctypes.CDLL(str(next(folder.glob("libtorch_cpu.*"))))
        run, count = library.torch_parallel_for, library.torch_get_num_threads
    except (StopIteration, OSError, AttributeError):
        warn_once("this torch does not share its threads, so the CPU kernels use only one core")
        return 0, 0
    return tuple(ctypes.cast(f, ctypes.c_void_p).value for f in (run, count))  # type: ignore[return-value]


def _load(isa: str) -> Any:
    module = importlib.import_module(f"fastppo._cpu_{isa}")
    module.use_threads(*_torch_threads())
    return module


class CpuBackend:
    name, device_type = "cpu", "cpu"

    def __init__(self) -> None:
        self.kernels: Any = None
        self.supported: list[str] = []
        self.isa = ""
        self.bad_setting = ""
        try:
            runnable = _load("baseline").supported_isas()
        except ModuleNotFoundError:
            self.reason = (
                "the C++ kernels were not built: install a C++ compiler and Python's headers, "
                "then reinstall fastppo with --no-cache-dir"
            )
            return
        except ImportError as error:
            self.reason = f"the C++ kernels do not load ({first_line(error)}): reinstall fastppo"
            return
        self.supported = [x for x in runnable if importlib.util.find_spec(f"fastppo._cpu_{x}")]
        cap = os.environ.get("FASTPPO_CPU_ISA", "").lower() or ISAS[-1]
        if cap not in ISAS:
            self.bad_setting = f"FASTPPO_CPU_ISA is {cap!r}; set it to one of {', '.join(ISAS)}"
            self.reason = self.bad_setting
            return
        allowed = [isa for isa in runnable if ISAS.index(isa) <= ISAS.index(cap)]
        self.isa = [isa for isa in allowed if isa in self.supported][-1]
        self.kernels = _load(self.isa)
        if self.isa != allowed[-1]:
            why = f"since {allowed[-1]} was not built: {_REBUILD}"
            warn_once(f"using the slower CPU kernels for {self.isa}, {why}")
        elif self.isa != runnable[-1]:
            why = "capped by FASTPPO_CPU_ISA"
        else:
            why = "the widest build that this CPU runs"
        self.reason = f"{self.isa}, {why}"

    def obstacle(self, op: str, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"the tensors are on {device.type}, not on the CPU"
        if self.bad_setting:
            raise BackendError(self.bad_setting)
        return self.reason if self.kernels is None else None

    @contextlib.contextmanager
    def using(self, isa: str) -> Iterator[None]:
        """Switches the whole process to another build, for checks and benchmarks."""
        if isa not in self.supported:
            raise BackendError(f"this machine runs {self.supported}, not {isa!r}")
        before = self.isa, self.kernels
        self.isa, self.kernels = isa, _load(isa)
        try:
            yield
        finally:
            self.isa, self.kernels = before


CPU = CpuBackend()
