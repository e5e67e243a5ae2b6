"""Tile choices for the causal convolution."""

from functools import cache
from typing import NamedTuple

from tritonkern.runtime.device import DeviceProps


class ConvTile(NamedTuple):
    """A program walks `tokens` tokens of `channels` channels, and loads `group` tokens before it uses the first."""

    channels: int
    tokens: int
    group: int
    warps: int


@cache
def scan_tile(props: DeviceProps) -> ConvTile:
    tokens, group = (16, 16) if props.family == "hopper" else (32, 8)
    return ConvTile(channels=4 * 2 * props.warp_size, tokens=tokens, group=group, warps=2)


@cache
def step_tile(props: DeviceProps) -> ConvTile:
    """One channel a thread: a step is too small to be anything but latency."""
    return ConvTile(channels=4 * props.warp_size, tokens=16, group=4, warps=4)
