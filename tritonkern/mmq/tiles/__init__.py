"""Choose a GEMM's tile, and how K is split, from sizes that the host knows. Nothing is autotuned at run time."""

from tritonkern.mmq.tiles.choosing import choose, default_choice, key_of, launch_options, reduce_warps, with_tuning
from tritonkern.mmq.tiles.common import SLICE_K
from tritonkern.mmq.tiles.nvidia import VENDOR_TOKENS, prefers_vendor_gemm, skips_sorting
from tritonkern.mmq.tiles.records import DECODE_TOKENS, MIN_F16_N, TOKEN_BUCKETS, Gemm, Tile, compute_dtype_of

__all__ = [
    "DECODE_TOKENS",
    "MIN_F16_N",
    "SLICE_K",
    "TOKEN_BUCKETS",
    "VENDOR_TOKENS",
    "Gemm",
    "Tile",
    "choose",
    "compute_dtype_of",
    "default_choice",
    "key_of",
    "launch_options",
    "prefers_vendor_gemm",
    "reduce_warps",
    "skips_sorting",
    "with_tuning",
]
