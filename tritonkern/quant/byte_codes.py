"""Unpack a tile of weights [BLOCK_N, BLOCK_K] to int8 codes inside a kernel, for the int8 compute dtype.

The indices j, t and h, and the arguments, are those of dequant.py.
"""

import triton
import triton.language as tl

from tritonkern.quant.dequant import code_values, nibbles
from tritonkern.quant.fp16_pairs import LOW_BYTES, and_or, and_xor
from tritonkern.quant.layout import Layout
from tritonkern.quant.nvidia import iq4_biased_bytes, zip_bytes
from tritonkern.quant.reading import CHUNK, loaded_arange, read_words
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
def _top_bits(
    cursor: tl.tuple, k0: tl.tensor, PLANE: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tuple:
    """Centred codes for even and for odd j, each [rows, chunk, t], with their bytes in the order (h, j // 2)."""
    words = nibbles(cursor, k0, PLANE, BLOCK_K, EVEN_K)
    BIT: tl.constexpr = 8 - PLANE.bits
    MASK: tl.constexpr = ((1 << PLANE.width) - 1 << BIT) * EACH_BYTE
    even, odd = words << BIT, words << BIT - 4 if BIT >= 4 else words >> 4 - BIT
    if PLANE.higher is None:
        even, odd = and_xor(even, MASK - (1 << 32), SIGNS), and_xor(odd, MASK - (1 << 32), SIGNS)
    else:
        HIGHER: tl.constexpr = PLANE.higher
        above_even, above_odd = _top_bits(cursor, k0, HIGHER, BLOCK_K, EVEN_K)
        even, odd = and_or(even, MASK, above_even), and_or(odd, MASK, above_odd)
    return even, odd


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    both = tl.join(words, words >> 16)
    return tl.join(both, both >> 8).to(tl.int8)


@triton.jit
def byte_codes(
    cursor: tl.tuple, k0: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """`code_values` over `byte_unit`, as int8 [BLOCK_N, BLOCK_K] in `word_order`. Most come four at a time."""
    PLANE: tl.constexpr = LAYOUT.codes
    if LAYOUT.kind == "integer" and PLANE.width == 8:
        values = _bytes(read_words(cursor, k0, PLANE, BLOCK_K, EVEN_K) ^ SIGNS)
    elif LAYOUT.kind == "integer":
        even, odd = _top_bits(cursor, k0, PLANE, BLOCK_K, EVEN_K)
        if has_ptx():
            words = zip_bytes(even, odd)
        else:  # adding a loaded zero keeps LLVM from making each byte by itself
            words = tl.join(even & LOW_BYTES | (odd & LOW_BYTES) << 8, even >> 8 & LOW_BYTES | odd & ~LOW_BYTES)
            words += loaded_arange(cursor, 1)
        values = _bytes(words.permute(0, 1, 3, 2))
    elif LAYOUT.kind == "table" and has_ptx():
        values = _bytes(iq4_biased_bytes(nibbles(cursor, k0, PLANE, BLOCK_K, EVEN_K), loaded_arange(cursor, 1)) ^ SIGNS)
    else:
        biased = code_values(cursor, k0, LAYOUT, BLOCK_K, EVEN_K)
        biased += tl.full(biased.shape, 1536, tl.float16)  # leaves the two's complement in the low byte
        values = word_order(biased.to(tl.int16, bitcast=True).to(tl.int8))
    return values.reshape(values.shape[0], BLOCK_K)
