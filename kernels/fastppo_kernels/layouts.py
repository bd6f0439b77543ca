"""What the attention kernels read of their arguments: see `fastppo.reference.attention`."""

from typing import Protocol

from torch import Tensor

Norms = tuple[Tensor, Tensor, float]


class HeadLayout(Protocol):
    kv_heads: int
    group: int
    head_dim: int
    q_stride: int
    k_start: int
    v_start: int
    kv_stride: int
    rotary_dim: int
    interleaved: bool
    window: int
    scale: float
    softcap: float


class ForestLayout(Protocol):
    positions: Tensor
    first_query: Tensor
    end_query: Tensor
