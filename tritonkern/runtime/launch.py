"""The one place where kernels are launched, so that launches can also be recorded, compiled ahead or emulated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonkern.runtime.device import DeviceProps, device_props
from tritonkern.runtime.internals import boolean_comparisons, hash_callees_first, run_kernel
from tritonkern.runtime.lang.common import INTERPRETED


class Launch(NamedTuple):
    """A kernel call that has not been run. `options` holds its constexprs and Triton's launch options."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


class _Redirection(NamedTuple):
    props: DeviceProps
    run: Callable[[Launch], object]
    device_type: str


_redirection: ContextVar[_Redirection | None] = ContextVar("redirection", default=None)


@contextmanager
def redirecting(props: DeviceProps, run: Callable[[Launch], object], device_type: str = "cpu") -> Iterator[None]:
    """In this thread, launchers choose tiles for `props` and hand each launch to `run`, even one with an empty grid.

    Ops on tensors of `device_type` call their launchers, and not their references or fakes.
    """
    token = _redirection.set(_Redirection(props, run, device_type))
    try:
        yield
    finally:
        _redirection.reset(token)


@contextmanager
def recording(props: DeviceProps) -> Iterator[list[Launch]]:
    """Collect the launches that ops would make on `props`, and run none. With meta tensors it needs no GPU."""
    launches: list[Launch] = []
    with redirecting(props, launches.append, "meta"):
        yield launches


def is_redirected(device_type: str) -> bool:
    active = _redirection.get()
    return active is not None and active.device_type == device_type


def props_at(device: torch.device) -> DeviceProps:
    """The device that a launcher chooses tiles for."""
    active = _redirection.get()
    return active.props if active else device_props(device)


def props_of(tensor: Tensor) -> DeviceProps:
    return props_at(tensor.device)


def launch(kernel: Any, props: DeviceProps, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` over `grid`, which may be empty. The kernel must call `pdl_wait()` before it loads."""
    options.setdefault("enable_fp_fusion", True)  # Triton's default changes between versions
    if props.uses_pdl:
        options["launch_pdl"] = True
    if active := _redirection.get():
        hash_callees_first(kernel)
        active.run(Launch(kernel, grid, args, options))
    elif 0 not in grid:
        run_kernel(kernel, props, grid, args, options)


if INTERPRETED:
    launch = boolean_comparisons()(launch)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def ceil_pow2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
