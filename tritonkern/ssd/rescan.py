"""The SSD scan's last kernel: it recomputes, with the decode step's arithmetic, the sequences that are not finite.

A program checks one block of one head in RESCAN_GROUP sequences. recurrent/rescan.py says why they need it.
"""

import triton
import triton.language as tl

from tritonkern.recurrent.pool import step_program
from tritonkern.recurrent.rescan import RESCAN_GROUP, find_not_finite
from tritonkern.recurrent.sequences import sequence_bounds
from tritonkern.recurrent.state import load_state, store_state
from tritonkern.runtime.lang.common import downcast
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.ssd.step import INPUT_NAMES, SsdSources, advance, load_constants, load_token, read_out


@triton.jit(do_not_specialize=[*INPUT_NAMES, "cu_seqlens", "sequences", "length"])
def ssd_rescan_kernel(
    x: tl.tensor, x_stride: tl.tensor, dt: tl.tensor, dt_stride: tl.tensor,
    B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor, z: tl.tensor, z_stride: tl.tensor,
    D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor, A: tl.tensor, dt_bias: tl.tensor,
    initial: tl.tensor, final: tl.tensor, y: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, dt_low: tl.tensor, dt_high: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    sequence_block, _, head, p = step_program(HEADS, HEAD_DIM)
    n = tl.arange(0, BLOCK_K)
    has_p, has_n = p < HEAD_DIM, n < STATE_DIM
    channels, keys = head * HEAD_DIM + p, head // (HEADS // GROUPS) * STATE_DIM + n
    sources = SsdSources(x, x_stride, dt + head, dt_stride, B, B_stride, C, C_stride)

    found = find_not_finite(y, cu_seqlens, sequence_block, sequences, length, channels, has_p, HEADS * HEAD_DIM)
    if found == 0:
        return
    for bit in range(RESCAN_GROUP):
        if (found >> bit) & 1:
            sequence = sequence_block * RESCAN_GROUP + bit
            start, end = sequence_bounds(cu_seqlens, sequence, length)
            constants = load_constants(A, dt_bias, D, D_head_stride, D_stride, head, p, has_p)
            (state,) = load_state(initial, sequence * HEADS + head, p, HEAD_DIM, STATE_DIM, BLOCK_K, True)
            for index in range(end - start):
                token = start.to(tl.int64) + index
                inputs = load_token(sources, token, True, channels, has_p, keys, has_n)
                gate = None if z is None else tl.load(z + token * z_stride + channels, has_p)
                state, _decay, _update = advance(state, inputs, constants, dt_low, dt_high, SOFTPLUS)
                out = read_out(state, inputs, None if D is None else constants.D, gate)
                tl.store(y + token * (HEADS * HEAD_DIM) + channels, downcast(out, y.dtype.element_ty), has_p)
            store_state(final, sequence * HEADS + head, p, (state,), HEAD_DIM, STATE_DIM, BLOCK_K, True)
