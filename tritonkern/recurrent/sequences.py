"""Finds a chunk's tokens in a plain or a varlen batch, without reading the device from the host.

Kernels see the batch as one flat run of tokens. A chunk is up to `size` tokens of one sequence. SSD's segments are
found in the same way, as chunks of a larger size.

In a varlen batch, the chunks of sequence s are numbered from cu_seqlens[s] // size + s. So every sequence has enough
numbers, at least one, with no prefix sum. The numbers that are left over belong to empty chunks.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.launch import ceil_div

MAX_TOKENS = 1 << 30
# Offsets inside a chunk have 32 bits. Only the chunk's own offset has 64.
MAX_TOKEN_STRIDE = 1 << 22

# A tensor [batch, T, ...] or None, and the stride between its tokens: two kernel arguments.
TokenRows = tuple[Tensor | None, int]


class ChunkBounds(NamedTuple):
    """Token numbers count through the whole batch."""

    sequence: tl.tensor
    start: tl.tensor  # the sequence's first token
    end: tl.tensor  # one past the sequence's last token
    first: tl.tensor  # the chunk's first token, which is at or past `end` if the chunk is empty


def count_varlen(cu_seqlens: Tensor | None) -> int:
    """The sequences of a varlen batch, or 0 for a plain one."""
    return 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else count_varlen(cu_seqlens)


def check_sequences(
    x: Tensor, cu_seqlens: Tensor | None, initial_state: Tensor | None, state_shape: tuple[int, ...]
) -> None:
    if x.shape[0] * x.shape[1] > MAX_TOKENS:
        raise ValueError(f"the input has {x.shape[0] * x.shape[1]} tokens; expected at most {MAX_TOKENS}")
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), INDICES, x.device)
        if cu_seqlens.shape[0] < 2:
            raise ValueError(f"cu_seqlens has {cu_seqlens.shape[0]} entries; expected at least a start and an end")
        if x.shape[0] != 1:
            raise ValueError(f"the batch is {x.shape[0]}; expected 1, since cu_seqlens packs the sequences")
    if initial_state is not None:
        check_tensor("initial_state", initial_state, (count_sequences(x, cu_seqlens), *state_shape), device=x.device)


def new_results(x: Tensor, cu_seqlens: Tensor | None, *state_shape: int) -> tuple[Tensor, Tensor]:
    """An output like x, and a state for each sequence."""
    return x.new_empty(*x.shape), x.new_empty(count_sequences(x, cu_seqlens), *state_shape, dtype=torch.float32)


def contiguous_or_none(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def token_rows(x: Tensor | None) -> TokenRows:
    """x [batch, T, ...] and the stride between its tokens. A slice of a projection is read in place.

    Any other view, with gaps inside a token or between batch rows, is copied.
    """
    if x is None:
        return None, 0
    if x.is_contiguous():
        return x, math.prod(x.shape[2:])
    shape, strides = x.shape, x.stride()
    token_size, dense = 1, True
    for axis in range(len(shape) - 1, 1, -1):
        dense &= shape[axis] == 1 or strides[axis] == token_size
        token_size *= shape[axis]
    stride = strides[0] if shape[1] == 1 and shape[0] > 1 else strides[1]
    if dense and stride <= MAX_TOKEN_STRIDE and (shape[0] == 1 or strides[0] == shape[1] * stride):
        return x, stride
    return x.contiguous(), token_size


def count_chunks(x: Tensor, cu_seqlens: Tensor | None, size: int, rows_per_token: int = 1) -> int:
    if cu_seqlens is None:
        return x.shape[0] * max(ceil_div(x.shape[1] * rows_per_token, size), 1)
    return x.shape[1] * rows_per_token // size + count_varlen(cu_seqlens)


@triton.jit
def sequence_bounds(
    cu_seqlens: tl.tensor, sequence: tl.tensor, length: tl.tensor, ROWS_PER_TOKEN: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first token and its end. They stay inside the input whatever cu_seqlens holds."""
    if cu_seqlens is None:
        start = sequence * length
        end = start + length
    else:
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence) * ROWS_PER_TOKEN, 0), length).to(tl.int32)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1) * ROWS_PER_TOKEN, start), length).to(tl.int32)
    return start, end


@triton.jit
def first_chunk_index(
    cu_seqlens: tl.tensor, sequence: tl.tensor, start: tl.tensor, length: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """The number of a sequence's first chunk. `start` is its first token, and `length` the batch's T."""
    if cu_seqlens is None:
        first = sequence * tl.maximum(tl.cdiv(length, size), 1)
    else:
        first = start // size + sequence
    return first


@triton.jit
def find_chunk(
    cu_seqlens: tl.tensor, chunk: tl.tensor, sequences: tl.tensor, length: tl.tensor, size: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr = 1,
) -> ChunkBounds:  # fmt: skip
    """Where chunk number `chunk` lies, in a batch of `sequences` sequences whose T is `length`.

    If each token of `cu_seqlens` stands for ROWS_PER_TOKEN rows, then `length`, `size` and the result count rows.
    """
    if cu_seqlens is None:
        sequence = chunk // tl.maximum(tl.cdiv(length, size), 1)
    else:
        # A binary search, in which each probe waits for memory. If `size` covers the whole input, these bounds leave no
        # probe to make.
        sequence, high = tl.maximum(chunk - length // size, 0), tl.minimum(chunk + 1, sequences)
        while high - sequence > 1:
            middle = (sequence + high) // 2
            reached = tl.load(cu_seqlens + middle) * ROWS_PER_TOKEN // size + middle <= chunk
            sequence, high = tl.where(reached, middle, sequence), tl.where(reached, high, middle)
    start, end = sequence_bounds(cu_seqlens, sequence, length, ROWS_PER_TOKEN)
    index = chunk - first_chunk_index(cu_seqlens, sequence, start, length, size)
    inside = (index >= 0) & (index <= (end - start) // size)
    return ChunkBounds(sequence, start, end, tl.where(inside, start + index * size, end + 1))
