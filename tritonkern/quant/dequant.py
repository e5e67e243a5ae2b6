"""Dequantize a tile of weights [BLOCK_N, BLOCK_K] inside a kernel: weight = scale * value(code) - minimum.

`dequantize_f16` feeds the matrix instruction, and `dequantize_f32` is exact. A group of 16 or 32 weights shares a scale
and a minimum. Codes become fp16 by the magic-number trick of fp16_pairs.py.

Weight 8j + 2t + h of a chunk of 32 lies in word t, half h, nibble j (layout.py). reading.py explains `cursor`, k0 and
EVEN_K, and why no `arange` may enter the arithmetic.
"""

import triton
import triton.language as tl

from tritonkern.quant import layout
from tritonkern.quant.fp16_pairs import (
    BOTH_HALVES,
    FP16_1024,
    LOW_BYTES,
    and_or,
    fma_pairs,
    halves,
    halves_minus,
    interleave,
    low_half,
    magic_pairs,
)
from tritonkern.quant.nvidia import gather_table, iq4_fp16, lanes_own_chunks, shift_signs
from tritonkern.quant.reading import CHUNK, loaded_arange, read_field, read_words
from tritonkern.runtime.lang.common import fma
from tritonkern.runtime.lang.nvidia import has_ptx

COUNTING = tl.constexpr(layout.COUNTING)


