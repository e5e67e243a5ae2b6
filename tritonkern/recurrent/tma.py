"""Hopper only: the loads and stores of blocks.py through TMA tensor descriptors.

TMA computes the addresses and masks in hardware. A scan has one program on each SM, so every instruction that it spent
on them would lengthen its sequential chain.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonkern.runtime.internals import create_ragged_descriptor, to_ragged_indices
from tritonkern.runtime.lang.common import downcast


def token_descriptor(x: Tensor, stride: int, chunk: int, block: int) -> Any:
    """For blocks [chunk, block] of x [batch, T, heads, dim], or None if x lacks the alignment that TMA needs."""
    if create_ragged_descriptor is None:
        return None
    if 0 in (stride, x.numel()) or x.shape[3] % block or x.data_ptr() % 16 or stride * x.element_size() % 16:
        return None
    rows = x.as_strided((x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]), (stride, 1))
    return create_ragged_descriptor(rows, [chunk, block])


def scratch_descriptor(scratch: Tensor, rows: int) -> Any:
    """For blocks [rows, chunk] of scratch [..., chunk]."""
    return TensorDescriptor.from_tensor(scratch.flatten(0, -2), [rows, scratch.shape[-1]])


@triton.jit
def _coordinates(first: tl.tensor, end: tl.tensor, column: tl.tensor) -> tl.tuple:
    """A ragged descriptor has two extra axes, through which the hardware masks the tokens from `end` on."""
    outer, middle, row = to_ragged_indices(first, end - first, 0)
    return outer, middle, row, column


@triton.jit
def tma_load_tokens(
    x: tl.tensor, first: tl.tensor, end: tl.tensor, column: tl.tensor, CHUNK: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    return tl.reshape(x.load(_coordinates(first, end, column)), (CHUNK, BLOCK))


@triton.jit
def tma_store_tokens(
    x: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor, column: tl.tensor, DIM: tl.constexpr,
    block: tl.tensor,
) -> None:  # fmt: skip
    box = tl.reshape(downcast(block, x.dtype), (1, 1, block.shape[0], block.shape[1]))
    x.store(_coordinates(first, end, head * DIM + column), box)
