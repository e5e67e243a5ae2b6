"""The delta rule's decode step: up to 16 tokens a sequence, with one read and one write of the state. For each token,

    S = exp(g) * S
    S = S + k (beta * (v - k^T S))^T
    o = scale * q^T S

`states` is [slots, heads, key_dim, value_dim], and the inputs have the scan's shapes. One program holds STEP_BLOCK
values of one head's state in registers. recurrent/pool.py explains slots and the rollback log.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.delta.gates import (
    SHRINK,
    DeltaHead,
    inverse_norm,
    key_head_of,
    load_decay_constants,
    log_decay_and_rate,
)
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
from tritonkern.runtime.lang.common import LOG2_E, downcast
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of

# For `do_not_specialize`. The inputs' alignment must not choose the variant, or it could change the order of a sum.
INPUT_NAMES = [name + suffix for name in ("q", "k", "v", "g", "beta") for suffix in ("", "_stride")]


class DeltaSources(NamedTuple):
    """The inputs' pointers, and their strides between tokens. `g` and `beta` point at the program's head."""

    q: tl.tensor
    q_stride: tl.tensor
    k: tl.tensor
    k_stride: tl.tensor
    v: tl.tensor
    v_stride: tl.tensor
    g: tl.tensor
    g_stride: tl.tensor
    beta: tl.tensor
    beta_stride: tl.tensor


class DeltaToken(NamedTuple):
    """One token's inputs, before any norm or activation."""

    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    g: tl.tensor
    beta: tl.tensor


class DeltaUpdate(NamedTuple):
    """state = decay * the old state + value key^T. `query` is the token's, normalized."""

    state: tl.tensor
    query: tl.tensor
    decay: tl.tensor
    key: tl.tensor
    value: tl.tensor


@triton.jit(do_not_specialize=[*POOL_SCALARS, *INPUT_NAMES])
def delta_step_kernel(
    states: tl.tensor, record: tl.tensor, slots: tl.tensor, accepted: tl.tensor,
    state_stride: tl.tensor, record_stride: tl.tensor, pool_size: tl.tensor, capacity: tl.tensor,
    max_accepted: tl.tensor, speculative: tl.tensor,
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    g: tl.tensor, g_stride: tl.tensor, beta: tl.tensor, beta_stride: tl.tensor,
    A: tl.tensor, dt_bias: tl.tensor, o: tl.tensor, tokens: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr, TILED: tl.constexpr,
) -> None:  # fmt: skip
    """The arguments up to `speculative` are `pool_arguments`. p indexes value_dim, and n key_dim."""
    pdl_wait()
    row, block, head, p = step_program(HEADS, VALUE_DIM)
    n = tl.arange(0, BLOCK_K)
    has_p, has_n = p < VALUE_DIM, n < KEY_DIM
    channels, keys = head * VALUE_DIM + p, key_head_of(head, HEADS, KEY_HEADS, TILED) * KEY_DIM + n

    slot, live, count = find_slot(slots, accepted, row, pool_size, max_accepted)
    # These loads are in flight while the state's address waits for the slot.
    first = row.to(tl.int64) * tokens
    sources = DeltaSources(q, q_stride, k, k_stride, v, v_stride, g + head, g_stride, beta + head, beta_stride)
    upcoming = load_token(sources, first, tokens > 0, channels, has_p, keys, has_n)
    constants = load_decay_constants(A, dt_bias, head)

    state_pointers = states + slot * state_stride + ((head * KEY_DIM + n[None, :]) * VALUE_DIM + p[:, None])
    state_mask = live & has_p[:, None] & has_n[None, :]
    state = tl.load(state_pointers, state_mask, 0.0)
    slot_record = record + slot * record_stride
    state, entries = replay_log(
        state, state_pointers, state_mask, slot_record, block, capacity, count, speculative, KEY_DIM
    )

    for token in range(tokens):
        inputs = upcoming
        upcoming = load_token(sources, first + token + 1, token + 1 < tokens, channels, has_p, keys, has_n)
        state, query, decay, key, update = advance(state, inputs, constants, NORMALIZE, A is not None, SIGMOID)
        if (speculative != 0) & live:
            log_update(entries, token, decay, key, update, KEY_DIM)

        out = tl.where(live, tl.sum(state * query[None, :], 1) * scale, 0.0)
        tl.store(o + (first + token) * (HEADS * VALUE_DIM) + channels, downcast(out, o.dtype.element_ty), has_p)

    if speculative == 0:
        tl.store(state_pointers, state, state_mask)


