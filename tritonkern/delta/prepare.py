"""The part of the chunked delta rule that needs no state, and so runs on all chunks at once.

Let error[j] be v[j] less what the state from before the chunk predicts for it. Each token also sees the updates of the
tokens before it in the chunk, which is a triangular system. Its solution is folded into two matrices [j, i]:

    outputs[i] += sum over j of error[j] * scores[j, i]
    state += sum over i and j of k[i] (error[j] * solve[j, i])^T
"""

import triton
import triton.language as tl

from tritonkern.delta.gates import SHRINK, inverse_norm, load_decay_constants, log_decay_and_rate
from tritonkern.recurrent.chunks import chunk_mask, chunk_pointers, fade_between, product, running_decay
from tritonkern.recurrent.sequences import find_piece
from tritonkern.runtime.primitives import await_inputs, exponent_of, narrow, power_of_two

# The rows of `gates` [chunks, heads, GATE_ROWS, CHUNK]: what is left of the old state at each token, and that times
# the factor of the token's key and of its query.
FADE, KEY_FADE, QUERY_FADE, GATE_ROWS = map(tl.constexpr, range(4))
# The smallest matrix that every card's matrix instructions take.
BASE = tl.constexpr(16)


@triton.jit(do_not_specialize=["sequences", "length", "cu_seqlens", "g", "g_stride", "beta", "beta_stride"])
def delta_prepare_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor,
    g: tl.tensor, g_stride: tl.tensor, beta: tl.tensor, beta_stride: tl.tensor, A: tl.tensor, dt_bias: tl.tensor,
    gates: tl.tensor, solve: tl.tensor, scores: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_KEY: tl.constexpr, CHUNK: tl.constexpr,
    TILED: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one chunk of one key head, and then each value head that reads it.

    Rows of q and k are scaled to about 1, so that the system for bf16 inputs can be solved in the finer fp16.
    """
    await_inputs()
    chunk, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    _, _, end, first = find_piece(cu_seqlens, chunk, sequences, length, CHUNK)
    if first >= end:
        return
    operand: tl.constexpr = tl.float16 if solve.dtype.element_ty == tl.bfloat16 else tl.float32
    readers: tl.constexpr = HEADS // KEY_HEADS
    head_step: tl.constexpr = KEY_HEADS if TILED else 1
    head = key_head if TILED else key_head * readers
    i, n = tl.arange(0, CHUNK), tl.arange(0, BLOCK_KEY)
    has_token, has_key = i < end - first, chunk_mask(end - first, n, KEY_DIM, CHUNK)

    keys = tl.load(chunk_pointers(k + key_head * KEY_DIM, k_stride, first, n, CHUNK), has_key, 0.0)
    queries = tl.load(chunk_pointers(q + key_head * KEY_DIM, q_stride, first, n, CHUNK), has_key, 0.0)
    g += (first + i).to(tl.int64) * g_stride
    beta += (first + i).to(tl.int64) * beta_stride
    upcoming = _load_gates(g, beta, A, dt_bias, head, has_token)
    keys, key_exponent, key_factor = _scale_rows(keys, operand, NORMALIZE)
    queries, query_exponent, query_factor = _scale_rows(queries, operand, NORMALIZE)
    query_factor *= scale
    key_size, query_size = key_factor * power_of_two(key_exponent), query_factor * power_of_two(query_exponent)
    overlap = narrow(tl.where(i[:, None] < i[None, :], product(keys, keys.T, None, operand), 0.0), operand)
    attention = narrow(product(keys, queries.T, None, operand), operand)

    for reader in range(readers):
        raw_decay, raw_rate, constants = upcoming
        place = chunk.to(tl.int64) * HEADS + head
        head += tl.where(reader + 1 < readers, head_step, 0)
        upcoming = _load_gates(g, beta, A, dt_bias, head, has_token)
        log_decay, rate = log_decay_and_rate(raw_decay, raw_rate, constants, A is not None, SIGMOID)
        decay, residue, later = running_decay(tl.where(has_token, log_decay, 0.0))
        row, fade = gates + place * (GATE_ROWS * CHUNK) + i, tl.exp2(decay)
        tl.store(row + FADE * CHUNK, fade)
        tl.store(row + KEY_FADE * CHUNK, fade * key_factor)
        tl.store(row + QUERY_FADE * CHUNK, fade * query_factor)

        between = fade_between(decay, residue if operand == tl.float32 else None)
        mix = narrow(attention.to(tl.float32) * between, operand)
        rate *= key_size
        inverse = _invert(overlap.to(tl.float32) * between * -(rate * key_size)[None, :], operand)
        square = place * (CHUNK * CHUNK) + (i[:, None] * CHUNK + i[None, :])
        to_state = inverse * rate[:, None] * (tl.exp2(later) * power_of_two(-key_exponent))[None, :]
        tl.store(solve + square, narrow(to_state, solve.dtype.element_ty))
        to_outputs = product(inverse, mix, None, operand) * rate[:, None] * query_size[None, :]
        tl.store(scores + square, narrow(to_outputs, scores.dtype.element_ty))


@triton.jit
def _load_gates(
    g: tl.tensor, beta: tl.tensor, A: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, has_token: tl.tensor
) -> tl.tuple:
    """They are loaded a head ahead, which hides their latency."""
    constants = load_decay_constants(A, dt_bias, head)
    return tl.load(g + head, has_token, 0.0), tl.load(beta + head, has_token, 0.0), constants


@triton.jit
def _scale_rows(x: tl.tensor, OPERAND: tl.constexpr, NORMALIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """x / 2^exponent with each row's largest value from 1 to 2, the exponents, and the factor that NORMALIZE gives x."""
    x = x.to(tl.float32)
    exponent = tl.minimum(tl.maximum(exponent_of(tl.max(tl.abs(x), 1)), -110), 110)
    x *= power_of_two(-exponent)[:, None]
    factor = tl.full(exponent.shape, 1.0, tl.float32)
    if NORMALIZE:
        shrunk = power_of_two(exponent) * SHRINK
        factor = inverse_norm(tl.sum(x * x, 1) * shrunk * shrunk)
    return narrow(x, OPERAND), exponent, factor


