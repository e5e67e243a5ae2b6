"""Tile choices for the SSD scan."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import Walk, fitted, portable_walk
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div

# The pass that sums segments starts programs for every sequence. A pack that fills the card this often is not cut.
MOST_WAVES = 8
# Below this many tokens, a cut saves less than its launch costs.
SHORTEST_TO_CUT = 512


class ScanTile(NamedTuple):
    """`share_scores` computes B C^T once for each group, and not in each head's walk.

    Sequences are cut until each compute unit has `residents` programs. `sum_stages` is the walk's `stages` in the pass
    that sums the segments. `early` updates the state before the outputs are made, which takes more registers and less
    shared memory.
    """

    walk: Walk
    share_scores: bool
    residents: int
    sum_stages: int
    early: bool = False
    shortest_segment: int = 256


def scan_tile(props: DeviceProps, is_bf16: bool, heads: int, head_dim: int, state_dim: int, packed: int) -> ScanTile:
    """`packed` counts the sequences of a pack. One padded sequence has the usual tile, so a model needs no other."""
    if props.family == "hopper" and is_bf16 and state_dim <= 128:
        # Programs start while the previous kernel runs, wherever they fit, so two may share a compute unit while others
        # idle. So either four stages leave no room for a second program, or the cuts are fine enough to fill the card.
        walk = fitted(Walk(64, 64, 128, 4, 4, descriptors=True), state_dim, head_dim)
        if heads > 96 and packed < 2:
            return ScanTile(walk, share_scores=False, residents=1, sum_stages=4)
        walk = walk._replace(stages=3)
        return ScanTile(walk, share_scores=False, residents=2, sum_stages=4, early=True, shortest_segment=128)
    walk = portable_walk(props, is_bf16, state_dim, head_dim)
    return ScanTile(walk, share_scores=True, residents=4 if props.family == "rdna" else 2, sum_stages=walk.stages)


def segment_length(props: DeviceProps, tile: ScanTile, fewest: int, programs: int, length: int) -> int:
    """A whole number of chunks. If nothing is cut there are `programs`, of which `fewest` may hold all the tokens."""
    room = props.num_cus * tile.residents
    most = 1 if programs > MOST_WAVES * room or length < SHORTEST_TO_CUT else length // tile.shortest_segment
    segments = max(min(room // max(fewest, 1), most), 1)
    return max(ceil_div(length, segments * tile.walk.chunk), 1) * tile.walk.chunk
