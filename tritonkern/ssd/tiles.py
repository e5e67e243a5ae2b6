"""Tile choices for SSD."""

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
    share_scores: bool = False
    residents: int = 2
    state_stages: int = 3


def scan_tile(card: Card, dtype: torch.dtype, heads: int, head_dim: int, state_dim: int) -> ScanTile:
    return ScanTile(64, 64, 4, 3, True)


def segment_length(card: Card, tile: ScanTile, programs: int, tokens: int) -> int:
    segments = max(card.units * tile.residents // programs, 1)
    return max(-(-tokens // (segments * tile.chunk)), 4) * tile.chunk


def step_warps(card: Card, state_dim: int) -> int:
    return min(max(ceil_pow2(state_dim) // 32, 1), 8)
