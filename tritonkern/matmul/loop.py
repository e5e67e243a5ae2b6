"""The main loop: one tile of weights times one tile of tokens, over a range of K.

Weights are the left operand, so they go from their packed words to the matrix instruction without leaving registers.
"""

import triton
import triton.language as tl

from tritonkern.matmul.slices import add_slices, pin_order, sliced_operands
from tritonkern.quant.decode import byte_codes, exact_weights, half_weights, scales
from tritonkern.quant.reading import counting, normalising_factors
from tritonkern.runtime.primitives import dot, fma, has_wgmma

BIAS = tl.constexpr(1.5 * 2**23)


@triton.jit
def _biased_product(values: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """BIAS + values @ inputs as float32. The integer sum starts from the bits of BIAS, so it needs no conversion."""
    bias = tl.full((values.shape[0], inputs.shape[1]), BIAS, tl.float32).to(tl.int32, bitcast=True)
    return tl.dot(values, inputs, bias, out_dtype=tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _integer_step(
    total: tl.tensor,
    at: tl.tuple,
    start: tl.tensor,
    factor: tl.tensor,
    inputs: tl.tensor,
    blocks: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """32 of K in int8: total += step * (scale * (codes . inputs) + offset * sum(inputs)) for each group."""
    step, total_inputs = tl.split(tl.load(blocks[:, None] + tl.arange(0, 2)[None, :]))
    values = byte_codes(at, start, LAYOUT)
    scale, minimum = scales(at, start, factor, LAYOUT, 32, False)
    offset = scale * LAYOUT.centre - minimum
    if LAYOUT.group == 32:
        part = fma(_biased_product(values, inputs), scale, scale * -BIAS)
    else:  # the instruction is 32 deep, so each group of 16 is multiplied with the other one zeroed
        first = (counting(at, 32) // 16 - 1).to(tl.int8)[None, :]
        low, high = tl.split(scale)
        part = fma(_biased_product(values & first, inputs), low[:, None], (low + high)[:, None] * -BIAS)
        part = fma(_biased_product(values & ~first, inputs), high[:, None], part)
        if LAYOUT.has_minimum:
            low, high = tl.split(offset)
            part += (low - high)[:, None] * tl.sum((inputs & first.T).to(tl.float32), 0)[None, :]
            offset = high[:, None]
    if LAYOUT.has_minimum:
        part = tl.fma(offset, total_inputs[None, :], part)
    return tl.fma(part, step[None, :], total)


@triton.jit
def _guarded_wgmma(weights: tl.tensor, inputs: tl.tensor, total: tl.tensor, ALONE: tl.constexpr) -> tl.tensor:
    """`dot`, without letting the next step overwrite weights that wgmma has yet to read, as Triton 3.6 does.

    See https://github.com/triton-lang/triton/issues/9433. A program can wait for its products while others keep the
    matrix units busy. One that is ALONE on its compute unit waits in the next step instead, and then copies its weights
    into place. The copy is a prmt because ptxas would remove a mov.
    """
    WAIT: tl.constexpr = "wgmma.wait_group.sync.aligned 0; "
    if ALONE:
        weights = tl.inline_asm_elementwise(
            WAIT + "prmt.b32 $0, $1, 0, 0x3210;", "=r,r", (weights,), tl.float16, True, 2
        )
    total = dot(weights, inputs, total)
    if not ALONE:
        tl.inline_asm_elementwise(WAIT + "mov.b32 $0, 0;", "=r", (), tl.int32, False, 1)
    return total


@triton.jit
def accumulate(
    at: tl.tuple,
    x: tl.tensor,
    blocks: tl.tensor,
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
) -> tl.tensor:
    """float32 [weight rows at `at`, rows `source` of x], over every `stride`-th step of DEPTH columns.

    x has `sources` rows.
    """
    factor, columns = normalising_factors(at), at[4]
    ROWS: tl.constexpr = factor.shape[0]
    column = tl.arange(0, DEPTH)[:, None]
    total = tl.zeros((ROWS, source.shape[0]), tl.float32)
    if SLICES > 0:
        total, factor = tl.zeros((SLICES, ROWS, source.shape[0]), tl.float32), pin_order(factor)
    rows = x + source.to(tl.int64) * columns + column
    tl.assume(first_step < end_step)  # a path around the loop makes ptxas wait after every wgmma
    for step in tl.range(first_step, end_step, stride, num_stages=STAGES):
        start = step * DEPTH
        inputs = tl.load(rows + start, filled & (column < columns - start) if TAIL else filled, other=0.0)
        if x.dtype.element_ty == tl.float32:
            weights = exact_weights(at, start, LAYOUT, DEPTH, TAIL)
            total = tl.dot(weights, inputs, total, input_precision="ieee")
        elif blocks is None:
            weights = half_weights(at, start, factor, LAYOUT, DEPTH, TAIL)
            if SLICES > 0:
                weights, inputs = sliced_operands(weights, inputs, SLICES, LAYOUT.codes.by_lane)
            if has_wgmma() and SLICES == 0:
                total = _guarded_wgmma(weights, inputs, total, ALONE)
            else:
                total = dot(weights, inputs, total)
        else:
            block = blocks + 2 * (step * sources.to(tl.int64) + source)
            total = _integer_step(total, at, start, factor, inputs, block, LAYOUT)
    if SLICES > 0:
        total = add_slices(total.permute(1, 2, 0))
    if x.dtype.element_ty != tl.float32:
        total *= (1 / factor)[:, None]
    return total
