"""The SSD scan's last kernel: it recomputes, with the step's arithmetic, what recurrent/rescan.py finds."""

import triton
import triton.language as tl

from tritonkern.recurrent.pool import own_part
from tritonkern.recurrent.rescan import SEQUENCES, find_not_finite
from tritonkern.recurrent.sequences import sequence_bounds
from tritonkern.recurrent.state import load_state, store_state
from tritonkern.runtime.lang.common import downcast
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.ssd.step import INPUTS, advance, load_constants, load_token, read_out


@triton.jit(do_not_specialize=[*INPUTS, "cu_seqlens", "sequences", "length"])
def ssd_rescan_kernel(
    x: tl.tensor, x_stride: tl.tensor, dt: tl.tensor, dt_stride: tl.tensor,
    B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor, z: tl.tensor, z_stride: tl.tensor,
    D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor, A: tl.tensor, dt_bias: tl.tensor,
    initial: tl.tensor, final: tl.tensor, y: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, dt_low: tl.tensor, dt_high: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    BLOCK_STATE: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    group, _, head, p = own_part(HEADS, HEAD_DIM)
    n = tl.arange(0, BLOCK_STATE)
    has_p, has_n = p < HEAD_DIM, n < STATE_DIM
    channels, keys = head * HEAD_DIM + p, head // (HEADS // GROUPS) * STATE_DIM + n
    sources = (x, x_stride, dt + head, dt_stride, B, B_stride, C, C_stride)

    found = find_not_finite(y, cu_seqlens, group, sequences, length, channels, has_p, HEADS * HEAD_DIM)
    if found == 0:
        return
    for bit in range(SEQUENCES):
        if (found >> bit) & 1:
            sequence = group * SEQUENCES + bit
            start, end = sequence_bounds(cu_seqlens, sequence, length)
            rate, bias, skip = load_constants(A, dt_bias, D, D_head_stride, D_stride, head, p, has_p)
            state = load_state(initial, sequence * HEADS + head, p, HEAD_DIM, STATE_DIM, BLOCK_STATE, True)[0]
            for index in range(end - start):
                token = start.to(tl.int64) + index
                value, raw_step, key, query = load_token(sources, token, True, channels, has_p, keys, has_n)
                gate = None if z is None else tl.load(z + token * z_stride + channels, has_p)
                state = advance(state, value, raw_step, key, rate, bias, dt_low, dt_high, SOFTPLUS)[0]
                out = read_out(state, query, value, None if D is None else skip, gate)
                tl.store(y + token * (HEADS * HEAD_DIM) + channels, downcast(out, y.dtype.element_ty), has_p)
            store_state(final, sequence * HEADS + head, p, (state,), HEAD_DIM, STATE_DIM, BLOCK_STATE, True)
