"""Builds the C++ kernels with ninja, once for each instruction set, and the CUDA kernels.

FASTPPO_BUILD is `native` for what this machine can use, `all` for what its compilers can build, or
`release` for the same, with an error if anything is left out. MAX_JOBS bounds the compilers.
"""

import contextlib
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc/cpu")
CUDA = Extension("fastppo._cuda", [], optional=True)
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# The sources that read the integer dot products. csrc/cpu/dot_int.h refuses any other.
INTEGER_SOURCES = {"multi_lora_linear.cpp", "matmul_pairs.cpp"}


class Build(NamedTuple):
    flags: list[str]
    base: str | None = None
    """A build whose objects this one shares, but for those of `INTEGER_SOURCES`."""


BASELINE = {"baseline": Build([])}
X86_BUILDS = BASELINE | {
    "avx2": Build(AVX2),
    "avxvnni": Build([*AVX2, "-mavxvnni"], base="avx2"),
    "avx512bw": Build(AVX512),
    "avx512": Build([*AVX512, "-mavx512vnni"], base="avx512bw"),
}
ARM_BUILDS = BASELINE | {"dotprod": Build(["-march=armv8.2-a+dotprod"], base="baseline")}
BY_MACHINE = {"x86_64": X86_BUILDS, "amd64": X86_BUILDS, "aarch64": ARM_BUILDS, "arm64": ARM_BUILDS}
BUILDS = BY_MACHINE.get(platform.machine().lower(), BASELINE)

# Python calls the function that is named after the file; a shared object has the base's name.
ENTRY = """
extern "C" void* PyInit__cpu_{base}();
extern "C" __attribute__((visibility("default"))) void* PyInit__cpu_{isa}() {{
  return PyInit__cpu_{base}();
}}
"""

SCOPES = "native", "all", "release"
SCOPE = os.environ.get("FASTPPO_BUILD") or SCOPES[0]
PROBE = """
#include <cstdio>
#include "isas.h"
int main() { for (const auto& isa : fastppo::supported_isas()) std::puts(isa.c_str()); }
"""

# With contraction off, the same source expression rounds the same way wherever it is inlined.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
FLAGS += [
    "-fPIC",
    "-fvisibility=hidden",
    "-Wall",
    "-Wno-uninitialized",
]  # GCC's own intrinsics trip that one


def find_compiler() -> list[str] | None:
    for name in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        command = shlex.split(name)
        if sys.platform == "win32" or not shutil.which(command[0]):
            continue
        if subprocess.run([*command, "--version"], capture_output=True).returncode == 0:
            return command
    return None


