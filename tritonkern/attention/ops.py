"""Causal attention over a paged KV cache: the public function and its launcher. kernels.py has the algorithm."""

from typing import Any

import torch
from torch import Tensor

from tritonkern.attention import nvidia, tiles
from tritonkern.attention.checks import check_cache
from tritonkern.attention.kernels import AttentionSizes, attention_kernel, merge_splits_kernel
from tritonkern.attention.tiles import AttentionTile
from tritonkern.layers.arguments import token_major
from tritonkern.recurrent.sequences import count_chunks
from tritonkern.ref import attention as reference
from tritonkern.ref.attention import Q8_0_BLOCK, KVPages, PagedBatch
from tritonkern.runtime.checks import check_tensor
from tritonkern.runtime.errors import UnsupportedError
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of
from tritonkern.runtime.registry import register, runs_kernels

LARGEST_HEAD, LARGEST_LATENT_KEY = 512, 1024


def _padded(head_dim: int, scales: Tensor | None) -> int:
    return max(ceil_pow2(head_dim), 16 if scales is None else Q8_0_BLOCK)


def attend(
    q: Tensor,
    cache: KVPages,
    batch: PagedBatch,
    scale: float,
    tile: AttentionTile,
    window: int = 0,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
) -> Tensor:
    """`attention` with any tile, and no checks."""
    _, length, heads, head_dim = q.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    props, group, value_dim, splits = props_of(q), heads // kv_heads, value_dim or head_dim, tile.kv_splits
    sizes = AttentionSizes(
        kv_heads, group, head_dim, value_dim, page_size, cache.value_tokens, window,
        tile.block_m, min(tile.block_n, page_size),
        tile.block_k or _padded(head_dim, cache.scales), _padded(value_dim, cache.scales), splits,
        tile.save_registers, tile.prefetch_page, SOFTWARE_BF16=props.backend != "cuda",
    )  # fmt: skip
    out = partials = q.new_empty((*q.shape[:3], value_dim))
    lse = None
    if splits > 1:
        partials = q.new_empty((len(q) * length * heads, splits, value_dim), dtype=torch.float32)
        lse = partials.new_empty(partials.shape[:2])
    programs, rows = count_chunks(q, batch.cu_seqlens, tile.block_m, group) * kv_heads, token_major(q)
    launch(
        attention_kernel, props, (programs if length else 0, splits),
        rows, *cache, *batch, sinks if splits == 1 else None, partials, lse,
        scale, len(batch.slots), length, batch.tables.shape[1], rows.stride(0),
        S=sizes, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        block = min(sizes.BLOCK_V, 16 * props.warp_size // splits)  # one warp's sums need no barrier
        launch(
            merge_splits_kernel, props, (len(partials), ceil_div(value_dim, block)),
            partials, lse, batch.starts, sinks, out, length,
            HEADS=heads, VALUE_DIM=value_dim, BLOCK_COLUMNS=block, BLOCK_N=sizes.BLOCK_N, KV_SPLITS=splits, num_warps=1,
        )  # fmt: skip
    return out


def _launch(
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
    props, kv_heads, block_d = props_of(q), keys.shape[1], _padded(q.shape[3], scales)
    if block_d > tiles.WIDEST_IN_REGISTERS:
        tile = tiles.wide_tile(props, kv_heads, decoding)
    elif props.backend == "cuda":
        tile = nvidia.decode_tile(props, kv_heads, block_d) if decoding else nvidia.prefill_tile(props, block_d)
    elif decoding:
        tile = tiles.decode_tile(props, kv_heads, block_d)
    else:
        tile = tiles.prefill_tile(props, block_d)
    cache, batch = KVPages(keys, values, scales), PagedBatch(tables, slots, starts, cu_seqlens)
    return attend(q, cache, batch, scale, tile, window, sinks, value_dim)


def _allocate(q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], rest[-1]))


_op = register("attention", _launch, reference.attention, _allocate)


def check_head_dim(head_dim: int) -> None:
    if head_dim > LARGEST_HEAD:
        raise UnsupportedError(f"attention heads of size {head_dim} are not supported; the largest is {LARGEST_HEAD}")


def attention(
    q: Tensor,
    cache: KVPages,
    batch: PagedBatch,
    scale: float,
    decoding: bool = False,
    window: int = 0,
    sinks: Tensor | None = None,
    latent_dim: int | None = None,
) -> Tensor:
    """Causal attention of q [batch, n, heads, head_dim], whose tokens are already in the cache. See ref/attention.py.

    Kernels take fp16 and bf16, or with a q8_0 cache only bf16. `decoding` selects split-KV (flash-decoding), which is
    batch-invariant and takes no `cu_seqlens`. A token sees `window` tokens, or with 0 all. `sinks` is float32 [heads].
    In a cache without values, they are the last `latent_dim` columns of the keys. A padding token's result is anything.
    """
    check_tensor("q", q, dtypes=(check_cache(q, cache, batch),))
    if runs_kernels(q.device):
        check_tensor("q", q, dtypes=(torch.float16, torch.bfloat16))
    if sinks is not None:
        check_tensor("sinks", sinks, q.shape[2:3], (torch.float32,), q.device)
    head_dim, value_dim = q.shape[3], latent_dim or q.shape[3]
    check_head_dim(value_dim)
    if (cache.values is None) == (latent_dim is None):
        raise ValueError("expected a cache with values, or else a latent_dim")
    if not 0 < value_dim <= head_dim <= LARGEST_LATENT_KEY or (head_dim - value_dim) % Q8_0_BLOCK:
        raise ValueError(f"latent_dim is {latent_dim}; expected the keys' {head_dim}, less a multiple of {Q8_0_BLOCK}")
    if decoding and batch.cu_seqlens is not None:
        raise ValueError("decoding takes sequences of one length, and no cu_seqlens")
    if not scale > 0 or window < 0:
        raise ValueError(f"scale is {scale} and window {window}; expected a positive number, and 0 or more")
    sinks = None if sinks is None else sinks.contiguous()
    arguments: list[Any] = [q, *cache, *batch, scale, decoding, window, sinks, value_dim]
    return _op(*arguments)
