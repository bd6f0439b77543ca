"""A card that has no values: the GPU's code on meta tensors, with every launch left out."""

import weakref
from unittest import mock

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

import fastppo
from fastppo.backends import TRITON, flash
from fastppo.model.families import blueprint_of, fused
from fastppo.model.generate import graphs
from fastppo.model.io.checkpoint import Checkpoint
from fastppo.model.placement import Placement
from fastppo.model.sizes import without_weights

triton = pytest.importorskip("triton")
aten = torch.ops.aten


def tensors_of(*values):
    """In nested lists, tuples and dictionaries. torch's pytree takes several times as long."""
    found = []
    for x in values:
        if isinstance(x, torch.Tensor):
            found.append(x)
        elif isinstance(x, list | tuple | dict):
            found += tensors_of(*(x.values() if isinstance(x, dict) else x))
    return found


def on_host(*arguments):
    """Scalars aside, which torch passes to a kernel by value."""
    return {x.is_cpu for x in tensors_of(arguments) if x.dim() or x.is_meta}


class Waits(TorchDispatchMode):
    """Lists the copies and reads that wait, and refuses mixed devices.

    A value that is read is 3, unless it was uploaded.
    An op whose result's shape depends on values, which also waits, raises on meta by itself.
    """

    def __init__(self):
        super().__init__()
        self.found, self._uploaded = [], WeakTensorKeyDictionary()

    def made_up(self, shape, dtype):
        return torch.full(shape, 3, dtype=dtype)

    def __torch_dispatch__(self, op, types, args=(), options=None):
        options = options or {}
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            self.found.append("read")
            return 3
        if op is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
            self.found.append("read")
            return args[0]
        if op is aten._to_copy.default and options.get("device", args[0].device) != args[0].device:
            if args[0].is_meta:
                self.found.append("read")
                values = self.made_up(args[0].shape, options.get("dtype", args[0].dtype))
                return self._uploaded.get(args[0], values).clone()
            self.found += [] if options.get("non_blocking") else ["upload"]
            self._uploaded[result := op(*args, **options)] = args[0]
            return result
        assert len(on_host(args, options)) < 2, f"{op} mixes devices"
        return op(*args, **options)


class Literals(TorchFunctionMode):
    """Lists made into tensors on the device bypass the dispatcher on meta."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), options=None):
        result = function(*args, **options or {})
        if function in (torch.tensor, torch.Tensor.new_tensor) and result.is_meta:
            self.found.append("upload")
        return result


class Allocations(TorchDispatchMode):
    """The most bytes that are alive on a device at once, of those allocated in here."""

    def __init__(self, device):
        super().__init__()
        self.device, self.alive, self.peak = device, 0, 0
        self._known = set()

    def _free(self, key, size):
        self._known.remove(key)
        self.alive -= size

    def __torch_dispatch__(self, op, types, args=(), options=None):
        result = op(*args, **options or {})
        if op.is_view or op._schema.is_mutable:
            return result
        for x in tensors_of(result):
            if x.device == self.device:
                storage = x.untyped_storage()
                if id(storage) not in self._known:
                    self._known.add(id(storage))
                    self.alive += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result


def waits(run):
    with Waits() as mode, Literals(mode.found):
        run()
    return mode.found


@pytest.fixture
def on_meta(monkeypatch):
    """Builds a model on meta, where a kernel's launch only checks its tensors' devices."""

    allowed, launched_on = [{False}], []

    def launch(kernel, *args, **options):
        launched_on.append(on_host(args))
        assert launched_on[-1] in allowed, f"{kernel.__name__} got a tensor from another device"

    def capture(run, device):
        capture.count()  # a mock of the whole would keep `run`, and with it the cache
        return lambda: None, run()

    capture.count = mock.Mock()

    monkeypatch.setattr(fused, "fingerprint", lambda *_: "")
    monkeypatch.setattr(triton.JITFunction, "run", launch)
    monkeypatch.setattr(TRITON, "obstacle", lambda op, device: None)
    monkeypatch.setattr(TRITON, "device_type", "meta")
    monkeypatch.setattr(flash, "is_available", lambda device: device.type == "meta")
    monkeypatch.setattr(graphs, "capture", capture)
    for module in ("tiles", "attention_tiles"):
        monkeypatch.setattr(f"fastppo_kernels.{module}.architecture", lambda: 90)

    def make(variant="llama", layer_devices=(), config=None):
        layers = len(layer_devices) or 2
        config = config or tiny.config(variant, hidden_size=32, num_hidden_layers=layers)
        allowed.extend([{True}] * bool(layer_devices))
        placement = Placement("int8", torch.device("meta"), layer_devices=layer_devices)
        monkeypatch.setattr(Placement, "dtype", torch.bfloat16)
        monkeypatch.setattr(Placement, "integer", False)
        monkeypatch.setattr(fastppo.weights, "_tile", torch.Tensor.contiguous)
        monkeypatch.setattr("fastppo.model.parity.check_parity", lambda *_: None)
        shapes = dict(without_weights(blueprint_of(config)).named_parameters())
        weights = Checkpoint.random(shapes, 0, "cpu")
        model = fastppo.MultiAdapterModel("random", config, weights, placement, None)
        model.launched_on = launched_on
        model.add_adapter("policy", rank=2)
        model.add_adapter("reward", rank=2, head="score").requires_grad_(False)
        return model

    return make
