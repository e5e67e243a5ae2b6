"""Tile choice for the small kernels. For decoding, nothing here depends on the number of tokens."""

from typing import NamedTuple

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_pow2

MOST_SPLITS = 64


def row_warps(props: DeviceProps, elements: int) -> int:
    """Warps for a program that holds a whole row: 16 elements a thread, up to the 1,024 threads of a workgroup.

    Hopper has the registers to round down to a power of two, and is faster so.
    """
    rounded = ceil_pow2(elements + 1) // 2 if props.family == "hopper" else ceil_pow2(elements)
    return min(max(rounded // (16 * props.warp_size), 1), 1024 // props.warp_size)


class AttentionTile(NamedTuple):
    """A program holds `rows` (token, head) pairs and reads `keys` keys at a time; `splits` programs share the keys.

    `frugal` spends instructions to save registers: every block of keys is masked, and nothing is hoisted from the loop.
    """

    rows: int
    keys: int
    splits: int
    warps: int
    stages: int
    frugal: bool = False


def attention_tile(
    props: DeviceProps, kv_heads: int, padded_dim: int, decoding: bool, quantized: bool
) -> AttentionTile:
    wide = padded_dim > 128
    # RDNA holds each matrix operand twice, so it has registers for half as many keys.
    keys = (32 if wide else 64) // (2 if props.family == "rdna" else 1)
    if decoding:
        # One sequence should fill the card.
        splits = min(ceil_pow2(max(2 * props.num_cus // kv_heads, 2)), MOST_SPLITS)
        if props.family == "hopper":
            return AttentionTile(16, 64, min(splits, 32) if wide else splits, 4, 3)
        if props.family == "rdna":  # four waves lack the registers to expand wide q8_0 heads
            return AttentionTile(16, keys, splits, 8 if wide and quantized else 4, 1, frugal=True)
        return AttentionTile(16, keys, splits, 4, 2 if props.backend == "cuda" else 1)
    if props.family == "hopper":
        return AttentionTile(128, 64, 1, 8, 2) if wide else AttentionTile(128, 128, 1, 8, 3)
    if props.family == "cdna":
        return AttentionTile(128, 16 if wide else 32 if padded_dim > 64 else 64, 1, 8 if wide else 4, 1)
    if props.family == "rdna":
        return AttentionTile(64 if wide else 128, 16 if padded_dim > 64 else 32, 1, 8, 1, frugal=wide)
    return AttentionTile(64, keys, 1, 4, 2 if props.backend == "cuda" and not wide else 1)