@triton.jit
def nibbles(
    cursor: tl.tuple, k0: tl.tensor, PLANE: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """[rows, chunk, t]: words that have a plane's bits at the bottom of each nibble."""
    words = read_words(cursor, k0, PLANE, BLOCK_K, EVEN_K)
    if PLANE.width < 4:
        words = words[:, :, None] >> (loaded_arange(cursor, 4 // PLANE.width) * PLANE.width)[None, None, :]
    return words.reshape(words.shape[0], BLOCK_K // CHUNK, 4)


@triton.jit
def _code_pairs(
    cursor: tl.tuple, k0: tl.tensor, PLANE: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr, BIT: tl.constexpr
) -> tl.tuple:
    """Codes for even and for odd j, each [rows, chunk, j // 2, t], as fp16 pairs 1024 + code and 64 + code."""
    words = nibbles(cursor, k0, PLANE, BLOCK_K, EVEN_K)
    BITS: tl.constexpr = PLANE.width
    words = tl.join(words << BIT, words >> (8 - BIT)).permute(0, 1, 3, 2)
    MASK: tl.constexpr = ((1 << BITS) - 1 << BIT) * BOTH_HALVES
    if PLANE.higher is None:
        even, odd = magic_pairs(words, 0), magic_pairs(words, 4)
    else:
        HIGHER: tl.constexpr = PLANE.higher
        even, odd = _code_pairs(cursor, k0, HIGHER, BLOCK_K, EVEN_K, BIT + BITS)
    return and_or(words, MASK, even), and_or(words, MASK << 4, odd)


@triton.jit
def _integers(
    cursor: tl.tuple,
    k0: tl.tensor,
    PLANE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    ZERO: tl.constexpr,
) -> tl.tensor:
    """Codes minus ZERO."""
    if PLANE.width == 8:
        words = read_words(cursor, k0, PLANE, BLOCK_K, EVEN_K)
        words = words.reshape(words.shape[0], BLOCK_K // CHUNK, 2, 4)
        even, odd = (
            and_or(words, LOW_BYTES, magic_pairs(words, 0)),
            and_or(words >> 8, LOW_BYTES, magic_pairs(words, 0)),
        )
    else:
        even, odd = _code_pairs(cursor, k0, PLANE, BLOCK_K, EVEN_K, 0)
    return interleave(halves_minus(even, 1024 + ZERO), halves_minus(odd, (1024 if PLANE.width == 8 else 64) + ZERO))


@triton.jit
def _iq4_values(u: tl.tensor) -> tl.tensor:
    """IQ4's table from code - 6. This quartic, in fp16 and rounded to an integer, gives all 16 entries."""
    value = tl.full(u.shape, 0.001392364501953125, tl.float16)
    value = fma(value, u, tl.full(u.shape, 0.0714111328125, tl.float16))
    value = fma(value, u, tl.full(u.shape, -0.4677734375, tl.float16))
    value = fma(value, u, tl.full(u.shape, 12.359375, tl.float16))
    return fma(value, u, tl.full(u.shape, 1536 - 22, tl.float16)) - tl.full(u.shape, 1536, tl.float16)


@triton.jit
def _e2m1_values(pairs: tl.tensor) -> tl.tensor:
    """Twice the 4-bit floats at bit 9, as gguf's table has them. Moved into an fp16, they are that over 2^15."""
    values = halves(pairs & (0x0E00 * BOTH_HALVES) | (pairs & (0x1000 * BOTH_HALVES)) << 3)
    return values * tl.full(values.shape, 32768, tl.float16)


@triton.jit
def _look_up(cursor: tl.tuple, index: tl.tensor, SIZE: tl.constexpr, BY_LANE: tl.constexpr) -> tl.tensor:
    """Entries of SIZE bytes from a grid format's table."""
    table = cursor.constants + COUNTING
    if BY_LANE:
        entries = gather_table(table, index, SIZE)
    else:
        entries = tl.load((table + 4).to(tl.pointer_type(tl.int64) if SIZE == 8 else table.dtype) + index)
    return entries


@triton.jit
def _grid_values(
    cursor: tl.tuple, k0: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """A grid format's values, [rows, 8 weights, pair, half]: each code indexes a table of 4 or 8 magnitudes.

    Signs go into the magic number, so subtracting it gives the signed value. IQ1 has no signs, but a small delta.
    """
    CODES: tl.constexpr = LAYOUT.codes
    SIGNS: tl.constexpr = LAYOUT.signs
    NUDGE: tl.constexpr = LAYOUT.nudge
    BY_LANE: tl.constexpr = lanes_own_chunks(CODES, BLOCK_K)
    index = read_field(cursor, k0, CODES, BLOCK_K, EVEN_K)
    BLOCK_N: tl.constexpr = index.shape[0]
    # A flat list of indices gives each thread eight adjacent weights, which it then writes with one store.
    if CODES.span == 8:
        both = _look_up(cursor, index.reshape(BLOCK_N * BLOCK_K // 8), 8, BY_LANE)
        words = tl.join(both.to(tl.int32), (both >> 32).to(tl.int32))
    else:
        first, second = tl.split(index.reshape(BLOCK_N * BLOCK_K // 8, 2))
        words = tl.join(_look_up(cursor, first, 4, BY_LANE), _look_up(cursor, second, 4, BY_LANE))
    pairs = tl.join(words, words >> 8).reshape(BLOCK_N, BLOCK_K // 8, 4)
    if LAYOUT.signs is not None:
        signs = read_field(cursor, k0, SIGNS, BLOCK_K, EVEN_K)
        if LAYOUT.sign_bits == 7:
            signs |= (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7  # a table of the parities of 0 to 15
        spread = signs | signs << 15
        spread = shift_signs(spread) if has_ptx() else spread[:, :, None] << (15 - 2 * tl.arange(0, 4))
        magic = and_or(spread, 0x8000 * BOTH_HALVES - (1 << 32), magic_pairs(spread, 0))
        values = halves(and_or(pairs, LOW_BYTES, magic)) - halves(magic)
    else:
        nudge = read_field(cursor, k0, NUDGE, BLOCK_K, EVEN_K)
        SPAN: tl.constexpr = NUDGE.span
        biased = halves(and_or(pairs, LOW_BYTES, magic_pairs(pairs, 0))).reshape(BLOCK_N, BLOCK_K // SPAN, SPAN)
        values = biased - low_half(2 * nudge + 7 + FP16_1024)[:, :, None]
    return values


@triton.jit
def code_values(
    cursor: tl.tuple, k0: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """value(code) - LAYOUT.centre: integers that fit int8, as fp16 [rows, groups, group]."""
    PLANE: tl.constexpr = LAYOUT.codes
    if LAYOUT.kind == "grid":
        values = _grid_values(cursor, k0, LAYOUT, BLOCK_K, EVEN_K)
    elif LAYOUT.kind == "e2m1":
        even, odd = _code_pairs(cursor, k0, PLANE, BLOCK_K, EVEN_K, 0)
        values = interleave(_e2m1_values((even & 0xF000F) << 9), _e2m1_values((odd & 0xF000F0) << 5))
    elif LAYOUT.kind == "table" and has_ptx():
        values = iq4_fp16(nibbles(cursor, k0, PLANE, BLOCK_K, EVEN_K), loaded_arange(cursor, 1))
    elif LAYOUT.kind == "table":
        values = _iq4_values(_integers(cursor, k0, PLANE, BLOCK_K, EVEN_K, 6))
    else:
        values = _integers(cursor, k0, PLANE, BLOCK_K, EVEN_K, LAYOUT.centre)
    GROUP: tl.constexpr = LAYOUT.group
    return values.reshape(values.shape[0], BLOCK_K // GROUP, GROUP)


@triton.jit
def repeat(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[rows, n] -> [rows, COUNT], each value COUNT / n times."""
    BLOCK_N: tl.constexpr = values.shape[0]
    return values[:, :, None].broadcast_to(BLOCK_N, values.shape[1], COUNT // values.shape[1]).reshape(BLOCK_N, COUNT)


@triton.jit
def group_scales(
    cursor: tl.tuple,
    k0: tl.tensor,
    row_factor: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's scale and minimum times its row's `row_factor`, as float32 [rows, groups]."""
    SCALE: tl.constexpr = LAYOUT.scale
    SUBSCALE: tl.constexpr = LAYOUT.subscale
    bits = read_field(cursor, k0, SCALE, BLOCK_K, EVEN_K)
    if SCALE.width == 8:  # MXFP4: half of a power of two (E8M0)
        scale = tl.where(bits < 2, 0x200000 << (bits & 1), (bits - 1) << 23).to(tl.float32, bitcast=True)
    else:
        scale = low_half(bits).to(tl.float32)
    minimum, row_factor = low_half(bits >> 16).to(tl.float32), row_factor[:, None]
    if SUBSCALE is None:
        scale, minimum = scale * row_factor, minimum * row_factor
    else:
        bits = read_field(cursor, k0, SUBSCALE, BLOCK_K, EVEN_K)
        GROUPS: tl.constexpr = bits.shape[1]
        if LAYOUT.has_minimum:
            HALF: tl.constexpr = SUBSCALE.width // 2
            subscale, subminimum = (bits & ((1 << HALF) - 1)).to(tl.float32), (bits >> HALF).to(tl.float32)
            if BLOCK_K >= 256:  # fewer multiplies; in a narrower tile, Triton would pass them through LDS
                scale, minimum = scale * row_factor, minimum * row_factor
            else:
                subscale, subminimum = subscale * row_factor, subminimum * row_factor
            minimum = repeat(minimum, GROUPS) * subminimum
        else:
            row_factor *= LAYOUT.unit
            subscale = tl.fma(bits.to(tl.float32), row_factor, row_factor * -LAYOUT.subscale_zero)
        scale = repeat(scale, GROUPS) * subscale
    return scale, minimum


@triton.jit
def _floats(
    cursor: tl.tuple, k0: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    PLANE: tl.constexpr = LAYOUT.codes
    words = read_words(cursor, k0, PLANE, BLOCK_K, EVEN_K)
    if LAYOUT.name == "F32":
        values = words.to(tl.float32, bitcast=True)
    elif LAYOUT.name == "F16":
        values = halves(words).to(tl.float32)
    else:
        values = tl.join(words << 16, words & -0x10000).to(tl.float32, bitcast=True)
    return values.reshape(words.shape[0], BLOCK_K)


@triton.jit
def dequantize_f32(
    cursor: tl.tuple, k0: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """float32 [BLOCK_N, BLOCK_K], equal to gguf's: every product here is exact."""
    if LAYOUT.kind == "float":
        weights = _floats(cursor, k0, LAYOUT, BLOCK_K, EVEN_K)
    else:
        values = code_values(cursor, k0, LAYOUT, BLOCK_K, EVEN_K).to(tl.float32)
        scale, minimum = group_scales(cursor, k0, tl.full((values.shape[0],), 1, tl.float32), LAYOUT, BLOCK_K, EVEN_K)
        if LAYOUT.has_minimum:
            weights = (values + LAYOUT.centre) * scale[:, :, None] - minimum[:, :, None]
        else:
            weights = values * scale[:, :, None]
    return weights.reshape(weights.shape[0], BLOCK_K)


@triton.jit
def dequantize_f16(
    cursor: tl.tuple,
    k0: tl.tensor,
    row_factor: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """fp16 [BLOCK_N, BLOCK_K], times each row's `row_factor`."""
    if LAYOUT.kind == "float":
        weights = (_floats(cursor, k0, LAYOUT, BLOCK_K, EVEN_K) * row_factor[:, None]).to(tl.float16)
    else:
        values = code_values(cursor, k0, LAYOUT, BLOCK_K, EVEN_K)
        scale, minimum = group_scales(cursor, k0, row_factor, LAYOUT, BLOCK_K, EVEN_K)
        if LAYOUT.has_minimum:
            offset = tl.fma(scale, LAYOUT.centre, -minimum).to(tl.float16)
            weights = fma_pairs(values, scale.to(tl.float16)[:, :, None], offset[:, :, None])
        else:
            weights = values * scale.to(tl.float16)[:, :, None]
    return weights.reshape(weights.shape[0], BLOCK_K)
