"""Tile choices for the delta rule's scan."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import Walk, fit_block, fitted, portable_walk
from tritonkern.runtime.card import Card


class ScanTile(NamedTuple):
    """The `prepare` fields belong to the first kernel; a limit on its registers (CUDA only) fits more programs.

    If the card has room for twice the programs, at `residents` on each compute unit, a second set of them writes the
    first `lead` percent of the outputs. The best lead is 100 / (2 - c), where a chunk without outputs costs c.
    """

    walk: Walk
    prepare_slice: int
    prepare_warps: int
    prepare_registers: int | None = None
    lead: int = 0
    residents: int = 1


# For bf16 inputs with a key_dim up to 128: the first row whose number of value heads is not exceeded, or the last.
HOPPER = {
    32: ScanTile(Walk(64, 64, 128, 4, 3, descriptors=True), prepare_slice=128, prepare_warps=4, lead=70),
    48: ScanTile(Walk(64, 64, 128, 4, 3, descriptors=True), prepare_slice=128, prepare_warps=4),
}


def scan_tile(card: Card, is_bf16: bool, heads: int, key_dim: int, value_dim: int) -> ScanTile:
    if card.family == "hopper" and is_bf16 and key_dim <= 128:
        tile = HOPPER[min((most for most in HOPPER if heads <= most), default=max(HOPPER))]
        walk = fitted(tile.walk, key_dim, value_dim)
        return tile._replace(walk=walk, prepare_slice=fit_block(tile.prepare_slice, key_dim))
    walk = portable_walk(card, is_bf16, key_dim, value_dim)
    # A wave takes 16 tokens of a chunk. More waves only share out keys that would not fit its registers.
    if key_dim > 128 or (card.family == "rdna" and not is_bf16):
        return ScanTile(walk, prepare_slice=walk.key_slice, prepare_warps=4)
    return ScanTile(walk, fit_block(32, key_dim), prepare_warps=2 if card.family == "rdna" else walk.chunk // 16)


def lead_percent(card: Card, tile: ScanTile, programs: int) -> int:
    return tile.lead if 2 * programs <= card.units * tile.residents else 0
