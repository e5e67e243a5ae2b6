"""RoPE, and causal attention over a KV cache.

Tokens are [batch, n, heads, head_dim] and a cache is [slots, kv_heads, capacity, head_dim]. Sequence b lives in slot
slots[b], and its n tokens are at positions starts[b], starts[b] + 1, ... Tokens past the capacity are not stored.

A q8_0 cache holds int8 codes, and `scales` [slots, kv_heads, capacity, 2, groups]: for a key and for a value, one for
each 32 columns. A scale is a bf16 number, which unlike fp16 has the range of any activation.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tritonkern.ref.norms import rms_norm
from tritonkern.ref.precision import widen

QUERIES_AT_ONCE = 256
Q8_0_BLOCK = 32


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., head_dim] -> int8 codes of that shape, and bf16 scales [..., groups]."""
    groups = pad(widen(x), (0, -x.shape[-1] % Q8_0_BLOCK)).unflatten(-1, (-1, Q8_0_BLOCK))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16()
    codes = (groups / scales.where(scales > 0, 1) + 0.5).floor().clamp(-127, 127)
    return codes.flatten(-2)[..., : x.shape[-1]].to(torch.int8), scales[..., 0]


def read_cache(keys: Tensor, values: Tensor, scales: Tensor | None, where: Any = ...) -> tuple[Tensor, Tensor]:
    """The keys and values at the index `where`, as floats."""
    if scales is None:
        return keys[where], values[where]
    factors = widen(scales[where]).repeat_interleave(Q8_0_BLOCK, -1)[..., : keys.shape[3]]
    return keys[where] * factors[..., 0, :], values[where] * factors[..., 1, :]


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


def rope_and_store(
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
    scales: Tensor | None = None,
) -> None:
    """Write k and v to the cache, and q to `turned_q`. `gains` [2, head_dim] normalize q and k before RoPE."""
    if gains is not None:
        q, k = rms_norm(q, gains[0], eps), rms_norm(k, gains[1], eps)
    if frequencies is not None:
        q, k = (rope(x, starts, frequencies, interleaved) for x in (q, k))
    if turned_q is not None:
        turned_q.copy_(q)
    for index, (slot, start) in enumerate(zip(slots.tolist(), starts.tolist(), strict=True)):
        for which, (cache, new) in enumerate(((keys, k), (values, v))):
            target = cache[slot, :, start : start + k.shape[1]]
            stored = new[index, : target.shape[1]].transpose(0, 1)
            if scales is not None:
                stored, scales[slot, :, start : start + k.shape[1], which] = quantize(stored)
            target.copy_(stored)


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
    """softmax(scale * q k) v over each token's own and earlier positions. Head h reads KV head h // group (GQA)."""
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    for index, (slot, start) in enumerate(zip(slots.tolist(), starts.tolist(), strict=True)):
        stored = min(start + (q.shape[1] if lengths is None else int(lengths[index])), keys.shape[2])
        cached = read_cache(keys, values, scales, (slot, slice(None), slice(stored)))
        for first in range(0, q.shape[1], QUERIES_AT_ONCE):
            queries = widen(q[index, first : first + QUERIES_AT_ONCE]).transpose(0, 1)
            positions = torch.arange(start + first + queries.shape[1], device=q.device)
            visible = positions[:stored] <= positions[start + first :, None]
            k, v = (cache[None, :, : visible.shape[1]].to(queries.dtype) for cache in cached)
            attended = scaled_dot_product_attention(queries[None], k, v, visible, scale=scale, enable_gqa=True)
            out[index, first : first + QUERIES_AT_ONCE] = attended[0].transpose(0, 1)
    return out
