"""Triton functions that turn a tile of panels (see layout.py) into codes, scales and weights.

`at` is a cursor from `open_rows`. A tile is WIDTH weights of each of its rows from column `start`, which is a multiple
of WIDTH. With TAIL, the tile may pass the end of the rows, and weights there are finite.

Small integers become fp16 without a conversion: OR them into the mantissa of a power of two, and subtract that
power. Both steps work on two weights in one 32-bit register.
"""

import triton
import triton.language as tl

from tritonkern.quant import layout
from tritonkern.runtime.primitives import fma, power_of_two

PANEL = tl.constexpr(layout.PANEL)
CHUNK = tl.constexpr(layout.CHUNK)
EXPONENT_WORDS = tl.constexpr(layout.EXPONENT_WORDS)
BOTH_HALVES = tl.constexpr(0x10001)
FP16_1024 = tl.constexpr(0x6400)


@triton.jit
def open_rows(weight: tl.tuple, first: tl.tensor, panel: tl.tensor, row: tl.tensor, columns: int) -> tl.tuple:
    """A cursor on row `row[i]` of panel `first + panel[i]`. `weight` is from `kernel_operand`."""
    panels, grid, offsets = weight
    stride = offsets[len(offsets) - 1] + EXPONENT_WORDS
    return panels + first.to(tl.int64) * stride + panel * stride, row, grid, offsets, columns


