"""Triton functions that turn the words of a tile into int8 codes, for the integer path. See decode.py."""

import triton
import triton.language as tl

from tritonkern.quant.dequant import LOW_BYTES, codes, iq4_words, nibbles
from tritonkern.quant.layout import Layout
from tritonkern.quant.pairs import and_or, and_xor, pick_bytes
from tritonkern.quant.reading import CHUNK, counting, read_words
from tritonkern.runtime.lang.nvidia import has_ptx

EACH_BYTE = tl.constexpr(0x1010101)
SIGNS = tl.constexpr(0x80808080 - (1 << 32))


@triton.constexpr_function
def byte_unit(layout: Layout) -> float:
    """What a 1 from `byte_codes` is worth. Integer codes fill a byte from the top, which gives them their sign."""
    return 2.0 ** (layout.codes.bits - 8) if layout.kind == "integer" else 1.0


@triton.jit
def word_order(values: tl.tensor) -> tl.tensor:
    """Reorder each chunk as `byte_codes` does: to (j // 2, t, h, j % 2), which leaves its first 16 first."""
    return values.reshape(values.numel // CHUNK, 2, 2, 4, 2).permute(0, 1, 3, 4, 2).reshape(values.shape)


@triton.jit
def _top_bits(at: tl.tuple, start: tl.tensor, PLANE: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    """Centred codes for even and for odd j, each [rows, chunk, t], with their bytes in the order (h, j // 2)."""
    words = nibbles(at, start, PLANE, WIDTH, TAIL)
    BIT: tl.constexpr = 8 - PLANE.bits
    MASK: tl.constexpr = ((1 << PLANE.width) - 1 << BIT) * EACH_BYTE
    even, odd = words << BIT, words << BIT - 4 if BIT >= 4 else words >> 4 - BIT
    if PLANE.higher is None:
        even, odd = and_xor(even, MASK - (1 << 32), SIGNS), and_xor(odd, MASK - (1 << 32), SIGNS)
    else:
        HIGHER: tl.constexpr = PLANE.higher
        above_even, above_odd = _top_bits(at, start, HIGHER, WIDTH, TAIL)
        even, odd = and_or(even, MASK, above_even), and_or(odd, MASK, above_odd)
    return even, odd


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    both = tl.join(words, words >> 16)
    return tl.join(both, both >> 8).to(tl.int8)


@triton.jit
def byte_codes(
    at: tl.tuple, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """`codes` over `byte_unit`, as int8 [rows, WIDTH] in `word_order`. Most are made four to an instruction."""
    PLANE: tl.constexpr = LAYOUT.codes
    if LAYOUT.kind == "integer" and PLANE.width == 8:
        values = _bytes(read_words(at, start, PLANE, WIDTH, TAIL) ^ SIGNS)
    elif LAYOUT.kind == "integer":
        even, odd = _top_bits(at, start, PLANE, WIDTH, TAIL)
        if has_ptx():
            words = tl.join(pick_bytes(even, odd, 0x6240), pick_bytes(even, odd, 0x7351))
        else:  # adding a loaded zero keeps LLVM from making each byte by itself
            words = tl.join(even & LOW_BYTES | (odd & LOW_BYTES) << 8, even >> 8 & LOW_BYTES | odd & ~LOW_BYTES)
            words += counting(at, 1)
        values = _bytes(words.permute(0, 1, 3, 2))
    elif LAYOUT.kind == "table" and has_ptx():
        low, high = iq4_words(nibbles(at, start, PLANE, WIDTH, TAIL), counting(at, 1))
        values = _bytes(tl.join(low, high).permute(0, 1, 3, 2) ^ SIGNS)
    else:
        biased = codes(at, start, LAYOUT, WIDTH, TAIL)
        biased += tl.full(biased.shape, 1536, tl.float16)  # leaves the two's complement in the low byte
        values = word_order(biased.to(tl.int16, bitcast=True).to(tl.int8))
    return values.reshape(values.shape[0], WIDTH)
