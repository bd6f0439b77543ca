"""Builds the C++ kernels with ninja, once for each instruction set, and the CUDA kernels."""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc/cpu")
CUDA = Extension("fastppo._cuda", [], optional=True)
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
ISA_FLAGS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    ISA_FLAGS |= {"avx2": AVX2, "avx512bw": AVX512, "avx512": [*AVX512, "-mavx512vnni"]}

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


def missing_tool() -> str | None:
    if find_compiler() is None:
        return "no C++ compiler (g++ or clang++) was found"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers were not found"
    return None


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        # One fixed folder, so that an editable install and a later rebuild share their objects.
        folder = Path("build", f"cpu-{sys.implementation.cache_tag}").resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "build.ninja", "w", encoding="utf-8") as file:
            self.write_rules(file)
        subprocess.run(
            [shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"], cwd=folder, check=True
        )
        built = {extension.name: folder / f"{extension.name}.so" for extension in self.extensions}
        build_cuda = runpy.run_path("csrc/cuda/toolchain.py")["build"]
        built[CUDA.name] = build_cuda(folder.with_name(f"cuda-{sys.implementation.cache_tag}"))
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # a running process may have the old file mapped
            if built[extension.name]:
                shutil.copy(built[extension.name], target)
            else:  # one from an earlier build in place may no longer fit the Python code
                Path("fastppo", target.name).unlink(missing_ok=True)

    def write_rules(self, file) -> None:
        def shell(words: list[str]) -> str:
            return shlex.join(words).replace("$", "$$")

        compiler = shell([*find_compiler(), *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))])
        headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        link = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""
        writer = ninja.Writer(file, width=10_000)
        compile_one = f"{compiler} {shell(headers)} $flags -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_one, "CXX $out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{compiler} -shared {link} $in -o $out", "LINK $out")
        for extension in self.extensions:
            if extension.name == CUDA.name:
                continue
            objects = [f"{extension.name}/{Path(source).stem}.o" for source in extension.sources]
            flags = {"flags": shell(extension.extra_compile_args)}
            for source, output in zip(extension.sources, objects, strict=True):
                writer.build(output, "compile", str(Path(source).resolve()), variables=flags)
            writer.build(f"{extension.name}.so", "link", objects)


def extensions() -> list[Extension]:
    if reason := missing_tool():
        print(f"warning: {reason}, so fastppo will use its slower reference path", file=sys.stderr)
        return []
    return [
        Extension(
            f"fastppo._cpu_{isa}",
            sorted(str(path) for path in SOURCES.glob("*.cpp")),
            extra_compile_args=[*flags, f"-DFASTPPO_MODULE=_cpu_{isa}"],
        )
        for isa, flags in ISA_FLAGS.items()
    ] + [CUDA]


setup(ext_modules=extensions(), cmdclass={"build_ext": NinjaBuild})
