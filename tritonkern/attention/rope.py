"""QK-norm and rotary position embedding (RoPE), fused with the write to the KV cache.

q is [batch, n, heads, head_dim], k and v are [batch, n, kv_heads, head_dim], and the cache is [slots, kv_heads,
capacity, head_dim]. One program takes all the heads of one token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.attention.cache import check_cache
from tritonkern.attention.kernels import Q8_0_BLOCK
from tritonkern.layers.arguments import token_major
from tritonkern.layers.norms import inverse_rms
from tritonkern.layers.tiles import row_warps
from tritonkern.ref import attention as reference
from tritonkern.runtime.checks import check_tensor
from tritonkern.runtime.lang.common import downcast, fma
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_pow2, launch, props_of
from tritonkern.runtime.registry import register


class Rope(NamedTuple):
    """Pair i rotates by position * frequencies[i]. It is columns (2i, 2i + 1) if interleaved, else (i, i + pairs)."""

    frequencies: Tensor
    interleaved: bool


class HeadNorm(NamedTuple):
    """An RMS norm of every head. `gains` is float32 [2, head_dim]: for queries, then for keys."""

    gains: Tensor
    eps: float


class Rotation(NamedTuple):
    """Column c of a head becomes x[c] * cos[c] + x[partners[c]] * sin[c]. `sin` carries the sign."""

    partners: tl.tensor
    cos: tl.tensor
    sin: tl.tensor


@triton.jit
def _norm_and_rotate(
    heads: tl.tensor, columns: tl.tensor, mask: tl.tensor, rotation: Rotation | None, gains: tl.tensor, eps: tl.tensor,
    HEAD_DIM: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """INDEX is the row of `gains`: 0 for queries, 1 for keys. The RMS factor commutes with the rotation."""
    x = tl.load(heads + columns, mask, 0.0).to(tl.float32)
    result = x
    if gains is not None:
        result *= tl.load(gains + INDEX * HEAD_DIM + columns, columns < HEAD_DIM, 0.0)
    if rotation is not None:
        partner = tl.load(heads + rotation.partners, mask, 0.0).to(tl.float32)
        if gains is not None:
            partner *= tl.load(gains + INDEX * HEAD_DIM + rotation.partners, columns < HEAD_DIM, 0.0)
        result = fma(result, rotation.cos, partner * rotation.sin)
    if gains is not None:
        result *= inverse_rms(x, HEAD_DIM, eps)
    return result


@triton.jit
def _to_cache_dtype(
    x: tl.tensor, cache: tl.tensor, scales: tl.tensor, rows: tl.tensor, kept: tl.tensor,
    HEAD_DIM: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """x [heads, columns] as the cache holds it. INDEX is 0 for keys and 1 for values.

    For q8_0 it also writes the scales of the cache's `rows`, where they are `kept`.
    """
    if scales is None:
        result = downcast(x, cache.dtype.element_ty)
    else:
        GROUPS: tl.constexpr = (HEAD_DIM + Q8_0_BLOCK - 1) // Q8_0_BLOCK
        inside = tl.where(tl.arange(0, x.shape[1])[None, :] < HEAD_DIM, x, 0.0)
        grouped = tl.reshape(inside, x.shape[0], x.shape[1] // Q8_0_BLOCK, Q8_0_BLOCK)
        # int8 has no NaN and `tl.max` skips it. An infinite scale carries it on.
        magnitudes = tl.where(grouped == grouped, tl.abs(grouped), float("inf"))
        factors = downcast(tl.max(magnitudes, 2) / 127, tl.bfloat16)
        groups = tl.arange(0, x.shape[1] // Q8_0_BLOCK)[None, :]
        tl.store(scales + (rows * 2 + INDEX) * GROUPS + groups, factors, kept & (groups < GROUPS))
        divisors = factors.to(tl.float32)[:, :, None]
        # 16-bit inputs often fall exactly between two codes, where an approximate quotient would choose either.
        codes = tl.floor(tl.div_rn(grouped, tl.where(divisors > 0, divisors, 1.0)) + 0.5)
        result = tl.reshape(tl.clamp(codes, -127.0, 127.0).to(tl.int8), x.shape)
    return result


@triton.jit(do_not_specialize=["slots", "starts", "length", "capacity"])
def rope_and_store_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor, starts: tl.tensor,
    frequencies: tl.tensor, gains: tl.tensor, turned_q: tl.tensor, scales: tl.tensor,
    eps: float, length: int, capacity: int, q_stride: int, k_stride: int, v_stride: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr, BLOCK_D: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    """The rotated q goes to `turned_q`. If that is None, q is left alone."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    sequence = tl.program_id(0) // length
    position = tl.load(starts + sequence) + tl.program_id(0) % length
    slot = tl.load(slots + sequence).to(tl.int64)
    columns = tl.arange(0, BLOCK_D)[None, :]
    kv_heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    mask = (kv_heads < KV_HEADS) & (columns < HEAD_DIM)
    value = tl.load(v + token * v_stride + kv_heads * HEAD_DIM + columns, mask).to(tl.float32)
    rotation = None
    if PAIRS > 0:
        if INTERLEAVED:
            pairs, leading, partners = columns // 2, columns % 2 == 0, columns ^ 1
        else:
            pairs, leading, partners = columns % PAIRS, columns < PAIRS, (columns + PAIRS) % (2 * PAIRS)
        # Columns past the pairs are rotated by an angle of 0.
        partners = tl.where(columns < 2 * PAIRS, partners, columns)
        angles = position.to(tl.float32) * tl.load(frequencies + pairs, columns < 2 * PAIRS, 0.0)
        rotation = Rotation(partners, tl.cos(angles), tl.sin(angles) * tl.where(leading, -1.0, 1.0))
    key = _norm_and_rotate(k + token * k_stride + kv_heads * HEAD_DIM, columns, mask, rotation, gains, eps, HEAD_DIM, 1)
    if turned_q is not None:
        heads = tl.arange(0, PADDED_HEADS)[:, None]
        in_q = (heads < HEADS) & (columns < HEAD_DIM)
        query = _norm_and_rotate(
            q + token * q_stride + heads * HEAD_DIM, columns, in_q, rotation, gains, eps, HEAD_DIM, 0
        )
        q_pointers = turned_q + (token * HEADS + heads) * HEAD_DIM + columns
        tl.store(q_pointers, downcast(query, turned_q.dtype.element_ty), in_q)
    rows, kept = (slot * KV_HEADS + kv_heads) * capacity + position, (kv_heads < KV_HEADS) & (position < capacity)
    cached, stored = rows * HEAD_DIM + columns, mask & (position < capacity)
    tl.store(keys + cached, _to_cache_dtype(key, keys, scales, rows, kept, HEAD_DIM, 0), stored)
    tl.store(values + cached, _to_cache_dtype(value, values, scales, rows, kept, HEAD_DIM, 1), stored)


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    starts: Tensor,
    frequencies: Tensor | None,
    interleaved: bool,
    gains: Tensor | None,
    eps: float,
    turned_q: Tensor | None,
    scales: Tensor | None,
) -> None:
    batch, length, heads, head_dim = q.shape
    _, kv_heads, capacity, _ = keys.shape
    props, pairs = props_of(q), 0 if frequencies is None else len(frequencies)
    block_d = max(ceil_pow2(head_dim), 1 if scales is None else reference.Q8_0_BLOCK)
    q, k, v = token_major(q), token_major(k), token_major(v)
    launch(
        rope_and_store_kernel, props, (batch * length,), q, k, v, keys, values, slots, starts, frequencies, gains,
        turned_q, scales, eps, length, capacity, q.stride(0), k.stride(0), v.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=head_dim, PADDED_HEADS=ceil_pow2(heads),
        PADDED_KV_HEADS=ceil_pow2(kv_heads), BLOCK_D=block_d, PAIRS=pairs, INTERLEAVED=interleaved,
        num_warps=row_warps(props, (kv_heads if turned_q is None else heads) * block_d),
    )  # fmt: skip


