"""Tiles for CDNA and RDNA. They come from the machine code, not from timings: the largest that spill no registers.

A GPU with no rules of its own, and Triton's interpreter, take CDNA's tiles up to BLOCK_M = 128.
"""

from typing import Any

import triton

from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles.common import (
    F32_TILE,
    SLICE_K,
    decode_block_m,
    decode_rows_per_cu,
    fitting_tile,
    is_plain,
    prefill_split,
    unsliced_decode,
)
from tritonkern.mmq.tiles.records import Gemm, Tile
from tritonkern.quant.layout import Layout
from tritonkern.runtime.device import DeviceProps

_CDNA_PREFILL = (
    Tile(32, 128, 64, num_warps=4, num_stages=2, occupancy=3, row_run=1),
    Tile(64, 128, 64, num_warps=4, num_stages=2, occupancy=2, row_run=1),
    Tile(128, 128, 64, num_warps=4, num_stages=2, occupancy=2, row_run=1),
    Tile(256, 128, 32, num_warps=8, num_stages=2, occupancy=1, row_run=1),
)
_RDNA_PREFILL = (
    Tile(32, 128, 32, num_warps=4, num_stages=2, occupancy=4, row_run=1),
    Tile(64, 128, 32, num_warps=4, num_stages=2, occupancy=4, row_run=1),
    Tile(128, 128, 32, num_warps=8, num_stages=2, occupancy=2, row_run=1),
)
_PREFILL = {"cdna": _CDNA_PREFILL, "rdna": _RDNA_PREFILL, "other": _CDNA_PREFILL[:-1]}
# In these releases RDNA's largest tile spills in its epilogue, unless 16 divides N.
_RAGGED_N_SPILLS = triton.__version__.startswith(("3.7.", "3.8."))
_BY_COMPUTE_DTYPE = {"f32": F32_TILE, "q8_1": Tile(32, 64, 32, num_warps=4, num_stages=2, occupancy=2)}


def decode_choice(props: DeviceProps, gemm: Gemm, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    """Sliced-K over four warps. Stream-K is not batch-invariant, so forcing it adds split-K of 2 instead."""
    if gemm.compute_dtype != "f16":
        return unsliced_decode(gemm, stream_k, _BY_COMPUTE_DTYPE[gemm.compute_dtype], max_block_m=16, split_k=8)
    if props.family == "rdna":  # it lacks the registers and the LDS for more
        block_m, block_n, num_stages = 16, 16, 1
    else:
        block_m, num_stages = decode_block_m(gemm, 16, 32), 2
        block_n = 32 if decode_rows_per_cu(props, gemm, block_m) >= 64 and is_plain(layout) else 16
    tile = Tile(block_m, block_n, 4 * SLICE_K, num_warps=4, num_stages=num_stages, occupancy=4, sliced_k=4)
    is_irregular = gemm.experts or gemm.k % tile.block_k
    if props.family == "rdna" and (layout.kind == "grid" or (layout.kind == "float" and is_irregular)):
        tile = Tile(block_m, 64, 128, num_warps=4, num_stages=1, occupancy=4, row_run=1)  # sliced-K would spill
    return tile, Split(split_k=2 if stream_k else 0)  # in decoding, the switch means split-K


def prefill_choice(props: DeviceProps, gemm: Gemm, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    tile = _BY_COMPUTE_DTYPE.get(gemm.compute_dtype) or fitting_tile(gemm, _PREFILL[props.family])
    would_spill = props.backend == "hip" and layout.kind == "float"
    if props.family == "rdna":
        stream_k = bool(stream_k)  # with so few CUs, little of the last wave is idle
        would_spill |= stream_k or layout.kind == "grid" or layout.codes.width < 4
        would_spill |= _RAGGED_N_SPILLS and tile.block_m == 128 and gemm.n % 16 != 0
        if layout.kind == "grid":
            # LLVM leaves out a wait for LDS at a pipelined loop's barrier if the loop follows a scalar load, here of
            # the grid's address. That is a race.
            tile = tile._replace(num_stages=1)
    if would_spill:
        tile = tile._replace(block_n=min(tile.block_n, 64))
    return tile, prefill_split(props, gemm, tile, stream_k)


def mfma_options(int8: bool) -> dict[str, Any]:
    """CDNA's launch options: the 16 x 16 MFMA for every tile. An int8 dot's K is too short to pack two loads."""
    return {"matrix_instr_nonkdim": 16, "kpack": 1 if int8 else 2}
