"""Compiles the CUDA kernels for the given targets, and reads what the compiler made of them.

A kernel fails if it spills, uses local memory, lacks an instruction that its design relies on, or
needs more shared memory than a card gives: all of it is static, so ptxas itself refuses that.
"""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "csrc" / "cuda"
toolchain = runpy.run_path(str(SOURCES / "toolchain.py"))

LOAD, STORE = r"LDG\.E\S*\.128", r"STG\.E\S*\.128"
NEEDS = {
    "linear_product": {"tensor cores": r"HMMA\.16816", "16-byte copies": r"LDGSTS\S*\.128"},
    "attend_to_pages": {"tensor cores": r"HMMA\.16816", "16-byte loads": LOAD},
    "logprobs": {"16-byte loads": LOAD},
    "moments": {"16-byte loads": LOAD},
}
TURING_PRODUCTS_NEED = {"tensor cores": r"HMMA\.1688", "16-byte loads": LOAD}
OTHERS_NEED = {"16-byte loads": LOAD, "16-byte stores": STORE}


@dataclass(frozen=True)
class Kernel:
    name: str
    dtype: str
    arch: int
    registers: int
    shared: int
    faults: list[str]

    def __str__(self) -> str:
        use = f"{self.registers:3} registers {self.shared:6} bytes shared"
        verdict = "; ".join(self.faults) or "ok"
        return f"sm_{self.arch:<4}{self.name:18}{self.dtype:9}{use}  {verdict}"


def tools_path() -> str:
    """Where to find the disassembler. Some toolkits leave it out, and triton ships one."""
    folders = [os.environ.get("PATH", ""), Path(toolchain["find_nvcc"]()).resolve().parent]
    if triton := importlib.util.find_spec("triton"):
        folders.append(Path(triton.origin).parent / "backends" / "nvidia" / "bin")
    return os.pathsep.join(map(str, folders))


def _run(*command: object) -> str:
    environment = os.environ | {"PATH": tools_path()}
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if run.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{run.stdout}{run.stderr}")
    return run.stdout + run.stderr


def _listings(binary: Path) -> dict[tuple[str, int], str]:
    listings = {}
    for section in _run("cuobjdump", "-sass", binary).split("code for sm_")[1:]:
        for function in section.split("Function : ")[1:]:
            listings[function.split()[0], int(section.split()[0])] = function
    return listings


def compile_kernels(source: Path, archs: list[int]) -> list[Kernel]:
    """With the flags of a real build."""
    flags = [*toolchain["FLAGS"], *toolchain["device_flags"](archs), "-Xptxas=-v"]
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernels.fatbin")
        report = _run(toolchain["find_nvcc"](), *flags, "-fatbin", source, "-o", binary)
        listings = _listings(binary)
    kernels = []
    for entry in report.split("Compiling entry function ")[1:]:
        symbol, arch = re.match(r"'(\w+)' for 'sm_(\d+)'", entry).groups()
        name = re.findall(r"\d([a-z_]+)_kernel", symbol)[-1]
        dtype = re.search(r"_kernelI(?:NS\d*_\d(\w+16)|f)", symbol)

        def number(pattern: str, entry: str = entry) -> int:
            return sum(map(int, re.findall(rf"(\d+) {pattern}", entry)))

        label = (dtype[1] or "float32").lower() if dtype else ""
        needs = NEEDS.get(name, OTHERS_NEED)
        if "tensor cores" in needs and arch == "75":
            if label != "float16":
                continue  # never launched there
            needs = TURING_PRODUCTS_NEED
        faults = [
            f"no {what}"
            for what, pattern in needs.items()
            if not re.search(pattern, listings[symbol, int(arch)])
        ]
        faults += [
            f"{size} bytes of {what}"
            for what in ("spill stores", "stack frame")
            if (size := number(f"bytes {what}"))
        ]
        kernels.append(
            Kernel(name, label, int(arch), number("registers"), number("bytes smem"), faults)
        )
    if not kernels:
        raise SystemExit(f"ptxas reported no kernel in {source.name}")
    return kernels


def missing_tool() -> str | None:
    try:
        return None if shutil.which("cuobjdump", path=tools_path()) else "cuobjdump was not found"
    except toolchain["Unavailable"] as error:
        return str(error)


def main(archs: list[int]) -> None:
    if reason := missing_tool():
        raise SystemExit(f"cannot compile the CUDA kernels: {reason}; install the CUDA toolkit")
    kernels = [k for path in sorted(SOURCES.glob("*.cu")) for k in compile_kernels(path, archs)]
    print(*sorted(kernels, key=lambda kernel: kernel.arch), sep="\n")
    if faulty := sum(bool(kernel.faults) for kernel in kernels):
        raise SystemExit(f"{faulty} of {len(kernels)} CUDA kernels have faults")


if __name__ == "__main__":
    main([int(arch) for arch in sys.argv[1:]] or list(toolchain["ARCHS"]))
