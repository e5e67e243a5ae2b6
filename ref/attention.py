"""RoPE, and causal attention over a paged KV cache.

Tokens are [batch, n, heads, head_dim]. With `cu_seqlens`, the batch is 1 and holds several sequences, as in the scans.
Sequence s has its new tokens at positions starts[s], starts[s] + 1, ..., and its pages in row slots[s] of the block
tables. A token is not stored if its slot or page is negative, or if it lies past the table's end.

    keys    [pages, kv_heads, page_size, head_dim]
    values  [pages, kv_heads, page_size / G, head_dim, G]

So G tokens of a value's column are adjacent, which is how AMD's matrix instructions take them. G is 16, or 1 for a GPU
that transposes as it loads. A latent cache has no `values`: a value is the last columns of its key.

A q8_0 cache holds int8 codes, and `scales` [pages, kv_heads, page_size, 2, groups]: for a key and for a value, one for
each 32 columns. A scale is a bf16 number, which unlike fp16 has the range of any activation.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tritonkern.ref.norms import rms_norm
from tritonkern.ref.precision import widen

QUERIES_AT_ONCE = 256
Q8_0_BLOCK = 32
VALUE_TOKENS = 16


class KVPages(NamedTuple):
    keys: Tensor
    values: Tensor | None
    scales: Tensor | None = None

    @classmethod
    def empty(
        cls, pages: int, kv_heads: int, page_size: int, head_dim: int, like: Tensor, quantized: bool = False,
        value_tokens: int = VALUE_TOKENS,
    ) -> "KVPages":  # fmt: skip
        """Pages that are read in `like`'s dtype. `value_tokens` is G."""
        keys = like.new_empty((pages, kv_heads, page_size, head_dim), dtype=torch.int8 if quantized else like.dtype)
        values = keys.new_empty((pages, kv_heads, page_size // value_tokens, head_dim, value_tokens))
        groups = -(-head_dim // Q8_0_BLOCK)
        return cls(keys, values, like.new_empty((*keys.shape[:3], 2, groups)) if quantized else None)

    @property
    def value_tokens(self) -> int:
        return 1 if self.values is None else self.values.shape[-1]

    def write(self, table: Tensor, start: int, k: Tensor, v: Tensor | None) -> None:
        """Store k and v [n, kv_heads, head_dim] from position `start` of the sequence whose pages are `table`."""
        size = self.keys.shape[2]
        positions = torch.arange(start, max(min(start + len(k), len(table) * size), start), device=k.device)
        positions = positions[table[positions // size] >= 0]
        pages, rows = table[positions // size].long(), positions % size
        for which, new in enumerate([k] if v is None else [k, v]):
            new = new[positions - start]
            if self.scales is not None:
                new, scales = quantize(new)
                self.scales[pages, :, rows, which] = scales.to(self.scales.dtype)
            if which and self.values is not None:
                self.values[pages, :, rows // self.value_tokens, :, rows % self.value_tokens] = new.to(
                    self.values.dtype
                )
            else:
                self.keys[pages, :, rows] = new.to(self.keys.dtype)

    def read(self, table: Tensor, end: int, first: int = 0) -> tuple[Tensor, Tensor]:
        """A sequence's keys and values [kv_heads, end - first, head_dim] as floats. A latent cache gives keys twice."""
        size, head_dim = self.keys.shape[2:]
        pages = table[first // size : -(-end // size)].long().clamp(min=0)
        k = self.keys[pages]
        v = k if self.values is None else self.values[pages].transpose(3, 4).flatten(2, 3)
        if self.scales is not None:
            factors = widen(self.scales[pages]).repeat_interleave(Q8_0_BLOCK, -1)[..., :head_dim]
            k, v = k * factors[..., 0, :], v * factors[..., int(self.values is not None), :]
        k, v = (each.transpose(0, 1).flatten(1, 2)[:, first % size :][:, : end - first] for each in (k, v))
        return k, v


class PagedBatch(NamedTuple):
    """Where a batch's sequences are. `tables` is int32 [slots, pages in a sequence]."""

    tables: Tensor
    slots: Tensor
    starts: Tensor
    cu_seqlens: Tensor | None = None

    def sequences(self, length: int) -> Iterator[tuple[tuple[int, slice], Tensor, int]]:
        """Each real sequence's index into the tokens [batch, length], its block table and its start."""
        bounds = None if self.cu_seqlens is None else list(pairwise(self.cu_seqlens.tolist()))
        for index, (slot, start) in enumerate(zip(self.slots.tolist(), self.starts.tolist(), strict=True)):
            if slot >= 0:
                yield (0, slice(*bounds[index])) if bounds else (index, slice(length)), self.tables[slot], start


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., head_dim] -> int8 codes of that shape, and bf16 scales [..., groups]."""
    groups = pad(widen(x), (0, -x.shape[-1] % Q8_0_BLOCK)).unflatten(-1, (-1, Q8_0_BLOCK))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16()
    codes = (groups / scales.where(scales > 0, 1) + 0.5).floor().clamp(-127, 127)
    return codes.flatten(-2)[..., : x.shape[-1]].to(torch.int8), scales[..., 0]


def rope(x: Tensor, starts: Tensor, frequencies: Tensor, interleaved: bool) -> Tensor:
    """Rotate pair i of each head by position * frequencies[i]. That product is float32, as it was in training."""
    pairs = len(frequencies)
    positions = starts[:, None] + torch.arange(x.shape[1], device=x.device)
    rotated = widen(x).clone()
    angles = (positions[:, :, None, None].float() * frequencies.float()).to(rotated.dtype)
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    a, b = (widen(x[..., half]) for half in halves)
    rotated[..., halves[0]] = a * angles.cos() - b * angles.sin()
    rotated[..., halves[1]] = b * angles.cos() + a * angles.sin()
    return rotated.to(x.dtype)


def norm_and_rotate(
    q: Tensor,
    k: Tensor,
    starts: Tensor,
    frequencies: Tensor | None,
    interleaved: bool,
    gains: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`gains` [2, head_dim] normalize q and k before RoPE."""
    if gains is not None:
        q, k = rms_norm(q, gains[0], eps), rms_norm(k, gains[1], eps)
    if frequencies is not None:
        q, k = (rope(x, starts, frequencies, interleaved) for x in (q, k))
    return q, k


def rope_and_store(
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
    """After `norm_and_rotate`, write k and v to the cache, and q to `rotated_q`."""
    for tokens, table, start in PagedBatch(tables, slots, starts, cu_seqlens).sequences(q.shape[1]):
        first = starts.new_tensor([start])
        new_q, new_k = norm_and_rotate(q[tokens][None], k[tokens][None], first, frequencies, interleaved, gains, eps)
        if rotated_q is not None:
            rotated_q[tokens] = new_q[0]
        KVPages(keys, values, scales).write(table, start, new_k[0], None if v is None else v[tokens])


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, sinks: Tensor | None = None
) -> Tensor:
    """softmax(scale * q k) v for q [n, heads, head_dim], the last n tokens of k and v [kv_heads, T, dim].

    Head h reads KV head h // group (GQA). A token sees the last `window` tokens up to itself, or with 0 all of them.
    A sink [heads] is one more score in the softmax, whose value is zero.
    """
    out, start = q.new_empty((*q.shape[:2], v.shape[2])), k.shape[1] - len(q)
    for first in range(0, len(q), QUERIES_AT_ONCE):
        queries = widen(q[first : first + QUERIES_AT_ONCE]).transpose(0, 1)
        positions = torch.arange(start + first + queries.shape[1], device=q.device)
        ages = positions[start + first :, None] - positions
        mask = (ages >= 0) & (ages < (window or len(positions)))
        keys, values = (each[:, : len(positions)].to(queries.dtype) for each in (k, v))
        if sinks is not None:
            bias = queries.new_zeros(mask.shape).masked_fill(~mask, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat([bias, sinks.to(bias.dtype)[:, None, None].expand(-1, len(ages), 1)], 2)
            keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
        attended = scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )
        out[first : first + QUERIES_AT_ONCE] = attended[0].transpose(0, 1)
    return out


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor | None,
    scales: Tensor | None,
    tables: Tensor,
    slots: Tensor,
    starts: Tensor,
    cu_seqlens: Tensor | None,
    scale: float,
    decoding: bool,
    window: int,
    sinks: Tensor | None,
    value_dim: int,
) -> Tensor:
    """`causal_attention` of each sequence over its pages. Tokens that could not be stored get zeros."""
    out = q.new_zeros((*q.shape[:3], value_dim))
    for tokens, table, start in PagedBatch(tables, slots, starts, cu_seqlens).sequences(q.shape[1]):
        stored = max((index + 1 for index, page in enumerate(table.tolist()) if page >= 0), default=0) * keys.shape[2]
        queries = q[tokens][: max(stored - start, 0)]
        if len(queries):
            first = max(start + 1 - window, 0) if window else 0
            k, v = KVPages(keys, values, scales).read(table, start + len(queries), first)
            out[tokens][: len(queries)] = causal_attention(queries, k, v[..., -value_dim:], scale, window, sinks)
    return out
