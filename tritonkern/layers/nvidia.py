"""NVIDIA only: where Hopper departs from the rules in tiles.py."""

from tritonkern.runtime.launch import ceil_pow2

# A program of the convolution takes this many tokens, and loads them all at once.
HOPPER_CONV_TOKENS = 16


def hopper_row_size(elements: int) -> int:
    """The size that a row's warps are chosen for. Hopper has the registers to round it down, and is faster so."""
    return ceil_pow2(elements + 1) // 2
