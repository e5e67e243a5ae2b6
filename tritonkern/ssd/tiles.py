"""Tile choices for the SSD scan."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import Walk, fitted, portable_walk
from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import ceil_div

# A shorter segment saves less than the extra launch costs.
SHORTEST_SEGMENT = 256
# The pass that sums segments starts programs for every sequence. A pack that fills the card this often is not cut.
MOST_WAVES = 8


class ScanTile(NamedTuple):
    """`share_scores` computes B C^T once for each group, and not in each head's walk.

    Sequences are cut until each compute unit has `residents` programs. `sum_stages` is the walk's `stages` in the pass
    that sums the segments. `early` updates the state before the outputs are made, which takes more registers and less
    shared memory. `exact` spends a product on keeping the updates' rounding out of the state.
    """

    walk: Walk
    share_scores: bool
    residents: int
    sum_stages: int
    early: bool = False
    exact: bool = False


def scan_tile(card: Card, is_bf16: bool, heads: int, head_dim: int, state_dim: int) -> ScanTile:
    if card.family == "hopper" and is_bf16 and state_dim <= 128:
        # Three stages are the fewest that load ahead. With `early`, two such programs fit on a compute unit.
        walk = fitted(Walk(64, 64, 128, 4, 3, descriptors=True), state_dim, head_dim)
        residents = 2 if heads <= 96 else 1
        return ScanTile(walk, share_scores=False, residents=residents, sum_stages=4, early=True, exact=True)
    walk = portable_walk(card, is_bf16, state_dim, head_dim)
    return ScanTile(walk, share_scores=True, residents=4 if card.family == "rdna" else 2, sum_stages=walk.stages)


def segment_length(card: Card, tile: ScanTile, fewest: int, programs: int, length: int) -> int:
    """A whole number of chunks. If nothing is cut there are `programs`, of which `fewest` may hold all the tokens."""
    room = card.units * tile.residents
    segments = 1 if programs > MOST_WAVES * room else max(min(room // max(fewest, 1), length // SHORTEST_SEGMENT), 1)
    return max(ceil_div(length, segments * tile.walk.chunk), 1) * tile.walk.chunk
