"""Every use of a private API of torch or Triton, each beside what a release that was not tested gets instead.

Private names are imported only for tested releases, so a rename upstream costs host time and breaks nothing.
To add a release, list it here and run the tests with it.
"""

import dis
import hashlib
import inspect
import io
import pickle
import pkgutil
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.errors import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

TESTED_TORCH = ("2.11", "2.13")
TESTED_TRITON = ("3.6", "3.7", "3.8", "3.9")


def is_tested(version: str, releases: Collection[str]) -> bool:
    """Patch releases and vendors' builds, such as 2.11.0+rocm7.2, count as their release. Nightly builds do not."""
    final = re.fullmatch(r"(\d+\.\d+)(\.\d+)*(\.post\d+)?(\+.*)?", version)
    return final is not None and final[1] in releases


USES_TORCH_INTERNALS = is_tested(torch.__version__, TESTED_TORCH)
USES_TRITON_INTERNALS = is_tested(triton.__version__, TESTED_TRITON)

if USES_TORCH_INTERNALS:
    from torch.utils._python_dispatch import TorchDispatchMode as _Mode
else:
    _Mode = TorchFunctionMode  # type: ignore[assignment, misc]

if USES_TRITON_INTERNALS:
    try:
        from triton import knobs
        from triton._C.libtriton import get_cache_invalidating_env_vars, native_specialize_impl
        from triton.backends.compiler import BaseBackend, GPUTarget
        from triton.compiler import ASTSource, make_backend
        from triton.language import target_info
        from triton.runtime import driver
        from triton.runtime.cache import get_cache_key, get_cache_manager
        from triton.runtime.jit import JITCallable, create_function_from_signature
        from triton.tools import ragged_tma
    except ImportError:  # builds of Triton's main branch carry a release's number
        USES_TRITON_INTERNALS = False

# Triton's undocumented helpers for TMA over sequences of any length. Without them, the scans load through pointers.
create_ragged_descriptor = ragged_tma.create_ragged_descriptor if USES_TRITON_INTERNALS else None
to_ragged_indices: Any = ragged_tma.to_ragged_indices if USES_TRITON_INTERNALS else None


# torch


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


# Triton: the interpreter


@contextmanager
def boolean_comparisons() -> Iterator[None]:
    """Triton 3.9's interpreter gives a comparison its operands' type, and then rejects a scalar one in a mask.

    This corrects the type inside the block only, so other packages' kernels are interpreted as ever. There is no
    public way, and later releases may keep the fault. So this alone is tried on any release. A rename disables it.
    """
    try:
        builder = pkgutil.resolve_name("triton.runtime.interpreter:interpreter_builder")
        stock = type(builder).binary_op
    except (ImportError, AttributeError):
        builder = None
    if builder is None:
        yield
        return

    def binary_op(*args: Any, **keywords: Any) -> Any:
        result = stock(builder, *args, **keywords)
        with suppress(AttributeError):
            if result.data.dtype == bool:
                result.dtype = tl.int1
        return result

    builder.binary_op = binary_op
    try:
        yield
    finally:
        vars(builder).pop("binary_op", None)


# Triton: launching


def hash_callees_first(function: Any) -> None:
    """Triton 3.6 gives a kernel another key in the disk cache if a function that it calls has been hashed before.

    Without one order, a program that calls its ops in a new order would compile them all again.
    """
    if USES_TRITON_INTERNALS and isinstance(function, JITCallable) and function.hash is None:
        names = (each.argval for each in dis.get_instructions(function.fn) if each.opname == "LOAD_GLOBAL")
        for callee in map(function.fn.__globals__.get, names):
            if callee is not function:
                hash_callees_first(callee)
        _ = function.cache_key


def _tensor_class(tensor: Tensor, align: bool = True) -> tuple[bool, bool]:
    """Whether a tensor is aligned to 16 bytes, and whether AMD's buffer ops reach all its storage."""
    return tensor.data_ptr() % 16 == 0, tensor.untyped_storage().size() < 1 << 31