@triton.jit
def advance(
    state: tl.tensor, inputs: DeltaToken, constants: DeltaHead,
    NORMALIZE: tl.constexpr, SOFTPLUS: tl.constexpr, SIGMOID: tl.constexpr,
) -> DeltaUpdate:  # fmt: skip
    """Apply one token to state [STEP_BLOCK, BLOCK_K]."""
    query, key, value, raw_decay, raw_rate = inputs
    query, key = query.to(tl.float32), key.to(tl.float32)
    if NORMALIZE:
        query, key = _normalize(query, key)
    log_decay, rate = log_decay_and_rate(raw_decay, raw_rate, constants, SOFTPLUS, SIGMOID)
    decay = tl.exp2(log_decay * LOG2_E)
    state *= decay
    update = rate * (value.to(tl.float32) - tl.sum(state * key[None, :], 1))
    return DeltaUpdate(add_update(state, key, update), query, decay, key, update)


@triton.jit
def _normalize(query: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Both at unit length. One joint reduction crosses the warps once, and not twice."""
    shrunk = tl.join(query, key) * SHRINK
    query_factor, key_factor = tl.split(inverse_norm(tl.sum(shrunk * shrunk, 0)))
    return query * query_factor, key * key_factor


@triton.jit
def load_token(
    sources: DeltaSources, token: tl.tensor, exists: tl.tensor,
    channels: tl.tensor, has_p: tl.tensor, keys: tl.tensor, has_n: tl.tensor,
) -> DeltaToken:  # fmt: skip
    """A step loads each token one iteration ahead, which hides the latency."""
    q, q_stride, k, k_stride, v, v_stride, g, g_stride, beta, beta_stride = sources
    return DeltaToken(
        tl.load(q + token * q_stride + keys, exists & has_n, 0.0),
        tl.load(k + token * k_stride + keys, exists & has_n, 0.0),
        tl.load(v + token * v_stride + channels, exists & has_p, 0.0),
        tl.load(g + token * g_stride, exists, 0.0),
        tl.load(beta + token * beta_stride, exists, 0.0),
    )


def launch_step(
    states: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    normalize: bool,
    A: Tensor | None,
    dt_bias: Tensor | None,
    beta_sigmoid: bool,
    head_order: str,
    slots: Tensor | None,
    record: Tensor | None,
    accepted: Tensor | None,
    speculative: bool,
) -> Tensor:
    batch, tokens, heads, value_dim = v.shape
    key_heads, key_dim = k.shape[2:]
    props, o = props_of(v), v.new_empty(*v.shape)
    launch(
        delta_step_kernel, props, (batch * heads * ceil_div(value_dim, STEP_BLOCK.value),),
        *pool_arguments(states, slots, record, accepted, speculative),
        *token_rows(q), *token_rows(k), *token_rows(v), *token_rows(g), *token_rows(beta),
        contiguous_or_none(A), contiguous_or_none(dt_bias), o, tokens, key_dim**-0.5 if scale is None else scale,
        HEADS=heads, KEY_HEADS=key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, BLOCK_K=ceil_pow2(key_dim),
        NORMALIZE=normalize, SIGMOID=beta_sigmoid, TILED=head_order == "tiled",
        num_warps=step_warps(props, key_dim), num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
    return o
