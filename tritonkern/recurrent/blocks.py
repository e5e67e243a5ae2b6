"""Loads and stores of one chunk's block, through pointers or, where a tile asks for them, tensor descriptors.

A descriptor hands addresses and masks to the card's copy engine. A scan has one program on each compute unit, so
every instruction that it spends on them would lengthen its sequential chain.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkern.runtime.lang.common import downcast


def token_blocks(tokens: tuple[Tensor | None, int], chunk: int, block: int, descriptors: bool) -> tuple[Any, int]:
    """The two kernel arguments for blocks [chunk, block] of the `token_rows` of x [batch, T, heads, dim]."""
    x, stride = tokens
    if x is None or not descriptors or 0 in (stride, x.numel()):
        return x, stride
    if x.shape[3] % block or x.data_ptr() % 16 or stride * x.element_size() % 16:
        return x, stride
    rows = x.as_strided((x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]), (stride, 1))
    return create_ragged_descriptor(rows, [chunk, block]), 0


def scratch_blocks(scratch: Tensor | None, rows: int, descriptors: bool) -> Any:
    """The kernel argument for reading or writing scratch [..., chunk], `rows` rows at a time."""
    if scratch is None or not descriptors or scratch.numel() == 0:
        return scratch
    return TensorDescriptor.from_tensor(scratch.flatten(0, -2), [rows, scratch.shape[-1]])


@triton.jit
def _coordinates(first: tl.tensor, end: tl.tensor, column: tl.tensor) -> tl.tuple:
    outer, middle, row = to_ragged_indices(first, end - first, 0)
    return outer, middle, row, column


@triton.jit
def _locate(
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
        block = tl.reshape(x.load(_coordinates(first, end, head * DIM + column)), (CHUNK, BLOCK))
    else:
        pointers, mask = _locate(x, stride, first, end, head, column, DIM, CHUNK, BLOCK)
        block = tl.load(pointers, mask, 0.0)
    return block


@triton.jit
def store_tokens(
    x: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor, column: tl.tensor,
    DIM: tl.constexpr, block: tl.tensor,
) -> None:  # fmt: skip
    if isinstance(x, tl.tensor_descriptor):
        box = tl.reshape(downcast(block, x.dtype), (1, 1, block.shape[0], block.shape[1]))
        x.store(_coordinates(first, end, head * DIM + column), box)
    else:
        pointers, mask = _locate(x, stride, first, end, head, column, DIM, block.shape[0], block.shape[1])
        tl.store(pointers, downcast(block, x.dtype.element_ty), mask)


@triton.jit
def _scratch_pointers(scratch: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    cells = tl.arange(0, ROWS)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    return scratch + index.to(tl.int64) * (ROWS * CHUNK) + cells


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
