"""Triton functions that turn a tile of panels (see layout.py) into codes, scales and weights.

`at` is a cursor from `open_rows`. A tile is WIDTH weights of each of its rows from column `start`, which is a multiple
of WIDTH. With TAIL, the tile may pass the end of the rows, and weights there are finite.

Small integers become fp16 without a conversion: OR them into the mantissa of a power of two, and subtract that
power. Both steps work on two weights in one 32-bit register.

Triton decodes in the matrix instruction's own register layout, with no trip through shared memory, only if every
value comes from loads and constants. So no `arange` or run-time scalar enters the arithmetic here: fixed shifts are
joined, shifts that differ by lane are loaded, and shifts that differ by step are chosen with `if`.
"""

import struct

import triton
import triton.language as tl
from gguf.quants import IQ4_NL

from tritonkern.quant import layout
from tritonkern.quant.pairs import (
    and_or,
    fma_pairs,
    halves,
    has_ptx,
    low_half,
    pick_bytes,
    prefetch_bytes,
    read_constant,
)
from tritonkern.runtime.primitives import fma, power_of_two

PANEL = tl.constexpr(layout.PANEL)
CHUNK = tl.constexpr(layout.CHUNK)
EXPONENT_WORDS = tl.constexpr(layout.EXPONENT_WORDS)
BOTH_HALVES = tl.constexpr(0x10001)
LOW_BYTES = tl.constexpr(0xFF00FF)
COUNTING = tl.constexpr(layout.COUNTING)
SHARES = tl.constexpr(layout.SHARES)
SLICED = tl.constexpr(256)  # a tile this wide is cut into slices of K
FP16_1024 = tl.constexpr(0x6400)
# The magnitudes in IQ4's table, four to a word. Its first eight entries are negative, and the others positive.
IQ4_0, IQ4_1, IQ4_2, IQ4_3 = map(tl.constexpr, struct.unpack("<4i", bytes(map(abs, IQ4_NL.kvalues))))


@triton.jit
def open_rows(
    weight: tl.tuple, first: tl.tensor, panel: tl.tensor, row: tl.tensor, columns: int, RUN: tl.constexpr
) -> tl.tuple:
    """A cursor on RUN rows from `row[i]` of each panel `first + panel[i]`. `weight` is from `kernel_operand`."""
    panels, constants, offsets = weight
    stride = offsets[len(offsets) - 1] + EXPONENT_WORDS
    return panels + first.to(tl.int64) * stride + panel * stride, row, constants, offsets, columns, tl.arange(0, RUN)


@triton.jit
def prefetch(weight: tl.tuple, panel: tl.tensor, share: tl.tensor) -> None:
    """Hopper only. Bring a panel's exponents, and the first `share` / SHARES of each plane, into the cache."""
    panels, _, offsets = weight
    PLANES: tl.constexpr = len(offsets) - 1
    words = panels + panel.to(tl.int64) * (offsets[PLANES] + EXPONENT_WORDS)
    for plane in tl.static_range(PLANES):
        prefetch_bytes(words + offsets[plane], tl.cdiv((offsets[plane + 1] - offsets[plane]) * share, 4 * SHARES) * 16)
    prefetch_bytes(words + offsets[PLANES], tl.full((), 4 * EXPONENT_WORDS, tl.int32))


@triton.jit
def counting(at: tl.tuple, COUNT: tl.constexpr, USER: tl.constexpr = 0) -> tl.tensor:
    """arange(COUNT), as a load. Triton gives a load one layout, so each USER has its own."""
    return tl.load(at[2] + USER + tl.arange(0, COUNT)) - USER


