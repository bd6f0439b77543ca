"""Attention's tiles. A card times a few sets of them."""

from typing import NamedTuple

import torch
import triton

from fastppo_kernels.launch import architecture


class AttentionTile(NamedTuple):
    own: int
    """Rows of the result that a program writes."""
    other: int
    """Rows of the other side that it reads at once. Over pages, it reads a page."""
    depth: int
    columns: int
    """For both, see `heads`."""
    warps: int
    stages: int


_USUAL = {
    "forward": AttentionTile(128, 32, 128, 128, 8, 3),
    "short forward": AttentionTile(64, 32, 128, 128, 4, 3),
    "wide forward": AttentionTile(128, 64, 128, 128, 8, 2),
    "widest forward": AttentionTile(128, 128, 128, 128, 8, 2),
    "queries backward": AttentionTile(64, 32, 128, 128, 4, 3),
    "keys backward": AttentionTile(64, 32, 128, 128, 8, 3),
    "wide queries backward": AttentionTile(128, 64, 128, 128, 8, 2),
    "prefill": AttentionTile(128, 32, 128, 128, 8, 3),
    "short prefill": AttentionTile(64, 32, 128, 128, 8, 3),
    "decoding": AttentionTile(16, 32, 128, 128, 4, 3),
}
_UNUSUAL = AttentionTile(32, 32, 256, 256, 8, 2)
"""For heads that are wider, or cannot be loaded 16 bytes at a time. Both take more registers."""
_FLOAT32 = AttentionTile(32, 32, 32, 64, 4, 1)
"""On tensor cores it takes three parts of each operand."""


class TileSet(NamedTuple):
    """For a forest: the names of the forward's tile, and of the backward's for queries."""

    forward: str
    queries: str


TILE_SETS = {
    "widest": TileSet("widest forward", "wide queries backward"),
    "wide": TileSet("wide forward", "queries backward"),
    "usual": TileSet("forward", "queries backward"),
    "short": TileSet("short forward", "queries backward"),
}


def sets_to_try(dtype: torch.dtype, head_dim: int) -> list[str]:
    """The likeliest first. Only Hopper has registers for the widest, and sm_120 none for wide."""
    if attention_tile("forward", dtype, head_dim) == attention_tile(
        "wide forward", dtype, head_dim
    ):
        return ["usual"]
    spilling = {"widest": architecture() != 90, "wide": architecture() >= 120}
    return [name for name in TILE_SETS if not spilling.get(name)]


def prefill_tiles() -> list[str]:
    """The likeliest first. Cards that multiply from registers spill in the taller one."""
    return ["prefill"] * (architecture() in (90, 100)) + ["short prefill"]


def attention_tile(part: str, dtype: torch.dtype, head_dim: int) -> AttentionTile:
    if dtype == torch.float32:
        tile = _FLOAT32
    elif head_dim > 128 or head_dim % 8:
        tile = _UNUSUAL
    else:
        tile = _USUAL[part]
    padded = max(16, triton.next_power_of_2(head_dim))
    return tile._replace(depth=min(tile.depth, padded), columns=min(tile.columns, padded))
