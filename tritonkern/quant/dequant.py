"""Triton functions that turn the words of a tile into codes, scales and weights.

reading.py explains `at`, `start`, WIDTH and TAIL, and a rule that this file follows too.

Small integers become fp16 without a conversion: OR them into the mantissa of a power of two, and subtract that
power. Both steps work on two weights in one 32-bit register.
"""

import struct

import triton
import triton.language as tl
from gguf.quants import IQ4_NL

from tritonkern.quant import layout
from tritonkern.quant.pairs import and_or, fma_pairs, halves, low_half, pick_bytes, read_constant
from tritonkern.quant.reading import CHUNK, SLICED, counting, read_field, read_words
from tritonkern.runtime.lang.common import fma
from tritonkern.runtime.lang.nvidia import has_ptx

BOTH_HALVES = tl.constexpr(0x10001)
LOW_BYTES = tl.constexpr(0xFF00FF)
COUNTING = tl.constexpr(layout.COUNTING)
FP16_1024 = tl.constexpr(0x6400)
# The magnitudes in IQ4's table, four to a word. Its first eight entries are negative, and the others positive.
IQ4_0, IQ4_1, IQ4_2, IQ4_3 = map(tl.constexpr, struct.unpack("<4i", bytes(map(abs, IQ4_NL.kvalues))))


