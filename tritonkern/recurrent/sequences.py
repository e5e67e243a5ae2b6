"""Batched and packed sequences, seen as one run of tokens that is cut into pieces without reading the device.

In a pack, the pieces of sequence s are numbered from cu_seqlens[s] // size + s. That leaves room for all of them, and
for at least one, and needs no prefix sum. The numbers that are left over belong to empty pieces.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.launch import ceil_div

MAX_TOKENS = 1 << 30
# Offsets inside a chunk have 32 bits. Only the chunk's own offset has 64.
MAX_TOKEN_STRIDE = 1 << 22


def count_packed(cu_seqlens: Tensor | None) -> int:
    return 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else count_packed(cu_seqlens)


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


def packed(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def token_rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    """x [batch, T, ...] and the stride between its tokens. A slice of a projection is used where it lies.

    Any other view, with gaps inside a token or between batch rows, is copied.
    """
    if x is None:
        return None, 0
    if x.is_contiguous():
        return x, math.prod(x.shape[2:])
    shape, strides = x.shape, x.stride()
    width, dense = 1, True
    for axis in range(len(shape) - 1, 1, -1):
        dense &= shape[axis] == 1 or strides[axis] == width
        width *= shape[axis]
    stride = strides[0] if shape[1] == 1 and shape[0] > 1 else strides[1]
    if dense and stride <= MAX_TOKEN_STRIDE and (shape[0] == 1 or strides[0] == shape[1] * stride):
        return x, stride
    return x.contiguous(), width


def count_pieces(x: Tensor, cu_seqlens: Tensor | None, size: int) -> int:
    if cu_seqlens is None:
        return x.shape[0] * max(ceil_div(x.shape[1], size), 1)
    return x.shape[1] // size + count_packed(cu_seqlens)


@triton.jit
def sequence_bounds(cu_seqlens: tl.tensor, sequence: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first token and its end. They stay inside the input whatever cu_seqlens holds."""
    if cu_seqlens is None:
        start = sequence * length
        end = start + length
    else:
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), length).to(tl.int32)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1), start), length).to(tl.int32)
    return start, end


@triton.jit
def first_piece(
    cu_seqlens: tl.tensor, sequence: tl.tensor, start: tl.tensor, length: tl.tensor, size: tl.tensor
) -> tl.tensor:
    if cu_seqlens is None:
        first = sequence * tl.maximum(tl.cdiv(length, size), 1)
    else:
        first = start // size + sequence
    return first


@triton.jit
def find_piece(
    cu_seqlens: tl.tensor, piece: tl.tensor, sequences: tl.tensor, length: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A piece's sequence, that sequence's bounds, and the piece's first token, which is past the end if it is empty."""
    if cu_seqlens is None:
        sequence = piece // tl.maximum(tl.cdiv(length, size), 1)
    else:
        # Each probe waits for memory. When pieces are as long as the input, these bounds leave none to make.
        sequence, beyond = tl.maximum(piece - length // size, 0), tl.minimum(piece + 1, sequences)
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(cu_seqlens + middle) // size + middle <= piece
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    start, end = sequence_bounds(cu_seqlens, sequence, length)
    index = piece - first_piece(cu_seqlens, sequence, start, length, size)
    inside = (index >= 0) & (index <= (end - start) // size)
    return sequence, start, end, tl.where(inside, start + index * size, end + 1)
