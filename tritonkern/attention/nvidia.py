"""NVIDIA only: attention's tile rules. `block_d` is the padded head size."""

from tritonkern.attention.tiles import AttentionTile, default_block_n, kv_splits
from tritonkern.runtime.device import DeviceProps


def decode_tile(props: DeviceProps, kv_heads: int, block_d: int) -> AttentionTile:
    splits = kv_splits(props, kv_heads)
    if props.family == "hopper":
        splits = min(splits, 32) if block_d > 128 else splits
        return AttentionTile(16, 64, splits, warps=4, stages=5, prefetch_page=False)
    return AttentionTile(16, default_block_n(block_d), splits, warps=4, stages=2)


def prefill_tile(props: DeviceProps, block_d: int) -> AttentionTile:
    wide = block_d > 128
    if props.family == "hopper":
        return AttentionTile(128, 64 if wide else 128, kv_splits=1, warps=8, stages=2 if wide else 3)
    return AttentionTile(64, default_block_n(block_d), kv_splits=1, warps=4, stages=1 if wide else 2)
