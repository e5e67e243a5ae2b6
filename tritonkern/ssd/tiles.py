"""Tile choices for the SSD scan."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import Walk, fitted, portable_walk
from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import ceil_div

# A shorter segment saves less than the extra launch costs.
SHORTEST_SEGMENT = 256


class ScanTile(NamedTuple):
    """`share_scores` computes B C^T once for each group, and not in each head's walk.

    Sequences are cut until each compute unit has `residents` programs. `sum_stages` is the walk's `stages` in the pass
    that sums the segments.
    """

    walk: Walk
    share_scores: bool
    residents: int
    sum_stages: int


# For bf16 inputs with a state_dim up to 128: the first row whose number of heads is not exceeded, or the last.
HOPPER = {
    96: ScanTile(Walk(32, 64, 128, 4, 3, descriptors=True), share_scores=True, residents=3, sum_stages=4),
    128: ScanTile(Walk(64, 64, 128, 4, 3, descriptors=True), share_scores=False, residents=1, sum_stages=4),
}


def scan_tile(card: Card, is_bf16: bool, heads: int, head_dim: int, state_dim: int) -> ScanTile:
    if card.family == "hopper" and is_bf16 and state_dim <= 128:
        tile = HOPPER[min((most for most in HOPPER if heads <= most), default=max(HOPPER))]
        return tile._replace(walk=fitted(tile.walk, state_dim, head_dim))
    walk = portable_walk(card, is_bf16, state_dim, head_dim)
    return ScanTile(walk, share_scores=True, residents=4 if card.family == "rdna" else 2, sum_stages=walk.stages)


def segment_length(card: Card, tile: ScanTile, programs: int, length: int) -> int:
    """A whole number of chunks. `programs` is how many there are if nothing is cut."""
    segments = max(min(card.units * tile.residents // max(programs, 1), length // SHORTEST_SEGMENT), 1)
    return max(ceil_div(length, segments * tile.walk.chunk), 1) * tile.walk.chunk