_WRITTEN = "keys", "values", "turned_q", "scales"
_op = register("rope_and_store", _launch, reference.rope_and_store, lambda *_: None, _WRITTEN)


def rope_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    starts: Tensor,
    rope: Rope | None,
    norm: HeadNorm | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """Normalize q and k and rotate them by their positions, write k and v into `keys` and `values`, and return q.

    q is [batch, n, heads, head_dim], and comes back in the cache's float dtype; k and v are
    [batch, n, kv_heads, head_dim]. The cache with its `scales`, `slots` and `starts` are as in `attention`.
    """
    dtype = check_cache(q, keys, values, slots, starts, scales)
    for name, tensor in (("k", k), ("v", v)):
        check_tensor(name, tensor, (*q.shape[:2], keys.shape[1], q.shape[3]), (q.dtype,), q.device)
    if rope:
        check_tensor("frequencies", rope.frequencies, ("pairs",), (torch.float32,), q.device)
        if not 0 < 2 * len(rope.frequencies) <= q.shape[3]:
            raise ValueError(f"rope has {len(rope.frequencies)} frequencies; expected 1 to {q.shape[3] // 2}")
    if norm:
        check_tensor("gains", norm.gains, (2, q.shape[3]), (torch.float32,), q.device)
    frequencies, interleaved = (rope.frequencies.contiguous(), rope.interleaved) if rope else (None, False)
    gains, eps = (norm.gains.contiguous(), norm.eps) if norm else (None, 0.0)
    turned_q = q.new_empty(q.shape, dtype=dtype) if rope or norm or q.dtype != dtype else None
    _op(q, k, v, keys, values, slots, starts, frequencies, interleaved, gains, eps, turned_q, scales)
    return q if turned_q is None else turned_q
