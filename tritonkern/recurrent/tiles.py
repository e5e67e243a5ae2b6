"""The tile rules that both scans and both steps share, for AMD and the interpreter. nvidia.py has NVIDIA's."""

from typing import NamedTuple

import triton

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_pow2

# One program holds all the keys (SSD's state_dim) of its rows of the state.
MAX_KEY_DIM = 512
# Triton 3.8's LLVM leaves out a wait for LDS before a pipelined loop's barrier (llvm-project #220356), which is a race.
CDNA_STAGES = 1 if triton.__version__.startswith("3.8.") else 2
# Above 128 keys, the fewest waves that leave each room for its part of a chunk's keys beside the state.
RDNA_WIDE_WARPS = 16 if triton.__version__.startswith("3.8.") else 8


class ChunkTile(NamedTuple):
    """The tile of an inter-chunk scan, whose programs each carry `block_v` rows of one head's state."""

    chunk: int  # tokens in one iteration
    block_v: int
    block_k: int  # keys in one slice of the state
    warps: int
    stages: int  # chunks in flight
    use_tma: bool = False


def chunk_tile(props: DeviceProps, is_bf16: bool, keys: int, values: int) -> ChunkTile:
    """The largest tile that does not spill. A wave owns 16 values. Inputs other than bf16 make two operands each."""
    if props.backend == "cpu":
        tile = ChunkTile(chunk=64, block_v=64, block_k=128, warps=4, stages=1)
    elif keys > 128 and props.family == "rdna":
        return fit_tile(wide_state_tile(keys), keys, values)._replace(warps=RDNA_WIDE_WARPS)
    elif keys > 128:
        tile = wide_state_tile(keys)
    elif props.family == "rdna":
        tile = ChunkTile(chunk=16, block_v=64, block_k=64 if is_bf16 else 16, warps=4, stages=1)
    elif is_bf16:
        tile = ChunkTile(chunk=32, block_v=64, block_k=128, warps=4, stages=CDNA_STAGES)
    else:
        tile = ChunkTile(chunk=16, block_v=64, block_k=64, warps=4, stages=1)
    return fit_tile(tile, keys, values)


def wide_state_tile(keys: int) -> ChunkTile:
    """For a state that takes most of the registers."""
    return ChunkTile(chunk=16, block_v=64, block_k=ceil_pow2(keys) // 8, warps=4, stages=1)


def fit_tile(tile: ChunkTile, keys: int, values: int) -> ChunkTile:
    """`tile`, made no larger than the state."""
    block_v = fit_block(tile.block_v, values)
    warps = max(tile.warps * block_v // tile.block_v, tile.chunk // 16)
    return tile._replace(block_v=block_v, block_k=fit_block(tile.block_k, keys), warps=warps)


def fit_block(block: int, size: int) -> int:
    return min(block, max(ceil_pow2(size), 16))


def mfma_options(props: DeviceProps) -> dict[str, int]:
    """On CDNA, the 16 x 16 MFMA lets a wave own whole rows of the state, which then never passes through LDS."""
    return {"matrix_instr_nonkdim": 16} if props.family == "cdna" else {}


def step_warps(props: DeviceProps, keys: int) -> int:
    """A thread holds 32 values of the state. The warps fix the order of each sum, so they ignore the batch size."""
    return max(ceil_pow2(keys) // props.warp_size, 1)


def rescan_warps(props: DeviceProps, keys: int) -> int:
    """Half as many as a step has. A rescan rarely finds work, and small programs start and end sooner."""
    return max(step_warps(props, keys) // 2, 1)
