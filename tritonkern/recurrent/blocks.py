"""Loads and stores of one chunk's block: of the tokens [T, heads * dim], or of a scratch buffer.

An argument is a pointer. Only on Hopper may it be a TMA descriptor (tma.py); that branch is taken at compile time.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.sequences import TokenRows
from tritonkern.recurrent.tma import scratch_descriptor, tma_load_tokens, tma_store_tokens, token_descriptor
from tritonkern.runtime.lang.common import downcast


def token_blocks(tokens: TokenRows, chunk: int, block: int, use_tma: bool) -> tuple[Any, int]:
    """The two kernel arguments, tensor and stride, for blocks [chunk, block] of x [batch, T, heads, dim]."""
    x, stride = tokens
    descriptor = token_descriptor(x, stride, chunk, block) if use_tma and x is not None else None
    return tokens if descriptor is None else (descriptor, 0)


def scratch_blocks(scratch: Tensor | None, rows: int, use_tma: bool) -> Any:
    """The kernel argument for reading or writing scratch [..., chunk], `rows` rows at a time."""
    return scratch_descriptor(scratch, rows) if use_tma and scratch is not None and scratch.numel() else scratch


@triton.jit
def _token_pointers(
    x: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor, column: tl.tensor,
    DIM: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    token, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = token < end - first
    if tl.constexpr(DIM) % BLOCK != 0:
        mask &= column + columns < DIM
    return x + (first.to(tl.int64) * stride + (head * DIM + column)) + (token * stride + columns), mask


@triton.jit
def load_tokens(
    x: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor, column: tl.tensor,
    DIM: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[CHUNK, BLOCK] of one head, from token `first` and `column` on. It is zero from token `end` and column DIM on."""
    if isinstance(x, tl.tensor_descriptor):
        block = tma_load_tokens(x, first, end, head * DIM + column, CHUNK, BLOCK)
    else:
        pointers, mask = _token_pointers(x, stride, first, end, head, column, DIM, CHUNK, BLOCK)
        block = tl.load(pointers, mask, 0.0)
    return block


@triton.jit
def store_tokens(
    x: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor, column: tl.tensor,
    DIM: tl.constexpr, block: tl.tensor,
) -> None:  # fmt: skip
    if isinstance(x, tl.tensor_descriptor):
        tma_store_tokens(x, first, end, head, column, DIM, block)
    else:
        pointers, mask = _token_pointers(x, stride, first, end, head, column, DIM, block.shape[0], block.shape[1])
        tl.store(pointers, downcast(block, x.dtype.element_ty), mask)


@triton.jit
def _scratch_pointers(scratch: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    offsets = tl.arange(0, ROWS)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    return scratch + index.to(tl.int64) * (ROWS * CHUNK) + offsets


@triton.jit
def load_scratch(scratch: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Block number `index`, [ROWS, CHUNK]."""
    if isinstance(scratch, tl.tensor_descriptor):
        block = scratch.load([index * ROWS, 0])
    else:
        block = tl.load(_scratch_pointers(scratch, index, ROWS, CHUNK))
    return block


@triton.jit
def store_scratch(scratch: tl.tensor, index: tl.tensor, block: tl.tensor) -> None:
    if isinstance(scratch, tl.tensor_descriptor):
        scratch.store([index * block.shape[0], 0], downcast(block, scratch.dtype))
    else:
        pointers = _scratch_pointers(scratch, index, block.shape[0], block.shape[1])
        tl.store(pointers, downcast(block, scratch.dtype.element_ty))