def compiler_knows(flags: list[str]) -> bool:
    command = [*find_compiler(), *flags, "-x", "c++", "-fsyntax-only", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


def missing_tool() -> str | None:
    if find_compiler() is None:
        return "no C++ compiler (g++ or clang++) was found"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers were not found"
    return None


def words_from(*command: str, given: str = "") -> list[str]:
    """What a program prints, or nothing if it fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, input=given, text=True, stderr=subprocess.DEVNULL, timeout=120
        ).split()
    return []


def for_this_cpu(isas: list[str]) -> list[str]:
    """The widest, and the baseline that chooses it at run time. All, if the CPU cannot be asked."""
    with tempfile.TemporaryDirectory() as folder:
        probe = f"{folder}/probe"
        flags = ["-std=c++17", f"-I{SOURCES}", "-x", "c++", "-", "-o", probe]
        words_from(*find_compiler(), *flags, given=PROBE)
        runnable = [isa for isa in words_from(probe) if isa in isas]
    return list(dict.fromkeys(["baseline", runnable[-1]])) if runnable else isas


def warn(problem: str, consequence: str = "") -> None:
    if SCOPE == "release":
        sys.exit(f"error: {problem}, but a release needs every build")
    print(f"warning: {problem}{consequence}", file=sys.stderr)


class NinjaBuild(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.in_the_tree = bool(self.inplace)  # setuptools clears that while it builds
        self.hidden = self.editable_mode or not self.inplace
        """Whether a front end such as pip may be swallowing the output."""

    def run_ninja(self, folder: Path) -> int:
        """pip shows nothing of a build until it fails, so the count also goes to the terminal."""
        jobs = [f"-j{count}"] if (count := os.environ.get("MAX_JOBS")) else []
        command = [shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", *jobs]
        if sys.stdout.isatty() or not self.hidden:
            return subprocess.run(command, cwd=folder).returncode
        kind = folder.name.partition("-")[0].upper()
        environment = os.environ | {"NINJA_STATUS": "[%f/%t] "}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as run:
            for line in run.stdout:
                print(text := line.decode(errors="replace"), end="", flush=True)
                if count := re.match(r"\[(\d+)/(\d+)\]", text):
                    end = "\n" if count[1] == count[2] else ""
                    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
                        terminal.write(f"\r\x1b[KCompiling the {kind} kernels {count[0]} {end}")
        return run.returncode

    def build_cuda(self, folder: Path) -> Path | None:
        toolchain = runpy.run_path("csrc/cuda/toolchain.py")
        if SCOPE == "native" and not os.environ.get("FASTPPO_CUDA_ARCHS"):
            found = words_from("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
            archs = [x.replace(".", "") for x in found]
            cards = [x for x in archs if x.isdecimal() and int(x) >= toolchain["ARCHS"][0]]
            if not cards:
                print("note: no GPU here can use the CUDA kernels; FASTPPO_BUILD=all builds them")
                return None
            os.environ["FASTPPO_CUDA_ARCHS"] = " ".join(cards)
        built = toolchain["build"](folder, self.run_ninja)
        if not built and SCOPE == "release" and os.environ.get("FASTPPO_CUDA_ARCHS") != "none":
            sys.exit("error: a release needs the CUDA kernels, unless FASTPPO_CUDA_ARCHS is none")
        return built

    def build_extensions(self) -> None:
        # One fixed folder, so that an editable install and a later rebuild share their objects.
        folder = Path("build", f"cpu-{sys.implementation.cache_tag}").resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "build.ninja", "w", encoding="utf-8") as file:
            self.write_rules(file)
        if self.run_ninja(folder):
            sys.exit("error: the CPU kernels did not compile, as shown above")
        built = {extension.name: folder / f"{extension.name}.so" for extension in self.extensions}
        built[CUDA.name] = self.build_cuda(folder.with_name(f"cuda-{sys.implementation.cache_tag}"))
        for name in [*(f"fastppo._cpu_{isa}" for isa in BUILDS), CUDA.name]:
            target = Path(self.get_ext_fullpath(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # a running process may have the old file mapped
            if built.get(name):
                shutil.copy(built[name], target)
            elif self.in_the_tree:  # one from an earlier build may no longer fit the Python code
                Path("fastppo", target.name).unlink(missing_ok=True)

    def write_rules(self, file) -> None:
        def shell(words: list[str]) -> str:
            return shlex.join(words).replace("$", "$$")

        compiler = shell([*find_compiler(), *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))])
        headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        # Bound symbolically, one build never calls into another that was loaded before it.
        link = "-undefined dynamic_lookup" if sys.platform == "darwin" else "-Wl,-Bsymbolic"
        writer = ninja.Writer(file, width=10_000)
        compile_one = f"{compiler} {shell(headers)} $flags -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_one, "CXX $out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{compiler} -shared {link} $in -o $out", "LINK $out")
        entry = f"printf %s $text | {compiler} -x c++ -c - -o $out"
        writer.rule("entry", entry, "CXX $out")
        ruled = set()
        for extension in self.extensions:
            if extension.name == CUDA.name:
                continue
            isa = extension.name.removeprefix("fastppo._cpu_")
            build, objects = BUILDS[isa], []
            for source in map(Path, extension.sources):
                integer = source.name in INTEGER_SOURCES
                owner = isa if integer else build.base or isa
                objects.append(f"{owner}/{source.stem}.o")
                if objects[-1] not in ruled:
                    ruled.add(objects[-1])
                    define = "FASTPPO_INTEGER_SOURCE" if integer else f"FASTPPO_MODULE=_cpu_{owner}"
                    flags = {"flags": shell([*BUILDS[owner].flags, f"-D{define}"])}
                    writer.build(objects[-1], "compile", str(source.resolve()), variables=flags)
            if build.base:
                text = ENTRY.format(isa=isa, base=build.base).replace("\n", " ")
                objects += writer.build(
                    f"{isa}/entry.o", "entry", variables={"text": shell([text])}
                )
            writer.build(f"{extension.name}.so", "link", objects)


def extensions() -> list[Extension]:
    if SCOPE not in SCOPES:
        sys.exit(f"error: FASTPPO_BUILD is {SCOPE!r}; set it to one of {', '.join(SCOPES)}")
    if reason := missing_tool():
        warn(reason, ", so fastppo will use its slower reference path")
        return []
    sources = sorted(str(path) for path in SOURCES.glob("*.cpp"))
    isas = []
    for isa, build in BUILDS.items():
        if build.base and not compiler_knows(build.flags):
            warn(f"this compiler is too old for the {isa} kernels")
        else:
            isas.append(isa)
    isas = for_this_cpu(isas) if SCOPE == "native" else isas
    return [*(Extension(f"fastppo._cpu_{isa}", sources) for isa in isas), CUDA]


if __name__ == "__main__":
    setup(ext_modules=extensions(), cmdclass={"build_ext": NinjaBuild})
