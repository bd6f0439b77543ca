"""Compiles every Triton kernel for the given cards, with no GPU: `make gpu-compile-triton`.

Fails on a spill, on more shared memory than the card has, on a matrix kernel without tensor-core
instructions or with serialised wgmma, and on a kernel or tile that no workload reaches. For sm_75
it leaves the matrix kernels out, as the backend does.
"""

import argparse
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

import fastppo_kernels
from fastppo.backends import TRITON
from fastppo_kernels.tiles import TILES, medium_tile, training_tile

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
SHARED_LIMITS = {arch: size << 10 for arch, size in SHARED_KIB.items()}
"""The most shared memory that a block can have, from the CUDA programming guide."""
MATRIX_KERNELS = {
    "attention_kernel",
    "attention_keys_backward_kernel",
    "attention_queries_backward_kernel",
    "grouped_gradient_kernel",
    "grouped_linear_kernel",
    "linear_kernel",
    "lora_gradients_kernel",
    "paged_attention_kernel",
    "shrink_kernel",
}
TENSOR_CORE = re.compile(r"\b(HMMA|HGMMA|UTCHMMA)\b")
QUIET = {"text": True, "stderr": subprocess.DEVNULL}


@dataclass(frozen=True)
class Build:
    kernel: str
    tile: str
    registers: int
    spilled: int
    shared: int
    instructions: frozenset[str]
    serialised: bool

    def faults(self, arch):
        if self.spilled:
            yield f"spills {self.spilled} bytes"
        if self.shared > SHARED_LIMITS[arch]:
            yield f"needs {self.shared} bytes of shared memory, of {SHARED_LIMITS[arch]}"
        if self.kernel in MATRIX_KERNELS and not self.instructions:
            yield "has no tensor-core instructions"
        if self.serialised:
            yield "has its wgmma serialised by ptxas"


class AbsentCard:
    """The part of Triton's driver that compiling needs."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def is_serialised(sass, ptx):
    """By ptxas's own warning, which Triton drops.

    It is asked again only if every wgmma ends a group, as each then does.
    """
    products = re.findall(r"\bHGMMA\b[^;]*", sass)
    if len(products) < 2 or not all("gsb0" in x for x in products):
        return False
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return "instructions are serialized" in report.stdout + report.stderr


def measure(compiled, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = ""
        if compiled.name in MATRIX_KERNELS:
            sass = subprocess.check_output([tools.nvdisasm.path, "-c", file.name], **QUIET)
    used = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    shape = [options.get(key) for key in ("COLUMNS", "ROWS", "DEPTH", "num_warps", "num_stages")]
    tile = next((name for name, tile in TILES.items() if list(tile) == shape), "")
    spilled, found = used["STACK"] + used["LOCAL"], frozenset(TENSOR_CORE.findall(sass))
    return Build(
        compiled.name,
        tile,
        used["REG"],
        spilled,
        compiled.metadata.shared,
        found,
        is_serialised(sass, compiled.asm["ptx"]),
    )


def builds(workload, arch, seen, kernels=""):
    """Runs a workload, and compiles the kernels that it would launch, unless they are `seen`."""
    run, found = triton.JITFunction.run, []

    def compile_only(kernel, *args, grid, warmup, **options):
        if arch < 80 and kernel.__name__ in MATRIX_KERNELS:
            return  # Triton has no tensor cores there, so torch takes the products
        if not re.search(kernels, kernel.__name__):
            return
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            found.append(measure(compiled, options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentCard(arch)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(TRITON, "obstacle", return_value=None),
    ):
        workload()
    return found


def tiles_by_rule(arch):
    training = (training_tile(arch, x) for x in (torch.int8, torch.bfloat16))
    return {medium_tile(arch), *training}


def unreached(found, arch):
    """Kernels and tiles with no build. Only private `triton.jit` functions are not kernels."""
    for_other_cards = set().union(*map(tiles_by_rule, SHARED_KIB)) - tiles_by_rule(arch)
    names = set(TILES) - (for_other_cards - {"narrow training"})  # every card tries that one
    for module in pkgutil.iter_modules(fastppo_kernels.__path__):
        source = inspect.getsource(importlib.import_module(f"fastppo_kernels.{module.name}"))
        names.update(re.findall(r"@triton\.jit.*\ndef ([a-z]\w*)", source))
    if arch < 80:
        names -= {*MATRIX_KERNELS, *TILES}
    return sorted(names - {build.kernel for build in found} - {build.tile for build in found})


def main():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from workloads import REAL_MODELS, WORKLOADS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archs", type=int, nargs="+", choices=sorted(SHARED_LIMITS))
    parser.add_argument("--only", default="", help="a pattern for the workloads' names")
    parser.add_argument("--kernels", default="", help="a pattern for the kernels' names")
    parser.add_argument("--real-models", action="store_true", help="also build for their shapes")
    arguments, faults = parser.parse_args(), []
    if fastppo_kernels.INTERPRETED:
        parser.error("TRITON_INTERPRET is set, so nothing would be compiled; unset it")
    workloads = WORKLOADS | (REAL_MODELS if arguments.real_models else {})
    for arch in arguments.archs:
        seen, found = set(), []
        for name in filter(re.compile(arguments.only).search, workloads):
            for build in builds(workloads[name], arch, seen, arguments.kernels):
                label = f"sm_{arch}  {name:<30}{build.kernel:<35}{build.tile:<17}"
                usage = f"{build.registers:>3} registers {build.shared / 1024:>4.0f} KiB shared"
                print(label, usage, *sorted(build.instructions), *build.faults(arch), flush=True)
                faults += [f"{' '.join(label.split())} {fault}" for fault in build.faults(arch)]
                found.append(build)
        if not (arguments.only or arguments.kernels):
            faults += [f"sm_{arch}: nothing reaches {name}" for name in unreached(found, arch)]
    print(*faults, f"triton {triton.__version__}: {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
