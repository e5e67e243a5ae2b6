"""Finds the sequences with a NaN or an infinity, which a chunked scan's last kernel recomputes token by token.

A chunk's dots multiply later tokens by zero, and 0 * NaN is NaN. So a NaN or an infinity would spoil the
outputs before it. It also reaches the sequence's last output, which is the only one that has to be read to find it.
Masking it in the scan's own loop would slow every call.
"""

import triton
import triton.language as tl

from tritonkern.recurrent.pool import STEP_BLOCK
from tritonkern.recurrent.sequences import sequence_bounds
from tritonkern.runtime.launch import ceil_div

# The sequences that one program looks at.
RESCAN_GROUP = tl.constexpr(32)


def rescan_grid(sequences: int, heads: int, values: int) -> tuple[int]:
    """A step kernel's grid, in which a group of RESCAN_GROUP sequences stands for one batch row."""
    return (ceil_div(sequences, RESCAN_GROUP.value) * heads * ceil_div(values, STEP_BLOCK.value),)


@triton.jit
def find_not_finite(
    out: tl.tensor, cu_seqlens: tl.tensor, group: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    channels: tl.tensor, has_channel: tl.tensor, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A bit for each of the group's sequences, set if its last output is not finite in `channels`."""
    index = tl.arange(0, RESCAN_GROUP)
    sequence = group * RESCAN_GROUP + index
    start, end = sequence_bounds(cu_seqlens, tl.minimum(sequence, sequences - 1), length)
    mask = ((sequence < sequences) & (end > start))[:, None] & has_channel[None, :]
    last = tl.load(out + (end - 1).to(tl.int64)[:, None] * CHANNELS + channels[None, :], mask, 0.0).to(tl.float32)
    found = tl.sum(tl.max(tl.where(tl.abs(last) < float("inf"), 0, 1), 1) << index)
    # Every thread has read the outputs before any overwrites them.
    tl.debug_barrier()
    return found
