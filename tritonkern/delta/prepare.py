"""The part of the chunked delta rule that needs no state, and so runs on all chunks at once.

Let error[j] be v[j] less what the state from before the chunk predicts for it. Each token also sees the updates of the
tokens before it in the chunk, which is a triangular system. Its solution is folded into two results:

    outputs[i] += sum over j of error[j] * scores[j, i]
    state += sum over j of solved_keys[j] error[j]^T

The updates themselves are never rounded to bf16. When keys are alike they are large and nearly cancel.

UNDECAYED leaves the decays out of the system and applies them to its solution, which takes fewer registers. It is for
bf16 inputs with unit keys and beta at most 1: otherwise the solution without decays can overflow.
"""

import triton
import triton.language as tl

from tritonkern.delta.gates import SHRINK, inverse_norm, load_decay_constants, log_decay_and_rate
from tritonkern.recurrent.blocks import store_scratch, store_tokens
from tritonkern.recurrent.chunks import fade_between, product, running_decay
from tritonkern.recurrent.sequences import find_piece
from tritonkern.recurrent.state import inner_products, load_keys
from tritonkern.runtime.lang.common import downcast, exponent_of, power_of_two
from tritonkern.runtime.lang.nvidia import pdl_wait

# The rows of `gates` [chunks, heads, ROWS, CHUNK]. The walk reads the first two, which are what is left of the old
# state at each token, times the factor of its key and of its query, and the last of the running log2 decay.
KEY_FADE, QUERY_FADE, DECAY, RESIDUE, COUPLING, RATE, TO_END, QUERY_SIZE, ROWS = map(tl.constexpr, range(9))
# The smallest matrix that every card's matrix instructions take.
BASE = tl.constexpr(16)


