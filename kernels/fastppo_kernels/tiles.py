"""The linear's tiles: those that a card times, and a rule for when the backend is named.

The sizes come from register and shared-memory budgets.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastppo_kernels.launch import architecture, cdiv


class Tile(NamedTuple):
    columns: int
    rows: int
    depth: int
    warps: int
    stages: int


TILES = {
    "training": Tile(128, 256, 64, 8, 3),
    "shallow training": Tile(128, 256, 32, 8, 4),
    "narrow training": Tile(128, 128, 64, 8, 4),
    "medium": Tile(128, 64, 64, 4, 4),
    "medium, 8 warps": Tile(128, 64, 64, 8, 4),
    "decoding 128 rows": Tile(64, 128, 64, 8, 4),
    "decoding 64 rows": Tile(64, 64, 128, 8, 3),
    "wide decoding": Tile(64, 32, 128, 4, 4),
    "decoding": Tile(32, 32, 256, 4, 3),
    "split": Tile(64, 64, 32, 4, 3),
    "split decoding": Tile(64, 16, 128, 4, 2),
}
"""The last two are for operands that take several products: see `precision`."""
ENOUGH_TILES = 96
"""Tiles that keep most of a card busy."""


def int8_training_tile(arch: int) -> str:
    """Only Hopper has the registers to widen int8 in the full tile."""
    if arch == 90:
        return "training"
    return "shallow training" if arch < 90 else "narrow training"


def training_tile(arch: int, weight: torch.dtype) -> str:
    """Cards that multiply from registers spill in the full tile with any weight."""
    if weight == torch.int8:
        return int8_training_tile(arch)
    return "training" if arch in (90, 100) else "shallow training"


def medium_tile(arch: int) -> str:
    """sm_120 spills with four warps, where backward scales an int8 weight."""
    return "medium" if arch < 120 else "medium, 8 warps"


def has_room_to_shrink(tile: Tile) -> bool:
    """sm_120 spills with four warps."""
    return architecture() < 120 or tile.warps == 8


def _tiles(tile: Tile, rows: int, columns: int) -> int:
    return cdiv(rows, tile.rows) * cdiv(columns, tile.columns)


def _is_split(x: torch.dtype, weight: torch.dtype) -> bool:
    return x == torch.float32 or weight not in (x, torch.int8)


def tiles_to_try(decoding_rows: int, out: int, x: torch.dtype, weight: torch.dtype) -> list[str]:
    """The likeliest first. Each fits the current card. A pass has 0 `decoding_rows`."""
    if _is_split(x, weight):
        return ["split decoding" if decoding_rows else "split"]
    if decoding_rows:
        sizes = "decoding 128 rows", "decoding 64 rows", "wide decoding", "decoding"
        names = [name for name in sizes if TILES[name].rows <= max(decoding_rows, 32)]
        busy = [name for name in names if _tiles(TILES[name], decoding_rows, out) >= ENOUGH_TILES]
        return busy + [name for name in reversed(names) if name not in busy]
    arch = architecture()
    return list(dict.fromkeys([training_tile(arch, weight), "narrow training", medium_tile(arch)]))


def invariant_tile(x: torch.dtype, weight: torch.dtype) -> Tile:
    """One that serves every phase, so that a row's sums have one order."""
    return TILES["split" if _is_split(x, weight) else medium_tile(architecture())]


def choose_tile(x: Tensor, weight: Tensor, columns: int) -> Tile:
    """The largest tile that the rows half fill and that still leaves work for the whole card."""
    rows = len(x)
    if _is_split(x.dtype, weight.dtype):
        return TILES["split" if rows > 32 else "split decoding"]
    names = [medium_tile(architecture())] if rows > 32 else []
    if rows > 128:
        names.insert(0, training_tile(architecture(), weight.dtype))
    for tile in (TILES[name] for name in (*names, "wide decoding")):
        if _tiles(tile, rows, columns) >= ENOUGH_TILES:
            return tile
    return TILES["decoding"]


def grouped_tile(x: Tensor, stack: Tensor, rows: int) -> Tile:
    """`rows` is the mean of an expert's."""
    if x.dtype == torch.float32 or stack.dtype not in (x.dtype, torch.int8):
        # The gathered rows' addresses leave no registers for the linear's full depth.
        return TILES["split"] if rows > 16 else TILES["split decoding"]._replace(depth=64)
    if rows > 128:
        return TILES["narrow training"]
    return TILES[medium_tile(architecture()) if rows > 32 else "wide decoding"]
