"""Causal flash attention over a KV cache, for prefill and for decoding.

A tile's rows are (token, head) pairs of one kv head, so a group of heads reads its keys once. For decoding, key block
j goes to split j % SPLITS. That depends on positions alone, and no token's products read the keys of a later one, so
a token's bits do not depend on the batch or on the tokens after it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.layers.arguments import check_cache, token_major
from tritonkern.layers.tiles import AttentionTile, attention_tile
from tritonkern.ref import attention as reference
from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.errors import UnsupportedError
from tritonkern.runtime.lang.amd import to_bf16_ties_away
from tritonkern.runtime.lang.common import LOG2_E, dot, downcast, fma
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of
from tritonkern.runtime.registry import register, runs_kernels

LARGEST_HEAD = 256
# Below every score, and finite so that the difference of two is never NaN.
NO_SCORE = tl.constexpr(-1e30)
SCALE_SPAN = tl.constexpr(reference.SCALE_SPAN)


@triton.jit
def _narrow_weights(weights: tl.tensor, dtype: tl.constexpr, ROUND_BY_HAND: tl.constexpr) -> tl.tensor:
    """AMD has no instruction that rounds to bf16. Weights lie in [0, 1], so adding half a unit and cutting does it."""
    if ROUND_BY_HAND and dtype == tl.bfloat16:
        result = to_bf16_ties_away(weights)
    else:
        result = downcast(weights, dtype)
    return result


@triton.jit
def _read_block(
    cache: tl.tensor, scales: tl.tensor, first_key: tl.tensor, end: tl.tensor, WHICH: tl.constexpr,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
    ROUND_BY_HAND: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[KEYS, PADDED_DIM] in 16 bits: keys if WHICH is 0, or values. q8_0 is expanded here, so it needs no scratch."""
    rows, columns = tl.arange(0, KEYS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    present = columns < HEAD_DIM
    if MASKED:
        present &= first_key + rows < end
    block = tl.load(cache + tl.cast(first_key, tl.int64) * HEAD_DIM + (rows * HEAD_DIM + columns), present, 0)
    if scales is not None:
        GROUPS: tl.constexpr = (HEAD_DIM + SCALE_SPAN - 1) // SCALE_SPAN
        scales += (tl.cast(first_key, tl.int64) * 2 + WHICH) * GROUPS
        groups = tl.arange(0, PADDED_DIM // SCALE_SPAN)[None, :]
        scaled = groups < GROUPS
        if MASKED:
            scaled &= first_key + rows < end
        factors = tl.load(scales + (rows * 2 * GROUPS + groups), scaled, 0.0)[:, :, None]
        codes = tl.reshape(block, KEYS, PADDED_DIM // SCALE_SPAN, SCALE_SPAN)
        if ROUND_BY_HAND:
            # Scales that are half a unit larger make cutting as good as rounding, which saves an add for each value.
            bits = (codes.to(tl.float32) * (factors.to(tl.float32) * (1 + 2**-8.5))).to(tl.uint32, bitcast=True)
            # Without this sum of one term, Triton expands after sharing the block, so once in every wave.
            bits = tl.sum(tl.reshape(bits, KEYS, PADDED_DIM, 1), 2)
            block = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        else:
            block = tl.reshape(codes.to(tl.bfloat16) * factors, KEYS, PADDED_DIM)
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
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    ROUND_BY_HAND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold a block of keys into the running peak score, sum of exp2(score - peak), and weighted sum of values."""
    key_positions = first_key + tl.arange(0, KEYS)
    k = _read_block(keys, scales, first_key, end, 0, HEAD_DIM, q.shape[1], KEYS, MASKED, ROUND_BY_HAND)
    scores = dot(q, tl.trans(k))
    if MASKED:
        scores = tl.where(key_positions[None, :] <= positions[:, None], scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    fade = tl.exp2(peak - new_peak)
    v = _read_block(values, scales, first_key, end, 1, HEAD_DIM, q.shape[1], KEYS, MASKED, ROUND_BY_HAND)
    mixed = dot(_narrow_weights(weights, v.dtype, ROUND_BY_HAND), v, mixed * fade[:, None])
    return new_peak, fma(total, fade, tl.sum(weights, 1)), mixed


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
    log_totals: tl.tensor,
    scale: float,
    length: int,
    capacity: int,
    q_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    FRUGAL: tl.constexpr,
    ROUND_BY_HAND: tl.constexpr,
) -> None:
    """`out` is [tokens, heads, SPLITS, HEAD_DIM]. With several splits, `log_totals` gets the weight of each."""
    pdl_wait()
    # The last tiles see the most keys, so they start first.
    tiles = tl.cdiv(length * GROUP, ROWS)
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = (tiles - 1 - tl.program_id(0) // KV_HEADS % tiles) * ROWS
    sequence = tl.program_id(0) // KV_HEADS // tiles
    split = tl.program_id(1)
    start = tl.load(starts + sequence).to(tl.int32)
    end = tl.minimum(start + tl.minimum((first_row + ROWS - 1) // GROUP + 1, length), capacity)
    if lengths is not None:
        end = tl.minimum(end, start + tl.load(lengths + sequence).to(tl.int32))
    if SPLITS > 1:
        if split * KEYS >= end:
            return

    cache = (tl.load(slots + sequence).to(tl.int64) * KV_HEADS + kv_head) * capacity
    keys += cache * HEAD_DIM
    values += cache * HEAD_DIM
    if scales is not None:
        scales += cache * 2 * ((HEAD_DIM + SCALE_SPAN - 1) // SCALE_SPAN)
    rows = first_row + tl.arange(0, ROWS)
    positions = start + rows // GROUP
    tokens = sequence.to(tl.int64) * length + rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    columns = tl.arange(0, PADDED_DIM)
    present = (rows < length * GROUP)[:, None] & (columns < HEAD_DIM)[None, :]
    queries = tl.load(q + (tokens * q_stride + heads * HEAD_DIM)[:, None] + columns[None, :], present, 0.0)

    scale *= LOG2_E
    peak = tl.full([ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    first_end = tl.minimum(start + first_row // GROUP + 1, end)  # of the keys that the tile's first token sees
    first_masked = split * KEYS
    if not FRUGAL:
        whole_blocks = tl.cdiv(tl.maximum(first_end // KEYS - split, 0), SPLITS)
        first_masked += whole_blocks * (SPLITS * KEYS)
        for key in range(split * KEYS, first_masked, SPLITS * KEYS):
            peak, total, mixed = _attend_block(
                queries, keys, values, scales, key, end, positions, scale, peak, total, mixed,
                HEAD_DIM, KEYS, False, ROUND_BY_HAND,
            )  # fmt: skip
    if SPLITS == 1:
        for key in tl.range(first_masked, end, KEYS, disable_licm=FRUGAL):
            peak, total, mixed = _attend_block(
                queries, keys, values, scales, key, end, positions, scale, peak, total, mixed,
                HEAD_DIM, KEYS, True, ROUND_BY_HAND,
            )  # fmt: skip
    else:
        # A weight of 0 does not hide a later token's value: on gfx11 even the sign of a zero product changes a WMMA's
        # sum. So the block that holds the tile's own tokens is repeated for each, with only the keys that it sees.
        tl.static_assert(ROWS <= KEYS)  # such a block is then the last of its split
        last = tl.cdiv(end - first_masked + SPLITS * KEYS, SPLITS * KEYS) - 2  # -1 if no block is left
        last_key = first_masked + last * (SPLITS * KEYS)
        repeats = tl.maximum(tl.minimum(end, last_key + KEYS) - tl.maximum(first_end, last_key + 1), 0)
        for step in tl.range(last + 1 + repeats, num_stages=1):
            key = first_masked + tl.minimum(step, last) * (SPLITS * KEYS)
            block_end = tl.minimum(end, key + KEYS)
            seen_end = block_end - tl.maximum(step - last, 0)
            new_peak, new_total, new_mixed = _attend_block(
                queries, keys, values, scales, key, seen_end, positions, scale, peak, total, mixed,
                HEAD_DIM, KEYS, True, ROUND_BY_HAND,
            )  # fmt: skip
            own = tl.minimum(positions + 1, block_end) == seen_end
            peak, total = tl.where(own, new_peak, peak), tl.where(own, new_total, total)
            mixed = tl.where(own[:, None], new_mixed, mixed)

    # A row that saw no key has a total of 0. The merge does not read it.
    total = tl.maximum(total, 1e-30)
    parts = (tokens * (KV_HEADS * GROUP) + heads) * SPLITS + split
    result = downcast(mixed * (1 / total)[:, None], out.dtype.element_ty)
    tl.store(out + parts[:, None] * HEAD_DIM + columns[None, :], result, present)
    if SPLITS > 1:
        tl.store(log_totals + parts, peak + tl.log2(total), rows < length * GROUP)


@triton.jit(do_not_specialize=["starts", "length"])
def merge_splits_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    length: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """BLOCK columns of one (token, head): the mean of the splits that hold its keys, weighted by their totals."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(0) // HEADS
    splits = tl.arange(0, SPLITS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    used = splits * KEYS <= tl.load(starts + token // length) + token % length
    logs = tl.load(log_totals + row * SPLITS + splits, used, NO_SCORE)
    offsets = splits[:, None] * HEAD_DIM + columns[None, :]
    means = tl.load(parts + row * SPLITS * HEAD_DIM + offsets, used[:, None] & (columns < HEAD_DIM)[None, :], 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * HEAD_DIM + columns, downcast(merged, out.dtype.element_ty), columns < HEAD_DIM)


def _padded(head_dim: int, scales: Tensor | None) -> int:
    return max(ceil_pow2(head_dim), 16 if scales is None else reference.SCALE_SPAN)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    starts: Tensor,
    scale: float,
    lengths: Tensor | None,
    tile: AttentionTile,
    scales: Tensor | None = None,
) -> Tensor:
    """`attention` with any tile, and no checks."""
    batch, length, heads, head_dim = q.shape
    _, kv_heads, capacity, _ = keys.shape
    props, padded_dim, group = props_of(q), _padded(head_dim, scales), heads // kv_heads
    sizes = {"HEAD_DIM": head_dim, "KEYS": tile.keys, "SPLITS": tile.splits}
    out = parts = q.new_empty(q.shape)
    log_totals = None
    if tile.splits > 1:
        parts = q.new_empty((batch * length * heads, tile.splits, head_dim), dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:2])
    q = token_major(q)
    launch(
        attention_kernel, props, (batch * ceil_div(length * group, tile.rows) * kv_heads, tile.splits),
        q, keys, values, scales, slots, starts, lengths, parts, log_totals, scale, length, capacity, q.stride(0),
        KV_HEADS=kv_heads, GROUP=group, ROWS=tile.rows, ROUND_BY_HAND=props.backend != "cuda", **sizes,
        PADDED_DIM=padded_dim, FRUGAL=tile.frugal, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if tile.splits > 1:
        block = min(padded_dim, 16 * props.warp_size // tile.splits)  # one warp's sums need no barrier
        launch(
            merge_splits_kernel, props, (batch * length * heads, ceil_div(head_dim, block)),
            parts, log_totals, starts, out, length, HEADS=heads, BLOCK=block, **sizes, num_warps=1,
        )  # fmt: skip
    return out


def _launch(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    starts: Tensor,
    scale: float,
    decoding: bool,
    lengths: Tensor | None,
    scales: Tensor | None,
) -> Tensor:
    tile = attention_tile(props_of(q), keys.shape[1], _padded(q.shape[3], scales), decoding, scales is not None)
    return attend(q, keys, values, slots, starts, scale, lengths, tile, scales)


_op = register("attention", _launch, reference.attention, lambda q, *_: q.new_empty(q.shape))


def check_head_dim(head_dim: int) -> None:
    if head_dim > LARGEST_HEAD:
        raise UnsupportedError(f"attention heads of size {head_dim} are not supported; the largest is {LARGEST_HEAD}")


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    starts: Tensor,
    scale: float,
    decoding: bool = False,
    lengths: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """Causal attention of q [batch, n, heads, head_dim] over a cache [slots, kv_heads, capacity, head_dim].

    Sequence b lives in slot slots[b], and its tokens, already stored, start at position starts[b]. Kernels take fp16
    and bf16. `decoding` splits the keys over programs and makes the result batch-invariant. Tokens from lengths[b] on
    are padding: their keys are not read, and their results mean nothing. With `scales`, the cache is q8_0 as in
    ref/attention.py, and kernels take bf16 only.
    """
    check_tensor("q", q, dtypes=(check_cache(q, keys, values, slots, starts, scales),))
    if runs_kernels(q.device):
        check_tensor("q", q, dtypes=(torch.float16, torch.bfloat16))
    if lengths is not None:
        check_tensor("lengths", lengths, q.shape[:1], INDICES, q.device)
        lengths = lengths.contiguous()
    check_head_dim(q.shape[3])
    if not scale > 0:
        raise ValueError(f"scale is {scale}; expected a positive number")
    return _op(q, keys, values, slots, starts, scale, decoding, lengths, scales)