@triton.jit(do_not_specialize=["sequences", "length", "cu_seqlens", "done", "g", "g_stride", "beta", "beta_stride"])
def delta_prepare_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor,
    g: tl.tensor, g_stride: tl.tensor, beta: tl.tensor, beta_stride: tl.tensor, A: tl.tensor, dt_bias: tl.tensor,
    gates: tl.tensor, solved_keys: tl.tensor, solved_stride: tl.tensor, scores: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, scale: tl.tensor, done: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, SLICE: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK_READERS: tl.constexpr, TILED: tl.constexpr, OPERAND: tl.constexpr,
    NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr, UNDECAYED: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one chunk of one key head, and then each value head that reads it.

    Rows of q and k are scaled to about 1, so that the system for bf16 inputs can be solved in the finer fp16.
    After `done` chunks it runs beside their walk, which has already awaited the inputs. Only one extra program waits,
    so that this kernel cannot end before that walk.
    """
    chunk, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    if done is None:
        pdl_wait()
    else:
        if (done == 0) | (tl.program_id(0) == tl.num_programs(0) - 1):
            pdl_wait()
            if done > 0:
                return
        chunk += done
    _, _, end, first = find_piece(cu_seqlens, chunk, sequences, length, CHUNK)
    if first >= end:
        return
    readers: tl.constexpr = HEADS // KEY_HEADS
    head_step: tl.constexpr = KEY_HEADS if TILED else 1
    precise: tl.constexpr = OPERAND.is_fp32()
    first_head = key_head if TILED else key_head * readers
    i, reader = tl.arange(0, CHUNK), tl.arange(0, BLOCK_READERS)[:, None]
    head, is_reader = first_head + tl.minimum(reader, readers - 1) * head_step, reader < readers
    token, has_token = (first + i[None, :]).to(tl.int64), i[None, :] < end - first

    keys = load_keys(k, k_stride, first, end, key_head, KEY_DIM, CHUNK, SLICE)
    queries = load_keys(q, q_stride, first, end, key_head, KEY_DIM, CHUNK, SLICE)
    raw_decay = tl.load(g + token * g_stride + head, has_token, 0.0)
    raw_rate = tl.load(beta + token * beta_stride + head, has_token, 0.0)
    constants = load_decay_constants(A, dt_bias, head)
    keys, key_exponent, key_factor = _scale_rows(keys, OPERAND, NORMALIZE)
    queries, query_exponent, query_factor = _scale_rows(queries, OPERAND, NORMALIZE)
    overlap = downcast(tl.where(i[:, None] < i[None, :], inner_products(keys, keys, OPERAND), 0.0), OPERAND)
    attention = inner_products(keys, queries, OPERAND)
    attention = downcast(tl.where(i[:, None] <= i[None, :], attention, 0.0) if UNDECAYED else attention, OPERAND)

    # The gates of all these heads are made at once. Reading them back puts each in the layout that its use needs.
    log_decay, rate = log_decay_and_rate(raw_decay, raw_rate, constants, A is not None, SIGMOID)
    decay, residue, later = running_decay(tl.where(has_token, log_decay, 0.0), precise)
    key_size, query_factor = (key_factor * power_of_two(key_exponent))[None, :], query_factor[None, :] * scale
    rows, cells = gates + chunk.to(tl.int64) * (HEADS * ROWS * CHUNK), head * (ROWS * CHUNK) + i[None, :]
    # Narrow stores keep the layout of the loads. Wide ones have the gates computed in two layouts.
    rows += tl.max_contiguous(cells, (1, 1)) if UNDECAYED else cells
    tl.store(rows + KEY_FADE * CHUNK, tl.exp2(decay) * key_factor[None, :], is_reader)
    tl.store(rows + QUERY_FADE * CHUNK, tl.exp2(decay) * query_factor, is_reader)
    tl.store(rows + DECAY * CHUNK, decay, is_reader)
    if precise:
        tl.store(rows + RESIDUE * CHUNK, residue, is_reader)
    tl.store(rows + COUPLING * CHUNK, -rate * key_size * key_size, is_reader)
    tl.store(rows + RATE * CHUNK, rate * key_size, is_reader)
    tl.store(rows + TO_END * CHUNK, tl.exp2(later), is_reader)
    tl.store(rows + QUERY_SIZE * CHUNK, query_factor * power_of_two(query_exponent)[None, :], is_reader)
    tl.debug_barrier()

    for index in range(readers):
        value_head = first_head + index * head_step
        row = gates + (chunk * HEADS + value_head).to(tl.int64) * (ROWS * CHUNK) + i
        if UNDECAYED:
            inverse = _invert(overlap.to(tl.float32) * tl.load(row + COUPLING * CHUNK)[None, :], OPERAND)
            weight = tl.load(row + RATE * CHUNK)[:, None]
            mix = product(inverse, attention, None, OPERAND) * fade_between(tl.load(row + DECAY * CHUNK), None, True)
            mix *= weight * tl.load(row + QUERY_SIZE * CHUNK)[None, :]
            weight *= tl.load(row + TO_END * CHUNK)[:, None]
        else:
            lost = tl.load(row + RESIDUE * CHUNK) if precise else None
            between = fade_between(tl.load(row + DECAY * CHUNK), lost)
            faded = downcast(attention.to(tl.float32) * between, OPERAND)
            whole = _invert(overlap.to(tl.float32) * between * tl.load(row + COUPLING * CHUNK)[None, :], OPERAND)
            weight, query_size = tl.load(row + RATE * CHUNK)[:, None], tl.load(row + QUERY_SIZE * CHUNK)[None, :]
            inverse = downcast(whole * tl.load(row + TO_END * CHUNK)[None, :], OPERAND)
            mix = product(whole, faded, None, OPERAND) * weight * query_size
        store_scratch(scores, chunk * HEADS + value_head, mix)
        for part in tl.static_range(len(keys)):
            solved = product(inverse, keys[part], None, OPERAND) * weight
            store_tokens(solved_keys, solved_stride, first, end, value_head, part * SLICE, KEY_DIM, solved)


@triton.jit
def _scale_rows(x: tl.tuple, OPERAND: tl.constexpr, NORMALIZE: tl.constexpr) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Rows over 2^exponent, so that their largest value is 1 to 2; the exponents; and NORMALIZE's factors."""
    largest = tl.abs(x[0].to(tl.float32))
    for part in tl.static_range(1, len(x)):
        largest = tl.maximum(largest, tl.abs(x[part].to(tl.float32)))
    exponent = tl.minimum(tl.maximum(exponent_of(tl.max(largest, 1)), -110), 110)
    scaled: tl.tuple = ()
    squares = tl.zeros_like(largest)
    for part in tl.static_range(len(x)):
        rows = x[part].to(tl.float32) * power_of_two(-exponent)[:, None]
        scaled += (downcast(rows, OPERAND),)
        squares += rows * rows
    factor = tl.full(exponent.shape, 1.0, tl.float32)
    if NORMALIZE:
        shrunk = power_of_two(exponent) * SHRINK
        factor = inverse_norm(tl.sum(squares, 1) * shrunk * shrunk)
    return scaled, exponent, factor


@triton.jit
def _invert(upper: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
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
        inverse = product(inverse, near, identity, OPERAND)
    inverse = _merge(inverse, tl.where(is_near, 0.0, blocks), 4, OPERAND)

    if count > 1:
        # A product copies the blocks along their rows without leaving the matrix units' register layout.
        j = tl.arange(0, size)
        copies = tl.where(i[:, None] == j[None, :] % BASE, 1.0, 0.0)
        is_inside = j[:, None] // BASE == j[None, :] // BASE
        diagonal = tl.where(is_inside, product(tl.reshape(inverse, (size, BASE)), copies, None, OPERAND), 0.0)
        inverse = _merge(diagonal, tl.where(is_inside, 0.0, upper), count, OPERAND)
    return tl.reshape(inverse, (size, size))


@triton.jit
def _merge(diagonal: tl.tensor, rest: tl.tensor, BLOCKS: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """Block substitution from the inverses D of BLOCKS diagonal blocks: each round of X = D + X rest D solves one."""
    inverse, link = diagonal, product(rest, diagonal, None, OPERAND)
    for _ in tl.static_range(BLOCKS - 1):
        inverse = product(inverse, link, diagonal, OPERAND)
    return inverse
