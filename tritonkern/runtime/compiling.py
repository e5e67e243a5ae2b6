"""Compile recorded launches for a card, whether or not it is present."""

import gc
import multiprocessing
import os
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any

import triton
from tqdm import tqdm
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.language import target_info
from triton.runtime import driver
from triton.runtime.jit import create_function_from_signature

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import Launch

_compiling_for: ContextVar[GPUTarget | None] = ContextVar("compiling_for", default=None)
_target_of_driver = target_info.current_target


def _current_target() -> GPUTarget | None:
    """Triton's `is_hip()` and its kin ask the process's driver, whatever target `triton.compile` was given.

    With this in between, they follow `compile_launch` in its own thread, and the driver in every other.
    """
    return _compiling_for.get() or _target_of_driver()


_current_target.__triton_builtin__ = True  # type: ignore[attr-defined]
target_info.current_target = _current_target


def target_of(props: DeviceProps) -> GPUTarget:
    return GPUTarget(props.backend, int(props.arch[3:]) if props.backend == "cuda" else props.arch, props.warp_size)


@cache
def _binder(kernel: Any, props: DeviceProps) -> Any:
    """Triton's own function from a call's arguments to their values by name, their specialisation, and the options."""
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(target_of(props)))


def compile_launch(launch: Launch, props: DeviceProps) -> Any:
    """Triton's compiled kernel, specialised as the real launch would be, and under the same key in the disk cache."""
    kernel, target = launch.kernel, target_of(props)
    modes = {
        "debug": kernel.debug or knobs.runtime.debug,
        "instrumentation_mode": knobs.compilation.instrumentation_mode,
    }
    keywords = modes | launch.options
    bound = _binder(kernel, props)(*launch.args, **keywords)
    options, *source = kernel._pack_args(make_backend(target), keywords, *bound)
    token = _compiling_for.set(target)
    try:
        return triton.compile(ASTSource(kernel, *source), target, vars(options))
    finally:
        _compiling_for.reset(token)


def variant(launch: Launch, props: DeviceProps) -> Hashable:
    """Equal for two launches if they run the same compiled code."""
    _, specialisation, options = _binder(launch.kernel, props)(*launch.args, **launch.options)
    return launch.kernel, repr(specialisation), repr(sorted(options.items()))


def distinct(launches: Iterable[Launch], props: DeviceProps) -> list[Launch]:
    return list({variant(launch, props): launch for launch in launches}.values())


_inherited: list[tuple[Launch, DeviceProps]] = []


def _compile_inherited(index: int) -> None:
    compile_launch(*_inherited[index])


def precompile(launches: list[Launch], props: DeviceProps) -> Iterator[Launch]:
    """Fill Triton's disk cache on every core, and yield each launch when it is done.

    The workers are forked, so they need no imports and no copy of the arguments. They must never touch the GPU, so
    they leave the parent's garbage, which may hold graphs, uncollected.
    """
    _inherited[:] = [(launch, props) for launch in launches]
    workers = max(min(len(os.sched_getaffinity(0)), len(launches)), 1)
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), gc.freeze) as pool:
            for launch, _ in zip(launches, pool.map(_compile_inherited, range(len(launches))), strict=True):
                yield launch
    finally:
        _inherited.clear()


def compile_all(launches: list[Launch], props: DeviceProps) -> Iterator[Any]:
    """Each launch's kernel for the current GPU. Workers are forked only once one of them was not in the disk cache."""

    def compiled(launch: Launch) -> Any:
        return launch.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.options)

    left, hits = iter(launches), []
    for launch in left:
        with knobs.compilation.scope():
            knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
            kernel = compiled(launch)
        yield kernel
        if not all(hits):
            yield from map(compiled, precompile(list(left), props))


def load_ahead(launches: Iterable[Launch], props: DeviceProps, progress: bool = True) -> None:
    """Compile for the current GPU and load the code onto it, so that no later launch waits."""
    unique = distinct(launches, props)
    done = compile_all(unique, props)
    kernels = list(tqdm(done, "Compiling kernels", len(unique), leave=False, disable=not progress or None))
    with ThreadPoolExecutor() as builders:  # Triton 3.6 compiles a launcher in C for each signature
        list(builders.map(lambda kernel: driver.active.launcher_cls(kernel.src, kernel.metadata), kernels))
    for kernel in kernels:
        kernel[1, 1, 1]  # indexing by a grid loads it