@triton.jit
def _invert(upper: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """(I - upper)^-1 for a strictly upper triangular matrix, from its diagonal blocks of 4, then of 16.

    A power series over the whole matrix would be shorter, but its terms are huge when keys are alike.
    """
    size: tl.constexpr = upper.shape[0]
    count: tl.constexpr = size // BASE
    block, i = tl.arange(0, count), tl.arange(0, BASE)
    on_diagonal = block[:, None, None, None] == block[None, None, :, None]
    upper = tl.reshape(upper, (count, BASE, count, BASE))
    blocks = tl.sum(tl.where(on_diagonal, upper, 0.0), 2)

    identity = tl.broadcast_to(tl.where(i[None, :, None] == i[None, None, :], 1.0, 0.0), blocks.shape)
    is_near = i[None, :, None] // 4 == i[None, None, :] // 4
    near = tl.where(is_near, blocks, 0.0)
    inverse = identity + near
    for _ in tl.static_range(2):
        inverse = product(inverse, near, identity, OPERAND)
    inverse = _merge(inverse, tl.where(is_near, 0.0, blocks), 4, OPERAND)

    inverse = tl.reshape(tl.where(on_diagonal, inverse[:, :, None, :], 0.0), (size, size))
    return _merge(inverse, tl.reshape(tl.where(on_diagonal, 0.0, upper), (size, size)), count, OPERAND)


@triton.jit
def _merge(diagonal: tl.tensor, rest: tl.tensor, BLOCKS: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """Block substitution: from the inverses of BLOCKS diagonal blocks, X = diagonal + X rest diagonal gains one a round."""
    inverse = diagonal
    if BLOCKS > 1:
        link = product(rest, diagonal, None, OPERAND)
        for _ in tl.static_range(BLOCKS - 1):
            inverse = product(inverse, link, diagonal, OPERAND)
    return inverse
