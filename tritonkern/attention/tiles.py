"""Attention's tile rules for AMD and the interpreter. nvidia.py has NVIDIA's. None depends on the number of tokens."""

from typing import NamedTuple

from tritonkern.ref.attention import VALUE_TOKENS
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_pow2

MAX_KV_SPLITS = 64
WIDEST_IN_REGISTERS = 256


class AttentionTile(NamedTuple):
    block_m: int  # (token, head) pairs in a program
    block_n: int  # keys in one iteration
    kv_splits: int  # programs that divide the keys among them
    warps: int
    stages: int
    save_registers: bool = False  # at the cost of instructions: mask every block, and hoist nothing from the loop
    block_k: int = 0  # columns of the keys in one dot, or 0 for all
    prefetch_page: bool = True  # else the block table is read in Triton's pipeline, which takes half of the stages


def value_tokens(props: DeviceProps) -> int:
    """How many tokens of a value's column are adjacent in a page. NVIDIA's GPUs transpose them for free."""
    return 1 if props.backend == "cuda" else VALUE_TOKENS


def kv_splits(props: DeviceProps, kv_heads: int) -> int:
    """Enough that one sequence fills the GPU."""
    return min(ceil_pow2(max(2 * props.num_cus // kv_heads, 2)), MAX_KV_SPLITS)


def default_block_n(block_d: int) -> int:
    """`block_d` is the padded head size, here and below."""
    return 32 if block_d > 128 else 64


def decode_tile(props: DeviceProps, kv_heads: int, block_d: int) -> AttentionTile:
    block_n, splits = default_block_n(block_d), kv_splits(props, kv_heads)
    if props.family == "rdna":
        # RDNA holds each WMMA operand twice, so it has registers for half as many keys. Four waves have too few for
        # heads of 256.
        warps = 8 if block_d > 128 else 4
        return AttentionTile(16, block_n // 2, splits, warps, stages=1, save_registers=True)
    return AttentionTile(16, block_n, splits, warps=4, stages=1)


def prefill_tile(props: DeviceProps, block_d: int) -> AttentionTile:
    wide = block_d > 128
    if props.family == "cdna":
        block_n = 16 if wide else 32 if block_d > 64 else 64
        return AttentionTile(128, block_n, kv_splits=1, warps=8 if wide else 4, stages=1)
    if props.family == "rdna" and wide:  # such queries would take half of a wave's registers, so they are read again
        return AttentionTile(128, 32, kv_splits=1, warps=16, stages=1, save_registers=True, block_k=128)
    if props.family == "rdna":
        block_n = 16 if block_d > 64 else 32
        return AttentionTile(128, block_n, kv_splits=1, warps=8, stages=1, save_registers=block_d > 64)
    return AttentionTile(64, default_block_n(block_d), kv_splits=1, warps=4, stages=1)


def wide_tile(props: DeviceProps, kv_heads: int, decoding: bool) -> AttentionTile:
    """For heads past WIDEST_IN_REGISTERS, on any GPU. The waves divide the values' columns among them."""
    splits = kv_splits(props, kv_heads) if decoding else 1
    return AttentionTile(16 if decoding else 32, 16, splits, warps=8, stages=1, save_registers=True, block_k=64)
