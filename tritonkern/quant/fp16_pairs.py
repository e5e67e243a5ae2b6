"""Triton functions on two fp16 values in one 32-bit register, and the bit operations that go with them.

The magic-number trick turns a small integer into fp16 with no conversion: OR it into the mantissa of a power of two,
and subtract that power. Both steps take two weights at once.

LLVM fuses these into AMD's single instructions. On NVIDIA it does not, so there they are PTX.
"""

import triton
import triton.language as tl

from tritonkern.runtime.lang.common import fma
from tritonkern.runtime.lang.nvidia import fma_f16x2, has_ptx, lop3

BOTH_HALVES = tl.constexpr(0x10001)
LOW_BYTES = tl.constexpr(0xFF00FF)
FP16_1024 = tl.constexpr(0x6400)


@triton.jit
def low_half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def halves(pairs: tl.tensor) -> tl.tensor:
    """int32 [...] -> fp16 [..., 2]."""
    return tl.join(low_half(pairs), low_half(pairs >> 16))


@triton.jit
def magic_pairs(like: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """In both halves, the power of two whose mantissa bit BIT is worth 1: 1024 for bit 0, and 64 for bit 4."""
    return tl.full(like.shape, (FP16_1024 - (BIT << 10)) * BOTH_HALVES, tl.int32)


@triton.jit
def halves_minus(pairs: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    biased = halves(pairs)
    return biased - tl.full(biased.shape, VALUE, tl.float16)


@triton.jit
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Two of [rows, chunk, j // 2, t, h] -> [rows, chunk, j // 2, j % 2, t, h]. That is K's order: see layout.py."""
    return tl.join(even, odd).permute(0, 1, 2, 5, 3, 4)


@triton.jit
def and_or(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
    return lop3(words, MASK, others, "0xEA") if has_ptx() else words & MASK | others


@triton.jit
def and_xor(words: tl.tensor, MASK: tl.constexpr, FLIPS: tl.constexpr) -> tl.tensor:
    return lop3(words, MASK, tl.full(words.shape, FLIPS, tl.int32), "0x6A") if has_ptx() else words & MASK ^ FLIPS


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in fp16."""
    return fma_f16x2(a, b, c) if has_ptx() else fma(a, b, c)
