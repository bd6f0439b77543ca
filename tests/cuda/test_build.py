"""What an install builds, and that it outlives any nvcc. A shell script plays that part."""

import os
import shutil
import subprocess
import sys

import pytest
from cuda.emulation import ROOT

from fastppo.backends import CPU

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds the kernels")

LISTS = 'if [ "$1" = --list-gpu-code ]; then echo sm_75 sm_80 sm_89 sm_90; exit; fi'
WORKS = f'{LISTS}\necho "$@" >> "$0.log"; for last; do :; done; touch "$last" "$last.d"'
REFUSES = f"{LISTS}\necho 'unsupported GNU version' >&2; exit 1"


@pytest.fixture
def build(tmp_path):
    """Runs the real setup.py on a project whose CPU kernels are one empty file."""
    shutil.copy(ROOT / "setup.py", tmp_path)
    shutil.copytree(ROOT / "csrc" / "cuda", tmp_path / "csrc" / "cuda")
    for folder in ("fastppo", "csrc/cpu"):
        (tmp_path / folder).mkdir()
    (tmp_path / "csrc" / "cpu" / "empty.cpp").touch()

    def run(script, archs="", scope="all", cards=None):
        nvcc = tmp_path / "nvcc"
        if script:
            nvcc.write_text(f"#!/bin/sh\n{script}\n")
            nvcc.chmod(0o755)
        listing = f"echo {cards}" if cards else "exit 9"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        environment = os.environ | {"CUDACXX": str(nvcc), "FASTPPO_CUDA_ARCHS": archs}
        environment |= {"FASTPPO_BUILD": scope, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        modules = {path.name.split(".")[0] for path in (tmp_path / "fastppo").glob("*.so")}
        return done, modules

    return run


@pytest.mark.parametrize(
    ("script", "archs", "why"),
    [
        (None, "", "is not a program"),
        ("exit 1", "", "does not run, or is too old"),
        (REFUSES, "", "refused the host compiler"),
        (WORKS, "none", "FASTPPO_CUDA_ARCHS is none"),
    ],
    ids=["missing", "broken", "refuses", "skipped"],
)
def test_the_install_goes_on_without_the_cuda_kernels_and_says_why(build, script, archs, why):
    done, modules = build(script, archs)
    assert done.returncode == 0, done.stderr
    assert "the CUDA kernels were not built" in done.stderr
    assert why in done.stderr
    assert "_cpu_baseline" in modules
    assert "_cuda" not in modules


@pytest.mark.parametrize(
    ("archs", "codes"), [("", "sm_80,sm_89,sm_90"), ("9.0;sm_80", "sm_80,sm_90")]
)
def test_targets_are_those_asked_for_that_nvcc_knows_and_ptx(build, tmp_path, archs, codes):
    done, modules = build(WORKS, archs)
    assert "_cuda" in modules
    assert f"code=[{codes},compute_80]" in (tmp_path / "nvcc.log").read_text()
    assert ("compute_75,code=sm_75" in (tmp_path / "nvcc.log").read_text()) == (archs == "")
    assert ("has no sm_100" in done.stderr) == (archs == "")


def test_a_failed_rebuild_leaves_no_stale_module(build):
    assert "_cuda" in build(WORKS)[1]
    assert "_cuda" not in build(REFUSES, "80")[1]


def test_a_bad_target_is_an_error(build):
    done, _ = build(WORKS, "70")
    assert done.returncode != 0
    assert "FASTPPO_CUDA_ARCHS is '70'" in done.stderr


def test_by_default_only_what_this_machine_can_use_is_built(build, tmp_path):
    shutil.copy(ROOT / "csrc" / "cpu" / "isas.h", tmp_path / "csrc" / "cpu")
    native = {"_cpu_baseline", f"_cpu_{CPU.supported[-1]}"}
    assert build(WORKS, scope="", cards="6.1 8.9")[1] == native | {"_cuda"}
    assert "code=[sm_89,compute_80]" in (tmp_path / "nvcc.log").read_text()
    assert build(WORKS)[1] >= {"_cuda", *(f"_cpu_{isa}" for isa in CPU.supported)}
    assert build(WORKS, scope="")[1] == native


@pytest.mark.parametrize(
    ("scope", "why"), [("release", "needs the CUDA kernels"), ("some", "FASTPPO_BUILD is 'some'")]
)
def test_a_release_leaves_nothing_out_and_a_bad_scope_is_an_error(build, scope, why):
    done, _ = build(REFUSES, scope=scope)
    assert done.returncode != 0
    assert why in done.stderr
