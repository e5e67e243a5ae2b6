"""The delta scan's last kernel: it recomputes, with the decode step's arithmetic, the sequences that are not finite.

A program checks one block of one head in RESCAN_GROUP sequences. recurrent/rescan.py says why they need it.
"""

import triton
import triton.language as tl

from tritonkern.delta.gates import key_head_of, load_decay_constants
from tritonkern.delta.step import INPUT_NAMES, DeltaSources, advance, load_token
from tritonkern.recurrent.pool import step_program
from tritonkern.recurrent.rescan import RESCAN_GROUP, find_not_finite
from tritonkern.recurrent.sequences import sequence_bounds
from tritonkern.recurrent.state import load_state, store_state
from tritonkern.runtime.lang.common import downcast
from tritonkern.runtime.lang.nvidia import pdl_wait


@triton.jit(do_not_specialize=[*INPUT_NAMES, "cu_seqlens", "sequences", "length"])
def delta_rescan_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    g: tl.tensor, g_stride: tl.tensor, beta: tl.tensor, beta_stride: tl.tensor, A: tl.tensor, dt_bias: tl.tensor,
    initial: tl.tensor, final: tl.tensor, o: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr, TILED: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    group, _, head, p = step_program(HEADS, VALUE_DIM)
    n = tl.arange(0, BLOCK_K)
    has_p, has_n = p < VALUE_DIM, n < KEY_DIM
    channels, keys = head * VALUE_DIM + p, key_head_of(head, HEADS, KEY_HEADS, TILED) * KEY_DIM + n
    sources = DeltaSources(q, q_stride, k, k_stride, v, v_stride, g + head, g_stride, beta + head, beta_stride)

    found = find_not_finite(o, cu_seqlens, group, sequences, length, channels, has_p, HEADS * VALUE_DIM)
    if found == 0:
        return
    for bit in range(RESCAN_GROUP):
        if (found >> bit) & 1:
            sequence = group * RESCAN_GROUP + bit
            start, end = sequence_bounds(cu_seqlens, sequence, length)
            constants = load_decay_constants(A, dt_bias, head)
            (state,) = load_state(initial, sequence * HEADS + head, p, VALUE_DIM, KEY_DIM, BLOCK_K, False)
            for index in range(end - start):
                token = start.to(tl.int64) + index
                inputs = load_token(sources, token, True, channels, has_p, keys, has_n)
                update = advance(state, inputs, constants, NORMALIZE, A is not None, SIGMOID)
                state = update.state
                out = tl.sum(state * update.query[None, :], 1) * scale
                tl.store(o + token * (HEADS * VALUE_DIM) + channels, downcast(out, o.dtype.element_ty), has_p)
            store_state(final, sequence * HEADS + head, p, (state,), VALUE_DIM, KEY_DIM, BLOCK_K, False)
