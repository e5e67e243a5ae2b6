"""Start a kernel that Triton has run before, without most of the host time of `JITFunction.run`.

The first launch under each key goes through Triton, and later ones start the code that it chose. The key holds the
type and class of every argument as Triton's own classifier gives them with nothing left unspecialised, so it is at
least as fine as Triton's choice of a variant.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor
from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.runtime import driver

from tritonkern.runtime.device import DeviceProps


class _AmdRules(BaseBackend):
    """On AMD a tensor's class also says if buffer ops reach all its storage. Triton's own test of that is slow."""

    supports_native_tensor_specialization = False

    @staticmethod
    def get_tensor_specialization(tensor: Tensor, align: bool) -> tuple[bool, bool]:
        return tensor.data_ptr() % 16 == 0, tensor.untyped_storage().size() < 1 << 31


# The compiled kernel, and the values of its constexpr parameters in their order.
_known: dict[Hashable, tuple[Any, tuple[Any, ...]]] = {}


def start(
    kernel: Any, props: DeviceProps, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """`kernel[grid](*args, **options)`, on the current stream of the current device."""
    if props.backend == "cpu" or _is_watched():
        kernel.run(*args, grid=grid, warmup=False, **options)
        return
    gpu = driver.active
    device = gpu.get_current_device()
    classes = native_specialize_impl(_AmdRules if props.backend == "hip" else BaseBackend, args, False, True, True)
    key = (kernel.fn, device, classes, *options, *options.values())
    if known := _known.get(key):
        compiled, constants = known
        x, y, z = (*grid, 1, 1)[:3]
        stream = gpu.get_current_stream(device)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *args, *constants)
        return
    compiled = kernel.run(*args, grid=grid, warmup=False, **options)
    # The key has the values of keywords alone, so those must be the constants.
    if compiled is not None and all(each.is_constexpr == (each.num >= len(args)) for each in kernel.params):
        _known[key] = compiled, tuple(options.get(each.name, each.default) for each in kernel.params[len(args) :])


def _is_watched() -> bool:
    """Whether Triton's debug mode or a profiler's hooks are on. A hook is a chain of calls, a function or None."""
    runtime = knobs.runtime
    before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(runtime.debug or getattr(before, "calls", before) or getattr(after, "calls", after))
