"""Causal attention over a KV cache: the public function, its checks and its launcher. kernels.py has the algorithm."""

import torch
from torch import Tensor

from tritonkern.attention import nvidia, tiles
from tritonkern.attention.cache import check_cache
from tritonkern.attention.kernels import attention_kernel, merge_splits_kernel
from tritonkern.attention.tiles import AttentionTile
from tritonkern.layers.arguments import token_major
from tritonkern.ref import attention as reference
from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.errors import UnsupportedError
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of
from tritonkern.runtime.registry import register, runs_kernels

LARGEST_HEAD = 256


def _block_d(head_dim: int, scales: Tensor | None) -> int:
    return max(ceil_pow2(head_dim), 16 if scales is None else reference.Q8_0_BLOCK)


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
    props, block_d, group = props_of(q), _block_d(head_dim, scales), heads // kv_heads
    sizes = {"HEAD_DIM": head_dim, "BLOCK_N": tile.block_n, "KV_SPLITS": tile.kv_splits}
    out = partials = q.new_empty(q.shape)
    lse = None
    if tile.kv_splits > 1:
        partials = q.new_empty((batch * length * heads, tile.kv_splits, head_dim), dtype=torch.float32)
        lse = partials.new_empty(partials.shape[:2])
    q = token_major(q)
    launch(
        attention_kernel, props, (batch * ceil_div(length * group, tile.block_m) * kv_heads, tile.kv_splits),
        q, keys, values, scales, slots, starts, lengths, partials, lse, scale, length, capacity, q.stride(0),
        KV_HEADS=kv_heads, GQA_GROUP=group, BLOCK_M=tile.block_m, SOFTWARE_BF16=props.backend != "cuda", **sizes,
        BLOCK_D=block_d, SAVE_REGISTERS=tile.save_registers, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if tile.kv_splits > 1:
        block = min(block_d, 16 * props.warp_size // tile.kv_splits)  # one warp's sums need no barrier
        launch(
            merge_splits_kernel, props, (batch * length * heads, ceil_div(head_dim, block)),
            partials, lse, starts, out, length, HEADS=heads, BLOCK_COLUMNS=block, **sizes, num_warps=1,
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
    props, kv_heads, block_d = props_of(q), keys.shape[1], _block_d(q.shape[3], scales)
    if props.backend == "cuda":
        tile = nvidia.decode_tile(props, kv_heads, block_d) if decoding else nvidia.prefill_tile(props, block_d)
    elif decoding:
        tile = tiles.decode_tile(props, kv_heads, block_d, quantized=scales is not None)
    else:
        tile = tiles.prefill_tile(props, block_d)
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
    and bf16. `decoding` selects split-KV (flash-decoding), which is also batch-invariant. Tokens from lengths[b] on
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
