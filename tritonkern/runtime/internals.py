"""Every use of a private API of torch or Triton, each beside what a release that was not tested gets instead.

Private names are imported only for tested releases, so a rename upstream costs host time and breaks nothing.
To add a release, list it here and run the tests with it.
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Function = TypeVar("Function", bound=Callable[..., Any])

TESTED_TORCH = ("2.11", "2.13")


def is_tested(version: str, releases: Collection[str]) -> bool:
    """Patch releases and vendors' builds, such as 2.11.0+rocm7.2, count as their release. Nightly builds do not."""
    final = re.fullmatch(r"(\d+\.\d+)(\.\d+)*(\.post\d+)?(\+.*)?", version)
    return final is not None and final[1] in releases


USES_TORCH_INTERNALS = is_tested(torch.__version__, TESTED_TORCH)

if USES_TORCH_INTERNALS:
    from torch.utils._python_dispatch import TorchDispatchMode as _Mode
else:
    _Mode = TorchFunctionMode  # type: ignore[assignment, misc]


def needs_dispatcher() -> bool:
    """Whether a mode, a transform, a tracer or the profiler may have to see each op."""
    return bool(
        not USES_TORCH_INTERNALS
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    if not USES_TORCH_INTERNALS:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in few launches."""
    if USES_TORCH_INTERNALS:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def foreach_zero(tensors: list[Tensor]) -> None:
    """Fill each tensor with zeros, in few launches."""
    if USES_TORCH_INTERNALS:
        torch._foreach_zero_(tensors)
    else:
        for tensor in tensors:
            tensor.zero_()


OpWatcher = Callable[[str, Any, Callable[[], Any]], Any]


class _WatchingMode(_Mode):
    """A dispatch mode, or on an untested torch a function mode. torch calls the method that belongs to the base."""

    def __init__(self, watcher: OpWatcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.watcher(op.name(), (args, kwargs), partial(op, *args, **kwargs or {}))

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        run = partial(function, *args, **kwargs or {})
        name = function.name() if hasattr(function, "namespace") else function.__name__
        return run() if name == "__get__" else self.watcher(name, (args, kwargs), run)  # such as `.shape`


def watching_ops(watcher: OpWatcher) -> AbstractContextManager[Any]:
    """In this thread, each outermost torch op returns `watcher(name, arguments, run)`, where `run()` computes it.

    `arguments` is (args, kwargs). The names of this package's ops start with "tritonkern::".
    """
    return _WatchingMode(watcher)
