"""The main loop: one tile of weights times one tile of tokens, over a range of K.

Weights are the left operand, so they go from their packed words to the matrix instruction without leaving registers.
"""

import triton
import triton.language as tl

from tritonkern.mmq.integer import add_codes, offset_products
from tritonkern.mmq.slices import add_slices, pin_order, sliced_operands
from tritonkern.quant.dequant import exact_weights, half_weights
from tritonkern.quant.reading import normalising_factors
from tritonkern.runtime.lang.common import dot
from tritonkern.runtime.lang.nvidia import has_wgmma, wgmma_wait


@triton.jit
def _guarded_wgmma(weights: tl.tensor, inputs: tl.tensor, total: tl.tensor, ALONE: tl.constexpr) -> tl.tensor:
    """`dot` and `wgmma_wait`.

    A program can wait for its products while others keep the matrix units busy. One that is ALONE on its compute unit
    waits in the next step instead, and then copies its weights into place. The copy is a prmt because ptxas would
    remove a mov.
    """
    if ALONE:
        WAIT_AND_COPY: tl.constexpr = "wgmma.wait_group.sync.aligned 0; prmt.b32 $0, $1, 0, 0x3210;"
        weights = tl.inline_asm_elementwise(WAIT_AND_COPY, "=r,r", (weights,), tl.float16, True, 2)
    total = dot(weights, inputs, total)
    if not ALONE:
        wgmma_wait()
    return total


@triton.jit
def _add_weights(
    total: tl.tensor,
    at: tl.tuple,
    start: tl.tensor,
    factor: tl.tensor,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    TAIL: tl.constexpr,
    SLICES: tl.constexpr,
    ALONE: tl.constexpr,
) -> tl.tensor:
    """One step with weights in the type of `inputs` [depth, tokens]."""
    DEPTH: tl.constexpr = inputs.shape[0]
    if inputs.dtype == tl.float32:
        total = tl.dot(exact_weights(at, start, LAYOUT, DEPTH, TAIL), inputs, total, input_precision="ieee")
    else:
        weights = half_weights(at, start, factor, LAYOUT, DEPTH, TAIL)
        if SLICES > 0:
            weights, inputs = sliced_operands(weights, inputs, SLICES, LAYOUT.codes.by_lane)
        if has_wgmma() and SLICES == 0:
            total = _guarded_wgmma(weights, inputs, total, ALONE)
        else:
            total = dot(weights, inputs, total)
    return total


@triton.jit
def accumulate(
    at: tl.tuple,
    x: tl.tensor,
    blocks: tl.tuple,
    source: tl.tensor,
    filled: tl.tensor,
    sources: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    TAIL: tl.constexpr,
    STAGES: tl.constexpr,
    SLICES: tl.constexpr,
    ALONE: tl.constexpr,
    STRANDS: tl.constexpr,
) -> tl.tensor:
    """float32 [weight rows at `at`, rows `source` of x], over every `stride`-th step of DEPTH columns.

    x has `sources` rows. With 2 or 4 STRANDS, this does the work of so many neighbouring parts in turn, and adds their
    sums pairwise, as `sum_partials` would.
    """
    factor, columns = normalising_factors(at), at[4]
    ROWS: tl.constexpr = factor.shape[0]
    column = tl.arange(0, DEPTH)[:, None]
    zeros = tl.zeros((ROWS, source.shape[0]), tl.float32)
    if SLICES > 0:
        zeros, factor = tl.zeros((SLICES, ROWS, source.shape[0]), tl.float32), pin_order(factor)
    rows = x + source.to(tl.int64) * columns + column
    pair, first_pair = zeros, zeros
    for strand in tl.range(STRANDS, disable_licm=True):
        total, first = zeros, first_step * STRANDS + strand
        if blocks is not None and LAYOUT.has_minimum:
            total = offset_products(at, factor, blocks, source, filled, sources, first, end_step, stride, LAYOUT, DEPTH)
        tl.assume(first < end_step)  # a path around the loop makes ptxas wait after every wgmma
        for step in tl.range(first, end_step, stride * STRANDS, num_stages=STAGES):
            start = tl.cast(step * DEPTH, tl.int32)
            if blocks is not None:
                total = add_codes(total, at, start, factor, x, blocks, source, filled, sources, LAYOUT, DEPTH, TAIL)
            else:
                inputs = tl.load(rows + start, filled & (column < columns - start) if TAIL else filled, other=0.0)
                total = _add_weights(total, at, start, factor, inputs, LAYOUT, TAIL, SLICES, ALONE)
        pair = pair + total if STRANDS > 1 else total
        if STRANDS == 4 and strand == 1:
            first_pair, pair = pair, zeros
    total = first_pair + pair if STRANDS == 4 else pair
    if SLICES > 0:
        total = add_slices(total.permute(1, 2, 0))
    if x.dtype.element_ty != tl.float32:
        total *= (1 / factor)[:, None]
    return total
