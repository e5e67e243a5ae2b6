"""Triton functions that load a tile's packed words and fields from panels (see layout.py).

A tile is BLOCK_K weights of each row of a `Cursor`, from column k0, which is a multiple of BLOCK_K. Unless EVEN_K, the
tile may pass the end of the rows, and weights there are finite.

Triton dequantizes in the matrix instruction's own register layout, with no trip through LDS, only if every value comes
from loads and constants. So no `arange` or run-time scalar enters the arithmetic here: fixed shifts are joined, shifts
that differ by lane are loaded, and shifts that differ by step are chosen with `if`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritonkern.quant import layout
from tritonkern.quant.nvidia import elements_per_lane, word_copies
from tritonkern.runtime.lang.common import power_of_two

PANEL = tl.constexpr(layout.PANEL)
CHUNK = tl.constexpr(layout.CHUNK)
EXPONENT_WORDS = tl.constexpr(layout.EXPONENT_WORDS)


class Cursor(NamedTuple):
    """The weight rows of a tile, as runs of adjacent rows inside a panel."""

    panels: tl.tensor  # [runs]: a pointer to each run's panel
    row: tl.tensor  # [runs]: each run's first row in its panel
    constants: tl.tensor
    plane_offsets: tl.tuple
    K: tl.tensor
    run: tl.tensor  # arange(ROW_RUN)


@triton.jit
def open_rows(
    weight: tl.tuple, first: tl.tensor, panel: tl.tensor, row: tl.tensor, K: int, ROW_RUN: tl.constexpr
) -> tl.tuple:
    """A `Cursor` on ROW_RUN rows from `row[i]` of each panel `first + panel[i]` of a `PackedWeight`."""
    panels, constants, offsets = weight
    stride = offsets[len(offsets) - 1] + EXPONENT_WORDS
    return Cursor(
        panels + first.to(tl.int64) * stride + panel * stride, row, constants, offsets, K, tl.arange(0, ROW_RUN)
    )


@triton.jit
def loaded_arange(cursor: tl.tuple, COUNT: tl.constexpr, USER: tl.constexpr = 0) -> tl.tensor:
    """arange(COUNT), as a load. Triton gives a load one layout, so each USER has its own."""
    return tl.load(cursor.constants + USER + tl.arange(0, COUNT)) - USER


@triton.jit
def _unpack_bits(
    cursor: tl.tuple, words: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr, PER_LANE: tl.constexpr
) -> tl.tensor:
    """[rows, n] -> [rows, n * COUNT]: each word shifted right by 0, BITS, 2 * BITS and so on.

    One lane needs PER_LANE adjacent results.
    """
    BLOCK_N: tl.constexpr = words.shape[0]
    if COUNT > PER_LANE:
        shifted = words[:, :, None] >> (loaded_arange(cursor, COUNT // PER_LANE) * (PER_LANE * BITS))[None, None, :]
        words = _unpack_bits(
            cursor, shifted.reshape(BLOCK_N, words.shape[1] * COUNT // PER_LANE), BITS, PER_LANE, PER_LANE
        )
    elif COUNT > 1:
        both = tl.join(words, words >> (BITS * COUNT // 2)).reshape(BLOCK_N, 2 * words.shape[1])
        words = _unpack_bits(cursor, both, BITS, COUNT // 2, PER_LANE)
    return words


@triton.jit
def read_words(
    cursor: tl.tuple,
    k0: tl.tensor,
    PLANE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    COPIES: tl.constexpr = 1,
) -> tl.tensor:
    """The words of a plane that hold the tile, each COPIES times: [rows, words]. They are read in memory order."""
    RUNS: tl.constexpr = cursor.panels.shape[0]
    ROW_RUN: tl.constexpr = cursor.run.shape[0]
    WORDS: tl.constexpr = PLANE.chunk_words
    CHUNKS: tl.constexpr = (BLOCK_K + PLANE.chunk_weights - 1) // PLANE.chunk_weights * COPIES
    word = tl.arange(0, CHUNKS * ROW_RUN * WORDS)
    chunk = word // (ROW_RUN * WORDS * COPIES)
    if ROW_RUN < PANEL or COPIES > 1:
        word = chunk * (PANEL * WORDS) + word % (ROW_RUN * WORDS)
    ptrs = (cursor.panels + cursor.row * WORDS)[:, None] + word[None, :]
    ptrs += cursor.plane_offsets[PLANE.index] + (k0.to(tl.uint32) // PLANE.chunk_weights).to(tl.int32) * (PANEL * WORDS)
    if not EVEN_K and CHUNKS > 1:
        words = tl.load(ptrs, (chunk * PLANE.chunk_weights < cursor.K - k0)[None, :], other=0)
    else:
        words = tl.load(ptrs)
    return words.reshape(RUNS, CHUNKS, ROW_RUN, WORDS).permute(0, 2, 1, 3).reshape(RUNS * ROW_RUN, CHUNKS * WORDS)


@triton.jit
def read_field(
    cursor: tl.tuple, k0: tl.tensor, PLANE: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """The tile's elements of a field, from all of its planes: [rows, elements]."""
    COPIES: tl.constexpr = word_copies(PLANE, BLOCK_K)
    values = read_words(cursor, k0, PLANE, BLOCK_K, EVEN_K, COPIES)
    if PLANE.width < 32:
        PER_WORD: tl.constexpr = 32 // PLANE.width
        COUNT: tl.constexpr = min((BLOCK_K + PLANE.span - 1) // PLANE.span, PER_WORD)
        for level in tl.static_range(5):  # where a word covers several tiles, move this tile's bits down
            if 1 << level >= COUNT and 1 << level < PER_WORD:
                moved = values >> (PLANE.width << level)
                if k0 & (PLANE.span << level) != 0:
                    values = moved
        if COPIES > 1:
            values >>= (loaded_arange(cursor, values.shape[1], PLANE.index) % COPIES * COUNT // COPIES * PLANE.width)[
                None, :
            ]
        PER_LANE: tl.constexpr = elements_per_lane(PLANE, BLOCK_K)
        values = _unpack_bits(cursor, values, PLANE.width, max(COUNT // COPIES, 1), PER_LANE) & ((1 << PLANE.width) - 1)
    if PLANE.higher is not None:
        HIGHER: tl.constexpr = PLANE.higher
        values |= read_field(cursor, k0, HIGHER, BLOCK_K, EVEN_K) << PLANE.width
    return values


@triton.jit
def row_factors(cursor: tl.tuple) -> tl.tensor:
    """For each row, the power of two that brings it into fp16's normal range. MI200's MFMA flushes subnormals."""
    exponents = (cursor.panels + cursor.plane_offsets[len(cursor.plane_offsets) - 1]).to(tl.pointer_type(tl.int16))
    factors = power_of_two(-tl.load((exponents + cursor.row)[:, None] + cursor.run[None, :]).to(tl.int32))
    return factors.reshape(cursor.row.shape[0] * cursor.run.shape[0])
