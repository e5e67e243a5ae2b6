"""Tile choices for the delta rule's scan."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import Walk, fit_block, fitted, portable_walk
from tritonkern.runtime.card import Card


class ScanTile(NamedTuple):
    """The fields after `walk` belong to the first kernel. prepare.py explains `undecayed`."""

    walk: Walk
    prepare_slice: int
    prepare_warps: int
    undecayed: bool = False
    most_registers: int | None = None


def scan_tile(card: Card, is_bf16: bool, key_dim: int, value_dim: int, is_bounded: bool, is_pack: bool) -> ScanTile:
    """`is_bounded` says that the kernel itself gives the keys unit length and keeps beta below 1."""
    if card.family == "hopper" and is_bf16 and key_dim <= 128:
        # A pack has programs to spare, and with chunks of 32 two walks fit on a compute unit.
        walk = fitted(Walk(32 if is_pack else 64, 64, 128, 4, 3, descriptors=True), key_dim, value_dim)
        if is_pack:
            return ScanTile(walk, fit_block(32, key_dim), prepare_warps=2, undecayed=is_bounded)
        if is_bounded:
            # Three programs of 168 registers fit on a compute unit.
            return ScanTile(walk, walk.key_slice, prepare_warps=4, undecayed=True, most_registers=168)
        return ScanTile(walk, fit_block(64, key_dim), prepare_warps=4)
    walk = portable_walk(card, is_bf16, key_dim, value_dim)
    # A wave takes 16 tokens of a chunk. More waves only share out keys that would not fit its registers.
    if key_dim > 128 or (card.family == "rdna" and not is_bf16):
        return ScanTile(walk, prepare_slice=walk.key_slice, prepare_warps=4)
    return ScanTile(walk, fit_block(32, key_dim), prepare_warps=2 if card.family == "rdna" else walk.chunk // 16)
