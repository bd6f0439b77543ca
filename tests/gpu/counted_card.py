"""A card of some size and age, on meta tensors: the default dispatch, with its work counted.

Every trial is a tie there, so each question goes to its first candidate.
"""

import contextlib
import copy
import functools
import sys
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import triton
from gpu.meta_card import Allocations, Waits, tensors_of
from torch.utils._python_dispatch import TorchDispatchMode

import fastppo
from fastppo import backends, memory
from fastppo.backends import CUDA, TRITON, VENDOR, choices_on, flash
from fastppo.backends.choices import Choices
from fastppo.backends.cuda import OPS, CudaKernels
from fastppo.backends.triton import PRODUCTS
from fastppo.commands.dry_run.estimate import Estimate
from fastppo.config.model import Lora
from fastppo.errors import log
from fastppo.model.families import blueprint_of, fused
from fastppo.model.generate import graphs
from fastppo.model.io.checkpoint import Checkpoint
from fastppo.model.placement import Placement
from fastppo.model.sizes import Sizes, without_weights
from fastppo.train.batching.sizing import SamplingLoad
from fastppo_kernels.launch import architecture

META = torch.device("meta")
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
"""Ops that launch nothing, as views do not."""
GATHERS = {"index", "index_select", "gather"}
SCATTERS = {"index_put_", "index_copy_", "index_add_"}
OVERWRITES = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones"}
LAUNCHES = {"linear": 2, "_flash_attention_backward": 3}
"""Of our CUDA functions and torch's ops. Any other counts as one."""


def tensors_in(*arguments):
    return [x for x in tensors_of(arguments) if x.is_meta]


def stored_bytes(tensors):
    """A dimension that is broadcast is read once."""
    sizes = ([n for n, step in zip(x.shape, x.stride(), strict=True) if step] for x in tensors)
    return sum(torch.Size(n).numel() * x.itemsize for n, x in zip(sizes, tensors, strict=True))


@dataclass(frozen=True)
class Launch:
    name: str
    own: bool
    """Whether it is a kernel of ours."""
    bytes: int
    """Of its tensors, each once. For our kernels, without the KV cache."""