@triton.jit
def _fan_out(at: tl.tuple, words: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr, OWN: tl.constexpr) -> tl.tensor:
    """[rows, n] -> [rows, n * COUNT]: each word shifted right by 0, WIDTH, 2 * WIDTH and so on.

    One lane needs OWN adjacent results.
    """
    ROWS: tl.constexpr = words.shape[0]
    if COUNT > OWN:
        shifted = words[:, :, None] >> (counting(at, COUNT // OWN) * (OWN * WIDTH))[None, None, :]
        words = _fan_out(at, shifted.reshape(ROWS, words.shape[1] * COUNT // OWN), WIDTH, OWN, OWN)
    elif COUNT > 1:
        both = tl.join(words, words >> (WIDTH * COUNT // 2)).reshape(ROWS, 2 * words.shape[1])
        words = _fan_out(at, both, WIDTH, COUNT // 2, OWN)
    return words


@triton.jit
def _repeat(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[rows, n] -> [rows, COUNT], each value COUNT / n times."""
    ROWS: tl.constexpr = values.shape[0]
    return values[:, :, None].broadcast_to(ROWS, values.shape[1], COUNT // values.shape[1]).reshape(ROWS, COUNT)


@triton.jit
def _load(
    at: tl.tuple,
    start: tl.tensor,
    PLANE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    COPIES: tl.constexpr = 1,
) -> tl.tensor:
    """The words of a plane that hold the tile, each COPIES times: [rows, words]. They are read in memory order."""
    panels, row, _, offsets, columns, run = at
    PANELS: tl.constexpr = panels.shape[0]
    RUN: tl.constexpr = run.shape[0]
    WORDS: tl.constexpr = PLANE.chunk_words
    CHUNKS: tl.constexpr = (WIDTH + PLANE.chunk_weights - 1) // PLANE.chunk_weights * COPIES
    word = tl.arange(0, CHUNKS * RUN * WORDS)
    chunk = word // (RUN * WORDS * COPIES)
    if RUN < PANEL or COPIES > 1:
        word = chunk * (PANEL * WORDS) + word % (RUN * WORDS)
    place = (panels + row * WORDS)[:, None] + word[None, :]
    place += offsets[PLANE.index] + (start.to(tl.uint32) // PLANE.chunk_weights).to(tl.int32) * (PANEL * WORDS)
    if TAIL and CHUNKS > 1:
        words = tl.load(place, (chunk * PLANE.chunk_weights < columns - start)[None, :], other=0)
    else:
        words = tl.load(place)
    return words.reshape(PANELS, CHUNKS, RUN, WORDS).permute(0, 2, 1, 3).reshape(PANELS * RUN, CHUNKS * WORDS)


@triton.jit
def _field(at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """The tile's elements of a field, from all of its planes: [rows, elements]."""
    BY_LANE: tl.constexpr = has_ptx() and PLANE.by_lane and WIDTH >= SLICED
    # With fewer words than threads, Triton would have a few threads load them all.
    COPIES: tl.constexpr = max(min(PLANE.chunk_weights, WIDTH) // 64, 1) if BY_LANE else 1
    values = _load(at, start, PLANE, WIDTH, TAIL, COPIES)
    if PLANE.width < 32:
        PER_WORD: tl.constexpr = 32 // PLANE.width
        COUNT: tl.constexpr = min((WIDTH + PLANE.span - 1) // PLANE.span, PER_WORD)
        for level in tl.static_range(5):  # where a word covers several tiles, move this one's part down
            if 1 << level >= COUNT and 1 << level < PER_WORD:
                moved = values >> (PLANE.width << level)
                if start & (PLANE.span << level) != 0:
                    values = moved
        if COPIES > 1:
            values >>= (counting(at, values.shape[1], PLANE.index) % COPIES * COUNT // COPIES * PLANE.width)[None, :]
        OWN: tl.constexpr = max((CHUNK if BY_LANE else 128) // PLANE.span, 1) if has_ptx() else 1
        values = _fan_out(at, values, PLANE.width, max(COUNT // COPIES, 1), OWN) & ((1 << PLANE.width) - 1)
    if PLANE.higher is not None:
        HIGHER: tl.constexpr = PLANE.higher
        values |= _field(at, start, HIGHER, WIDTH, TAIL) << PLANE.width
    return values


@triton.jit
def _code_pairs(
    at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr, BIT: tl.constexpr
) -> tl.tuple:
    """Codes for even and for odd j, each [rows, chunk, j // 2, t], as fp16 pairs 1024 + code and 64 + code."""
    words = _load(at, start, PLANE, WIDTH, TAIL)
    ROWS: tl.constexpr = words.shape[0]
    BITS: tl.constexpr = PLANE.width
    if BITS < 4:
        words = words[:, :, None] >> (counting(at, 4 // BITS) * BITS)[None, None, :]
    words = words.reshape(ROWS, WIDTH // CHUNK, 4)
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
        words = _load(at, start, PLANE, WIDTH, TAIL)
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
def _iq4_bytes(nibbles: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """128 plus the table's entries for the four lowest nibbles. A pick from the wrong half of the table gives 0."""
    return pick_bytes(zero + IQ4_2, IQ4_3, nibbles ^ 0x8888) - pick_bytes(zero + IQ4_0, IQ4_1, nibbles) + -0x7F7F7F80


@triton.jit
def _iq4_by_bytes(words: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """IQ4's table by byte lookups, in two thirds of the quartic's instructions.

    `zero` is loaded, so that constants added to it stay in registers.
    """
    words = words.reshape(words.shape[0], words.shape[1] // 4, 4)
    first, second = _iq4_bytes(words, zero), _iq4_bytes(words >> 16, zero)
    low, high = pick_bytes(first, second, 0x5410), pick_bytes(first, second, 0x7632)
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
    index = _field(at, start, CODES, WIDTH, TAIL)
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
        signs = _field(at, start, SIGNS, WIDTH, TAIL)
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
        nudge = _field(at, start, NUDGE, WIDTH, TAIL)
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
        values = _iq4_by_bytes(_load(at, start, PLANE, WIDTH, TAIL), counting(at, 1))
    elif LAYOUT.kind == "table":
        values = _iq4_values(_integers(at, start, PLANE, WIDTH, TAIL, 6))
    else:
        values = _integers(at, start, PLANE, WIDTH, TAIL, LAYOUT.centre)
    GROUP: tl.constexpr = LAYOUT.group
    return values.reshape(values.shape[0], WIDTH // GROUP, GROUP)


@triton.jit
def word_order(chunk: tl.tensor) -> tl.tensor:
    """Reorder [n, 32] as `byte_codes` does: to (j // 2, t, h, j % 2), which leaves the first 16 first."""
    return chunk.reshape(chunk.shape[0], 2, 2, 4, 2).permute(0, 1, 3, 4, 2).reshape(chunk.shape[0], CHUNK)


@triton.jit
def byte_codes(at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """One chunk of `codes` as int8 [rows, 32], in `word_order`. Integer codes are made four to an instruction."""
    PLANE: tl.constexpr = LAYOUT.codes
    if LAYOUT.kind == "integer":
        if PLANE.width == 8:
            words = _load(at, start, PLANE, CHUNK, False)
        else:
            even, odd = _code_pairs(at, start, PLANE, CHUNK, False, 0)
            words = (even & LOW_BYTES | (odd & 0x3F003F0) << 4) + (128 - LAYOUT.centre) * 0x1010101
        words ^= -0x7F7F7F80  # the top bit of each byte
        both = tl.join(words, words >> 16)
        values = tl.join(both, both >> 8).to(tl.int8).reshape(words.shape[0], CHUNK)
    else:
        biased = codes(at, start, LAYOUT, CHUNK, False)
        biased += tl.full(biased.shape, 1536, tl.float16)  # leaves the two's complement in the low byte
        values = word_order(biased.to(tl.int16, bitcast=True).to(tl.int8))
    return values


@triton.jit
def scales(
    at: tl.tuple, start: tl.tensor, factor: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's scale and minimum times its row's `factor`, as float32 [rows, groups]."""
    SCALE: tl.constexpr = LAYOUT.scale
    SUBSCALE: tl.constexpr = LAYOUT.subscale
    bits = _field(at, start, SCALE, WIDTH, TAIL)
    if SCALE.width == 8:
        scale = tl.where(bits < 2, 0x200000 << (bits & 1), (bits - 1) << 23).to(tl.float32, bitcast=True)
    else:
        scale = low_half(bits).to(tl.float32)
    minimum, factor = low_half(bits >> 16).to(tl.float32), factor[:, None]
    if SUBSCALE is None:
        scale, minimum = scale * factor, minimum * factor
    else:
        bits = _field(at, start, SUBSCALE, WIDTH, TAIL)
        GROUPS: tl.constexpr = bits.shape[1]
        if LAYOUT.has_minimum:
            HALF: tl.constexpr = SUBSCALE.width // 2
            of_scale, of_minimum = (bits & ((1 << HALF) - 1)).to(tl.float32), (bits >> HALF).to(tl.float32)
            if WIDTH >= 256:  # fewer products; in a narrower tile, Triton would pass them through shared memory
                scale, minimum = scale * factor, minimum * factor
            else:
                of_scale, of_minimum = of_scale * factor, of_minimum * factor
            minimum = _repeat(minimum, GROUPS) * of_minimum
        else:
            factor *= LAYOUT.unit
            of_scale = tl.fma(bits.to(tl.float32), factor, factor * -LAYOUT.subscale_zero)
        scale = _repeat(scale, GROUPS) * of_scale
    return scale, minimum


@triton.jit
def _floats(at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    PLANE: tl.constexpr = LAYOUT.codes
    words = _load(at, start, PLANE, WIDTH, TAIL)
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
def normalising_factors(at: tl.tuple) -> tl.tensor:
    """The power of two that brings each row into fp16's normal range. MI200 matrix units flush subnormals."""
    panels, row, _, offsets, _, run = at
    exponents = (panels + offsets[len(offsets) - 1]).to(tl.pointer_type(tl.int16))
    return power_of_two(-tl.load((exponents + row)[:, None] + run[None, :]).to(tl.int32)).reshape(
        row.shape[0] * run.shape[0]
    )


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
