"""Decode steps on states that another library owns.

The native steps need dense float32 pools. These take any strides and any float dtype, so that a step is one launch
with no copy of the state, and an expanded argument is read in place.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.pool import find_slot
from tritonkern.recurrent.sequences import contiguous_or_none
from tritonkern.ref import compat as reference
from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.lang.common import activate, downcast
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of
from tritonkern.runtime.registry import register
from tritonkern.ssd.gates import step_size

# A program owns this many elements of a state, in whole rows.
BLOCK_ELEMENTS = 1024


def check_slots(name: str, slots: Tensor | None, states: Tensor, batch: int) -> None:
    if slots is not None:
        check_tensor(name, slots, (batch,), INDICES, states.device)
    elif states.shape[0] != batch:
        raise ValueError(f"there are {len(states)} states for a batch of {batch}; expected as many, or {name}")


def _strided(*tensors: Tensor | None) -> list[Tensor | tuple[int, ...] | None]:
    return [each for tensor in tensors for each in (tensor, None if tensor is None else tensor.stride())]


def _tile(row_length: int) -> tuple[int, int]:
    padded = ceil_pow2(row_length)
    return max(BLOCK_ELEMENTS // padded, 1), padded


@triton.jit
def _address(tensor: tl.tensor, strides: tl.tuple, index: tl.tuple) -> tl.tensor:
    for axis in tl.static_range(len(index)):
        tensor += tl.cast(index[axis], tl.int64) * strides[axis]
    return tensor


@triton.jit
def _read(tensor: tl.tensor, strides: tl.tuple, index: tl.tuple, mask: tl.tensor) -> tl.tensor:
    return tl.load(_address(tensor, strides, index), mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["slots", "pool_size"])
def selective_update_kernel(
    states: tl.tensor, state_strides: tl.tuple, x: tl.tensor, x_strides: tl.tuple, dt: tl.tensor, dt_strides: tl.tuple,
    A: tl.tensor, A_strides: tl.tuple, B: tl.tensor, B_strides: tl.tuple, C: tl.tensor, C_strides: tl.tuple,
    D: tl.tensor, D_strides: tl.tuple, z: tl.tensor, z_strides: tl.tuple, dt_bias: tl.tensor, bias_strides: tl.tuple,
    y: tl.tensor, slots: tl.tensor, pool_size: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr, PADDED: tl.constexpr, SOFTPLUS: tl.constexpr, PER_HEAD: tl.constexpr,
) -> None:  # fmt: skip
    """One token of SSD. The grid is (batch row, head, block of BLOCK_V rows of the state), flattened.

    PER_HEAD says that dt, A, D and dt_bias are expanded from one value a head, as in Mamba-2.
    """
    pdl_wait()
    blocks: tl.constexpr = (HEAD_DIM + BLOCK_V - 1) // BLOCK_V
    row, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    p, n = (tl.program_id(0) % blocks * BLOCK_V + tl.arange(0, BLOCK_V))[:, None], tl.arange(0, PADDED)[None, :]
    has_p, has_n, group = p < HEAD_DIM, n < STATE_DIM, head // (HEADS // GROUPS)
    slot, live, _ = find_slot(slots, None, row, pool_size, 0)
    state_pointers, state_mask = _address(states, state_strides, (slot, head, p, n)), live & has_p & has_n
    if PER_HEAD:
        own_p, own_n, has_own_p, has_own = 0, 0, live, live
    else:
        own_p, own_n, has_own_p, has_own = p, n, has_p, state_mask

    state, value, bias = (
        tl.load(state_pointers, state_mask, 0.0).to(tl.float32),
        _read(x, x_strides, (row, head, p), has_p),
        0.0,
    )
    if dt_bias is not None:
        bias = _read(dt_bias, bias_strides, (head, own_p), has_own_p)
    step = step_size(_read(dt, dt_strides, (row, head, own_p), has_own_p), bias, float("-inf"), float("inf"), SOFTPLUS)
    decay = tl.exp(step * _read(A, A_strides, (head, own_p, own_n), has_own))
    state = decay * state + step * value * _read(B, B_strides, (row, group, n), has_n)
    out = tl.sum(state * _read(C, C_strides, (row, group, n), has_n), 1, keep_dims=True)
    if D is not None:
        out += _read(D, D_strides, (head, own_p), has_own_p) * value
    if z is not None:
        out *= activate(_read(z, z_strides, (row, head, p), has_p), "silu")
    # Every thread has read what another is about to overwrite.
    tl.debug_barrier()
    tl.store(state_pointers, downcast(state, states.dtype.element_ty), state_mask)
    out = downcast(tl.where(live, out, 0.0), y.dtype.element_ty)
    tl.store(y + (row.to(tl.int64) * HEADS + head) * HEAD_DIM + p, out, has_p)


def _launch_selective_update(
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
    slots: Tensor | None,
) -> Tensor:
    (batch, heads, head_dim), (_, groups, state_dim) = x.shape, B.shape
    y, (rows, padded) = x.new_empty(batch, heads, head_dim), _tile(state_dim)
    per_head = A.stride(1) == 0 and all(each is None or each.stride(-1) == 0 for each in (dt, A, D, dt_bias))
    launch(
        selective_update_kernel, props_of(x), (batch * heads * ceil_div(head_dim, rows),),
        *_strided(states, x, dt, A, B, C, D, z, dt_bias), y, contiguous_or_none(slots), states.shape[0],
        HEADS=heads, GROUPS=groups, HEAD_DIM=head_dim, STATE_DIM=state_dim, BLOCK_V=rows, PADDED=padded,
        SOFTPLUS=dt_softplus, PER_HEAD=per_head, num_warps=2,
    )  # fmt: skip
    return y


class _ConvSource(NamedTuple):
    """Pointers to a block of channels in the state and in the new tokens, each with its stride along time."""

    window: tl.tensor
    window_stride: tl.tensor
    x: tl.tensor
    token_stride: tl.tensor


@triton.jit
def _inputs(
    source: _ConvSource, oldest: tl.tensor, time: tl.tensor, mask: tl.tensor, LENGTH: tl.constexpr
) -> tl.tensor:
    """Inputs by their time, which is 0 for the first new token. Earlier ones come from the window."""
    old = _read(source.window, (source.window_stride,), ((oldest + LENGTH + time) % LENGTH,), mask & (time < 0))
    return tl.where(time < 0, old, _read(source.x, (source.token_stride,), (time,), mask & (time >= 0)))


@triton.jit(do_not_specialize=["x", "batch_stride", "channel_stride", "token_stride", "slots", "pool_size", "tokens"])
def window_update_kernel(
    windows: tl.tensor, strides: tl.tuple,
    x: tl.tensor, batch_stride: tl.tensor, channel_stride: tl.tensor, token_stride: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, y: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, pool_size: tl.tensor, tokens: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, LENGTH: tl.constexpr,
    BLOCK: tl.constexpr, PADDED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """The causal convolution after `windows` [slots, CHANNELS, LENGTH], which then holds the latest inputs.

    The grid is (batch row, block of channels), flattened. With `positions`, a window is a ring buffer.
    """
    pdl_wait()
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    row, channel = tl.program_id(0) // blocks, (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    slot, live, _ = find_slot(slots, None, row, pool_size, 0)
    exists, entry = channel < CHANNELS, tl.arange(0, PADDED)[None, :]
    window = _address(windows, strides, (slot, channel))
    source = _ConvSource(window, strides[2], _address(x, (batch_stride, channel_stride), (row, channel)), token_stride)
    oldest, next_oldest, offset = 0, 0, 0.0
    if positions is not None:
        oldest = (tl.load(positions + row) % LENGTH + LENGTH).to(tl.int32)
        next_oldest = oldest + tokens
    if bias is not None:
        offset = _read(bias, (1,), (channel,), exists)
    taps = _read(weight, (WIDTH, 1), (channel, entry), exists & (entry < WIDTH))

    for token in range(tokens):
        inputs = _inputs(source, oldest, token + 1 - WIDTH + entry, live & exists & (entry < WIDTH), LENGTH)
        out = tl.where(live, activate(tl.sum(taps * inputs, 1, keep_dims=True) + offset, ACTIVATION), 0.0)
        tl.store(
            y + (row.to(tl.int64) * tokens + token) * CHANNELS + channel, downcast(out, y.dtype.element_ty), exists
        )

    kept = live & exists & (entry < LENGTH)
    latest = downcast(_inputs(source, oldest, tokens - LENGTH + entry, kept, LENGTH), windows.dtype.element_ty)
    # Every thread has read what another is about to overwrite.
    tl.debug_barrier()
    tl.store(_address(window, strides[2:], ((next_oldest + entry) % LENGTH,)), latest, kept)


def _allocate_outputs(windows: Tensor, x: Tensor, *_: object) -> Tensor:
    batch, channels, tokens = x.shape
    return x.new_empty(batch, tokens, channels)


def _launch_window_update(
    windows: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    positions: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    (batch, channels, tokens), width, length = x.shape, weight.shape[1], windows.shape[2]
    y, (block, padded) = _allocate_outputs(windows, x), _tile(max(width, length))
    launch(
        window_update_kernel, props_of(x), (batch * ceil_div(channels, block),),
        *_strided(windows), x, *x.stride(), contiguous_or_none(weight), contiguous_or_none(bias), y,
        contiguous_or_none(positions), contiguous_or_none(slots), windows.shape[0], tokens,
        CHANNELS=channels, WIDTH=width, LENGTH=length, BLOCK=block, PADDED=padded, ACTIVATION=activation,
        num_warps=4, num_stages=1,
    )  # fmt: skip
    return y


selective_update = register(
    "selective_update",
    _launch_selective_update,
    reference.selective_update,
    lambda states, x, *_: x.new_empty(x.shape),
    ("states",),
)
window_update = register(
    "window_update", _launch_window_update, reference.window_update, _allocate_outputs, ("windows",)
)
