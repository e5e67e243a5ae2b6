"""Rope, fused with the write to the KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.layers.arguments import check_cache, token_major
from tritonkern.layers.tiles import row_warps
from tritonkern.ref import attention as reference
from tritonkern.runtime.checks import check_tensor
from tritonkern.runtime.launch import card_of, ceil_pow2, launch
from tritonkern.runtime.primitives import await_inputs, fma, narrow
from tritonkern.runtime.registry import register


class Rope(NamedTuple):
    """Pair i turns by position * frequencies[i]. It is columns (2i, 2i + 1) if interleaved, else (i, i + pairs)."""

    frequencies: Tensor
    interleaved: bool


@triton.jit
def _turned(
    heads: tl.tensor, columns: tl.tensor, partners: tl.tensor, present: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> tl.tensor:
    x = tl.load(heads + columns, present)
    partner = tl.load(heads + partners, present)
    return narrow(fma(x.to(tl.float32), cos, partner.to(tl.float32) * sin), x.dtype)


@triton.jit(do_not_specialize=["length", "capacity"])
def rope_and_store_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    frequencies: tl.tensor,
    turned_q: tl.tensor,
    length: int,
    capacity: int,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """One token a program."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    sequence = tl.program_id(0) // length
    position = tl.load(starts + sequence) + tl.program_id(0) % length
    if position >= capacity:
        return
    columns = tl.arange(0, PADDED_DIM)[None, :]
    kv_heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    present = (kv_heads < KV_HEADS) & (columns < HEAD_DIM)
    k += token * k_stride + kv_heads * HEAD_DIM
    value = tl.load(v + token * v_stride + kv_heads * HEAD_DIM + columns, present)
    if PAIRS == 0:
        key = tl.load(k + columns, present)
    else:
        if INTERLEAVED:
            pairs, leading, partners = columns // 2, columns % 2 == 0, columns ^ 1
        else:
            pairs, leading, partners = columns % PAIRS, columns < PAIRS, (columns + PAIRS) % (2 * PAIRS)
        # Columns past the pairs turn by an angle of 0.
        partners = tl.where(columns < 2 * PAIRS, partners, columns)
        angles = position.to(tl.float32) * tl.load(frequencies + pairs, columns < 2 * PAIRS, 0.0)
        cos, sin = tl.cos(angles), tl.sin(angles) * tl.where(leading, -1.0, 1.0)
        key = _turned(k, columns, partners, present, cos, sin)
        heads = tl.arange(0, PADDED_HEADS)[:, None]
        in_q = (heads < HEADS) & (columns < HEAD_DIM)
        query = _turned(q + token * q_stride + heads * HEAD_DIM, columns, partners, in_q, cos, sin)
        tl.store(turned_q + (token * HEADS + heads) * HEAD_DIM + columns, query, in_q)
    cached = ((tl.load(slots + sequence).to(tl.int64) * KV_HEADS + kv_heads) * capacity + position) * HEAD_DIM + columns
    tl.store(keys + cached, key, present)
    tl.store(values + cached, value, present)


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
    turned_q: Tensor | None,
) -> None:
    batch, length, heads, head_dim = q.shape
    _, kv_heads, capacity, _ = keys.shape
    card, pairs = card_of(q), 0 if frequencies is None else len(frequencies)
    q, k, v = token_major(q), token_major(k), token_major(v)
    launch(
        rope_and_store_kernel, card, (batch * length,), q, k, v, keys, values, slots, starts, frequencies, turned_q,
        length, capacity, q.stride(0), k.stride(0), v.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=head_dim, PADDED_HEADS=ceil_pow2(heads),
        PADDED_KV_HEADS=ceil_pow2(kv_heads), PADDED_DIM=ceil_pow2(head_dim), PAIRS=pairs, INTERLEAVED=interleaved,
        num_warps=row_warps(card, ceil_pow2(heads if pairs else kv_heads) * ceil_pow2(head_dim)),
    )  # fmt: skip


_op = register("rope_and_store", _launch, reference.rope_and_store, lambda *_: None, ("keys", "values", "turned_q"))


def rope_and_store(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, starts: Tensor, rope: Rope | None
) -> Tensor:
    """Turn q and k by their positions, write k and v into `keys` and `values`, and return q.

    q is [batch, n, heads, head_dim]; k and v are [batch, n, kv_heads, head_dim]. The cache, `slots` and `starts` are
    as in `attention`. With no rope, q comes back untouched.
    """
    check_cache(q, keys, values, slots, starts)
    for name, tensor in (("k", k), ("v", v)):
        check_tensor(name, tensor, (*q.shape[:2], keys.shape[1], q.shape[3]), (q.dtype,), q.device)
    if rope is None:
        _op(q, k, v, keys, values, slots, starts, None, False, None)
        return q
    check_tensor("frequencies", rope.frequencies, ("pairs",), (torch.float32,), q.device)
    if not 0 < 2 * len(rope.frequencies) <= q.shape[3]:
        raise ValueError(f"rope has {len(rope.frequencies)} frequencies; expected 1 to {q.shape[3] // 2}")
    turned_q = q.new_empty(q.shape)
    _op(q, k, v, keys, values, slots, starts, rope.frequencies.contiguous(), rope.interleaved, turned_q)
    return turned_q
