"""The kernels of the causal depthwise convolution, for x and y [batch, T, channels] and weight [channels, WIDTH].

    y[t] = activation(bias + sum over w of weight[:, w] * x[t - (WIDTH - 1) + w])

A program takes BLOCK_C channels, and slides along the tokens with the last WIDTH - 1 inputs, its window, in registers.
A sequence's state is that window.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.layers.tiles import conv_step_tile, conv_tile
from tritonkern.recurrent.pool import POOL_SCALARS, find_slot, pool_arguments
from tritonkern.recurrent.sequences import contiguous_or_none, count_chunks, find_chunk, new_results, token_rows
from tritonkern.runtime.lang.common import activate, downcast, fma
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, launch, props_of


class ConvFilter(NamedTuple):
    taps: tl.tuple  # WIDTH vectors over the channels, the oldest input's first
    bias: tl.tensor


@triton.jit
def _load_window(
    state: tl.tensor, inputs: tl.tensor, stride: tl.tensor, count: tl.tensor, channel: tl.tensor, mask: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The last WIDTH - 1 rows of `state` followed by `count` rows of `inputs`. A state of None is zeros."""
    window: tl.tuple = ()
    for age in tl.static_range(WIDTH - 1, 0, -1):
        row = tl.load(inputs + (count - age).to(tl.int64) * stride + channel, (count >= age) & mask, 0.0).to(tl.float32)
        if state is not None:
            older = tl.load(state + (WIDTH - 1 + tl.minimum(count - age, 0)) * CHANNELS + channel, (count < age) & mask)
            row = tl.where(count < age, older.to(tl.float32), row)
        window += (row,)
    return window


