"""Builds `fastppo._cuda` with nvcc. setup.py calls this, and carries on if it cannot.

FASTPPO_CUDA_ARCHS chooses the targets ("80 90", say); "none" skips the build.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import ninja
import pybind11

SOURCES = Path(__file__).resolve().parent
ARCHS = (75, 80, 89, 90, 100, 120)
AMPERE = 80
"""From here on every card runs the same source."""
FLAGS = ["-std=c++17", f"-I{SOURCES}", "-Xcompiler=-fPIC,-fvisibility=hidden"]


class Unavailable(Exception):
    """Why the module was not built."""


def find_nvcc() -> str:
    if named := os.environ.get("CUDACXX"):
        if nvcc := shutil.which(named):
            return nvcc
        raise Unavailable(f"CUDACXX is {named!r}, which is not a program")
    home = os.environ.get("CUDA_HOME")
    for name in (home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"):
        if name and (nvcc := shutil.which(name)):
            return nvcc
    raise Unavailable("nvcc was not found")


def wanted_archs() -> list[int]:
    setting = os.environ.get("FASTPPO_CUDA_ARCHS", "").strip().lower()
    if setting == "none":
        raise Unavailable("FASTPPO_CUDA_ARCHS is none")
    names = re.findall(r"[^\s,;]+", setting.replace("sm_", "").replace(".", ""))
    if not all(name.isdecimal() and int(name) >= ARCHS[0] for name in names):
        raise SystemExit(
            f"error: FASTPPO_CUDA_ARCHS is {setting!r}; set it to compute capabilities from 75 up, "
            "such as '80 90', or to 'none'"
        )
    return sorted({int(name) for name in names} or ARCHS)


def known_archs(nvcc: str, wanted: list[int]) -> list[int]:
    listing = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True)
    known = listing.stdout.split()
    if f"sm_{AMPERE}" not in known:
        raise Unavailable(f"{nvcc} does not run, or is too old: 11.7 or later is needed")
    for arch in wanted:
        if f"sm_{arch}" not in known:
            print(f"note: this nvcc has no sm_{arch}; such cards will use PTX", file=sys.stderr)
    return [arch for arch in wanted if f"sm_{arch}" in known]


def device_flags(archs: list[int]) -> list[str]:
    """All but sm_75 come from one PTX, so nvcc's front end runs once for them. It ships too."""
    codes = ",".join([*(f"sm_{arch}" for arch in archs if arch >= AMPERE), f"compute_{AMPERE}"])
    older = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs if arch < AMPERE]
    return ["-O2", *older, f"-gencode=arch=compute_{AMPERE},code=[{codes}]"]


def _write_rules(path: Path, nvcc: str, archs: list[int]) -> None:
    def shell(*words: str) -> str:
        return shlex.join(words).replace("$", "$$")

    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    flags = {".cu": shell(*device_flags(archs)), ".cpp": shell("-O1", *includes)}
    # The bindings take longest, so they start first.
    sources = [*SOURCES.glob("*.cpp"), *sorted(SOURCES.glob("*.cu"))]
    with open(path, "w", encoding="utf-8") as file:
        writer = ninja.Writer(file, width=10_000)
        compile_one = f"{shell(nvcc, *FLAGS)} $flags -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_one, "NVCC $out", depfile="$out.d", deps="gcc")
        # Hidden, so that our copy of the runtime and torch's never take each other's calls.
        link = shell(nvcc, "-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL")
        writer.rule("link", f"{link} $in -o $out", "LINK $out")
        for source in sources:
            variables = {"flags": flags[source.suffix]}
            writer.build(f"{source.stem}.o", "compile", str(source), variables=variables)
        writer.build("_cuda.so", "link", [f"{source.stem}.o" for source in sources])


def _run_ninja(folder: Path) -> int:
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    return subprocess.run([program], cwd=folder).returncode


def build(folder: Path, run_ninja: Callable[[Path], int] = _run_ninja) -> Path | None:
    """The built module; or None, after saying why not."""
    try:
        wanted, nvcc = wanted_archs(), find_nvcc()
        archs = known_archs(nvcc, wanted)
        folder.mkdir(parents=True, exist_ok=True)
        _write_rules(folder / "build.ninja", nvcc, archs)
        if run_ninja(folder) != 0:
            raise Unavailable(
                f"{nvcc} failed, as shown above (if it refused the host compiler, "
                "set NVCC_APPEND_FLAGS='-ccbin g++-N' to name an older one)"
            )
    except (Unavailable, OSError) as error:
        print(
            f"warning: the CUDA kernels were not built, so GPUs will use Triton's: {error}",
            file=sys.stderr,
        )
        return None
    return folder / "_cuda.so"
