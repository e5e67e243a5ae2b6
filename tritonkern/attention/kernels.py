"""Causal flash attention over a paged KV cache, with grouped-query attention (GQA), for prefill and for decoding.

    out = softmax(scale * q k^T) v, over each token's own and earlier positions

A program takes one KV head of one sequence, and BLOCK_M rows. A row is a (token, query head) pair, so the heads of a
GQA group load their keys once. It folds in BLOCK_N keys at a time, by online softmax. pages.py loads them.

Decoding is split-KV (flash-decoding): key block j goes to split j % KV_SPLITS, and a second kernel merges the splits.
That depends on positions alone, and no token's dots read a later token's values, so the result is batch-invariant.

A sliding window starts the loop at the window's block. A sink joins the softmax's sum at the end. A head too wide for
the registers, such as a latent one, keeps no queries there: it reads them again for each block, BLOCK_K at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tritonkern.attention.pages import CachePointers, load_block
from tritonkern.recurrent.sequences import find_chunk
from tritonkern.runtime.lang.amd import to_bf16_ties_away
from tritonkern.runtime.lang.common import LOG2_E, dot, downcast, fma
from tritonkern.runtime.lang.nvidia import pdl_wait

# Below every score, and finite so that the difference of two is never NaN.
NO_SCORE = tl.constexpr(-1e30)


class AttentionSizes(NamedTuple):
    """The kernel's constants."""

    KV_HEADS: int
    GQA_GROUP: int
    HEAD_DIM: int
    VALUE_DIM: int
    PAGE_SIZE: int
    VALUE_TOKENS: int
    WINDOW: int  # 0 for none
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int  # columns of the keys in one dot
    BLOCK_V: int  # VALUE_DIM, padded
    KV_SPLITS: int
    SAVE_REGISTERS: bool
    PREFETCH_PAGE: bool
    SOFTWARE_BF16: bool


