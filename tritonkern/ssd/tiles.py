"""The SSD scan's tile and segment length, with the rule for AMD and the interpreter. nvidia.py has NVIDIA's."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import ChunkTile, chunk_tile
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div

# The segment-sum pass starts programs for every sequence. A batch that fills the GPU this many times is not split.
MAX_WAVES = 8
# Below this many tokens, splitting into segments saves less than the extra launch costs.
MIN_SPLIT_LENGTH = 512


class SsdTile(NamedTuple):
    scan: ChunkTile
    share_scores: bool  # B C^T is computed once for each group by the prepare kernel, and not in each head's scan
    occupancy: int  # sequences are split into segments until each CU has this many programs
    sum_stages: int  # the scan's `stages` in the segment-sum pass
    early_update: bool = False  # see nvidia.py
    min_segment: int = 256  # tokens


def scan_tile(props: DeviceProps, is_bf16: bool, head_dim: int, state_dim: int) -> SsdTile:
    scan = chunk_tile(props, is_bf16, state_dim, head_dim)
    return SsdTile(scan, share_scores=True, occupancy=4 if props.family == "rdna" else 2, sum_stages=scan.stages)


def segment_length(props: DeviceProps, tile: SsdTile, fewest_busy: int, programs: int, length: int) -> int:
    """The tokens in a segment: a whole number of chunks, and at least `length` if sequences are not split.

    Unsplit, the scan has `programs` programs. The host does not know a varlen batch's lengths, so as few as
    `fewest_busy` of them may hold all the tokens.
    """
    resident = props.num_cus * tile.occupancy
    most = 1 if programs > MAX_WAVES * resident or length < MIN_SPLIT_LENGTH else length // tile.min_segment
    segments = max(min(resident // max(fewest_busy, 1), most), 1)
    return max(ceil_div(length, segments * tile.scan.chunk), 1) * tile.scan.chunk
