"""NVIDIA only: the tile rule that both scans share, and a causal mask for wgmma's register layout."""

import triton
import triton.language as tl

from tritonkern.recurrent.tiles import ChunkTile, fit_tile, wide_state_tile
from tritonkern.runtime.device import DeviceProps


def chunk_tile(props: DeviceProps, is_bf16: bool, keys: int, values: int) -> ChunkTile:
    """For what Hopper's own tiles, in ssd/nvidia.py and delta/nvidia.py, do not cover."""
    if keys > (256 if props.family == "hopper" and is_bf16 else 128):
        tile = wide_state_tile(keys)
    else:
        tile = ChunkTile(chunk=32, block_v=64, block_k=128 if is_bf16 else 64, warps=4, stages=2 if is_bf16 else 1)
    return fit_tile(tile, keys, values)


@triton.jit
def wgmma_causal_mask(j: tl.tensor, i: tl.tensor) -> tl.tensor:
    """j <= i. In wgmma's accumulator layout the left side is one register for each thread, and the right constants."""
    return (i & 6) - (j & ~8) >= (j & 8) - (i & ~6)
