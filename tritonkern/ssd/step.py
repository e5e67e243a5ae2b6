"""The SSD decode step: up to 16 tokens a sequence, with one read and one write of the state. For each token,

    S = exp(dt * A) * S + dt * x B^T
    y = (S C + D * x) * silu(z)

`states` is [slots, heads, head_dim, state_dim], and the inputs have the scan's shapes. One program holds STEP_BLOCK
rows of one head's state in registers. recurrent/pool.py explains slots and the rollback log.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.pool import (
    POOL_SCALARS,
    STEP_BLOCK,
    add_update,
    find_slot,
    log_update,
    pool_arguments,
    replay_log,
    step_program,
)
from tritonkern.recurrent.sequences import contiguous_or_none, token_rows
from tritonkern.recurrent.tiles import step_warps
from tritonkern.runtime.lang.common import LOG2_E, activate, downcast
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of
from tritonkern.ssd.gates import skip_arguments, step_size

# For `do_not_specialize`. The inputs' alignment must not choose the variant, or it could change the order of a sum.
INPUT_NAMES = [name + suffix for name in ("x", "dt", "B", "C", "z") for suffix in ("", "_stride")]


class SsdSources(NamedTuple):
    """The inputs' pointers, and their strides between tokens. `dt` points at the program's head."""

    x: tl.tensor
    x_stride: tl.tensor
    dt: tl.tensor
    dt_stride: tl.tensor
    B: tl.tensor
    B_stride: tl.tensor
    C: tl.tensor
    C_stride: tl.tensor


class SsdToken(NamedTuple):
    x: tl.tensor  # [STEP_BLOCK]
    dt: tl.tensor  # a scalar, before its bias and softplus
    B: tl.tensor  # [BLOCK_K]
    C: tl.tensor  # [BLOCK_K]


class SsdHead(NamedTuple):
    """A head's parameters. One that was not given is 0."""

    log2_rate: tl.tensor  # A * log2(e)
    dt_bias: tl.tensor
    D: tl.tensor


@triton.jit(do_not_specialize=[*POOL_SCALARS, *INPUT_NAMES])
def ssd_step_kernel(
    states: tl.tensor, record: tl.tensor, slots: tl.tensor, accepted: tl.tensor,
    state_stride: tl.tensor, record_stride: tl.tensor, pool_size: tl.tensor, capacity: tl.tensor,
    max_accepted: tl.tensor, speculative: tl.tensor,
    x: tl.tensor, x_stride: tl.tensor, dt: tl.tensor, dt_stride: tl.tensor,
    B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor, z: tl.tensor, z_stride: tl.tensor,
    D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor,
    A: tl.tensor, dt_bias: tl.tensor, y: tl.tensor, tokens: tl.tensor, dt_low: tl.tensor, dt_high: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    """The arguments up to `speculative` are `pool_arguments`. p indexes head_dim, and n state_dim."""
    pdl_wait()
    row, block, head, p = step_program(HEADS, HEAD_DIM)
    n = tl.arange(0, BLOCK_K)
    has_p, has_n = p < HEAD_DIM, n < STATE_DIM
    channels, keys = head * HEAD_DIM + p, head // (HEADS // GROUPS) * STATE_DIM + n

    slot, live, count = find_slot(slots, accepted, row, pool_size, max_accepted)
    # These loads are in flight while the state's address waits for the slot.
    first = row.to(tl.int64) * tokens
    sources = SsdSources(x, x_stride, dt + head, dt_stride, B, B_stride, C, C_stride)
    upcoming = load_token(sources, first, tokens > 0, channels, has_p, keys, has_n)
    constants = load_constants(A, dt_bias, D, D_head_stride, D_stride, head, p, has_p)

    state_pointers = states + slot * state_stride + (channels[:, None] * STATE_DIM + n[None, :])
    state_mask = live & has_p[:, None] & has_n[None, :]
    state = tl.load(state_pointers, state_mask, 0.0)
    slot_record = record + slot * record_stride
    state, entries = replay_log(
        state, state_pointers, state_mask, slot_record, block, capacity, count, speculative, STATE_DIM
    )

    for token in range(tokens):
        inputs = upcoming
        upcoming = load_token(sources, first + token + 1, token + 1 < tokens, channels, has_p, keys, has_n)
        gate = None if z is None else tl.load(z + (first + token) * z_stride + channels, has_p)
        state, decay, update = advance(state, inputs, constants, dt_low, dt_high, SOFTPLUS)
        if (speculative != 0) & live:
            log_update(entries, token, decay, inputs.B.to(tl.float32), update, STATE_DIM)

        out = read_out(state, inputs, None if D is None else constants.D, gate)
        out = downcast(tl.where(live, out, 0.0), y.dtype.element_ty)
        tl.store(y + (first + token) * (HEADS * HEAD_DIM) + channels, out, has_p)

    if speculative == 0:
        tl.store(state_pointers, state, state_mask)


@triton.jit
def load_constants(
    A: tl.tensor, dt_bias: tl.tensor, D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor,
    head: tl.tensor, p: tl.tensor, has_p: tl.tensor,
) -> SsdHead:  # fmt: skip
    rate, bias, skip = tl.load(A + head).to(tl.float32) * LOG2_E, 0.0, 0.0
    if dt_bias is not None:
        bias = tl.load(dt_bias + head).to(tl.float32)
    if D is not None:
        skip = tl.load(D + head * D_head_stride + p * D_stride, has_p).to(tl.float32)
    return SsdHead(rate, bias, skip)


@triton.jit
def advance(
    state: tl.tensor, inputs: SsdToken, constants: SsdHead,
    dt_low: tl.tensor, dt_high: tl.tensor, SOFTPLUS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The state after one token, exp(dt * A) * state + dt * x B^T; then that decay, and dt * x."""
    step = step_size(inputs.dt, constants.dt_bias, dt_low, dt_high, SOFTPLUS)
    decay, update = tl.exp2(step * constants.log2_rate), step * inputs.x.to(tl.float32)
    return add_update(state * decay, inputs.B.to(tl.float32), update), decay, update


@triton.jit
def read_out(state: tl.tensor, inputs: SsdToken, skip: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """(state C + D * x) * silu(z). `skip` is D and `gate` is z; each may be None."""
    out = tl.sum(state * inputs.C.to(tl.float32)[None, :], 1)
    if skip is not None:
        out += skip * inputs.x.to(tl.float32)
    if gate is not None:
        out *= activate(gate.to(tl.float32), "silu")
    return out


@triton.jit
def load_token(
    sources: SsdSources, token: tl.tensor, exists: tl.tensor,
    channels: tl.tensor, has_p: tl.tensor, keys: tl.tensor, has_n: tl.tensor,
) -> SsdToken:  # fmt: skip
    """A step loads each token one iteration ahead, which hides the latency."""
    x, x_stride, dt, dt_stride, B, B_stride, C, C_stride = sources
    return SsdToken(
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
        ssd_step_kernel, props, (batch * heads * ceil_div(head_dim, STEP_BLOCK.value),),
        *pool_arguments(states, slots, record, accepted, speculative),
        *token_rows(x), *token_rows(dt), *token_rows(B), *token_rows(C), *token_rows(z), *skip_arguments(D),
        contiguous_or_none(A), contiguous_or_none(dt_bias), y, tokens, *dt_limit,
        HEADS=heads, GROUPS=groups, HEAD_DIM=head_dim, STATE_DIM=state_dim, BLOCK_K=ceil_pow2(state_dim),
        SOFTPLUS=dt_softplus, num_warps=step_warps(props, state_dim), num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
    return y
