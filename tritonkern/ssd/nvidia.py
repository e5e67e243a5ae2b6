"""NVIDIA only: the SSD scan's tile rule, and Hopper's early state update.

wgmma is asynchronous. With EARLY_UPDATE the scan issues a chunk's state update before its last dot for the outputs,
and applies the decays to the scores while the tensor cores work. That takes more registers and less shared memory.
"""

import triton
import triton.language as tl

from tritonkern.recurrent.blocks import load_scratch
from tritonkern.recurrent.chunks import decay_matrix
from tritonkern.recurrent.nvidia import chunk_tile
from tritonkern.recurrent.state import advance_state
from tritonkern.recurrent.tiles import ChunkTile, fit_tile
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.lang.nvidia import drop_pipeline_buffer
from tritonkern.ssd.gates import RESIDUE
from tritonkern.ssd.tiles import SsdTile

# The early update is for bf16, which has no residue. That row of `gates` holds 2^L, the decay itself.
EARLY_DECAY = RESIDUE


def scan_tile(
    props: DeviceProps, is_bf16: bool, heads: int, head_dim: int, state_dim: int, varlen_sequences: int
) -> SsdTile:
    """A varlen batch of one padded sequence gets a plain batch's tile, so that a model needs no second variant."""
    if props.family != "hopper" or not is_bf16 or state_dim > 128:
        scan = chunk_tile(props, is_bf16, state_dim, head_dim)
        return SsdTile(scan, share_scores=True, occupancy=2, sum_stages=scan.stages)
    # Under PDL, programs start wherever they fit beside the previous kernel, so two may share an SM while others idle.
    # So either four stages leave no shared memory for a second program, or there are segments enough for two on each.
    scan = fit_tile(ChunkTile(chunk=64, block_v=64, block_k=128, warps=4, stages=4, use_tma=True), state_dim, head_dim)
    if heads > 96 and varlen_sequences < 2:
        return SsdTile(scan, share_scores=False, occupancy=1, sum_stages=4)
    scan = scan._replace(stages=3)
    return SsdTile(scan, share_scores=False, occupancy=2, sum_stages=4, early_update=True, min_segment=128)


@triton.jit
def load_early_gates(
    last_gates: tl.tensor, gate_blocks: tl.tensor, chunk_head: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The whole chunk's decay, and the rows WEIGHT and EARLY_DECAY. There are registers for only two rows at a time."""
    chunk_decay = tl.load(last_gates + EARLY_DECAY * CHUNK)
    weight, decay = tl.split(load_scratch(gate_blocks, 2 * chunk_head + 1, 2, CHUNK).T)
    return chunk_decay, weight, decay


@triton.jit
def update_state_early(
    state: tl.tuple, chunk_decay: tl.tensor, weighted: tl.tensor, keys: tl.tuple, queries: tl.tuple, mix: tl.tensor,
    gate_blocks: tl.tensor, chunk_head: tl.tensor, CHUNK: tl.constexpr, DOT_DTYPE: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:  # fmt: skip
    """The new state, and the scores `mix` times their decays and dt. The update ends before the scan's next dot."""
    state = advance_state(state, chunk_decay, weighted, keys, DOT_DTYPE)
    log2_decay, step = tl.split(load_scratch(gate_blocks, 2 * chunk_head, 2, CHUNK).T)
    mix *= decay_matrix(log2_decay, None, WGMMA_MASK=True) * step[:, None]
    drop_pipeline_buffer(keys + queries)
    return state, mix
