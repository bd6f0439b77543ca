"""The compile check bites. `make gpu-compile` runs it on the real kernels."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

tool = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("compile_kernels.py"))))


@triton.jit
def linear_kernel(x, count, SIZE: tl.constexpr, PRECISION: tl.constexpr):
    square = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    total = tl.zeros([SIZE, SIZE], tl.float32)
    for i in range(count):
        a, b = tl.load(x + i * SIZE + square), tl.load(x + 2 * i * SIZE + square)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(x + square, total)


def build(size=16, precision="tf32", **options):
    x = torch.empty(1, device="meta")
    (found,) = tool.builds(lambda: linear_kernel[(1,)](x, 9, size, precision, **options), 89, set())
    return found


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({}, None),
        ({"precision": "ieee"}, "no tensor-core"),
        ({"size": 64, "maxnreg": 32}, "spills"),
        ({"size": 64, "num_stages": 5}, "shared memory"),
    ],
)
def test_a_fault_is_found(options, fault):
    faults = list(build(**options).faults(89))
    assert [fault in found for found in faults] == ([True] if fault else []), faults


def test_a_kernel_or_tile_without_a_workload_is_found():
    missing = tool.unreached([build()], 89)
    assert {"gae_kernel", "shallow training"} <= set(missing)
    assert "linear_kernel" not in missing


@pytest.mark.parametrize(("said", "found"), [("instructions are serialized", True), ("", False)])
def test_ptxas_decides_whether_wgmma_are_serialised(monkeypatch, said, found):
    report = SimpleNamespace(stdout="", stderr=said)
    monkeypatch.setitem(tool.is_serialised.__globals__, "get_ptxas", mock.Mock())
    monkeypatch.setattr("subprocess.run", lambda *_, **__: report)
    first, last = "HGMMA.64x256x16.F32.BF16 R24, gdesc[UR4], R24 ;", "HGMMA.64x256x16 R24, gsb0 ;"
    assert tool.is_serialised(last + last, "") == found
    assert not tool.is_serialised(first + last, "")
