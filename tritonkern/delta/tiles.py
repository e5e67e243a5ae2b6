"""The delta scan's tile, with the rule for AMD and the interpreter. nvidia.py has NVIDIA's."""

from typing import NamedTuple

from tritonkern.recurrent.tiles import ChunkTile, chunk_tile, fit_block
from tritonkern.runtime.device import DeviceProps


class DeltaTile(NamedTuple):
    scan: ChunkTile
    prepare_block_k: int
    prepare_warps: int
    # For Hopper alone: see nvidia.py.
    undecayed: bool = False
    prepare_registers: int | None = None
    overlap_phases: bool = False


def scan_tile(props: DeviceProps, is_bf16: bool, key_dim: int, value_dim: int) -> DeltaTile:
    scan = chunk_tile(props, is_bf16, key_dim, value_dim)
    if props.family != "rdna":
        return with_prepare_tile(scan, key_dim)
    # RDNA holds its operands twice, so it needs more waves for the same keys.
    if key_dim > 128 or not is_bf16:
        return DeltaTile(scan, scan.block_k, prepare_warps=4)
    return DeltaTile(scan, fit_block(32, key_dim), prepare_warps=2)


def with_prepare_tile(scan: ChunkTile, key_dim: int) -> DeltaTile:
    """A wave takes 16 tokens of a chunk. More waves only divide up keys that would not fit its registers."""
    if key_dim > 128:
        return DeltaTile(scan, scan.block_k, prepare_warps=4)
    return DeltaTile(scan, fit_block(32, key_dim), prepare_warps=scan.chunk // 16)
