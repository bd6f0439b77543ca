"""Puts the emulated kernels where the ops find backend="cuda". test_emulated.py runs these."""

import ctypes
import functools
import importlib.util
from types import SimpleNamespace

import pytest
import torch
from cuda.emulation import FOLDER

from fastppo.backends import BACKENDS, CPU, vendor_attention
from fastppo.backends.cuda import CudaKernels


@functools.cache
def _load(mutant):
    path = FOLDER / mutant / "_cuda.so"
    spec = importlib.util.spec_from_file_location(f"emulated-{mutant}._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, ctypes.CDLL(str(path))


def _linear_on_the_cpu(x, weight, transposed, integer, bias, residual, loras, y):
    data, scales, *shape = weight
    dense = (data if scales is None else data * scales[:, None]), None, *shape
    wide = None if y is None else torch.empty(y.shape)
    residual = None if residual is None else residual.float()
    CPU.kernels.linear(x.float(), dense, transposed, integer, bias, residual, loras, wide)
    if y is not None:
        y.copy_(wide)


def _gradients_on_the_cpu(products, add):
    assert not add
    for low, x, grad in products:
        CPU.kernels.lora_gradient(low, x.float(), grad)


def _join_splits(parts, log_sums, out):
    shares = log_sums.softmax(0).mT[..., None]
    out.copy_((parts.view(*shares.shape[:3], -1) * shares).sum(0).flatten(1))


class Emulated:
    """The real `CudaKernels`, with the CPU's and torch's in Triton's place."""

    name, device_type, reason = "cuda", "cuda", "emulated"

    def __init__(self):
        self.load("")

    def load(self, mutant):
        module, library = _load(mutant)
        others = SimpleNamespace(linear=_linear_on_the_cpu, lora_gradients=_gradients_on_the_cpu)
        others.paged_attention = vendor_attention.paged_attention
        others.rotate_into_cache = vendor_attention.rotate_into_cache
        others.join_splits = _join_splits
        self.kernels = CudaKernels(module, SimpleNamespace(kernels=others))
        self.kernels.stream = lambda device: 0
        self.descending = ctypes.c_int.in_dll(library, "emulator_descending")
        self.launches = ctypes.c_int.in_dll(library, "emulator_launches")
        self.loaded = ctypes.c_int64.in_dll(library, "emulator_loaded")
        self.descending.value = self.launches.value = 0

    def obstacle(self, op, device):
        return None


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setitem(BACKENDS, "cuda", Emulated())
    monkeypatch.setattr("fastppo.weights._tile", torch.Tensor.contiguous)  # as on a GPU
    return BACKENDS["cuda"]


@pytest.fixture
def backend():
    return "cuda"
