"""Inverts a chunk's unit triangular matrix by block substitution, with dots alone."""

import triton
import triton.language as tl

from tritonkern.recurrent.chunks import chunk_dot

# The smallest matrix that every GPU's matrix instructions take.
BASE = tl.constexpr(16)


@triton.jit
def invert_triangular(upper: tl.tensor, DOT_DTYPE: tl.constexpr) -> tl.tensor:
    """(I - upper)^-1 for a strictly upper triangular matrix, from its diagonal blocks of 4, then of 16.

    A power series over the whole matrix would be shorter, but its terms are huge when keys are alike.
    """
    size: tl.constexpr = upper.shape[0]
    count: tl.constexpr = size // BASE
    block, i = tl.arange(0, count), tl.arange(0, BASE)
    on_diagonal = block[:, None, None, None] == block[None, None, :, None]
    blocks = tl.sum(tl.where(on_diagonal, tl.reshape(upper, (count, BASE, count, BASE)), 0.0), 2)

    identity = tl.broadcast_to(tl.where(i[None, :, None] == i[None, None, :], 1.0, 0.0), blocks.shape)
    is_near = i[None, :, None] // 4 == i[None, None, :] // 4
    near = tl.where(is_near, blocks, 0.0)
    inverse = identity + near
    for _ in tl.static_range(2):
        inverse = chunk_dot(inverse, near, identity, DOT_DTYPE)
    inverse = _merge(inverse, tl.where(is_near, 0.0, blocks), 4, DOT_DTYPE)

    if count > 1:
        # A dot copies the blocks along their rows without leaving the matrix cores' register layout.
        j = tl.arange(0, size)
        copies = tl.where(i[:, None] == j[None, :] % BASE, 1.0, 0.0)
        is_inside = j[:, None] // BASE == j[None, :] // BASE
        diagonal = tl.where(is_inside, chunk_dot(tl.reshape(inverse, (size, BASE)), copies, None, DOT_DTYPE), 0.0)
        inverse = _merge(diagonal, tl.where(is_inside, 0.0, upper), count, DOT_DTYPE)
    return tl.reshape(inverse, (size, size))


@triton.jit
def _merge(diagonal: tl.tensor, rest: tl.tensor, BLOCKS: tl.constexpr, DOT_DTYPE: tl.constexpr) -> tl.tensor:
    """Block substitution from the inverses D of BLOCKS diagonal blocks: each pass of X = D + X rest D solves one."""
    inverse, link = diagonal, chunk_dot(rest, diagonal, None, DOT_DTYPE)
    for _ in tl.static_range(BLOCKS - 1):
        inverse = chunk_dot(inverse, link, diagonal, DOT_DTYPE)
    return inverse
