"""Sliced-K, for decoding: each warp multiplies its own slice of a step's K, into its own accumulator.

The dot is then a batched one, [slice, BLOCK_N, k] @ [slice, k, BLOCK_M], and Triton gives each warp one batch entry.
The accumulators are added once, after the main loop. A dot product does not depend on the order of K if both operands
share it, so K is permuted to suit the lanes of the matrix instruction.
"""

import triton
import triton.language as tl

from tritonkern.mmq.nvidia import mma_k_order, pair_registers
from tritonkern.runtime.lang.nvidia import has_ptx


@triton.jit
def _slice_k(values: tl.tensor, SLICED_K: tl.constexpr, BY_LANE: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK_K] -> [SLICED_K, rows, BLOCK_K / SLICED_K], with K permuted inside each slice."""
    ROWS: tl.constexpr = values.shape[0]
    BLOCK_K: tl.constexpr = values.shape[1]
    if has_ptx():
        values = mma_k_order(values, BY_LANE)
    else:
        # Four lanes hold a row's K, in alternating runs of 8 (kWidth=8). After this transpose each holds 32 adjacent
        # weights: a whole chunk, which it loads and scales by itself.
        values = values.reshape(ROWS, BLOCK_K // 128, 4, 4, 8).permute(0, 1, 3, 2, 4)
    return values.reshape(ROWS, SLICED_K, BLOCK_K // SLICED_K).permute(1, 0, 2)


@triton.jit
def sliced_operands(
    w: tl.tensor, x: tl.tensor, SLICED_K: tl.constexpr, BY_LANE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """w [BLOCK_N, BLOCK_K] and x [BLOCK_K, BLOCK_M] as the batched dot's operands. For BY_LANE, see `Plane`."""
    x = pair_registers(x, BY_LANE)
    return _slice_k(w, SLICED_K, BY_LANE), _slice_k(x.T, SLICED_K, BY_LANE).permute(0, 2, 1)


@triton.jit
def sum_slices(acc: tl.tensor) -> tl.tensor:
    """Sum the last axis pairwise, for batch invariance. `tl.sum`'s order would change with the tile's layout."""
    if acc.shape[2] == 1:
        result = acc.reshape(acc.shape[0], acc.shape[1])
    else:
        even, odd = tl.split(acc.reshape(acc.shape[0], acc.shape[1], acc.shape[2] // 2, 2))
        result = sum_slices(even + odd)
    return result
