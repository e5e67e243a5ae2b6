"""The main loop: one tile of weights times one tile of tokens, over a range of K.

Weights are the left operand, so they go from their packed words to the matrix instruction without leaving registers.
"""

import triton
import triton.language as tl

from tritonkern.matmul.rows import lane_order
from tritonkern.quant.decode import codes, half_weights, normalising_factors, scales
from tritonkern.runtime.primitives import dot


@triton.jit
def _integer_step(
    total: tl.tensor,
    at: tl.tuple,
    start: tl.tensor,
    factor: tl.tensor,
    inputs: tl.tensor,
    blocks: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """32 of K in int8: total += step * (scale * (codes . inputs) + offset * sum(inputs)) for each group."""
    ROWS: tl.constexpr = total.shape[0]
    values = codes(at, start, LAYOUT, 32, False).reshape(ROWS, 32)
    # Adding 1536 leaves the integer's two's complement in the low byte.
    values = lane_order((values + tl.full(values.shape, 1536, tl.float16)).to(tl.int16, bitcast=True).to(tl.int8))
    scale, minimum = scales(at, start, factor, LAYOUT, 32, False)
    offset = scale * LAYOUT.centre - minimum
    if LAYOUT.group == 32:
        part = tl.dot(values, inputs).to(tl.float32) * scale
        if LAYOUT.has_minimum:
            part = tl.fma(offset, tl.load(blocks + stride)[None, :], part)
    else:  # the instruction is 32 deep, so each group of 16 is multiplied with the other one zeroed
        first = (tl.arange(0, 32) < 16)[None, :]
        low, high = tl.split(scale)
        part = tl.dot(tl.where(first, values, 0), inputs).to(tl.float32) * low[:, None]
        part = tl.fma(tl.dot(tl.where(first, 0, values), inputs).to(tl.float32), high[:, None], part)
        if LAYOUT.has_minimum:
            low, high = tl.split(offset)
            leading = tl.sum(tl.where(first.T, inputs.to(tl.float32), 0.0), 0)[None, :]
            part += (low - high)[:, None] * leading + high[:, None] * tl.load(blocks + stride)[None, :]
    return tl.fma(part, tl.load(blocks)[None, :], total)


@triton.jit
def accumulate(
    at: tl.tuple,
    x: tl.tensor,
    blocks: tl.tensor,
    source: tl.tensor,
    filled: tl.tensor,
    sources: tl.tensor,
    columns: int,
    first_step: tl.tensor,
    end_step: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    TAIL: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """float32 [weight rows at `at`, rows `source` of x], summed over steps of DEPTH columns. x has `sources` rows."""
    factor = normalising_factors(at)
    column = tl.arange(0, DEPTH)
    rows = (x + source.to(tl.int64) * columns)[None, :] + column[:, None]
    total = tl.zeros((factor.shape[0], source.shape[0]), tl.float32)
    tl.assume(first_step < end_step)  # a path around the loop makes ptxas wait after every wgmma
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        start = step * DEPTH
        mask = filled[None, :]
        if TAIL:
            mask &= (column < columns - start)[:, None]
        inputs = tl.load(rows + start, mask, other=0.0)
        if blocks is None:
            total = dot(half_weights(at, start, factor, LAYOUT, DEPTH, TAIL), inputs, total)
        else:
            block = blocks + 2 * step * sources.to(tl.int64) + source
            total = _integer_step(total, at, start, factor, inputs, block, sources, LAYOUT)
    return total * (1 / factor)[:, None]