class Queries(NamedTuple):
    rows: tl.tensor  # [BLOCK_M, BLOCK_K]: the queries, or for a wide head pointers to their first columns
    positions: tl.tensor
    scale: tl.tensor  # to scores in log2
    kv_head: tl.tensor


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
def _page_of(table: tl.tensor, key: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Loops load this one iteration ahead, so that a block's loads wait for no other."""
    return tl.load(table + tl.minimum(key, end - 1) // S.PAGE_SIZE)


@triton.jit
def _scores(q: Queries, cache: CachePointers, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.HEAD_DIM <= S.BLOCK_K:
        k = load_block(cache, row, None, 0, False, S.BLOCK_K, S)
        scores = dot(q.rows, tl.trans(k))
    else:
        scores = tl.full([S.BLOCK_M, S.BLOCK_N], 0.0, tl.float32)
        for column in tl.range(0, S.HEAD_DIM, S.BLOCK_K, num_stages=1):
            queries = tl.load(q.rows + column, column + tl.arange(0, S.BLOCK_K)[None, :] < S.HEAD_DIM, 0.0)
            k = load_block(cache, row, None, column, False, S.BLOCK_K, S)
            scores = dot(queries, tl.trans(k), scores)
    return scores


@triton.jit
def _attend_block(
    q: Queries, cache: CachePointers, page: tl.tensor, first_key: tl.tensor, end: tl.tensor,
    running_max: tl.tensor, running_sum: tl.tensor, acc: tl.tensor, S: tl.constexpr,
) -> OnlineSoftmax:  # fmt: skip
    """Fold the block at `first_key` into the online softmax. With an `end`, it stops there and applies the masks."""
    row = (tl.maximum(page, 0).to(tl.int64) * S.KV_HEADS + q.kv_head) * S.PAGE_SIZE + first_key % S.PAGE_SIZE
    scores, count = _scores(q, cache, row, S), None
    if end is not None:
        key_positions, count = (first_key + tl.arange(0, S.BLOCK_N))[None, :], end - first_key
        visible = key_positions <= q.positions[:, None]
        if S.WINDOW > 0:
            visible &= key_positions > q.positions[:, None] - S.WINDOW
        scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(running_max, tl.max(scores, 1) * q.scale)
    weights = tl.exp2(tl.fma(scores, q.scale, -new_max[:, None]))
    rescale = tl.exp2(running_max - new_max)
    v = load_block(cache, row, count, S.HEAD_DIM - S.VALUE_DIM, True, S.BLOCK_V, S)
    acc = dot(_downcast_weights(weights, v.dtype, S.SOFTWARE_BF16), v, acc * rescale[:, None])
    return OnlineSoftmax(new_max, fma(running_sum, rescale, tl.sum(weights, 1)), acc)


@triton.jit
def _attend_split(
    q: Queries, cache: CachePointers, table: tl.tensor, first_key: tl.tensor, first_end: tl.tensor, end: tl.tensor,
    S: tl.constexpr,
) -> OnlineSoftmax:  # fmt: skip
    """Every KV_SPLITS-th block from `first_key`. The tile's first token sees keys up to `first_end`, its last `end`."""
    STRIDE: tl.constexpr = S.KV_SPLITS * S.BLOCK_N
    running_max = tl.full([S.BLOCK_M], NO_SCORE, tl.float32)
    running_sum = tl.full([S.BLOCK_M], 0.0, tl.float32)
    acc = tl.full([S.BLOCK_M, S.BLOCK_V], 0.0, tl.float32)
    page, first_masked = _page_of(table, first_key, end, S), first_key
    if not S.SAVE_REGISTERS and S.WINDOW == 0:
        # Blocks that every row sees whole need no mask.
        first_masked += tl.cdiv(tl.maximum(first_end // S.BLOCK_N - first_key // S.BLOCK_N, 0), S.KV_SPLITS) * STRIDE
        if not S.PREFETCH_PAGE:
            page = _page_of(table, first_masked, end, S)
        for key in range(first_key, first_masked, STRIDE):
            if S.PREFETCH_PAGE:
                own_page, page = page, _page_of(table, key + STRIDE, end, S)
            else:
                own_page = _page_of(table, key, end, S)
            running_max, running_sum, acc = _attend_block(
                q, cache, own_page, key, None, running_max, running_sum, acc, S
            )
    if S.KV_SPLITS == 1:
        for key in tl.range(
            first_masked, end, STRIDE, num_stages=None if S.WINDOW else 1, disable_licm=S.SAVE_REGISTERS
        ):
            next_page = _page_of(table, key + STRIDE, end, S)
            running_max, running_sum, acc = _attend_block(q, cache, page, key, end, running_max, running_sum, acc, S)
            page = next_page
    else:
        # A weight of 0 does not hide a later token's value: on gfx11 even the sign of a zero product changes a WMMA's
        # sum. So the block that holds the tile's own tokens is repeated for each, with only the keys that it sees.
        tl.static_assert(S.BLOCK_M <= S.BLOCK_N)  # such a block is then the last of its split
        last = tl.cdiv(end - first_masked + STRIDE, STRIDE) - 2  # -1 if no block is left
        last_key = first_masked + last * STRIDE
        repeats = tl.maximum(tl.minimum(end, last_key + S.BLOCK_N) - tl.maximum(first_end, last_key + 1), 0)
        for step in tl.range(last + 1 + repeats, num_stages=1, disable_licm=S.SAVE_REGISTERS):
            key = first_masked + tl.minimum(step, last) * STRIDE
            next_page = _page_of(table, tl.minimum(key + STRIDE, last_key), end, S)
            block_end = tl.minimum(end, key + S.BLOCK_N)
            seen_end = block_end - tl.maximum(step - last, 0)
            new = _attend_block(q, cache, page, key, seen_end, running_max, running_sum, acc, S)
            is_own = tl.minimum(q.positions + 1, block_end) == seen_end
            if S.WINDOW > 0:
                is_own &= block_end > q.positions + 1 - S.WINDOW
            running_max = tl.where(is_own, new.running_max, running_max)
            running_sum = tl.where(is_own, new.running_sum, running_sum)
            acc = tl.where(is_own[:, None], new.acc, acc)
            page = next_page
    return OnlineSoftmax(running_max, running_sum, acc)


@triton.jit(do_not_specialize=["slots", "starts", "cu_seqlens", "sequences", "length", "table_size"])
def attention_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    tables: tl.tensor, slots: tl.tensor, starts: tl.tensor, cu_seqlens: tl.tensor, sinks: tl.tensor,
    out: tl.tensor, lse: tl.tensor, scale: float, sequences: int, length: int, table_size: int, q_stride: int,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is ((tile of rows, KV head) flattened, split). `length` is q's n.

    `out` is [tokens, heads, KV_SPLITS, VALUE_DIM]. With several splits, `lse` gets each one's log2-sum-exp.
    """
    pdl_wait()
    # The last tiles see the most keys, so they start first.
    kv_head, split = tl.program_id(0) % S.KV_HEADS, tl.program_id(1)
    number = (tl.num_programs(0) - 1 - tl.program_id(0)) // S.KV_HEADS
    tile = find_chunk(cu_seqlens, number, sequences, length * S.GQA_GROUP, S.BLOCK_M, S.GQA_GROUP)
    start = tl.load(starts + tile.sequence).to(tl.int32)
    table = tables + tl.maximum(tl.load(slots + tile.sequence), 0).to(tl.int64) * table_size
    last_row = tl.minimum(tile.first + S.BLOCK_M, tile.end) - 1
    end = tl.minimum(start + (last_row - tile.start) // S.GQA_GROUP + 1, table_size * S.PAGE_SIZE)
    if (tile.first >= tile.end) | (split * S.BLOCK_N >= end):
        return

    rows = tile.first + tl.arange(0, S.BLOCK_M)
    tokens = (tl.minimum(rows, last_row) // S.GQA_GROUP).to(tl.int64)
    heads = kv_head * S.GQA_GROUP + rows % S.GQA_GROUP
    queries = q + (tokens * q_stride + heads * S.HEAD_DIM)[:, None] + tl.arange(0, S.BLOCK_K)[None, :]
    if S.HEAD_DIM <= S.BLOCK_K:
        queries = tl.load(queries, (rows < tile.end)[:, None] & (tl.arange(0, S.BLOCK_K) < S.HEAD_DIM)[None, :], 0.0)
    first_end = tl.minimum(start + (tile.first - tile.start) // S.GQA_GROUP + 1, end)
    first_block = split
    if S.WINDOW > 0:
        skipped = tl.maximum(first_end - S.WINDOW, 0) // S.BLOCK_N
        first_block += tl.cdiv(tl.maximum(skipped - split, 0), S.KV_SPLITS) * S.KV_SPLITS
    running_max, running_sum, acc = _attend_split(
        Queries(queries, start + (rows - tile.start) // S.GQA_GROUP, scale * LOG2_E, kv_head),
        CachePointers(keys, values, scales), table, first_block * S.BLOCK_N, first_end, end, S,
    )  # fmt: skip

    if sinks is not None:
        running_sum += tl.exp2(tl.minimum(tl.load(sinks + heads) * LOG2_E - running_max, 127.0))
    # A row that saw no key has a running sum of 0. It weighs nothing in the merge.
    running_sum = tl.maximum(running_sum, 1e-30)
    out_rows, columns = (tokens * (S.KV_HEADS * S.GQA_GROUP) + heads) * S.KV_SPLITS + split, tl.arange(0, S.BLOCK_V)
    result = downcast(acc * (1 / running_sum)[:, None], out.dtype.element_ty)
    stored = (rows < tile.end)[:, None] & (columns < S.VALUE_DIM)[None, :]
    tl.store(out + out_rows[:, None] * S.VALUE_DIM + columns[None, :], result, stored)
    if S.KV_SPLITS > 1:
        tl.store(lse + out_rows, running_max + tl.log2(running_sum), rows < tile.end)


@triton.jit(do_not_specialize=["starts", "length"])
def merge_splits_kernel(
    partials: tl.tensor, lse: tl.tensor, starts: tl.tensor, sinks: tl.tensor, out: tl.tensor, length: int,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_N: tl.constexpr,
    KV_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A block of columns of one (token, head): the mean of the splits that hold its keys, weighted by 2^lse."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(0) // HEADS
    splits = tl.arange(0, KV_SPLITS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    used = splits * BLOCK_N <= tl.load(starts + token // length) + token % length
    split_lse = tl.load(lse + row * KV_SPLITS + splits, used, NO_SCORE)
    offsets = splits[:, None] * VALUE_DIM + columns[None, :]
    split_out = tl.load(
        partials + row * KV_SPLITS * VALUE_DIM + offsets, used[:, None] & (columns < VALUE_DIM)[None, :], 0.0
    )
    largest = tl.max(split_lse)
    weights = tl.exp2(split_lse - largest)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + tl.program_id(0) % HEADS) * LOG2_E - largest)
    merged = tl.sum(split_out * weights[:, None], 0) / total
    tl.store(out + row * VALUE_DIM + columns, downcast(merged, out.dtype.element_ty), columns < VALUE_DIM)
