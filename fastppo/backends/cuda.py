"""The CUDA C++ kernels: the ops that a launch or the memory bounds, and decoding's products."""

import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from fastppo.backends.native import Backend, KernelSet, NativeLora, NativeWeight
from fastppo.backends.triton import TRITON
from fastppo.errors import BackendError, first_line, warn_once
from fastppo.reference.attention import AttentionShape, HeadNorms

OPS = (
    "logprobs",
    "kl_estimate",
    "gae",
    "whiten",
    "advantages",
    "multi_lora_linear",
    "paged_attention",
)
_HANDED_ON = "multi_lora_linear", "paged_attention"
"""What our kernels do not take of these goes to Triton."""
DECODE_ROWS = 64
"""Above this a product is bound by arithmetic, and Triton's larger tiles suit it."""
SPLITS_TO_TRY = 16, 4
_MOST_HEAD_DIM = 128


def takes_heads(shape: AttentionShape, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and shape.head_dim % 8 == 0 and shape.head_dim <= _MOST_HEAD_DIM


class CudaKernels:
    """Gives the module's functions their stream and scratch memory."""

    def __init__(self, module: ModuleType, partner: Backend) -> None:
        self.module = module
        self.partner = partner

    def stream(self, device: torch.device) -> int:
        return torch._C._cuda_getCurrentRawStream(device.index)

    def _launch(self, name: str, like: Tensor, *args: object) -> None:
        device = like.device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self._launch(name, like, *args)
        try:
            getattr(self.module, name)(self.stream(device), *args)
        except RuntimeError as error:
            raise BackendError(f"the CUDA kernel {name} did not start: {error}") from None

    def _parts(self, like: Tensor) -> Tensor:
        return like.new_empty(3 * self.module.MAX_PARTS, dtype=torch.float64)

    def logprobs(self, first: Tensor, *rest: object) -> None:
        self._launch("logprobs", first, first, *rest)

    def logprobs_backward(self, first: Tensor, *rest: object) -> None:
        self._launch("logprobs_backward", first, first, *rest)

    def kl_estimate(self, first: Tensor, *rest: object) -> None:
        self._launch("kl_estimate", first, first, *rest)

    def gae(self, first: Tensor, *rest: object) -> None:
        self._launch("gae", first, first, *rest)

    def moments(self, first: Tensor, *rest: object) -> None:
        self._launch("moments", first, self._parts(first), first, *rest)

    def whiten(self, first: Tensor, *rest: object) -> None:
        self._launch("whiten", first, first, *rest)

    def advantages(self, first: Tensor, *rest: object) -> None:
        self._launch("advantages", first, self._parts(first), first, *rest)

    def linear(
        self,
        x: Tensor,
        weight: NativeWeight,
        transposed: bool,
        integer: bool,
        bias: Tensor | None,
        residual: Tensor | None,
        loras: Sequence[NativeLora],
        y: Tensor | None,
    ) -> None:
        fits = len(x) <= DECODE_ROWS and len(loras) <= self.module.MAX_LORAS
        ours = fits and not transposed and not integer and weight[0].dtype == torch.int8
        run = self.decode_linear if ours else self.partner.kernels.linear
        run(x, weight, transposed, integer, bias, residual, loras, y)

    def decode_linear(
        self,
        x: Tensor,
        weight: NativeWeight,
        transposed: bool,
        integer: bool,
        bias: Tensor | None,
        residual: Tensor | None,
        loras: Sequence[NativeLora],
        y: Tensor | None,
    ) -> None:
        """Forward with an int8 weight, on any number of rows."""
        _, _, out, width = weight
        rows = x.shape[0]
        if rows and (width | x.data_ptr() | x.stride(0) * x.element_size()) % 16:
            warn_once(
                "the CUDA linear copies byte by byte, which is slow, unless the rows of x and of "
                "the weight start at multiples of 16 bytes; pad them, or pass backend='triton'"
            )
        updates = map(NativeLora._make, loras)
        lows = sum((u.end - u.begin) * u.rank for u in updates if u.low is None)
        floats = rows * self.module.linear_scratch(out, width) + lows
        scratch = x.new_empty(floats, dtype=torch.float32)
        self._launch("linear", x, scratch, x, weight, bias, residual, loras, y)

    def paged_attention(
        self,
        qkv: Tensor,
        tables: Tensor,
        slots: Tensor,
        positions: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        shape: AttentionShape,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        norms: HeadNorms | None = None,
        splits: int = SPLITS_TO_TRY[0],
    ) -> None:
        """Triton rotates before it and joins after it, which takes no tensor cores."""
        partner, places = self.partner.kernels, (tables, slots, positions)
        if not takes_heads(shape, qkv.dtype):
            partner.paged_attention(qkv, *places, cos, sin, shape, keys, values, out, norms)
            return
        cache = keys, values, *places
        q = partner.rotate_into_cache(qkv, cos, sin, shape, norms, cache)
        parts = q.new_empty((splits, *out.shape), dtype=torch.float32)
        log_sums = parts.new_empty((splits, q.shape[1], len(q)))
        self._launch("attend_to_pages", q, q, *cache, shape, parts, log_sums)
        partner.join_splits(parts, log_sums, out)

    def lora_gradients(self, products: Sequence[tuple[Tensor, ...]], add: bool) -> None:
        self.partner.kernels.lora_gradients(products, add)


class CudaBackend:
    name = "cuda"
    device_type = "cuda"

    def __init__(self, partner: Backend) -> None:
        """`partner` is the backend that takes the products which are not decoding steps."""
        self.partner = partner
        self.kernels: KernelSet = None
        self._obstacles: dict[int, str | None] = {}
        try:
            self.kernels = CudaKernels(importlib.import_module("fastppo._cuda"), partner)
        except ModuleNotFoundError:
            self.reason = (
                "the CUDA kernels were not built: install nvcc 11.7 or later, then reinstall "
                "fastppo with FASTPPO_BUILD=all and --no-cache-dir; pip -v shows any failure"
            )
        except ImportError as error:
            self.reason = f"the CUDA kernels do not load ({first_line(error)}): reinstall fastppo"
        else:
            self.reason = (
                f"built with nvcc; the linear covers int8 weights, forward, up to {DECODE_ROWS} "
                "rows, and hands other products to Triton"
            )

    def obstacle(self, op: str, device: torch.device) -> str | None:
        if op not in OPS:
            return "it has no CUDA C++ kernel; use the triton backend, or none"
        if device.type != "cuda":
            return f"the tensors are on {device.type}, not on an NVIDIA GPU"
        if torch.version.hip:
            return "this torch is built for ROCm, and the CUDA kernels need an NVIDIA GPU"
        if self.kernels is None:
            return self.reason
        if obstacle := self._card_obstacle(device.index):
            return obstacle
        return self.partner.obstacle(op, device) if op in _HANDED_ON else None

    def decodes(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether our products run there on such activations."""
        if self.obstacle("logprobs", device):
            return False
        return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)

    def _card_obstacle(self, index: int | None) -> str | None:
        if not torch.cuda.is_available():
            return self._driver_obstacle() or "this torch cannot use CUDA; install a build that can"
        index = torch.cuda.current_device() if index is None else index
        if index not in self._obstacles:
            major, minor = torch.cuda.get_device_capability(index)
            with torch.cuda.device(index):
                old = f"the card is sm_{major}{minor}, and the CUDA kernels need sm_75 or later"
                self._obstacles[index] = old if (major, minor) < (7, 5) else self._driver_obstacle()
        return self._obstacles[index]

    # What `torch.compiler.assume_constant_result` does, without importing the compiler.
    _card_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def _driver_obstacle(self) -> str | None:
        try:
            self.kernels.module.probe()
        except RuntimeError as error:
            return (
                f"{error}; the CUDA kernels need a card, and an NVIDIA driver as new as the nvcc "
                "that built them"
            )
        return None


CUDA = CudaBackend(TRITON)
