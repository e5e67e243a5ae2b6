"""Causal flash attention with grouped-query attention (GQA), for prefill and for decoding.

    out = softmax(scale * q k^T) v, over each token's own and earlier positions

q is [batch, n, heads, head_dim], and the KV cache is [slots, kv_heads, capacity, head_dim]. A program takes one KV head
of one sequence, and BLOCK_M rows. A row is a (token, query head) pair, so the heads of a GQA group load their keys
once. It folds in BLOCK_N keys at a time, by online softmax.

Decoding is split-KV (flash-decoding): key block j goes to split j % KV_SPLITS, and a second kernel merges the splits.
That depends on positions alone, and no token's dots read a later token's keys, so the result is batch-invariant.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritonkern.ref import attention as reference
from tritonkern.runtime.lang.amd import to_bf16_ties_away
from tritonkern.runtime.lang.common import LOG2_E, dot, downcast, fma
from tritonkern.runtime.lang.nvidia import pdl_wait

# Below every score, and finite so that the difference of two is never NaN.
NO_SCORE = tl.constexpr(-1e30)
Q8_0_BLOCK = tl.constexpr(reference.Q8_0_BLOCK)


class OnlineSoftmax(NamedTuple):
    """Each row's state over the keys so far. Scores are scaled, and in log2."""

    running_max: tl.tensor
    running_sum: tl.tensor  # of 2^(score - running_max)
    acc: tl.tensor  # the sum of the values under those weights


@triton.jit
def _downcast_weights(weights: tl.tensor, dtype: tl.constexpr, SOFTWARE_BF16: tl.constexpr) -> tl.tensor:
    """These AMD GPUs round to bf16 in software. For weights in [0, 1], add half an ulp and truncate."""
    if SOFTWARE_BF16 and dtype == tl.bfloat16:
        result = to_bf16_ties_away(weights)
    else:
        result = downcast(weights, dtype)
    return result


