"""Choose a matmul's tile, and how K is split, from sizes that the host knows.

Hopper's choices are measured. AMD's come from its machine code: the largest tiles that spill no registers.
"""

from tritonkern.mmq.tiles.choosing import choose, default_choice, key_of, with_tuning
from tritonkern.mmq.tiles.decode import STRAND, goes_singly
from tritonkern.mmq.tiles.prefill import VENDOR_TOKENS, prefers_vendor_gemm
from tritonkern.mmq.tiles.records import DECODE_TOKENS, FEW_ROWS, TOKEN_BUCKETS, Product, Tile, path_of

__all__ = [
    "DECODE_TOKENS",
    "FEW_ROWS",
    "STRAND",
    "TOKEN_BUCKETS",
    "VENDOR_TOKENS",
    "Product",
    "Tile",
    "choose",
    "default_choice",
    "goes_singly",
    "key_of",
    "path_of",
    "prefers_vendor_gemm",
    "with_tuning",
]
