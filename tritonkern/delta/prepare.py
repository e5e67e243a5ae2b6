"""The first kernel of the chunked delta rule: what needs no state, for all chunks at once.

Let error[j] be v[j] less what the state from before the chunk, decayed up to token j, predicts for k[j]. Each token
also sees the updates of the tokens before it in the chunk, which is a triangular system (the WY representation). Its
solution is folded into `scores` [chunks, heads, CHUNK, CHUNK] and `solved_keys` [batch, T, heads, key_dim], so that the
inter-chunk scan is left with

    outputs[i] += sum over j of error[j] * scores[j, i]
    state += sum over j of solved_keys[j] error[j]^T

The updates themselves are never rounded to bf16. When keys are alike they are large and nearly cancel.

Except on Hopper (nvidia.py), UNDECAYED is False and `phase_start` is None.
"""

import triton
import triton.language as tl

from tritonkern.delta.gates import (
    COUPLING,
    GATE_ROWS,
    KEY_DECAY,
    LOG2_DECAY,
    QUERY_DECAY,
    QUERY_SIZE,
    RATE,
    RESIDUE,
    SHRINK,
    TO_END,
    inverse_norm,
    load_decay_constants,
    log_decay_and_rate,
)
from tritonkern.delta.inverse import invert_triangular
from tritonkern.delta.nvidia import solve_undecayed
from tritonkern.recurrent.blocks import store_scratch, store_tokens
from tritonkern.recurrent.chunks import chunk_dot, cumulative_decay, decay_matrix
from tritonkern.recurrent.sequences import find_chunk
from tritonkern.recurrent.state import inner_products, load_keys
from tritonkern.runtime.lang.common import downcast, exponent_of, power_of_two
from tritonkern.runtime.lang.nvidia import pdl_wait


