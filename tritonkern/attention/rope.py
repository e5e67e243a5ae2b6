"""QK-norm and rotary position embedding (RoPE), fused with the write to the KV cache.

q is [batch, n, heads, head_dim], and k and v are [batch, n, kv_heads, head_dim]. One program takes all the heads of one
token. pages.py stores them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.attention.checks import check_cache
from tritonkern.attention.pages import CachePointers, store_token
from tritonkern.layers.arguments import token_major
from tritonkern.layers.norms import inverse_rms
from tritonkern.layers.tiles import row_warps
from tritonkern.recurrent.sequences import count_chunks, find_chunk
from tritonkern.ref import attention as reference
from tritonkern.ref.attention import KVPages, PagedBatch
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


@triton.jit(do_not_specialize=["slots", "starts", "cu_seqlens", "sequences", "length", "table_size"])
def rope_and_store_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    tables: tl.tensor, slots: tl.tensor, starts: tl.tensor, cu_seqlens: tl.tensor,
    frequencies: tl.tensor, gains: tl.tensor, rotated_q: tl.tensor,
    eps: float, sequences: int, length: int, table_size: int, q_stride: int, k_stride: int, v_stride: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    VALUE_TOKENS: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr, BLOCK_D: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    """If `rotated_q` is None, q is left alone."""
    pdl_wait()
    found = find_chunk(cu_seqlens, tl.program_id(0), sequences, length, 1)
    if found.first >= found.end:
        return
    token = found.first.to(tl.int64)
    position = tl.load(starts + found.sequence).to(tl.int32) + (found.first - found.start)
    slot, entry = tl.load(slots + found.sequence).to(tl.int64), position // PAGE_SIZE
    page = tl.load(tables + slot * table_size + entry, (slot >= 0) & (entry < table_size), -1).to(tl.int64)
    columns = tl.arange(0, BLOCK_D)[None, :]
    kv_heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    mask = (kv_heads < KV_HEADS) & (columns < HEAD_DIM)
    if v is not None:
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
    if rotated_q is not None:
        heads = tl.arange(0, PADDED_HEADS)[:, None]
        in_q = (heads < HEADS) & (columns < HEAD_DIM)
        query = _norm_and_rotate(
            q + token * q_stride + heads * HEAD_DIM, columns, in_q, rotation, gains, eps, HEAD_DIM, 0
        )
        q_pointers = rotated_q + (token * HEADS + heads) * HEAD_DIM + columns
        tl.store(q_pointers, downcast(query, rotated_q.dtype.element_ty), in_q)
    cache, pages = CachePointers(keys, values, scales), (page * KV_HEADS + kv_heads) * PAGE_SIZE
    kept = (kv_heads < KV_HEADS) & (page >= 0)
    store_token(cache, key, pages, position % PAGE_SIZE, kept, 0, HEAD_DIM, VALUE_TOKENS)
    if v is not None:
        store_token(cache, value, pages, position % PAGE_SIZE, kept, 1, HEAD_DIM, VALUE_TOKENS)


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor | None,
    scales: Tensor | None,
    tables: Tensor,
    slots: Tensor,
    starts: Tensor,
    cu_seqlens: Tensor | None,
    frequencies: Tensor | None,
    interleaved: bool,
    gains: Tensor | None,
    eps: float,
    rotated_q: Tensor | None,
) -> None:
    _, length, heads, head_dim = q.shape
    _, kv_heads, page_size, _ = keys.shape
    props, pairs = props_of(q), 0 if frequencies is None else len(frequencies)
    block_d = max(ceil_pow2(head_dim), 1 if scales is None else reference.Q8_0_BLOCK)
    programs, rows = count_chunks(q, cu_seqlens, 1), [None if x is None else token_major(x) for x in (q, k, v)]
    launch(
        rope_and_store_kernel, props, (programs if length else 0,), *rows, keys, values, scales,
        tables, slots, starts, cu_seqlens, frequencies, gains, rotated_q,
        eps, len(slots), length, tables.shape[1], *(0 if x is None else x.stride(0) for x in rows),
        HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=head_dim, PAGE_SIZE=page_size,
        VALUE_TOKENS=KVPages(keys, values).value_tokens, PADDED_HEADS=ceil_pow2(heads),
        PADDED_KV_HEADS=ceil_pow2(kv_heads), BLOCK_D=block_d, PAIRS=pairs, INTERLEAVED=interleaved,
        num_warps=row_warps(props, (kv_heads if rotated_q is None else heads) * block_d),
    )  # fmt: skip


_WRITTEN = "keys", "values", "rotated_q", "scales"
_op = register("rope_and_store", _launch, reference.rope_and_store, lambda *_: None, _WRITTEN)


def rope_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cache: KVPages,
    batch: PagedBatch,
    rope: Rope | None,
    norm: HeadNorm | None = None,
) -> Tensor:
    """Normalize q and k and rotate them by their positions, write k and v into the cache, and return q.

    q is [batch, n, heads, head_dim], and comes back in the cache's float dtype; k and v are
    [batch, n, kv_heads, head_dim]. A latent cache takes no v.
    """
    dtype = check_cache(q, cache, batch)
    if (v is None) != (cache.values is None):
        raise ValueError("expected v and a cache with values, or neither")
    for name, tensor in (("k", k), ("v", k if v is None else v)):
        check_tensor(name, tensor, (*q.shape[:2], cache.keys.shape[1], q.shape[3]), (q.dtype,), q.device)
    if rope:
        check_tensor("frequencies", rope.frequencies, ("pairs",), (torch.float32,), q.device)
        if not 0 < 2 * len(rope.frequencies) <= q.shape[3]:
            raise ValueError(f"rope has {len(rope.frequencies)} frequencies; expected 1 to {q.shape[3] // 2}")
    if norm:
        check_tensor("gains", norm.gains, (2, q.shape[3]), (torch.float32,), q.device)
    frequencies, interleaved = (rope.frequencies.contiguous(), rope.interleaved) if rope else (None, False)
    gains, eps = (norm.gains.contiguous(), norm.eps) if norm else (None, 0.0)
    rotated_q = q.new_empty(q.shape, dtype=dtype) if rope or norm or q.dtype != dtype else None
    arguments: list[Any] = [q, k, v, *cache, *batch, frequencies, interleaved, gains, eps, rotated_q]
    _op(*arguments)
    return q if rotated_q is None else rotated_q