class TorchOps(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, op, types, args=(), options=None):
        options = dict(options or {})
        result = op(*args, **options)
        if op.is_view or op._opname in FREE:
            return result
        options.pop("out", None)
        name, read, written = op._opname, tensors_in(args, options), tensors_in(result)
        if not (written or (op._schema.is_mutable and read)):
            return result
        if name in GATHERS:
            read = read[1:] + written
        elif name in SCATTERS:
            read, written = read[1:], read[-1:]
        elif name in OVERWRITES:
            read = read[1:]
        count = LAUNCHES.get(name, 1)
        self.launches += [Launch(name, False, stored_bytes(read + written) // count)] * count
        return result


class RandomReads(Waits):
    """Tokens differ, so that no two replies share a prefix."""

    def made_up(self, shape, dtype):
        if dtype == torch.int64:
            return torch.randint(4, 64, shape)
        return torch.rand(shape).to(dtype)


def replace_everywhere(patch, function, stand_in):
    """Also where a module has imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("fastppo") and vars(module).get(function.__name__) is function:
            patch.setattr(module, function.__name__, stand_in)


class CountedCard:
    def __init__(self, gigabytes, arch, launch=None):
        """`launch` takes the place of a Triton kernel's start, which is otherwise only counted."""
        self._launch = launch
        self.total, self.arch = gigabytes * 10**9, arch
        self.launches = []
        self.graphs = []
        """The launches in each one that was captured."""
        self.replays = 0
        self.memory = Allocations(META)

    def model(self, job):
        config = job.model
        shapes = dict(without_weights(blueprint_of(config)).named_parameters())
        weights = Checkpoint(
            shapes, lambda key: torch.empty(shapes[key].shape, dtype=config.dtype, device=META)
        )
        return fastppo.MultiAdapterModel(
            "random", config, weights, Placement("int8", META), job.tokenizer()
        )

    def _launched(self, name, *args):
        outside_the_cache = [x for x in tensors_in(args) if x.dim() != 4]
        count = LAUNCHES.get(name, 1)
        self.launches += [Launch(name, True, stored_bytes(outside_the_cache) // count)] * count

    def _capture(self, run, device):
        def replay():
            self.replays += 1

        start, drawn = len(self.launches), run()
        self.graphs.append(self.launches[start:])
        return replay, drawn

    def _stand_in_for_kernels(self, patch):
        def triton_launch(kernel, *args, **_):
            self._launched(kernel.__name__, args)

        def triton_obstacle(op, device):
            return "it has no tensor cores there" if self.arch < 80 and op in PRODUCTS else None

        def cuda_obstacle(op, device):
            return triton_obstacle(op, device) if op in OPS else "it has no such kernel"

        sizes = {"MAX_PARTS": 1024, "MAX_LORAS": 32, "linear_scratch": lambda out, _: 4 * out}
        cuda = CudaKernels(SimpleNamespace(**sizes), TRITON)
        cuda._launch = lambda name, like, *args: self._launched(name, args)
        patch.setattr(triton.JITFunction, "run", self._launch or triton_launch)
        patch.setattr(TRITON, "obstacle", triton_obstacle)
        patch.setattr(CUDA, "obstacle", cuda_obstacle)
        patch.setattr(CUDA, "kernels", cuda)
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: divmod(self.arch, 10))
        for backend in (CUDA, TRITON, VENDOR):
            patch.setattr(backend, "device_type", "meta")
        patch.setattr(flash, "is_available", lambda device: self.arch >= 80)
        patch.setattr(graphs, "capture", self._capture)
        patch.setattr(Choices, "trial", lambda *_: 1.0)

    @contextlib.contextmanager
    def in_place(self):
        import fastppo.train.trainers  # noqa: F401  (so that its modules are there to patch)

        half = torch.bfloat16 if self.arch >= 80 else torch.float16
        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
            patch.setenv("FASTPPO_CACHE", folder)
            patch.setattr(log, "disabled", True)  # the values are made up, so alarms mean nothing
            self._stand_in_for_kernels(patch)
            patch.setattr(fused, "fingerprint", lambda *_: "")
            patch.setattr("fastppo.model.parity.check_parity", lambda *_: None)
            patch.setattr(torch.optim.Adam, "step", _moments_only)
            patch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_, **__: 1.0)
            everywhere = functools.partial(replace_everywhere, patch)
            everywhere(architecture, lambda: self.arch)
            everywhere(backends.half_dtype, lambda device: half)
            everywhere(memory.card_memory, lambda device: self.total)
            everywhere(memory.free_memory, lambda device: self.total - self.memory.alive)
            try:
                with RandomReads(), TorchOps(self.launches), self.memory:
                    yield self
            finally:
                choices_on.cache_clear()


def short_step(job, card):
    """Meets every shape of a job, with two layers and short rows. Returns the questions asked."""
    config = copy.deepcopy(job.model)
    config.num_hidden_layers, config.layer_types = 2, config.layer_types[:2]
    whole = Estimate(Sizes(job.model, "int8", META), Lora(), job.config())
    job = job._replace(model=config, prompt_tokens=67, reply_tokens=3)
    with card.in_place():
        rows = whole.card_sizes(0, 0, SamplingLoad.of(whole.config)).rows
        trainer = job.trainer(card.model(job), generation_batch_size=rows)
        trainer.step(trainer.rollout(job.rows()))
        assert not choices_on(META).changes, "a kernel did not start, and was passed over"
        return list(choices_on(META)._right)


def _moments_only(adam):
    """The fused Adam refuses meta tensors. This takes its memory."""
    for x in (x for group in adam.param_groups for x in group["params"] if not adam.state[x]):
        adam.state[x] = {name: torch.empty_like(x) for name in ("exp_avg", "exp_avg_sq")}