if USES_TRITON_INTERNALS:

    class _AmdRules(BaseBackend):
        """Specialises tensors as Triton's AMD backend does, whose own test is slow."""

        supports_native_tensor_specialization = False
        get_tensor_specialization = staticmethod(_tensor_class)


class _CachedLaunch(NamedTuple):
    compiled: Any
    constexprs: tuple[Any, ...]  # their values, in the order of the kernel's parameters


_launch_cache: dict[Hashable, _CachedLaunch] = {}


def run_kernel(
    kernel: Any, props: DeviceProps, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """`kernel[grid](*args, **options)`, without most of the host time of `JITFunction.run`.

    The first launch under each key goes through Triton, and later ones call the launcher that it chose. The key is
    Triton's own specialisation of every argument, ignoring `do_not_specialize`, so it is at least as fine as Triton's.
    """
    if not USES_TRITON_INTERNALS or props.backend == "cpu" or _has_launch_hooks():
        hash_callees_first(kernel)
        kernel[grid](*args, **options)
        return
    gpu = driver.active
    device = gpu.get_current_device()
    classes = native_specialize_impl(_AmdRules if props.backend == "hip" else BaseBackend, args, False, True, True)
    key = (kernel.fn, gpu, device, classes, *options, *options.values())
    if cached := _launch_cache.get(key):
        compiled, constexprs = cached.compiled, cached.constexprs
        x, y, z = (*grid, 1, 1)[:3]
        stream = gpu.get_current_stream(device)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *args, *constexprs)
        return
    hash_callees_first(kernel)
    compiled = kernel.run(*args, grid=grid, warmup=False, **options)
    # The key has the values of keywords alone, so those must be the constexprs.
    if compiled is not None and all(each.is_constexpr == (each.num >= len(args)) for each in kernel.params):
        constexprs = tuple(options.get(each.name, each.default) for each in kernel.params[len(args) :])
        _launch_cache[key] = _CachedLaunch(compiled, constexprs)


def _has_launch_hooks() -> bool:
    """Whether Triton's debug mode or a profiler's hooks are on. A hook is a chain of calls, a function or None."""
    runtime = knobs.runtime
    before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(runtime.debug or getattr(before, "calls", before) or getattr(after, "calls", after))


def build_launchers(compiled: Sequence[Any]) -> None:
    """Triton 3.6 compiles a launcher in C for each signature as it loads a kernel. This does so on every core."""
    if USES_TRITON_INTERNALS:
        with ThreadPoolExecutor() as builders:
            list(builders.map(lambda kernel: driver.active.launcher_cls(kernel.src, kernel.metadata), compiled))


# Triton: telling variants apart


def source_key(kernel: Any) -> str:
    """Changes with the source of a kernel, or of any function that it calls."""
    return kernel.cache_key if USES_TRITON_INTERNALS else f"{kernel.__name__}-{_package_digest()}"


