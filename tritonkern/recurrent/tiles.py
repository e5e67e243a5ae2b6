"""The tile choices that both scans and both steps share."""

from typing import NamedTuple

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_pow2

# Keys (SSD's state_dim) are held whole by one program.
MAX_KEYS = 512


class Walk(NamedTuple):
    """How a program walks along a sequence.

    It takes `chunk` tokens at a time, with `block` values of one head's state, in slices of `key_slice` keys.
    `stages` chunks are in flight. `descriptors` moves blocks with the card's copy engine.
    """

    chunk: int
    block: int
    key_slice: int
    warps: int
    stages: int
    descriptors: bool = False


def portable_walk(props: DeviceProps, is_bf16: bool, keys: int, values: int) -> Walk:
    """The largest tile that does not spill on AMD. A wave owns 16 values. Operands other than bf16 are pairs."""
    if props.backend == "cpu":
        walk = Walk(chunk=64, block=64, key_slice=128, warps=4, stages=1)
    elif keys > (256 if props.family == "hopper" and is_bf16 else 128):
        walk = Walk(chunk=16, block=64, key_slice=ceil_pow2(keys) // 8, warps=4, stages=1)
    elif props.family == "rdna":
        walk = Walk(chunk=16, block=64, key_slice=64 if is_bf16 else 16, warps=4, stages=1)
    elif is_bf16:
        walk = Walk(chunk=32, block=64, key_slice=128, warps=4, stages=2)
    else:
        walk = Walk(chunk=32 if props.backend != "hip" else 16, block=64, key_slice=64, warps=4, stages=1)
    return fitted(walk, keys, values)


def fitted(walk: Walk, keys: int, values: int) -> Walk:
    """`walk`, made no larger than the state."""
    block = fit_block(walk.block, values)
    warps = max(walk.warps * block // walk.block, walk.chunk // 16)
    return walk._replace(block=block, key_slice=fit_block(walk.key_slice, keys), warps=warps)


def fit_block(block: int, size: int) -> int:
    return min(block, max(ceil_pow2(size), 16))


def matrix_options(props: DeviceProps) -> dict[str, int]:
    """On CDNA, the 16 x 16 instruction lets a wave own whole rows of the state, which then never passes through LDS."""
    return {"matrix_instr_nonkdim": 16} if props.family == "cdna" else {}


def step_warps(props: DeviceProps, keys: int) -> int:
    """A thread holds 32 values of the state. The batch plays no part, because the warps fix the order of each sum."""
    return max(ceil_pow2(keys) // props.warp_size, 1)


def rescan_warps(props: DeviceProps, keys: int) -> int:
    """Half as many as a step has. A rescan rarely finds work, and small programs start and end sooner."""
    return max(step_warps(props, keys) // 2, 1)
