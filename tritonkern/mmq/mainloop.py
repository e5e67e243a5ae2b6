"""The GEMM's main loop: acc [BLOCK_N, BLOCK_M] += W [BLOCK_N, BLOCK_K] @ x.T [BLOCK_K, BLOCK_M], over steps of K.

W is the left operand, so it is dequantized in the matrix instruction's register layout and need not pass through LDS.
The compute dtype follows x: fp16 by default, int8 (integer.py), or float32. Except in float32, each row of W is
multiplied by a power of two that brings it into fp16's normal range, and acc is divided by it at the end.
"""

import triton
import triton.language as tl

from tritonkern.mmq.integer import int8_step, minimums_dot
from tritonkern.mmq.nvidia import guarded_wgmma, with_k_width_4
from tritonkern.mmq.sliced_k import sliced_operands, sum_slices
from tritonkern.quant.dequant import dequantize_f16, dequantize_f32
from tritonkern.quant.reading import row_factors
from tritonkern.runtime.lang.common import dot
from tritonkern.runtime.lang.nvidia import has_wgmma


@triton.jit
def _float_step(
    acc: tl.tensor,
    cursor: tl.tuple,
    k0: tl.tensor,
    row_factor: tl.tensor,
    x: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """acc + W[:, k0 : k0 + BLOCK_K] @ x, with W dequantized to the dtype of x [BLOCK_K, BLOCK_M]."""
    if x.dtype == tl.float32:
        acc = tl.dot(dequantize_f32(cursor, k0, LAYOUT, TILE.BLOCK_K, TILE.EVEN_K), x, acc, input_precision="ieee")
    else:
        w = dequantize_f16(cursor, k0, row_factor, LAYOUT, TILE.BLOCK_K, TILE.EVEN_K)
        if TILE.SLICED_K > 0:
            w, x = sliced_operands(w, x, TILE.SLICED_K, LAYOUT.codes.by_lane)
        if has_wgmma() and TILE.SLICED_K == 0:
            acc = guarded_wgmma(w, x, acc, TILE.ALONE_ON_CU)
        else:
            acc = dot(w, x, acc)
    return acc


@triton.jit
def mainloop(
    tile: tl.tuple,
    x: tl.tensor,
    x_blocks: tl.tuple,
    x_height: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A `TileView`'s float32 acc, over the steps in range(first_step, end_step, stride). x is [x_height, K].

    With SERIAL_SPLIT_K of 2 or 4, this program computes that many neighbouring split-K partial sums, one after the
    other. It adds them pairwise, as `sum_partials` would, so the bits are those of separate programs. Partial sum s
    then starts at step first_step * SERIAL_SPLIT_K + s, and strides SERIAL_SPLIT_K times as far.
    """
    BLOCK_M: tl.constexpr = TILE.BLOCK_M
    BLOCK_N: tl.constexpr = TILE.BLOCK_N
    BLOCK_K: tl.constexpr = TILE.BLOCK_K
    SLICED_K: tl.constexpr = TILE.SLICED_K
    SERIAL: tl.constexpr = TILE.SERIAL_SPLIT_K
    row_factor, K = row_factors(tile.weights), tile.weights.K
    offs_k = tl.arange(0, BLOCK_K)[:, None]
    zeros = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if SLICED_K > 0:  # an accumulator for each warp
        zeros = tl.zeros((SLICED_K, BLOCK_N, BLOCK_M), tl.float32)
        row_factor = with_k_width_4(row_factor)
    x_ptrs = x + tile.x_rows.to(tl.int64) * K + offs_k
    pair_sum, first_pair_sum = zeros, zeros
    for serial in tl.range(SERIAL, disable_licm=True):
        acc, first = zeros, first_step * SERIAL + serial
        if x_blocks is not None and LAYOUT.has_minimum:
            acc = minimums_dot(tile, row_factor, x_blocks, x_height, first, end_step, stride, LAYOUT, BLOCK_K)
        tl.assume(first < end_step)  # a path around the loop makes NVIDIA's assembler wait after every wgmma
        for step in tl.range(first, end_step, stride * SERIAL, num_stages=TILE.NUM_STAGES):
            k0 = tl.cast(step * BLOCK_K, tl.int32)
            if x_blocks is not None:
                acc = int8_step(acc, tile, k0, row_factor, x, x_blocks, x_height, LAYOUT, BLOCK_K, TILE.EVEN_K)
            else:
                x_tile = tl.load(
                    x_ptrs + k0, tile.load_mask if TILE.EVEN_K else tile.load_mask & (offs_k < K - k0), 0.0
                )
                acc = _float_step(acc, tile.weights, k0, row_factor, x_tile, LAYOUT, TILE)
        pair_sum = pair_sum + acc if SERIAL > 1 else acc
        if SERIAL == 4 and serial == 1:
            first_pair_sum, pair_sum = pair_sum, zeros
    acc = first_pair_sum + pair_sum if SERIAL == 4 else pair_sum
    if SLICED_K > 0:
        acc = sum_slices(acc.permute(1, 2, 0))
    if x.dtype.element_ty != tl.float32:
        acc *= (1 / row_factor)[:, None]
    return acc