@cache
def _package_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def specialisation_key(
    kernel: Any, props: DeviceProps, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[str, str]:
    """Equal for two calls of a kernel if Triton gives them one variant, and the same in every process."""
    if USES_TRITON_INTERNALS:
        _, specialisation, options = _binder(kernel, props)(*args, **options)
    else:
        unspecialised = getattr(kernel, "do_not_specialize", ())
        specialisation = [
            value if "constexpr" in str(each.annotation) else _class_of(value, props, each.name not in unspecialised)
            for each, value in zip(inspect.signature(kernel.fn).parameters.values(), args, strict=False)
        ]
    return repr(specialisation), repr(sorted(options.items()))


def _class_of(value: Any, props: DeviceProps, specialised: bool) -> object:
    """What the tested releases specialise an argument on. A finer rule upstream costs a compile at the first launch."""
    if isinstance(value, tuple):
        return [_class_of(each, props, True) for each in value]
    if isinstance(value, Tensor):
        aligned, small = _tensor_class(value)
        return value.dtype, specialised and aligned, specialised and small and props.backend == "hip"
    if type(value) is int:
        return -(1 << 31) <= value < 1 << 31, value < 1 << 63, specialised and (value == 1, value % 16 == 0)
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return value.base.dtype, list(value.block_shape)
    return type(value) if isinstance(value, float | bool) else value


# Triton: compiling without a GPU, which has no public API


class CompileJob(NamedTuple):
    """The arguments of `triton.compile` for one variant. They hold no tensor, so another process can be sent them."""

    kernel: Any
    signature: dict[str, Any]
    constexprs: dict[Any, Any]
    attributes: dict[Any, Any]
    target: Any
    options: dict[str, Any]


def _target_of(props: DeviceProps) -> Any:
    return GPUTarget(props.backend, int(props.arch[3:]) if props.backend == "cuda" else props.arch, props.warp_size)


@cache
def _binder(kernel: Any, props: DeviceProps) -> Any:
    """Triton's own function from a call's arguments to their values by name, their specialisation, and the options."""
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(_target_of(props)))


def compile_job(kernel: Any, props: DeviceProps, args: tuple[Any, ...], options: dict[str, Any]) -> CompileJob:
    """What `JITFunction.run` would compile for this call on the device `props`."""
    if not USES_TRITON_INTERNALS:
        raise UnsupportedError(
            f"inspecting and tuning kernels need a release of Triton from {TESTED_TRITON[0]} to {TESTED_TRITON[-1]}, "
            f"not this build of {triton.__version__}: install one, or a newer tritonkern"
        )
    target = _target_of(props)
    modes = {
        "debug": kernel.debug or knobs.runtime.debug,
        "instrumentation_mode": knobs.compilation.instrumentation_mode,
    }
    keywords = modes | options
    bound = _binder(kernel, props)(*args, **keywords)
    parsed, signature, constexprs, attributes = kernel._pack_args(make_backend(target), keywords, *bound)
    return CompileJob(kernel, signature, constexprs, attributes, target, vars(parsed))


class _JobPickler(pickle.Pickler):
    """Pickles a Triton function by its name, as pickle does a plain one."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITCallable):
            return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__qualname__}",)
        return NotImplemented


def pickle_job(job: CompileJob) -> bytes:
    stream = io.BytesIO()
    _JobPickler(stream).dump(job)
    return stream.getvalue()


def _source(job: CompileJob) -> Any:
    hash_callees_first(job.kernel)
    return ASTSource(job.kernel, job.signature, job.constexprs, job.attributes)


def is_in_disk_cache(job: CompileJob) -> bool:
    source, backend = _source(job), make_backend(job.target)
    key = get_cache_key(source, backend, backend.parse_options(job.options), get_cache_invalidating_env_vars())
    return bool(get_cache_manager(hashlib.sha256(key.encode()).hexdigest()).get_group(f"{source.name}.json"))


_compile_target: ContextVar[Any] = ContextVar("compile_target", default=None)


@cache
def _follow_compile_target() -> None:
    """Triton's `is_hip()` and its kin ask the process's driver, whatever target `triton.compile` was given.

    After this they follow `run_compiler`, but only inside it and in its thread. Every other compile asks the driver.
    """
    ask_driver = target_info.current_target

    def current_target() -> Any:
        return _compile_target.get() or ask_driver()

    current_target.__triton_builtin__ = True  # type: ignore[attr-defined]
    target_info.current_target = current_target


def run_compiler(job: CompileJob) -> Any:
    """Triton's compiled kernel, under the key in the disk cache that a real launch looks for."""
    _follow_compile_target()
    token = _compile_target.set(job.target)
    try:
        return triton.compile(_source(job), job.target, job.options)
    finally:
        _compile_target.reset(token)
