"""How a row of logits is spread over programs. Nothing here depends on the number of rows."""

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div, ceil_pow2

MAX_BLOCK_V = 4096
# Every program reads a table with an entry for each block of its row.
MAX_VOCABULARY = 256 * MAX_BLOCK_V


def vocab_blocks(props: DeviceProps, vocabulary: int) -> dict[str, int]:
    """Launch options for a row of logits: BLOCKS programs of BLOCK_V logits. PADDED_BLOCKS is the next power of two."""
    block = min(max(ceil_pow2(vocabulary), 32), MAX_BLOCK_V)
    blocks, warps = ceil_div(vocabulary, block), max(block // (8 * props.warp_size), 1)
    return {
        "VOCAB_SIZE": vocabulary,
        "BLOCK_V": block,
        "BLOCKS": blocks,
        "PADDED_BLOCKS": ceil_pow2(blocks),
        "num_warps": warps,
    }
