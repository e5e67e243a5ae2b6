"""The vendor's default tile, and the tuned one that replaces it."""

from functools import lru_cache
from typing import Any

from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles import amd, nvidia
from tritonkern.mmq.tiles.records import DECODE_TOKENS, Gemm, Tile
from tritonkern.quant.layout import layout_of
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.tuning import Tuned, read_tuning, tuning_key


def default_choice(props: DeviceProps, gemm: Gemm, stream_k: bool | None, ggml_type: int) -> tuple[Tile, Split]:
    """An MoE tile's `block_m` does not depend on the format, so a block's GEMMs can share one sort."""
    vendor = nvidia if props.family == "hopper" else amd
    choice = vendor.decode_choice if gemm.tokens <= DECODE_TOKENS else vendor.prefill_choice
    return choice(props, gemm, stream_k, layout_of(ggml_type))


def key_of(gemm: Gemm, ggml_type: int, default: Tile) -> str:
    """The GEMM's entry in the tuning file."""
    shape, decoding = (gemm.experts, gemm.n, gemm.k), gemm.tokens <= DECODE_TOKENS
    return tuning_key(ggml_type, shape, decoding, gemm.bucket.tokens, default.block_m)


def with_tuning(props: DeviceProps, gemm: Gemm, default: Tile, tuned: Tuned) -> tuple[Tile, Split]:
    tile = default._replace(**tuned.tile, max_registers=0, serial_split_k=1)  # as the stored tile was checked
    if gemm.tokens <= DECODE_TOKENS:  # a stored tile is batch-invariant, and fits, for this range of BLOCK_M
        tile = tile._replace(block_m=min(max(default.block_m, 8), 16 if nvidia.has_eight_sums(props, gemm) else 32))
    elif gemm.experts:
        tile = tile._replace(block_m=default.block_m)
    if tuned.split == 1:
        return tile, Split(stream_k_programs=props.num_cus * tile.occupancy)
    return tile, Split(split_k=tuned.split)


@lru_cache(maxsize=4096)
def choose(props: DeviceProps, gemm: Gemm, stream_k: bool | None, ggml_type: int) -> tuple[Tile, Split]:
    """The default, or what `tritonkern tune` found for this GPU."""
    tile, split = default_choice(props, gemm, stream_k, ggml_type)
    # A tuned tile was checked only in fp16, and with its own split.
    if stream_k is None and gemm.compute_dtype == "f16":
        if (tuned := read_tuning(props).get(key_of(gemm, ggml_type, tile))) and tuned.tile:
            return with_tuning(props, gemm, tile, tuned)
    return tile, split


def launch_options(props: DeviceProps, tile: Tile, int8: bool) -> dict[str, Any]:
    """Triton's own options for the GEMM kernel."""
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
    if props.family == "cdna":
        options |= amd.mfma_options(int8)
    return options | {"maxnreg": tile.max_registers} if tile.max_registers else options


def reduce_warps(props: DeviceProps, tile: Tile) -> int:
    """`num_warps` for the kernel that adds up partial sums."""
    return 1 if tile.block_n <= 16 else 8 if props.family == "hopper" and tile.block_n >= 64 else 4
