"""Every address in the paged KV cache, whose layout is in ref/attention.py.

A block of BLOCK_N keys lies within one page, so it needs one entry of the block table, and is contiguous in memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritonkern.ref import attention as reference
from tritonkern.runtime.lang.common import downcast

Q8_0_BLOCK = tl.constexpr(reference.Q8_0_BLOCK)


class CachePointers(NamedTuple):
    k: tl.tensor
    v: tl.tensor  # None in a latent cache. A Triton tuple has an attribute `values` of its own
    scales: tl.tensor  # None unless it is q8_0


@triton.jit
def _value_offsets(
    rows: tl.tensor, columns: tl.tensor, HEAD_DIM: tl.constexpr, VALUE_TOKENS: tl.constexpr
) -> tl.tensor:
    return rows // VALUE_TOKENS * (VALUE_TOKENS * HEAD_DIM) + columns * VALUE_TOKENS + rows % VALUE_TOKENS


@triton.jit
def load_block(
    cache: CachePointers, row: tl.tensor, count: tl.tensor, column: tl.tensor, IS_VALUE: tl.constexpr,
    BLOCK_D: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_N, BLOCK_D] keys or values in 16 bits, from `column` and from `row` of [pages * kv_heads * page_size].

    Unless `count` is None, values from that one on are zero, and keys are anything. q8_0 is dequantized here.
    S is the kernel's AttentionSizes.
    """
    HEAD_DIM: tl.constexpr = S.HEAD_DIM
    BLOCK_N: tl.constexpr = S.BLOCK_N
    rows, columns = tl.arange(0, BLOCK_N)[:, None], column + tl.arange(0, BLOCK_D)[None, :]
    if IS_VALUE and cache.v is not None:
        offsets = _value_offsets(rows, columns, HEAD_DIM, S.VALUE_TOKENS)
        block = tl.load(cache.v + row * HEAD_DIM + offsets, columns < HEAD_DIM, 0)
    else:
        block = tl.load(cache.k + row * HEAD_DIM + (rows * HEAD_DIM + columns), columns < HEAD_DIM, 0)
    if cache.scales is not None:
        GROUPS: tl.constexpr = (HEAD_DIM + Q8_0_BLOCK - 1) // Q8_0_BLOCK
        scales = cache.scales + row * 2 * GROUPS
        if IS_VALUE and cache.v is not None:
            scales += GROUPS
        groups = column // Q8_0_BLOCK + tl.arange(0, BLOCK_D // Q8_0_BLOCK)[None, :]
        factors = tl.load(scales + (rows * 2 * GROUPS + groups), groups < GROUPS, 0.0)[:, :, None]
        codes = tl.reshape(block, BLOCK_N, BLOCK_D // Q8_0_BLOCK, Q8_0_BLOCK)
        if S.SOFTWARE_BF16:
            # Scales that are half an ulp larger make truncation as good as rounding, and save an add a value.
            bits = (codes.to(tl.float32) * (factors.to(tl.float32) * (1 + 2**-8.5))).to(tl.uint32, bitcast=True)
            # A no-op. Without it, Triton dequantizes after the block has passed through LDS, so in every wave.
            bits = tl.sum(tl.reshape(bits, BLOCK_N, BLOCK_D, 1), 2)
            block = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        else:
            block = tl.reshape(codes.to(tl.bfloat16) * factors, BLOCK_N, BLOCK_D)
    if IS_VALUE and count is not None:
        # The rest of a page may hold another request's NaNs. A mask on the load would cut it into 16-bit pieces.
        if count < BLOCK_N:
            block = tl.where(rows < count, block, tl.zeros_like(block))
    return block


@triton.jit
def store_token(
    cache: CachePointers, x: tl.tensor, pages: tl.tensor, row: tl.tensor, kept: tl.tensor, IS_VALUE: tl.constexpr,
    HEAD_DIM: tl.constexpr, VALUE_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Write a token's float32 x [kv_heads, BLOCK_D] to `row` of its heads' `pages`, given by their first rows."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if cache.scales is None:
        stored = downcast(x, cache.k.dtype.element_ty)
    else:
        GROUPS: tl.constexpr = (HEAD_DIM + Q8_0_BLOCK - 1) // Q8_0_BLOCK
        grouped = tl.reshape(tl.where(columns < HEAD_DIM, x, 0.0), x.shape[0], x.shape[1] // Q8_0_BLOCK, Q8_0_BLOCK)
        # int8 has no NaN and `tl.max` skips it. An infinite scale carries it on.
        magnitudes = tl.where(grouped == grouped, tl.abs(grouped), float("inf"))
        factors = downcast(tl.max(magnitudes, 2) / 127, tl.bfloat16)
        groups = tl.arange(0, x.shape[1] // Q8_0_BLOCK)[None, :]
        tl.store(cache.scales + ((pages + row) * 2 + IS_VALUE) * GROUPS + groups, factors, kept & (groups < GROUPS))
        divisors = factors.to(tl.float32)[:, :, None]
        # 16-bit inputs often fall exactly between two codes, where an approximate quotient would choose either.
        codes = tl.floor(tl.div_rn(grouped, tl.where(divisors > 0, divisors, 1.0)) + 0.5)
        stored = tl.reshape(tl.clamp(codes, -127.0, 127.0).to(tl.int8), x.shape)
    if IS_VALUE:
        pointers = cache.v + pages * HEAD_DIM + _value_offsets(row, columns, HEAD_DIM, VALUE_TOKENS)
    else:
        pointers = cache.k + (pages + row) * HEAD_DIM + columns
    tl.store(pointers, stored, kept & (columns < HEAD_DIM))
