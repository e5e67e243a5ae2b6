"""How a row of logits is spread over programs. Nothing here depends on the number of rows."""

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div, ceil_pow2

LARGEST_PART = 4096
# Every program reads a table with an entry for each part of its row.
MAX_VOCABULARY = 256 * LARGEST_PART


def row_parts(props: DeviceProps, vocabulary: int) -> dict[str, int]:
    """Launch options for PARTS programs that hold PART logits each."""
    part = min(max(ceil_pow2(vocabulary), 32), LARGEST_PART)
    parts, warps = ceil_div(vocabulary, part), max(part // (8 * props.warp_size), 1)
    return {"VOCABULARY": vocabulary, "PART": part, "PARTS": parts, "PADDED": ceil_pow2(parts), "num_warps": warps}
