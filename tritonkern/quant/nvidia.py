"""NVIDIA's ways to load and dequantize weights. On AMD no kernel calls these, and the two counts are 1.

layout.py defines chunks, planes, and the indices j, t and h.
"""

import struct

import triton
import triton.language as tl
from gguf.quants import IQ4_NL

from tritonkern.quant import layout
from tritonkern.quant.fp16_pairs import halves_minus, interleave
from tritonkern.runtime.lang.nvidia import has_ptx, load_read_only, prefetch_bytes, prmt

PANEL = tl.constexpr(layout.PANEL)
EXPONENT_WORDS = tl.constexpr(layout.EXPONENT_WORDS)
PREFETCH_STEPS = tl.constexpr(layout.PREFETCH_STEPS)
# The magnitudes in IQ4's table, four to a word. Its first eight entries are negative, and the others positive.
IQ4_0, IQ4_1, IQ4_2, IQ4_3 = map(tl.constexpr, struct.unpack("<4i", bytes(map(abs, IQ4_NL.kvalues))))


@triton.constexpr_function
def lanes_own_chunks(plane: layout.Plane, block_k: int) -> bool:
    """Whether each lane dequantizes whole chunks: in grid formats, at a BLOCK_K that only sliced-K has."""
    return has_ptx() and plane.by_lane and block_k >= 256


@triton.constexpr_function
def word_copies(plane: layout.Plane, block_k: int) -> int:
    """How often to load each word. With fewer words than threads, Triton would have a few threads load them all."""
    return max(min(plane.chunk_weights, block_k) // 64, 1) if lanes_own_chunks(plane, block_k) else 1


@triton.constexpr_function
def elements_per_lane(plane: layout.Plane, block_k: int) -> int:
    """How many adjacent elements of a field one lane needs."""
    return max((layout.CHUNK if lanes_own_chunks(plane, block_k) else 128) // plane.span, 1) if has_ptx() else 1


@triton.jit
def prefetch_panels(
    weight: tl.tuple, first: tl.tensor, panels: tl.tensor, steps: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    """Hopper only. Bring a tile's exponents, and the first steps / PREFETCH_STEPS of each plane, into L2."""
    offsets = weight.plane_offsets
    PLANES: tl.constexpr = len(offsets) - 1
    for i in tl.static_range((BLOCK_N + PANEL - 1) // PANEL):
        words = weight.panels + tl.minimum(first + i, panels - 1).to(tl.int64) * (offsets[PLANES] + EXPONENT_WORDS)
        for plane in tl.static_range(PLANES):
            start, plane_words = words + offsets[plane], offsets[plane + 1] - offsets[plane]
            prefetch_bytes(start, tl.cdiv(plane_words * steps, 4 * PREFETCH_STEPS) * 16)
        prefetch_bytes(words + offsets[PLANES], tl.full((), 4 * EXPONENT_WORDS, tl.int32))


@triton.jit
def _iq4_bytes(codes: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """128 plus the table's entries for the four lowest nibbles. A prmt from the wrong half of the table gives 0."""
    return prmt(zero + IQ4_2, IQ4_3, codes ^ 0x8888) - prmt(zero + IQ4_0, IQ4_1, codes) + -0x7F7F7F80


@triton.jit
def _iq4_words(words: tl.tensor, zero: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`_iq4_bytes` for j < 2 and for the others, in the order (h, j % 2).

    `zero` comes from a load, so that constants added to it stay in registers.
    """
    words = prmt(words, zero, 0x3120)
    return _iq4_bytes(words, zero), _iq4_bytes(words >> 16, zero)


@triton.jit
def iq4_fp16(words: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """IQ4's table by byte permutes, in two thirds of the instructions of dequant.py's quartic."""
    low, high = _iq4_words(words, zero)
    magic = zero + 0x64  # the high byte of 1024 in fp16
    even = tl.join(prmt(low, magic, 0x4240), prmt(high, magic, 0x4240)).permute(0, 1, 3, 2)
    odd = tl.join(prmt(low, magic, 0x4341), prmt(high, magic, 0x4341)).permute(0, 1, 3, 2)
    return interleave(halves_minus(even, 1024 + 128), halves_minus(odd, 1024 + 128))


@triton.jit
def iq4_biased_bytes(words: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Words of four bytes, each 128 plus an entry of IQ4's table."""
    low, high = _iq4_words(words, zero)
    return tl.join(low, high).permute(0, 1, 3, 2)


@triton.jit
def zip_bytes(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """[..., 2]: bytes 0 and 2 of both words, alternating, and then their bytes 1 and 3."""
    return tl.join(prmt(even, odd, 0x6240), prmt(even, odd, 0x7351))


@triton.jit
def gather_table(header: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Entries of SIZE bytes from a table whose address is stored at `header`, in the layout that `index` has."""
    address = tl.load(header.to(tl.pointer_type(tl.int64)) + tl.arange(0, 1))
    return load_read_only(address + index.to(tl.uint32).to(tl.int64) * SIZE, SIZE)


@triton.jit
def shift_signs(signs: tl.tensor) -> tl.tensor:
    """signs[:, :, None] << (15, 13, 11, 9), by joins, which keep the four results in one lane."""
    shifted = tl.join(tl.join(signs << 15, signs << 11), tl.join(signs << 13, signs << 9))
    return shifted.reshape(signs.shape[0], signs.shape[1], 4)