@triton.jit
def row_exponents(at: tl.tuple) -> tl.tensor:
    panels, row, _, offsets, _ = at
    return tl.load(panels + offsets[len(offsets) - 1] + row // 2) << (16 - row % 2 * 16) >> 16


@triton.jit
def _load(at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """The words of a plane that hold the tile: [rows, words]."""
    panels, row, _, offsets, columns = at
    WORDS: tl.constexpr = PLANE.chunk_words
    word = tl.arange(0, (WIDTH + PLANE.chunk_weights - 1) // PLANE.chunk_weights * WORDS)
    place = (panels + row * WORDS)[:, None] + (word // WORDS * (PANEL * WORDS) + word % WORDS)[None, :]
    place += offsets[PLANE.index] + (start.to(tl.uint32) // PLANE.chunk_weights).to(tl.int32) * (PANEL * WORDS)
    if TAIL and PLANE.chunk_weights < WIDTH:
        words = tl.load(place, (word // WORDS * PLANE.chunk_weights < columns - start)[None, :], other=0)
    else:
        words = tl.load(place)
    return words


@triton.jit
def _field(at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """The tile's elements of a field, from all of its planes: [rows, elements]."""
    values = _load(at, start, PLANE, WIDTH, TAIL)
    if PLANE.width < 32:
        PER_WORD: tl.constexpr = 32 // PLANE.width
        COUNT: tl.constexpr = (WIDTH + PLANE.span - 1) // PLANE.span
        if COUNT < PER_WORD:
            first = (start.to(tl.uint32) // PLANE.span % PER_WORD).to(tl.int32)
            values = values >> (first * PLANE.width) >> (tl.arange(0, COUNT) * PLANE.width)[None, :]
        else:
            values = values[:, :, None] >> (tl.arange(0, PER_WORD) * PLANE.width)[None, None, :]
            values = values.reshape(values.shape[0], COUNT)
        values &= (1 << PLANE.width) - 1
    if PLANE.higher is not None:
        values |= _field(at, start, PLANE.higher, WIDTH, TAIL) << PLANE.width
    return values


@triton.jit
def _low_half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    return tl.join(_low_half(pairs), _low_half(pairs >> 16))


@triton.jit
def _code_pairs(
    at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr, BIT: tl.constexpr
) -> tl.tensor:
    """[rows, chunk, j // 2, j % 2, t], with the codes at bit BIT + 4 * (j % 2) of each half, so two j share a shift."""
    words = _load(at, start, PLANE, WIDTH, TAIL)
    ROWS: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = WIDTH // CHUNK
    two = tl.arange(0, 2)
    words = words.reshape(ROWS, CHUNKS, PLANE.width, 1) >> (tl.arange(0, 4 // PLANE.width) * PLANE.width)
    words = words.reshape(ROWS, CHUNKS, 1, 1, 4)
    words = tl.where(two[:, None, None] == 0, words << BIT, words >> (8 - BIT))
    pairs = words & ((1 << (4 * two + BIT)) * ((1 << PLANE.width) - 1) * BOTH_HALVES)[:, None]
    if PLANE.higher is not None:
        pairs |= _code_pairs(at, start, PLANE.higher, WIDTH, TAIL, BIT + PLANE.width)
    return pairs


@triton.jit
def _integers(
    at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr, ZERO: tl.constexpr
) -> tl.tensor:
    """Codes minus ZERO."""
    two = tl.arange(0, 2)[:, None]
    if PLANE.width == 8:
        words = _load(at, start, PLANE, WIDTH, TAIL)
        pairs = (words.reshape(words.shape[0], WIDTH // CHUNK, 2, 1, 4) >> (8 * two)) & (0xFF * BOTH_HALVES)
        bit = 0 * two
    else:
        pairs = _code_pairs(at, start, PLANE, WIDTH, TAIL, 0)
        bit = 4 * two
    power = -(bit << 10) + FP16_1024  # mantissa bit `bit` of this power of two is worth 1
    return _halves(pairs | power * BOTH_HALVES) - _low_half(power + (1 << bit) * ZERO)[:, :, None]


@triton.jit
def _iq4_values(u: tl.tensor) -> tl.tensor:
    """IQ4's table from code - 6. This quartic, in fp16 and rounded to an integer, gives all 16 entries."""
    value = tl.full(u.shape, 0.001392364501953125, tl.float16)
    value = fma(value, u, tl.full(u.shape, 0.0714111328125, tl.float16))
    value = fma(value, u, tl.full(u.shape, -0.4677734375, tl.float16))
    value = fma(value, u, tl.full(u.shape, 12.359375, tl.float16))
    return fma(value, u, tl.full(u.shape, 1536 - 22, tl.float16)) - tl.full(u.shape, 1536, tl.float16)


@triton.jit
def _e2m1_values(
    at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """Twice the 4-bit float, as gguf's table has it. Its bits, moved into an fp16, are that value over 2^15."""
    moved = _code_pairs(at, start, PLANE, WIDTH, TAIL, 0) << (9 - 4 * tl.arange(0, 2))[:, None]
    values = _halves(moved & (0x0E00 * BOTH_HALVES) | (moved & (0x1000 * BOTH_HALVES)) << 3)
    return values * tl.full(values.shape, 32768, tl.float16)


@triton.jit
def _grid_values(
    at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """[rows, octet, pair, half]. Signs go into the power of two, so subtracting it gives the signed value."""
    grid = at[2]
    index = _field(at, start, LAYOUT.codes, WIDTH, TAIL)
    ROWS: tl.constexpr = index.shape[0]
    WORDS: tl.constexpr = LAYOUT.codes.span // 4
    words = tl.load(grid + index[:, :, None] * WORDS + tl.arange(0, WORDS)).reshape(ROWS, WIDTH // 8, 2, 1)
    pairs = ((words >> (8 * tl.arange(0, 2))) & (0xFF * BOTH_HALVES)).reshape(ROWS, WIDTH // 8, 4)
    if LAYOUT.signs is not None:
        signs = _field(at, start, LAYOUT.signs, WIDTH, TAIL)
        if LAYOUT.sign_bits == 7:
            signs |= (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7  # a table of the parities of 0 to 15
        spread = (signs | signs << 15)[:, :, None] << (15 - 2 * tl.arange(0, 4))
        power = spread & (0x8000 * BOTH_HALVES - (1 << 32)) | FP16_1024 * BOTH_HALVES
        values = _halves(pairs | power) - _halves(power)
    else:
        nudge = _field(at, start, LAYOUT.nudge, WIDTH, TAIL)
        biased = _halves(pairs | FP16_1024 * BOTH_HALVES).reshape(ROWS, nudge.shape[1], LAYOUT.nudge.span)
        values = biased - _low_half(2 * nudge + 7 + FP16_1024)[:, :, None]
    return values


@triton.jit
def codes(at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """value(code) - LAYOUT.centre: integers that fit int8, as fp16 [rows, groups, group]."""
    PLANE: tl.constexpr = LAYOUT.codes
    if LAYOUT.kind == "grid":
        values = _grid_values(at, start, LAYOUT, WIDTH, TAIL)
    elif LAYOUT.kind == "e2m1":
        values = _e2m1_values(at, start, PLANE, WIDTH, TAIL)
    elif LAYOUT.kind == "table":
        values = _iq4_values(_integers(at, start, PLANE, WIDTH, TAIL, 6))
    else:
        values = _integers(at, start, PLANE, WIDTH, TAIL, LAYOUT.centre)
    return values.reshape(values.shape[0], WIDTH // LAYOUT.group, LAYOUT.group)


@triton.jit
def scales(
    at: tl.tuple, start: tl.tensor, factor: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's scale and minimum times its row's `factor`, as float32 [rows, groups]. WIDTH is at most 256."""
    bits = _field(at, start, LAYOUT.scale, WIDTH, TAIL)
    if LAYOUT.scale.width == 8:
        scale = tl.where(bits < 2, 0x200000 << (bits & 1), (bits - 1) << 23).to(tl.float32, bitcast=True)
    else:
        scale = _low_half(bits).to(tl.float32)
    scale *= (factor * LAYOUT.unit)[:, None]
    minimum = _low_half(bits >> 16).to(tl.float32) * factor[:, None]
    if LAYOUT.subscale is not None:
        bits = _field(at, start, LAYOUT.subscale, WIDTH, TAIL)
        if LAYOUT.has_minimum:
            HALF: tl.constexpr = LAYOUT.subscale.width // 2
            minimum *= (bits >> HALF).to(tl.float32)
            scale *= (bits & ((1 << HALF) - 1)).to(tl.float32)
        else:
            scale *= bits.to(tl.float32) - LAYOUT.subscale_zero
    return scale, minimum


@triton.jit
def _floats(at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    words = _load(at, start, LAYOUT.codes, WIDTH, TAIL)
    if LAYOUT.name == "F32":
        values = words.to(tl.float32, bitcast=True)
    elif LAYOUT.name == "F16":
        values = _halves(words).to(tl.float32)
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
    return power_of_two(-row_exponents(at))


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
            weights = fma(values, scale.to(tl.float16)[:, :, None], offset[:, :, None])
        else:
            weights = values * scale.to(tl.float16)[:, :, None]
    return weights.reshape(weights.shape[0], WIDTH)
