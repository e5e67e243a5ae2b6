"""Register an op with torch.library, and choose between its kernel and its reference."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tritonkern.runtime.errors import DeviceError
from tritonkern.runtime.launch import is_recording
from tritonkern.runtime.primitives import INTERPRETED

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

_library = torch.library.Library("tritonkern", "FRAGMENT")


def runs_kernels(device: torch.device) -> bool:
    """Whether ops on `device` run Triton kernels. If not, they run the references."""
    return device.type != "cpu" or (bool(INTERPRETED) and os.environ.get("TRITON_INTERPRET") != "0")


def register(
    name: str,
    launcher: Launcher,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: tuple[str, ...] = (),
) -> Launcher:
    """Define torch.ops.tritonkern.<name> from the launcher's annotations, and return it.

    The three functions take the same arguments, of which the first is a tensor. `fake` only allocates the results.
    """
    _library.define(name + torch.library.infer_schema(launcher, mutates_args=mutates))

    def on_gpu(first: Tensor, *args: Any) -> Any:
        if INTERPRETED:
            raise DeviceError("TRITON_INTERPRET is set, so kernels cannot run on the GPU: unset it or use CPU tensors")
        if first.device.index == torch.cuda.current_device():
            return launcher(first, *args)
        with torch.cuda.device(first.device):
            return launcher(first, *args)

    def on_cpu(first: Tensor, *args: Any) -> Any:
        return (launcher if runs_kernels(first.device) else reference)(first, *args)

    def on_meta(*args: Any) -> Any:
        return (launcher if is_recording() else fake)(*args)

    _library.impl(name, on_gpu, "CUDA")
    _library.impl(name, on_cpu, "CPU")
    torch.library.register_fake(f"tritonkern::{name}", on_meta, lib=_library)
    return cast(Launcher, getattr(torch.ops.tritonkern, name).default)