@triton.jit
def _load_kv(
    cache: tl.tensor, scales: tl.tensor, first_key: tl.tensor, end: tl.tensor, IS_VALUE: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
    SOFTWARE_BF16: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_N, BLOCK_D] keys or values, in 16 bits. A q8_0 cache is dequantized here, so it needs no scratch."""
    rows, columns = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask = columns < HEAD_DIM
    if MASKED:
        mask &= first_key + rows < end
    block = tl.load(cache + tl.cast(first_key, tl.int64) * HEAD_DIM + (rows * HEAD_DIM + columns), mask, 0)
    if scales is not None:
        GROUPS: tl.constexpr = (HEAD_DIM + Q8_0_BLOCK - 1) // Q8_0_BLOCK
        scales += (tl.cast(first_key, tl.int64) * 2 + IS_VALUE) * GROUPS
        groups = tl.arange(0, BLOCK_D // Q8_0_BLOCK)[None, :]
        scaled = groups < GROUPS
        if MASKED:
            scaled &= first_key + rows < end
        factors = tl.load(scales + (rows * 2 * GROUPS + groups), scaled, 0.0)[:, :, None]
        codes = tl.reshape(block, BLOCK_N, BLOCK_D // Q8_0_BLOCK, Q8_0_BLOCK)
        if SOFTWARE_BF16:
            # Scales that are half an ulp larger make truncation as good as rounding, and save an add a value.
            bits = (codes.to(tl.float32) * (factors.to(tl.float32) * (1 + 2**-8.5))).to(tl.uint32, bitcast=True)
            # A no-op. Without it, Triton dequantizes after the block has passed through LDS, so in every wave.
            bits = tl.sum(tl.reshape(bits, BLOCK_N, BLOCK_D, 1), 2)
            block = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        else:
            block = tl.reshape(codes.to(tl.bfloat16) * factors, BLOCK_N, BLOCK_D)
    return block


@triton.jit
def _attend_block(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    running_max: tl.tensor,
    running_sum: tl.tensor,
    acc: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
    SOFTWARE_BF16: tl.constexpr,
) -> OnlineSoftmax:
    """Fold the keys from `first_key` on into the online softmax. MASKED applies the causal mask, and stops at `end`."""
    key_positions = first_key + tl.arange(0, BLOCK_N)
    k = _load_kv(keys, scales, first_key, end, 0, HEAD_DIM, q.shape[1], BLOCK_N, MASKED, SOFTWARE_BF16)
    scores = dot(q, tl.trans(k))
    if MASKED:
        scores = tl.where(key_positions[None, :] <= positions[:, None], scores, float("-inf"))
    new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
    rescale = tl.exp2(running_max - new_max)
    v = _load_kv(values, scales, first_key, end, 1, HEAD_DIM, q.shape[1], BLOCK_N, MASKED, SOFTWARE_BF16)
    acc = dot(_downcast_weights(weights, v.dtype, SOFTWARE_BF16), v, acc * rescale[:, None])
    return OnlineSoftmax(new_max, fma(running_sum, rescale, tl.sum(weights, 1)), acc)


@triton.jit(do_not_specialize=["slots", "starts", "lengths", "length", "capacity"])
def attention_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: float,
    length: int,
    capacity: int,
    q_stride: int,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KV_SPLITS: tl.constexpr,
    SAVE_REGISTERS: tl.constexpr,
    SOFTWARE_BF16: tl.constexpr,
) -> None:
    """The grid is ((sequence, tile of rows, KV head) flattened, split). `length` is n, the new tokens a sequence.

    `out` is [tokens, heads, KV_SPLITS, HEAD_DIM]. With several splits, `lse` gets each one's log2-sum-exp.
    """
    pdl_wait()
    # The last tiles see the most keys, so they start first.
    tiles = tl.cdiv(length * GQA_GROUP, BLOCK_M)
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = (tiles - 1 - tl.program_id(0) // KV_HEADS % tiles) * BLOCK_M
    sequence = tl.program_id(0) // KV_HEADS // tiles
    split = tl.program_id(1)
    start = tl.load(starts + sequence).to(tl.int32)
    end = tl.minimum(start + tl.minimum((first_row + BLOCK_M - 1) // GQA_GROUP + 1, length), capacity)
    if lengths is not None:
        end = tl.minimum(end, start + tl.load(lengths + sequence).to(tl.int32))
    if KV_SPLITS > 1:
        if split * BLOCK_N >= end:
            return

    cache = (tl.load(slots + sequence).to(tl.int64) * KV_HEADS + kv_head) * capacity
    keys += cache * HEAD_DIM
    values += cache * HEAD_DIM
    if scales is not None:
        scales += cache * 2 * ((HEAD_DIM + Q8_0_BLOCK - 1) // Q8_0_BLOCK)
    rows = first_row + tl.arange(0, BLOCK_M)
    positions = start + rows // GQA_GROUP
    tokens = sequence.to(tl.int64) * length + rows // GQA_GROUP
    heads = kv_head * GQA_GROUP + rows % GQA_GROUP
    columns = tl.arange(0, BLOCK_D)
    mask = (rows < length * GQA_GROUP)[:, None] & (columns < HEAD_DIM)[None, :]
    queries = tl.load(q + (tokens * q_stride + heads * HEAD_DIM)[:, None] + columns[None, :], mask, 0.0)

    scale *= LOG2_E
    running_max = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    running_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    first_end = tl.minimum(start + first_row // GQA_GROUP + 1, end)  # of the keys that the tile's first token sees
    first_masked = split * BLOCK_N
    if not SAVE_REGISTERS:
        # Blocks that every row sees whole need no mask.
        whole_blocks = tl.cdiv(tl.maximum(first_end // BLOCK_N - split, 0), KV_SPLITS)
        first_masked += whole_blocks * (KV_SPLITS * BLOCK_N)
        for key in range(split * BLOCK_N, first_masked, KV_SPLITS * BLOCK_N):
            running_max, running_sum, acc = _attend_block(
                queries, keys, values, scales, key, end, positions, scale, running_max, running_sum, acc,
                HEAD_DIM, BLOCK_N, False, SOFTWARE_BF16,
            )  # fmt: skip
    if KV_SPLITS == 1:
        for key in tl.range(first_masked, end, BLOCK_N, disable_licm=SAVE_REGISTERS):
            running_max, running_sum, acc = _attend_block(
                queries, keys, values, scales, key, end, positions, scale, running_max, running_sum, acc,
                HEAD_DIM, BLOCK_N, True, SOFTWARE_BF16,
            )  # fmt: skip
    else:
        # A weight of 0 does not hide a later token's value: on gfx11 even the sign of a zero product changes a WMMA's
        # sum. So the block that holds the tile's own tokens is repeated for each, with only the keys that it sees.
        tl.static_assert(BLOCK_M <= BLOCK_N)  # such a block is then the last of its split
        last = tl.cdiv(end - first_masked + KV_SPLITS * BLOCK_N, KV_SPLITS * BLOCK_N) - 2  # -1 if no block is left
        last_key = first_masked + last * (KV_SPLITS * BLOCK_N)
        repeats = tl.maximum(tl.minimum(end, last_key + BLOCK_N) - tl.maximum(first_end, last_key + 1), 0)
        for step in tl.range(last + 1 + repeats, num_stages=1):
            key = first_masked + tl.minimum(step, last) * (KV_SPLITS * BLOCK_N)
            block_end = tl.minimum(end, key + BLOCK_N)
            seen_end = block_end - tl.maximum(step - last, 0)
            new_max, new_sum, new_acc = _attend_block(
                queries, keys, values, scales, key, seen_end, positions, scale, running_max, running_sum, acc,
                HEAD_DIM, BLOCK_N, True, SOFTWARE_BF16,
            )  # fmt: skip
            is_own = tl.minimum(positions + 1, block_end) == seen_end
            running_max, running_sum = tl.where(is_own, new_max, running_max), tl.where(is_own, new_sum, running_sum)
            acc = tl.where(is_own[:, None], new_acc, acc)

    # A row that saw no key has a running sum of 0. The merge does not read it.
    running_sum = tl.maximum(running_sum, 1e-30)
    out_rows = (tokens * (KV_HEADS * GQA_GROUP) + heads) * KV_SPLITS + split
    result = downcast(acc * (1 / running_sum)[:, None], out.dtype.element_ty)
    tl.store(out + out_rows[:, None] * HEAD_DIM + columns[None, :], result, mask)
    if KV_SPLITS > 1:
        tl.store(lse + out_rows, running_max + tl.log2(running_sum), rows < length * GQA_GROUP)


@triton.jit(do_not_specialize=["starts", "length"])
def merge_splits_kernel(
    partials: tl.tensor,
    lse: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    length: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KV_SPLITS: tl.constexpr,
) -> None:
    """A block of columns of one (token, head): the mean of the splits that hold its keys, weighted by 2^lse."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(0) // HEADS
    splits = tl.arange(0, KV_SPLITS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    used = splits * BLOCK_N <= tl.load(starts + token // length) + token % length
    split_lse = tl.load(lse + row * KV_SPLITS + splits, used, NO_SCORE)
    offsets = splits[:, None] * HEAD_DIM + columns[None, :]
    split_out = tl.load(
        partials + row * KV_SPLITS * HEAD_DIM + offsets, used[:, None] & (columns < HEAD_DIM)[None, :], 0.0
    )
    weights = tl.exp2(split_lse - tl.max(split_lse))
    merged = tl.sum(split_out * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * HEAD_DIM + columns, downcast(merged, out.dtype.element_ty), columns < HEAD_DIM)
