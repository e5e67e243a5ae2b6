"""The integer path: activations in 8 bits, and the main loop's products with them.

An activation is step * level, and a weight is scale * code + offset. Levels and codes meet in the integer instruction,
a chunk of 32 columns at a time. Offsets meet the unrounded activations' means in a small fp16 product of their own.

`blocks` is (steps [chunk, row], means [column // SPAN, row, MEANS]), and the levels lie as [chunk, row, 32].
"""

import triton
import triton.language as tl

from tritonkern.quant.byte_codes import byte_codes, byte_unit, word_order
from tritonkern.quant.dequant import repeat, scales
from tritonkern.quant.reading import CHUNK
from tritonkern.runtime.lang.common import dot, fma
from tritonkern.runtime.lang.nvidia import has_ptx, has_wgmma, wgmma_wait

BIAS = tl.constexpr(1.5 * 2**23)
# A mean covers the smallest group, and one fp16 instruction takes MEANS of them.
GROUP, MEANS = tl.constexpr(16), tl.constexpr(16)
SPAN = tl.constexpr(GROUP.value * MEANS.value)


@triton.jit
def store_levels(
    levels: tl.tensor, blocks: tl.tuple, row: tl.tensor, rows: tl.tensor, width: int, start: int, x: tl.tensor
) -> None:
    """Quantize and write `x`, whole spans of one row from column `start`. It has zeros from `width` on."""
    chunk = start // CHUNK + tl.arange(0, x.shape[0] // CHUNK)
    group = start // GROUP + tl.arange(0, x.shape[0] // GROUP)
    means = tl.sum(x.reshape(x.shape[0] // GROUP, GROUP), 1) / GROUP
    x = x.reshape(x.shape[0] // CHUNK, CHUNK)
    step = tl.max(tl.abs(x), 1) / 127
    x = fma(x, (1 / tl.maximum(step, 1e-30))[:, None], BIAS).to(tl.int32, bitcast=True)  # the level is its low byte
    place, inside = chunk * rows + row, chunk * CHUNK < width
    tl.store(levels + place[:, None] * CHUNK + tl.arange(0, CHUNK), word_order(x.to(tl.int8)), inside[:, None])
    tl.store(blocks[0] + place, step, inside)
    span = group // MEANS
    tl.store(blocks[1] + (span * rows + row) * MEANS + group % MEANS, means, span * SPAN < width)


@triton.jit
def _cut(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """[rows, n] -> a tuple of [rows, WIDTH]."""
    if values.shape[1] == WIDTH:
        pieces = (values,)
    else:
        first, second = tl.split(values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1))
        pieces = _cut(first, WIDTH) + _cut(second, WIDTH)
    return pieces


@triton.jit
def _side_by_side(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.join(first, second).permute(0, 2, 1).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def _add_product(biased: tl.tensor, codes: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """Near BIAS, a float32's bits count in ones. So an integer sum that starts there needs no conversion."""
    return tl.dot(codes, levels, biased.to(tl.int32, bitcast=True), out_dtype=tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _scaled_product(codes: tl.tensor, scale: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """One chunk's (scale * codes) @ levels. `scale` has a column for each group."""
    bias = tl.full((codes.shape[0], levels.shape[1]), BIAS, tl.float32)
    if scale.shape[1] == 2:  # the instruction is 32 deep, so each group is multiplied with the other one zeroed
        low, high = _cut(codes, GROUP)
        of_low, of_high = _cut(scale, 1)
        first = _add_product(bias, _side_by_side(low, tl.zeros_like(low)), levels)
        result = fma(first, of_low - of_high, of_low * -BIAS)
        if has_wgmma():  # it sums in place, so it would need a copy of `first` if that line came later
            result = tl.inline_asm_elementwise("", "=r,0", (result,), tl.float32, False, 1)
        result = fma(_add_product(first, _side_by_side(tl.zeros_like(low), high), levels), of_high, result)
    elif has_wgmma():  # it sums in place, and to fill in the bias takes longer than to convert
        result = tl.dot(codes, levels, out_dtype=tl.int32).to(tl.float32) * scale
    else:
        result = fma(_add_product(bias, codes, levels), scale, scale * -BIAS)
    return result


@triton.jit
def _read_steps(
    steps: tl.tensor, first: tl.tensor, source: tl.tensor, filled: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """steps[first + source] as [1, tokens]."""
    # With pointers, AMD's compiler would add `first` to each token's offset and widen the sum, at every step.
    places = (steps.to(tl.int64) + 4 * first + (4 * source).to(tl.uint32)).to(steps.dtype)[None, :]
    TOKENS: tl.constexpr = source.shape[0]
    if has_ptx() and TOKENS < 128:  # with fewer values than threads, each thread would fetch all that it uses
        result = _cut(tl.load(places.broadcast_to(128 // TOKENS, TOKENS), filled & inside, 0.0).T, 1)[0].T
    else:
        result = tl.load(places, inside, 0.0)
    return result


@triton.jit
def add_codes(
    total: tl.tensor,
    at: tl.tuple,
    start: tl.tensor,
    factor: tl.tensor,
    levels: tl.tensor,
    blocks: tl.tuple,
    source: tl.tensor,
    filled: tl.tensor,
    sources: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tensor:
    """One step of the main loop, without the offsets."""
    source = source.to(tl.int64)
    codes = _cut(byte_codes(at, start, LAYOUT, DEPTH, TAIL), CHUNK)
    scale = _cut(scales(at, start, factor * byte_unit(LAYOUT), LAYOUT, DEPTH, TAIL)[0], CHUNK // LAYOUT.group)
    for i in tl.static_range(DEPTH // CHUNK):
        first = (start.to(tl.uint32) // CHUNK + i).to(tl.int64) * sources
        inside = start + i * CHUNK < at[4] if TAIL else True
        places = levels + first * CHUNK + (source * CHUNK + tl.arange(0, CHUNK)[:, None])
        part = _scaled_product(codes[i], scale[i], tl.load(places, filled & inside, 0))
        total = tl.fma(part, _read_steps(blocks[0], first, source, filled, inside), total)
    return total


@triton.jit
def offset_products(
    at: tl.tuple,
    factor: tl.tensor,
    blocks: tl.tuple,
    source: tl.tensor,
    filled: tl.tensor,
    sources: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """What `add_codes` leaves out. Programs that share a tile share its spans as they do its steps."""
    first = tl.where(stride > 1, first_step, tl.cdiv(first_step * DEPTH, SPAN))
    total = tl.zeros((factor.shape[0], source.shape[0]), tl.float32)
    for span in tl.range(first, tl.cdiv(end_step * DEPTH, SPAN), stride, num_stages=3 if has_ptx() else 1):
        scale, minimum = scales(at, tl.cast(span * SPAN, tl.int32), factor, LAYOUT, SPAN, True)
        offsets = repeat(tl.fma(scale, LAYOUT.centre, -minimum).to(tl.float16), MEANS)
        means = blocks[1] + (span * sources.to(tl.int64) + source) * MEANS + tl.arange(0, MEANS)[:, None]
        total = dot(offsets, tl.load(means, filled, 0.0), total)
        wgmma_wait()
    return total * GROUP
