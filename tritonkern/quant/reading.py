"""Triton functions that read a tile's words and fields from panels (see layout.py).

`at` is a cursor from `open_rows`. A tile is WIDTH weights of each of its rows from column `start`, which is a multiple
of WIDTH. With TAIL, the tile may pass the end of the rows, and weights there are finite.

Triton decodes in the matrix instruction's own register layout, with no trip through shared memory, only if every
value comes from loads and constants. So no `arange` or run-time scalar enters the arithmetic here: fixed shifts are
joined, shifts that differ by lane are loaded, and shifts that differ by step are chosen with `if`.
"""

import triton
import triton.language as tl

from tritonkern.quant import layout
from tritonkern.quant.pairs import prefetch_bytes
from tritonkern.runtime.lang.common import power_of_two
from tritonkern.runtime.lang.nvidia import has_ptx

PANEL = tl.constexpr(layout.PANEL)
CHUNK = tl.constexpr(layout.CHUNK)
EXPONENT_WORDS = tl.constexpr(layout.EXPONENT_WORDS)
SHARES = tl.constexpr(layout.SHARES)
SLICED = tl.constexpr(256)  # a tile this wide is cut into slices of K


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
def read_words(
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
def read_field(
    at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """The tile's elements of a field, from all of its planes: [rows, elements]."""
    BY_LANE: tl.constexpr = has_ptx() and PLANE.by_lane and WIDTH >= SLICED
    # With fewer words than threads, Triton would have a few threads load them all.
    COPIES: tl.constexpr = max(min(PLANE.chunk_weights, WIDTH) // 64, 1) if BY_LANE else 1
    values = read_words(at, start, PLANE, WIDTH, TAIL, COPIES)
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
        values |= read_field(at, start, HIGHER, WIDTH, TAIL) << PLANE.width
    return values


@triton.jit
def normalising_factors(at: tl.tuple) -> tl.tensor:
    """The power of two that brings each row into fp16's normal range. MI200 matrix units flush subnormals."""
    panels, row, _, offsets, _, run = at
    exponents = (panels + offsets[len(offsets) - 1]).to(tl.pointer_type(tl.int16))
    return power_of_two(-tl.load((exponents + row)[:, None] + run[None, :]).to(tl.int32)).reshape(
        row.shape[0] * run.shape[0]
    )