@triton.jit
def nibbles(at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """[rows, chunk, t]: words that have a plane's bits at the bottom of each nibble."""
    words = read_words(at, start, PLANE, WIDTH, TAIL)
    if PLANE.width < 4:
        words = words[:, :, None] >> (counting(at, 4 // PLANE.width) * PLANE.width)[None, None, :]
    return words.reshape(words.shape[0], WIDTH // CHUNK, 4)


@triton.jit
def _code_pairs(
    at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr, BIT: tl.constexpr
) -> tl.tuple:
    """Codes for even and for odd j, each [rows, chunk, j // 2, t], as fp16 pairs 1024 + code and 64 + code."""
    words = nibbles(at, start, PLANE, WIDTH, TAIL)
    BITS: tl.constexpr = PLANE.width
    words = tl.join(words << BIT, words >> (8 - BIT)).permute(0, 1, 3, 2)
    MASK: tl.constexpr = ((1 << BITS) - 1 << BIT) * BOTH_HALVES
    if PLANE.higher is None:
        even, odd = _power(words, 0), _power(words, 4)
    else:
        HIGHER: tl.constexpr = PLANE.higher
        even, odd = _code_pairs(at, start, HIGHER, WIDTH, TAIL, BIT + BITS)
    return and_or(words, MASK, even), and_or(words, MASK << 4, odd)


@triton.jit
def _interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Two of [rows, chunk, j // 2, t, h] -> [rows, chunk, j // 2, j % 2, t, h], which is the order of K."""
    return tl.join(even, odd).permute(0, 1, 2, 5, 3, 4)


@triton.jit
def _power(words: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """In both halves, the power of two whose mantissa bit BIT is worth 1."""
    return tl.full(words.shape, (FP16_1024 - (BIT << 10)) * BOTH_HALVES, tl.int32)


@triton.jit
def _minus(pairs: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    biased = halves(pairs)
    return biased - tl.full(biased.shape, VALUE, tl.float16)


@triton.jit
def _integers(
    at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr, ZERO: tl.constexpr
) -> tl.tensor:
    """Codes minus ZERO."""
    if PLANE.width == 8:
        words = read_words(at, start, PLANE, WIDTH, TAIL)
        words = words.reshape(words.shape[0], WIDTH // CHUNK, 2, 4)
        even, odd = and_or(words, LOW_BYTES, _power(words, 0)), and_or(words >> 8, LOW_BYTES, _power(words, 0))
    else:
        even, odd = _code_pairs(at, start, PLANE, WIDTH, TAIL, 0)
    return _interleave(_minus(even, 1024 + ZERO), _minus(odd, (1024 if PLANE.width == 8 else 64) + ZERO))


@triton.jit
def _iq4_values(u: tl.tensor) -> tl.tensor:
    """IQ4's table from code - 6. This quartic, in fp16 and rounded to an integer, gives all 16 entries."""
    value = tl.full(u.shape, 0.001392364501953125, tl.float16)
    value = fma(value, u, tl.full(u.shape, 0.0714111328125, tl.float16))
    value = fma(value, u, tl.full(u.shape, -0.4677734375, tl.float16))
    value = fma(value, u, tl.full(u.shape, 12.359375, tl.float16))
    return fma(value, u, tl.full(u.shape, 1536 - 22, tl.float16)) - tl.full(u.shape, 1536, tl.float16)


@triton.jit
def _iq4_bytes(picks: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """128 plus the table's entries for the four lowest nibbles. A pick from the wrong half of the table gives 0."""
    return pick_bytes(zero + IQ4_2, IQ4_3, picks ^ 0x8888) - pick_bytes(zero + IQ4_0, IQ4_1, picks) + -0x7F7F7F80


@triton.jit
def iq4_words(words: tl.tensor, zero: tl.tensor) -> tl.tuple:
    """`_iq4_bytes` for j < 2 and for the others, in the order (h, j % 2).

    `zero` is loaded, so that constants added to it stay in registers.
    """
    words = pick_bytes(words, zero, 0x3120)
    return _iq4_bytes(words, zero), _iq4_bytes(words >> 16, zero)


@triton.jit
def _iq4_by_bytes(words: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """IQ4's table by byte lookups, in two thirds of the quartic's instructions."""
    low, high = iq4_words(words, zero)
    power = zero + 0x64
    even = tl.join(pick_bytes(low, power, 0x4240), pick_bytes(high, power, 0x4240)).permute(0, 1, 3, 2)
    odd = tl.join(pick_bytes(low, power, 0x4341), pick_bytes(high, power, 0x4341)).permute(0, 1, 3, 2)
    return _interleave(_minus(even, 1024 + 128), _minus(odd, 1024 + 128))


@triton.jit
def _e2m1_values(pairs: tl.tensor) -> tl.tensor:
    """Twice the 4-bit floats at bit 9, as gguf's table has them. Moved into an fp16, they are that over 2^15."""
    values = halves(pairs & (0x0E00 * BOTH_HALVES) | (pairs & (0x1000 * BOTH_HALVES)) << 3)
    return values * tl.full(values.shape, 32768, tl.float16)


@triton.jit
def _look_up(at: tl.tuple, index: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Entries of SIZE bytes from a grid format's table."""
    table = at[2] + COUNTING
    if has_ptx() and WIDTH >= SLICED:
        address = tl.load(table.to(tl.pointer_type(tl.int64)) + tl.arange(0, 1))
        entries = read_constant(address + index.to(tl.uint32).to(tl.int64) * SIZE, SIZE)
    else:
        entries = tl.load((table + 4).to(tl.pointer_type(tl.int64) if SIZE == 8 else table.dtype) + index)
    return entries


@triton.jit
def _grid_values(
    at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """[rows, octet, pair, half]. Signs go into the power of two, so subtracting it gives the signed value."""
    CODES: tl.constexpr = LAYOUT.codes
    SIGNS: tl.constexpr = LAYOUT.signs
    NUDGE: tl.constexpr = LAYOUT.nudge
    index = read_field(at, start, CODES, WIDTH, TAIL)
    ROWS: tl.constexpr = index.shape[0]
    # A flat list of octets gives each thread eight adjacent weights, which it then stores in one piece.
    if CODES.span == 8:
        both = _look_up(at, index.reshape(ROWS * WIDTH // 8), 8, WIDTH)
        words = tl.join(both.to(tl.int32), (both >> 32).to(tl.int32))
    else:
        first, second = tl.split(index.reshape(ROWS * WIDTH // 8, 2))
        words = tl.join(_look_up(at, first, 4, WIDTH), _look_up(at, second, 4, WIDTH))
    pairs = tl.join(words, words >> 8).reshape(ROWS, WIDTH // 8, 4)
    if LAYOUT.signs is not None:
        signs = read_field(at, start, SIGNS, WIDTH, TAIL)
        if LAYOUT.sign_bits == 7:
            signs |= (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7  # a table of the parities of 0 to 15
        spread = signs | signs << 15
        if has_ptx():
            spread = tl.join(tl.join(spread << 15, spread << 11), tl.join(spread << 13, spread << 9)).reshape(
                pairs.shape
            )
        else:
            spread = spread[:, :, None] << (15 - 2 * tl.arange(0, 4))
        power = and_or(spread, 0x8000 * BOTH_HALVES - (1 << 32), _power(spread, 0))
        values = halves(and_or(pairs, LOW_BYTES, power)) - halves(power)
    else:
        nudge = read_field(at, start, NUDGE, WIDTH, TAIL)
        SPAN: tl.constexpr = NUDGE.span
        biased = halves(and_or(pairs, LOW_BYTES, _power(pairs, 0))).reshape(ROWS, WIDTH // SPAN, SPAN)
        values = biased - low_half(2 * nudge + 7 + FP16_1024)[:, :, None]
    return values


@triton.jit
def codes(at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """value(code) - LAYOUT.centre: integers that fit int8, as fp16 [rows, groups, group]."""
    PLANE: tl.constexpr = LAYOUT.codes
    if LAYOUT.kind == "grid":
        values = _grid_values(at, start, LAYOUT, WIDTH, TAIL)
    elif LAYOUT.kind == "e2m1":
        even, odd = _code_pairs(at, start, PLANE, WIDTH, TAIL, 0)
        values = _interleave(_e2m1_values((even & 0xF000F) << 9), _e2m1_values((odd & 0xF000F0) << 5))
    elif LAYOUT.kind == "table" and has_ptx():
        values = _iq4_by_bytes(nibbles(at, start, PLANE, WIDTH, TAIL), counting(at, 1))
    elif LAYOUT.kind == "table":
        values = _iq4_values(_integers(at, start, PLANE, WIDTH, TAIL, 6))
    else:
        values = _integers(at, start, PLANE, WIDTH, TAIL, LAYOUT.centre)
    GROUP: tl.constexpr = LAYOUT.group
    return values.reshape(values.shape[0], WIDTH // GROUP, GROUP)


@triton.jit
def repeat(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[rows, n] -> [rows, COUNT], each value COUNT / n times."""
    ROWS: tl.constexpr = values.shape[0]
    return values[:, :, None].broadcast_to(ROWS, values.shape[1], COUNT // values.shape[1]).reshape(ROWS, COUNT)


@triton.jit
def scales(
    at: tl.tuple, start: tl.tensor, factor: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's scale and minimum times its row's `factor`, as float32 [rows, groups]."""
    SCALE: tl.constexpr = LAYOUT.scale
    SUBSCALE: tl.constexpr = LAYOUT.subscale
    bits = read_field(at, start, SCALE, WIDTH, TAIL)
    if SCALE.width == 8:
        scale = tl.where(bits < 2, 0x200000 << (bits & 1), (bits - 1) << 23).to(tl.float32, bitcast=True)
    else:
        scale = low_half(bits).to(tl.float32)
    minimum, factor = low_half(bits >> 16).to(tl.float32), factor[:, None]
    if SUBSCALE is None:
        scale, minimum = scale * factor, minimum * factor
    else:
        bits = read_field(at, start, SUBSCALE, WIDTH, TAIL)
        GROUPS: tl.constexpr = bits.shape[1]
        if LAYOUT.has_minimum:
            HALF: tl.constexpr = SUBSCALE.width // 2
            of_scale, of_minimum = (bits & ((1 << HALF) - 1)).to(tl.float32), (bits >> HALF).to(tl.float32)
            if WIDTH >= 256:  # fewer products; in a narrower tile, Triton would pass them through shared memory
                scale, minimum = scale * factor, minimum * factor
            else:
                of_scale, of_minimum = of_scale * factor, of_minimum * factor
            minimum = repeat(minimum, GROUPS) * of_minimum
        else:
            factor *= LAYOUT.unit
            of_scale = tl.fma(bits.to(tl.float32), factor, factor * -LAYOUT.subscale_zero)
        scale = repeat(scale, GROUPS) * of_scale
    return scale, minimum


@triton.jit
def _floats(at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    PLANE: tl.constexpr = LAYOUT.codes
    words = read_words(at, start, PLANE, WIDTH, TAIL)
    if LAYOUT.name == "F32":
        values = words.to(tl.float32, bitcast=True)
    elif LAYOUT.name == "F16":
        values = halves(words).to(tl.float32)
    else:
        values = tl.join(words << 16, words & -0x10000).to(tl.float32, bitcast=True)
    return values.reshape(words.shape[0], WIDTH)


@triton.jit
def exact_weights(
    at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """float32 [rows, WIDTH], equal to gguf's: every product here is exact."""
    if LAYOUT.kind == "float":
        weights = _floats(at, start, LAYOUT, WIDTH, TAIL)
    else:
        values = codes(at, start, LAYOUT, WIDTH, TAIL).to(tl.float32)
        scale, minimum = scales(at, start, tl.full((values.shape[0],), 1, tl.float32), LAYOUT, WIDTH, TAIL)
        if LAYOUT.has_minimum:
            weights = (values + LAYOUT.centre) * scale[:, :, None] - minimum[:, :, None]
        else:
            weights = values * scale[:, :, None]
    return weights.reshape(weights.shape[0], WIDTH)


@triton.jit
def half_weights(
    at: tl.tuple, start: tl.tensor, factor: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """fp16 [rows, WIDTH], times each row's `factor`."""
    if LAYOUT.kind == "float":
        weights = (_floats(at, start, LAYOUT, WIDTH, TAIL) * factor[:, None]).to(tl.float16)
    else:
        values = codes(at, start, LAYOUT, WIDTH, TAIL)
        scale, minimum = scales(at, start, factor, LAYOUT, WIDTH, TAIL)
        if LAYOUT.has_minimum:
            offset = tl.fma(scale, LAYOUT.centre, -minimum).to(tl.float16)
            weights = fma_pairs(values, scale.to(tl.float16)[:, :, None], offset[:, :, None])
        else:
            weights = values * scale.to(tl.float16)[:, :, None]
    return weights.reshape(weights.shape[0], WIDTH)
