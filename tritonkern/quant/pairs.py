"""Single instructions that decoding needs, most of them on two fp16 values in one 32-bit register.

LLVM finds those that AMD has. On NVIDIA it does not, so there they are spelled out.
"""

import triton
import triton.language as tl

from tritonkern.runtime.lang.common import fma
from tritonkern.runtime.lang.nvidia import has_ptx


@triton.jit
def low_half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def halves(pairs: tl.tensor) -> tl.tensor:
    """int32 [...] -> fp16 [..., 2]."""
    return tl.join(low_half(pairs), low_half(pairs >> 16))


@triton.jit
def and_or(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
    """words & MASK | others."""
    if has_ptx():
        operands = words, tl.full(words.shape, MASK, tl.int32), others
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        result = words & MASK | others
    return result


@triton.jit
def and_xor(words: tl.tensor, MASK: tl.constexpr, FLIPS: tl.constexpr) -> tl.tensor:
    """words & MASK ^ FLIPS."""
    if has_ptx():
        operands = words, tl.full(words.shape, MASK, tl.int32), tl.full(words.shape, FLIPS, tl.int32)
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        result = words & MASK ^ FLIPS
    return result


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in fp16."""
    if has_ptx():
        result = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", (a, b, c), tl.float16, True, 2)
    else:
        result = fma(a, b, c)
    return result


@triton.jit
def read_constant(address: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """PTX only. A load of SIZE bytes from int64 addresses that, unlike `tl.load`, imposes no layout."""
    if SIZE == 8:
        result = tl.inline_asm_elementwise(
            "ld.global.nc.L1::evict_last.b64 $0, [$1];", "=l,l", (address,), tl.int64, True, 1
        )
    else:
        result = tl.inline_asm_elementwise(
            "ld.global.nc.L1::evict_last.b32 $0, [$1];", "=r,l", (address,), tl.int32, True, 1
        )
    return result


@triton.jit
def prefetch_bytes(first: tl.tensor, count: tl.tensor) -> None:
    """Hopper only. Have the program's first thread ask for `count` bytes, a multiple of 16, in the L2 cache."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;}",
        "=&r,l,r", (first, count), tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """PTX only. Byte i of the result is the one of eight that nibble i of `picks` names, or from 8 on, its sign."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (low, high, picks), tl.int32, True, 1)
