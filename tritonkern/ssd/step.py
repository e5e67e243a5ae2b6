"""The SSD step: a few tokens a sequence, with one read and one write of the state."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.pool import (
    PART,
    POOL_SCALARS,
    add_update,
    catch_up,
    find_slot,
    note_update,
    own_part,
    pool_arguments,
)
from tritonkern.recurrent.sequences import packed, token_rows
from tritonkern.recurrent.tiles import step_warps
from tritonkern.runtime.lang.common import LOG2_E, activate, downcast
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of
from tritonkern.ssd.gates import skip_arguments, step_size

# The alignment of the inputs must not choose the code, or it could change the order of a sum.
INPUTS = [name + suffix for name in ("x", "dt", "B", "C", "z") for suffix in ("", "_stride")]


@triton.jit(do_not_specialize=[*POOL_SCALARS, *INPUTS])
def ssd_step_kernel(
    states: tl.tensor, record: tl.tensor, slots: tl.tensor, accepted: tl.tensor,
    state_stride: tl.tensor, record_stride: tl.tensor, pool_size: tl.tensor, capacity: tl.tensor, limit: tl.tensor,
    speculative: tl.tensor,
    x: tl.tensor, x_stride: tl.tensor, dt: tl.tensor, dt_stride: tl.tensor,
    B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor, z: tl.tensor, z_stride: tl.tensor,
    D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor,
    A: tl.tensor, dt_bias: tl.tensor, y: tl.tensor, tokens: tl.tensor, dt_low: tl.tensor, dt_high: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    BLOCK_STATE: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns PART rows of one head's state."""
    pdl_wait()
    row, part, head, p = own_part(HEADS, HEAD_DIM)
    n = tl.arange(0, BLOCK_STATE)
    has_p, has_n = p < HEAD_DIM, n < STATE_DIM
    channels, keys = head * HEAD_DIM + p, head // (HEADS // GROUPS) * STATE_DIM + n

    slot, live, count = find_slot(slots, accepted, row, pool_size, limit)
    # These loads are in flight while the state's address waits for the slot.
    first = row.to(tl.int64) * tokens
    sources = (x, x_stride, dt + head, dt_stride, B, B_stride, C, C_stride)
    upcoming = load_token(sources, first, tokens > 0, channels, has_p, keys, has_n)
    rate, bias, skip = load_constants(A, dt_bias, D, D_head_stride, D_stride, head, p, has_p)

    stored = states + slot * state_stride + (channels[:, None] * STATE_DIM + n[None, :])
    inside = live & has_p[:, None] & has_n[None, :]
    state = tl.load(stored, inside, 0.0)
    slot_record = record + slot * record_stride
    state, entries = catch_up(state, stored, inside, slot_record, part, capacity, count, speculative, STATE_DIM)

    for token in range(tokens):
        value, raw_step, key, query = upcoming
        upcoming = load_token(sources, first + token + 1, token + 1 < tokens, channels, has_p, keys, has_n)
        gate = None if z is None else tl.load(z + (first + token) * z_stride + channels, has_p)
        state, decay, update = advance(state, value, raw_step, key, rate, bias, dt_low, dt_high, SOFTPLUS)
        if (speculative != 0) & live:
            note_update(entries, token, decay, key.to(tl.float32), update, STATE_DIM)

        out = read_out(state, query, value, None if D is None else skip, gate)
        out = downcast(tl.where(live, out, 0.0), y.dtype.element_ty)
        tl.store(y + (first + token) * (HEADS * HEAD_DIM) + channels, out, has_p)

    if speculative == 0:
        tl.store(stored, state, inside)


@triton.jit
def load_constants(
    A: tl.tensor, dt_bias: tl.tensor, D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor,
    head: tl.tensor, p: tl.tensor, has_p: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A head's A in base 2, its dt_bias and its D. The last two are 0 if they are None."""
    rate, bias, skip = tl.load(A + head).to(tl.float32) * LOG2_E, 0.0, 0.0
    if dt_bias is not None:
        bias = tl.load(dt_bias + head).to(tl.float32)
    if D is not None:
        skip = tl.load(D + head * D_head_stride + p * D_stride, has_p).to(tl.float32)
    return rate, bias, skip


@triton.jit
def advance(
    state: tl.tensor, value: tl.tensor, raw_step: tl.tensor, key: tl.tensor, rate: tl.tensor, bias: tl.tensor,
    dt_low: tl.tensor, dt_high: tl.tensor, SOFTPLUS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The state after one token, exp(dt * A) * state + dt * x B^T; then that decay, and dt * x."""
    step = step_size(raw_step, bias, dt_low, dt_high, SOFTPLUS)
    decay, update = tl.exp2(step * rate), step * value.to(tl.float32)
    return add_update(state * decay, key.to(tl.float32), update), decay, update


@triton.jit
def read_out(state: tl.tensor, query: tl.tensor, value: tl.tensor, skip: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """(state C + D * x) * silu(z). `skip` is D and `gate` is z; each may be None."""
    out = tl.sum(state * query.to(tl.float32)[None, :], 1)
    if skip is not None:
        out += skip * value.to(tl.float32)
    if gate is not None:
        out *= activate(gate.to(tl.float32), "silu")
    return out


@triton.jit
def load_token(
    sources: tl.tuple, token: tl.tensor, exists: tl.tensor,
    channels: tl.tensor, has_p: tl.tensor, keys: tl.tensor, has_n: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """x, dt, B and C. A step loads them a token ahead, which hides their latency."""
    x, x_stride, dt, dt_stride, B, B_stride, C, C_stride = sources
    return (
        tl.load(x + token * x_stride + channels, exists & has_p, 0.0),
        tl.load(dt + token * dt_stride, exists, 0.0),
        tl.load(B + token * B_stride + keys, exists & has_n, 0.0),
        tl.load(C + token * C_stride + keys, exists & has_n, 0.0),
    )


def launch_step(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: Sequence[float],
    slots: Tensor | None,
    record: Tensor | None,
    accepted: Tensor | None,
    speculative: bool,
) -> Tensor:
    batch, tokens, heads, head_dim = x.shape
    groups, state_dim = B.shape[2:]
    props, y = props_of(x), x.new_empty(*x.shape)
    launch(
        ssd_step_kernel, props, (batch * heads * ceil_div(head_dim, PART.value),),
        *pool_arguments(states, slots, record, accepted, speculative),
        *token_rows(x), *token_rows(dt), *token_rows(B), *token_rows(C), *token_rows(z), *skip_arguments(D),
        packed(A), packed(dt_bias), y, tokens, *dt_limit,
        HEADS=heads, GROUPS=groups, HEAD_DIM=head_dim, STATE_DIM=state_dim, BLOCK_STATE=ceil_pow2(state_dim),
        SOFTPLUS=dt_softplus, num_warps=step_warps(props, state_dim), num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
    return y
