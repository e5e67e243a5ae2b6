"""Tile rules for the row kernels and the convolution. None depends on the number of tokens."""

from functools import cache
from typing import NamedTuple

from tritonkern.layers import nvidia
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_pow2


def row_warps(props: DeviceProps, elements: int) -> int:
    """Warps for a program that holds a whole row: 16 elements a thread, up to the 1,024 threads of a workgroup."""
    rounded = nvidia.hopper_row_size(elements) if props.family == "hopper" else ceil_pow2(elements)
    return min(max(rounded // (16 * props.warp_size), 1), 1024 // props.warp_size)


class ConvTile(NamedTuple):
    channels: int  # in a program
    tokens: int  # in a program
    group: int  # tokens that are loaded before the first is used
    warps: int


@cache
def conv_tile(props: DeviceProps) -> ConvTile:
    """Four channels a thread."""
    tile = ConvTile(channels=4 * 2 * props.warp_size, tokens=32, group=8, warps=2)
    if props.family == "hopper":
        return tile._replace(tokens=nvidia.HOPPER_CONV_TOKENS, group=nvidia.HOPPER_CONV_TOKENS)
    return tile


@cache
def conv_step_tile(props: DeviceProps) -> ConvTile:
    """One channel a thread: a decode step is so small that only its latency counts."""
    return ConvTile(channels=4 * props.warp_size, tokens=16, group=4, warps=4)