@triton.jit(
    do_not_specialize=["sequences", "length", "cu_seqlens", "phase_start", "g", "g_stride", "beta", "beta_stride"]
)
def delta_prepare_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor,
    g: tl.tensor, g_stride: tl.tensor, beta: tl.tensor, beta_stride: tl.tensor, A: tl.tensor, dt_bias: tl.tensor,
    gates: tl.tensor, solved_keys: tl.tensor, solved_stride: tl.tensor, scores: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, scale: tl.tensor, phase_start: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, TILED: tl.constexpr, DOT_DTYPE: tl.constexpr,
    NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr, UNDECAYED: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (chunk, key head), flattened. A program loops over the value heads that share its key head.

    Rows of q and k are scaled to about 1, so that the system for bf16 inputs can be solved in the finer fp16.
    """
    chunk, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    if phase_start is None:
        pdl_wait()
    else:
        # In a later phase only the extra, last program waits for the previous kernel. nvidia.py says why.
        if (phase_start == 0) | (tl.program_id(0) == tl.num_programs(0) - 1):
            pdl_wait()
            if phase_start > 0:
                return
        chunk += phase_start
    _, _, end, first = find_chunk(cu_seqlens, chunk, sequences, length, CHUNK)
    if first >= end:
        return
    group_size: tl.constexpr = HEADS // KEY_HEADS
    head_step: tl.constexpr = KEY_HEADS if TILED else 1
    precise: tl.constexpr = DOT_DTYPE.is_fp32()
    first_head = key_head if TILED else key_head * group_size
    i, member = tl.arange(0, CHUNK), tl.arange(0, BLOCK_GROUP)[:, None]
    head, in_group = first_head + tl.minimum(member, group_size - 1) * head_step, member < group_size
    token, has_token = (first + i[None, :]).to(tl.int64), i[None, :] < end - first

    keys = load_keys(k, k_stride, first, end, key_head, KEY_DIM, CHUNK, BLOCK_K)
    queries = load_keys(q, q_stride, first, end, key_head, KEY_DIM, CHUNK, BLOCK_K)
    raw_decay = tl.load(g + token * g_stride + head, has_token, 0.0)
    raw_rate = tl.load(beta + token * beta_stride + head, has_token, 0.0)
    constants = load_decay_constants(A, dt_bias, head)
    keys, key_exponent, key_factor = _scale_rows(keys, DOT_DTYPE, NORMALIZE)
    queries, query_exponent, query_factor = _scale_rows(queries, DOT_DTYPE, NORMALIZE)
    gram = downcast(tl.where(i[:, None] < i[None, :], inner_products(keys, keys, DOT_DTYPE), 0.0), DOT_DTYPE)
    qk = inner_products(keys, queries, DOT_DTYPE)
    qk = downcast(tl.where(i[:, None] <= i[None, :], qk, 0.0) if UNDECAYED else qk, DOT_DTYPE)

    # The gates of the whole group are computed at once. Reading them back puts each in the layout its use needs.
    log_decay, rate = log_decay_and_rate(raw_decay, raw_rate, constants, A is not None, SIGMOID)
    log2_decay, residue, to_end = cumulative_decay(tl.where(has_token, log_decay, 0.0), precise)
    key_size, query_factor = (key_factor * power_of_two(key_exponent))[None, :], query_factor[None, :] * scale
    rows, offsets = gates + chunk.to(tl.int64) * (HEADS * GATE_ROWS * CHUNK), head * (GATE_ROWS * CHUNK) + i[None, :]
    # Scalar stores keep the layout of the loads. With vectorized ones, Triton computes the gates in two layouts.
    rows += tl.max_contiguous(offsets, (1, 1)) if UNDECAYED else offsets
    tl.store(rows + KEY_DECAY * CHUNK, tl.exp2(log2_decay) * key_factor[None, :], in_group)
    tl.store(rows + QUERY_DECAY * CHUNK, tl.exp2(log2_decay) * query_factor, in_group)
    tl.store(rows + LOG2_DECAY * CHUNK, log2_decay, in_group)
    if precise:
        tl.store(rows + RESIDUE * CHUNK, residue, in_group)
    tl.store(rows + COUPLING * CHUNK, -rate * key_size * key_size, in_group)
    tl.store(rows + RATE * CHUNK, rate * key_size, in_group)
    tl.store(rows + TO_END * CHUNK, tl.exp2(to_end), in_group)
    tl.store(rows + QUERY_SIZE * CHUNK, query_factor * power_of_two(query_exponent)[None, :], in_group)
    tl.debug_barrier()

    for index in range(group_size):
        value_head = first_head + index * head_step
        row = gates + (chunk * HEADS + value_head).to(tl.int64) * (GATE_ROWS * CHUNK) + i
        if UNDECAYED:
            inverse, weight, mix = solve_undecayed(gram, qk, row, CHUNK, DOT_DTYPE)
        else:
            row_residue = tl.load(row + RESIDUE * CHUNK) if precise else None
            decays = decay_matrix(tl.load(row + LOG2_DECAY * CHUNK), row_residue)
            decayed_qk = downcast(qk.to(tl.float32) * decays, DOT_DTYPE)
            whole = invert_triangular(
                gram.to(tl.float32) * decays * tl.load(row + COUPLING * CHUNK)[None, :], DOT_DTYPE
            )
            weight, query_size = tl.load(row + RATE * CHUNK)[:, None], tl.load(row + QUERY_SIZE * CHUNK)[None, :]
            inverse = downcast(whole * tl.load(row + TO_END * CHUNK)[None, :], DOT_DTYPE)
            mix = chunk_dot(whole, decayed_qk, None, DOT_DTYPE) * weight * query_size
        store_scratch(scores, chunk * HEADS + value_head, mix)
        for s in tl.static_range(len(keys)):
            solved = chunk_dot(inverse, keys[s], None, DOT_DTYPE) * weight
            store_tokens(solved_keys, solved_stride, first, end, value_head, s * BLOCK_K, KEY_DIM, solved)


@triton.jit
def _scale_rows(x: tl.tuple, DOT_DTYPE: tl.constexpr, NORMALIZE: tl.constexpr) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Rows over 2^exponent, so that their largest value is 1 to 2; the exponents; and NORMALIZE's factors."""
    largest = tl.abs(x[0].to(tl.float32))
    for s in tl.static_range(1, len(x)):
        largest = tl.maximum(largest, tl.abs(x[s].to(tl.float32)))
    exponent = tl.minimum(tl.maximum(exponent_of(tl.max(largest, 1)), -110), 110)
    scaled: tl.tuple = ()
    squares = tl.zeros_like(largest)
    for s in tl.static_range(len(x)):
        rows = x[s].to(tl.float32) * power_of_two(-exponent)[:, None]
        scaled += (downcast(rows, DOT_DTYPE),)
        squares += rows * rows
    factor = tl.full(exponent.shape, 1.0, tl.float32)
    if NORMALIZE:
        shrunk = power_of_two(exponent) * SHRINK
        factor = inverse_norm(tl.sum(squares, 1) * shrunk * shrunk)
    return scaled, exponent, factor
