"""Tile choices for the delta rule's scan."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import Walk, fit_block, fitted, portable_walk
from tritonkern.runtime.device import DeviceProps

# With fewer chunks, a second lap saves less than its launches cost.
FEWEST_TO_OVERLAP = 24
# A chunk's walk takes about this many times as long as its preparation on the whole card.
WALK_OVER_PREPARATION = 2


class ScanTile(NamedTuple):
    """prepare.py explains `undecayed`, and `laps` explains `overlap`. `most_registers` limits the first kernel."""

    walk: Walk
    prepare_slice: int
    prepare_warps: int
    undecayed: bool = False
    most_registers: int | None = None
    overlap: bool = False


def scan_tile(
    props: DeviceProps, is_bf16: bool, key_dim: int, value_dim: int, is_bounded: bool, packed: int
) -> ScanTile:
    """`is_bounded` says that the kernel itself gives the keys unit length and keeps beta below 1.

    `packed` counts the sequences of a pack.
    """
    if props.family == "hopper" and is_bf16 and key_dim <= 128:
        # Many sequences give programs to spare, and with chunks of 32 two walks fit on a compute unit.
        is_pack = packed >= 4
        walk = fitted(Walk(32 if is_pack else 64, 64, 128, 4, 3, descriptors=True), key_dim, value_dim)
        if is_pack:
            return ScanTile(walk, fit_block(32, key_dim), prepare_warps=2, undecayed=is_bounded)
        if is_bounded:
            # Three programs of 168 registers fit on a compute unit.
            return ScanTile(walk, walk.key_slice, prepare_warps=4, undecayed=True, most_registers=168, overlap=True)
        return ScanTile(walk, fit_block(64, key_dim), prepare_warps=4, overlap=True)
    walk = portable_walk(props, is_bf16, key_dim, value_dim)
    # A wave takes 16 tokens of a chunk. More waves only share out keys that would not fit its registers.
    if key_dim > 128 or (props.family == "rdna" and not is_bf16):
        return ScanTile(walk, prepare_slice=walk.key_slice, prepare_warps=4)
    return ScanTile(walk, fit_block(32, key_dim), prepare_warps=2 if props.family == "rdna" else walk.chunk // 16)


def laps(props: DeviceProps, tile: ScanTile, sequences: int, programs: int, chunks: int) -> list[tuple[int, int]]:
    """The ranges of chunks to prepare and walk. The second is prepared on the units that the first walk leaves idle."""
    share = WALK_OVER_PREPARATION * max(1 - programs / props.num_cus, 0)
    later = int(chunks * share / (1 + share))
    if not tile.overlap or sequences > 1 or chunks < FEWEST_TO_OVERLAP or later < FEWEST_TO_OVERLAP // 4:
        return [(0, chunks)]
    return [(0, chunks - later), (chunks - later, chunks)]
