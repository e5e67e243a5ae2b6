"""Register an op with torch.library, and choose between its kernel and its reference."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import contains
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from tritonkern.runtime.errors import DeviceError
from tritonkern.runtime.intercepting import Op, interceptor
from tritonkern.runtime.internals import constant_result, needs_dispatcher
from tritonkern.runtime.lang.common import INTERPRETED
from tritonkern.runtime.launch import is_redirected

Launcher = TypeVar("Launcher", bound=Callable[..., Any])

_library = torch.library.Library("tritonkern", "FRAGMENT")
_references_only = ContextVar("references_only", default=False)


@contextmanager
def using_references() -> Iterator[None]:
    """In this thread, ops on CPU tensors run their references, even in a process that interprets kernels."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


@constant_result  # torch.compile cannot trace a ContextVar
def _cpu_runs_kernels() -> bool:
    if _references_only.get() or os.environ.get("TRITON_INTERPRET") == "0":
        return False
    return bool(INTERPRETED) or is_redirected("cpu")


def runs_kernels(device: torch.device) -> bool:
    """Whether ops on `device` run Triton kernels. If not, they run the references."""
    return device.type != "cpu" or _cpu_runs_kernels()


def _exact_types(hint: Any) -> set[type]:
    """The types that the dispatcher would hand to a launcher as they are."""
    if isinstance(hint, UnionType):
        return {kind for each in get_args(hint) for kind in _exact_types(each)}
    if get_origin(hint) in (list, Sequence):
        return {list, tuple}
    return {Tensor, torch.nn.Parameter} if hint is Tensor else {hint}


def _plainness(launcher: Callable[..., Any]) -> Callable[[tuple[Any, ...]], bool]:
    """A test that arguments have just the annotated types: no tensor subclass, and no number to be converted."""
    hints = [hint for name, hint in get_type_hints(launcher).items() if name != "return"]
    kinds = [_exact_types(hint) for hint in hints]
    lists = [(index, _exact_types(get_args(hints[index])[0])) for index, kind in enumerate(kinds) if list in kind]

    def are_plain(args: tuple[Any, ...]) -> bool:
        plain = all(map(contains, kinds, map(type, args)))
        for index, items in lists:
            plain = plain and items.issuperset(map(type, args[index]))
        return plain

    return are_plain


def register(
    name: str,
    launcher: Launcher,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: tuple[str, ...] = (),
) -> Launcher:
    """Define torch.ops.tritonkern.<name> from the launcher's annotations, and return a function that calls it.

    The three functions take the same arguments, of which the first is a tensor. `fake` only allocates the results.
    A call that the dispatcher would only pass on goes around it, which saves host time.
    """
    _library.define(name + torch.library.infer_schema(launcher, mutates_args=mutates))

    record = Op(name, tuple(inspect.signature(launcher).parameters), mutates, launcher, reference, fake)

    def on_gpu(*args: Any) -> Any:
        if INTERPRETED:
            raise DeviceError("TRITON_INTERPRET is set, so kernels cannot run on the GPU: unset it or use CPU tensors")
        if args[0].get_device() == torch.cuda.current_device():
            return launcher(*args)
        with torch.cuda.device(args[0].device):
            return launcher(*args)

    def on_cpu(*args: Any) -> Any:
        return (launcher if runs_kernels(args[0].device) else reference)(*args)

    def on_meta(*args: Any) -> Any:
        return (launcher if is_redirected("meta") else fake)(*args)

    _library.impl(name, on_gpu, "CUDA")
    _library.impl(name, on_cpu, "CPU")
    torch.library.register_fake(f"tritonkern::{name}", on_meta, lib=_library)
    op, are_plain = getattr(torch.ops.tritonkern, name).default, _plainness(launcher)

    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*args, **keywords)
        if intercept := interceptor.get():
            return intercept(record, dict(zip(record.parameters, args, strict=False)) | keywords)
        if not (keywords or needs_dispatcher()) and are_plain(args):
            if args[0].is_cuda:
                return on_gpu(*args)
            if args[0].is_cpu:
                return on_cpu(*args)
        return op(*args, **keywords)

    return cast(Launcher, call)
