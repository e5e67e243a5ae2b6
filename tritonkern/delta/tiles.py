"""Tile choices for the delta rule's scan."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import Walk, fit_block, fitted, portable_walk
from tritonkern.runtime.card import Card


class ScanTile(NamedTuple):
    """The `prepare` fields belong to the first kernel. With two stages, it works on while a descriptor stores."""

    walk: Walk
    prepare_slice: int
    prepare_warps: int
    prepare_stages: int = 1


def scan_tile(card: Card, is_bf16: bool, key_dim: int, value_dim: int) -> ScanTile:
    if card.family == "hopper" and is_bf16 and key_dim <= 128:
        walk = fitted(Walk(64, 64, 128, 4, 3, descriptors=True), key_dim, value_dim)
        return ScanTile(walk, fit_block(64, key_dim), prepare_warps=4, prepare_stages=2)
    walk = portable_walk(card, is_bf16, key_dim, value_dim)
    # A wave takes 16 tokens of a chunk. More waves only share out keys that would not fit its registers.
    if key_dim > 128 or (card.family == "rdna" and not is_bf16):
        return ScanTile(walk, prepare_slice=walk.key_slice, prepare_warps=4)
    return ScanTile(walk, fit_block(32, key_dim), prepare_warps=2 if card.family == "rdna" else walk.chunk // 16)
