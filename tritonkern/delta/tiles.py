"""Tile choices for the delta rule."""

from typing import NamedTuple

import torch

from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import ceil_pow2


class ScanTile(NamedTuple):
    chunk: int
    block: int
    warps: int
    stages: int
    descriptors: bool = False
    flip: bool = False
    lead: int = 0
    residents: int = 1
    prepare_warps: int = 4
    prepare_registers: int | None = None


def scan_tile(card: Card, dtype: torch.dtype, heads: int, key_dim: int, value_dim: int) -> ScanTile:
    return ScanTile(64, 64, 4, 3, True, lead=70)


def step_warps(card: Card, key_dim: int) -> int:
    return min(max(ceil_pow2(key_dim) // 32, 1), 8)