@triton.jit
def _store_window(
    state: tl.tensor, window: tl.tuple, channel: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    for row in tl.static_range(len(window)):
        tl.store(state + row * CHANNELS + channel, window[row], mask)


@triton.jit
def _load_filter(
    weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> ConvFilter:
    taps: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        taps += (tl.load(weight + channel * WIDTH + tap, mask).to(tl.float32),)
    offset = tl.zeros(channel.shape, tl.float32)
    if bias is not None:
        offset = tl.load(bias + channel, mask).to(tl.float32)
    return ConvFilter(taps, offset)


@triton.jit
def _load_rows(
    x: tl.tensor, stride: tl.tensor, count: tl.tensor, channel: tl.tensor, mask: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """GROUP tokens. The compiler moves no load past a store, so loading them first lets their latencies overlap."""
    rows: tl.tuple = ()
    for row in tl.static_range(GROUP):
        rows += (tl.load(x + row * stride + channel, (row < count) & mask),)
    return rows


@triton.jit
def _convolve(
    window: tl.tuple, row: tl.tensor, conv_filter: ConvFilter, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """One token's output, and the window after it."""
    inputs = window + (row.to(tl.float32),)  # noqa: RUF005
    acc = conv_filter.bias
    for tap in tl.static_range(len(inputs)):
        acc = fma(conv_filter.taps[tap], inputs[tap], acc)
    return activate(acc, ACTIVATION), inputs[1:]


@triton.jit(do_not_specialize=["sequences", "length", "cu_seqlens"])
def conv_kernel(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, initial: tl.tensor,
    y: tl.tensor, final: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_T: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (chunk of BLOCK_T tokens, block of channels), flattened. A sequence's first chunk writes `final`."""
    pdl_wait()
    blocks: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    sequence, start, end, begin = find_chunk(cu_seqlens, tl.program_id(0) // blocks, sequences, length, BLOCK_T)
    channel = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    mask, stop = channel < CHANNELS, tl.minimum(begin + BLOCK_T, end)
    state_offset = sequence.to(tl.int64) * ((WIDTH - 1) * CHANNELS)
    state = None if initial is None else initial + state_offset
    inputs = x + start.to(tl.int64) * x_stride

    if begin < end:
        conv_filter = _load_filter(weight, bias, channel, mask, WIDTH)
        window = _load_window(state, inputs, x_stride, begin - start, channel, mask, CHANNELS, WIDTH)
        for first in range(begin, stop, GROUP):
            token = tl.cast(first, tl.int64)
            rows = _load_rows(x + token * x_stride, x_stride, stop - first, channel, mask, GROUP)
            for row in tl.static_range(GROUP):
                out, window = _convolve(window, rows[row], conv_filter, ACTIVATION)
                out = downcast(out, y.dtype.element_ty)
                tl.store(y + (token + row) * CHANNELS + channel, out, (first + row < stop) & mask)
    if begin == start:
        last = _load_window(state, inputs, x_stride, end - start, channel, mask, CHANNELS, WIDTH)
        _store_window(final + state_offset, last, channel, mask, CHANNELS)


@triton.jit(do_not_specialize=[*POOL_SCALARS, "x", "x_stride"])
def conv_step_kernel(
    states: tl.tensor, record: tl.tensor, slots: tl.tensor, accepted: tl.tensor,
    state_stride: tl.tensor, record_stride: tl.tensor, pool_size: tl.tensor, capacity: tl.tensor,
    max_accepted: tl.tensor, speculative: tl.tensor,
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, tokens: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_C: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (batch row, block of channels), flattened.

    The arguments up to `speculative` are `pool_arguments`. The rollback log, `record`, holds the inputs themselves.
    """
    pdl_wait()
    blocks: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    sequence, channel = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    mask, start = channel < CHANNELS, sequence.to(tl.int64) * tokens
    rows = _load_rows(x + start * x_stride, x_stride, tokens, channel, mask, GROUP)
    conv_filter = _load_filter(weight, bias, channel, mask, WIDTH)
    slot, live, count = find_slot(slots, accepted, sequence, pool_size, max_accepted)
    state, entries = states + slot * state_stride, record + slot * record_stride
    window = _load_window(state, entries, CHANNELS, count, channel, live & mask, CHANNELS, WIDTH)
    # Every thread has read what another is about to overwrite.
    tl.debug_barrier()
    _store_window(state, window, channel, (count > 0) & mask, CHANNELS)

    for first in range(0, tokens, GROUP):
        current = rows
        rows = _load_rows(
            x + (start + first + GROUP) * x_stride, x_stride, tokens - first - GROUP, channel, mask, GROUP
        )
        for row in tl.static_range(GROUP):
            if first + row < tokens:
                out, window = _convolve(window, current[row], conv_filter, ACTIVATION)
                out = downcast(tl.where(live, out, 0.0), y.dtype.element_ty)
                tl.store(y + (start + first + row) * CHANNELS + channel, out, mask)
                logged = current[row].to(tl.float32)
                tl.store(entries + (first + row) * CHANNELS + channel, logged, live & (speculative != 0) & mask)
    _store_window(state, window, channel, live & (speculative == 0) & mask, CHANNELS)


def launch_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    channels, width = weight.shape
    y, final = new_results(x, cu_seqlens, width - 1, channels)
    props = props_of(x)
    tile = conv_tile(props)
    launch(
        conv_kernel, props, (count_chunks(x, cu_seqlens, tile.tokens) * ceil_div(channels, tile.channels),),
        *token_rows(x), contiguous_or_none(weight), contiguous_or_none(bias), contiguous_or_none(initial_state), y,
        final, contiguous_or_none(cu_seqlens), final.shape[0], x.shape[1],
        CHANNELS=channels, WIDTH=width, ACTIVATION=activation, BLOCK_C=tile.channels, BLOCK_T=tile.tokens,
        GROUP=tile.group, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return y, final


def launch_conv_step(
    states: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor | None,
    record: Tensor | None,
    accepted: Tensor | None,
    speculative: bool,
) -> Tensor:
    channels, width = weight.shape
    props, y = props_of(x), x.new_empty(*x.shape)
    tile = conv_step_tile(props)
    launch(
        conv_step_kernel, props, (x.shape[0] * ceil_div(channels, tile.channels),),
        *pool_arguments(states, slots, record, accepted, speculative),
        *token_rows(x), contiguous_or_none(weight), contiguous_or_none(bias), y, x.shape[1],
        CHANNELS=channels, WIDTH=width, ACTIVATION=activation, BLOCK_C=tile.channels, GROUP=tile.group,
        num_warps=tile.warps, num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
    return y
