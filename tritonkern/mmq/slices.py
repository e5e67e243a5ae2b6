"""How the warps of a decode tile divide a step: each takes one slice of its columns.

The matrix product is then a batched one, with a warp for each slice. Both operands may take a slice's columns in any
common order, so each card has the order that suits its lanes.
"""

import triton
import triton.language as tl

from tritonkern.runtime.lang.nvidia import has_ptx


@triton.jit
def pin_order(factor: tl.tensor) -> tl.tensor:
    """The same positive factors. Weights that are scaled by them fix the order in which mma takes the columns.

    Triton gives a lane turns of four columns if it finds such a join behind an operand, and else of two.
    """
    if has_ptx():
        factor, _ = tl.split(tl.abs(tl.join(factor, factor)))
    return factor


@triton.jit
def _in_lane_order(values: tl.tensor, SLICES: tl.constexpr, BY_LANE: tl.constexpr) -> tl.tensor:
    """[n, depth] -> [slice, n, place]."""
    COUNT: tl.constexpr = values.shape[0]
    DEPTH: tl.constexpr = values.shape[1]
    if not has_ptx():  # four lanes take turns of eight: give each a whole chunk, to read and scale by itself
        values = values.reshape(COUNT, DEPTH // 128, 4, 4, 8).permute(0, 1, 3, 2, 4)
    elif BY_LANE:  # the same, for turns of four
        values = values.reshape(COUNT, DEPTH // 128, 4, 4, 2, 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
    else:  # undo Triton's own reordering: ldmatrix then reads both operands as they lie, and mma sums as wgmma does
        values = values.reshape(COUNT, DEPTH // 32, 2, 8, 2).permute(0, 1, 3, 2, 4)
    return values.reshape(COUNT, SLICES, DEPTH // SLICES).permute(1, 0, 2)


@triton.jit
def sliced_operands(
    weights: tl.tensor, inputs: tl.tensor, SLICES: tl.constexpr, BY_LANE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """weights [rows, depth] and inputs [depth, tokens], as the operands of the batched product."""
    if has_ptx() and inputs.shape[1] == 1 and not BY_LANE:
        # The same values, in the adjacent registers that mma needs. More tokens would lose their swizzle by this.
        first, second = tl.split(inputs.reshape(inputs.shape[0] // 16, 2, 8).permute(0, 2, 1))
        inputs = tl.join(first, second).permute(0, 2, 1).reshape(inputs.shape)
    return _in_lane_order(weights, SLICES, BY_LANE), _in_lane_order(inputs.T, SLICES, BY_LANE).permute(0, 2, 1)


@triton.jit
def add_slices(total: tl.tensor) -> tl.tensor:
    """Sum the last axis pairwise. `tl.sum` would leave the order to the layout, and so to the tile."""
    if total.shape[2] == 1:
        result = total.reshape(total.shape[0], total.shape[1])
    else:
        even, odd = tl.split(total.reshape(total.shape[0], total.shape[1], total.shape[2] // 2, 2))
        result = add_slices(even + odd)
    return result
