"""Compiles recorded launches ahead of their use, for a device that need not be present."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tqdm import tqdm

from tritonkern.runtime import internals
from tritonkern.runtime.compiler_pool import CompilerPool, worker_limit
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import Launch

# Starting a worker takes about as long as two or three compiles.
MIN_JOBS_FOR_WORKERS = 3


class Variant(NamedTuple):
    """One compiled form of a kernel."""

    kernel: Any
    specialisation: str
    options: str


def variant(launch: Launch, props: DeviceProps) -> Variant:
    """Equal for two launches if they run the same compiled code."""
    return Variant(launch.kernel, *internals.specialisation_key(launch.kernel, props, launch.args, launch.options))


def distinct(launches: Iterable[Launch], props: DeviceProps) -> list[Launch]:
    return list({variant(launch, props): launch for launch in launches}.values())


def job_of(launch: Launch, props: DeviceProps) -> internals.CompileJob:
    return internals.compile_job(launch.kernel, props, launch.args, launch.options)


def compile_launch(launch: Launch, props: DeviceProps) -> Any:
    """Triton's compiled kernel, specialised as the real launch would be. An untested Triton is an UnsupportedError."""
    return internals.run_compiler(job_of(launch, props))


def precompile(launches: list[Launch], props: DeviceProps) -> Iterator[Launch]:
    """Fill Triton's disk cache on every core, and yield each launch, in order, once no worker has it left to do.

    This only saves time. The caller compiles each launch itself, which finds it in the cache or shows its error.
    """
    jobs = {index: job_of(each, props) for index, each in enumerate(launches) if internals.USES_TRITON_INTERNALS}
    missing = {index: job for index, job in jobs.items() if not internals.is_in_disk_cache(job)}
    if len(missing) < MIN_JOBS_FOR_WORKERS or worker_limit() == 1:
        missing.clear()
    with CompilerPool() as pool:
        finished = pool.compile(dict(missing))
        for index, launch in enumerate(launches):
            try:
                while index in missing:
                    del missing[next(finished).key]
            except OSError as error:
                logging.getLogger("tritonkern").warning("compiling on one core, because %s", error)
                missing.clear()
            yield launch


def compile_all(launches: list[Launch], props: DeviceProps) -> Iterator[Any]:
    """Each launch's compiled kernel, for the current GPU."""
    for launch in precompile(launches, props):
        yield launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)


def load_ahead(launches: Iterable[Launch], props: DeviceProps, progress: bool = True) -> None:
    """Compile for the current GPU and load the code onto it, so that no later launch waits."""
    unique = distinct(launches, props)
    done = compile_all(unique, props)
    kernels = list(tqdm(done, "Compiling kernels", len(unique), leave=False, disable=not progress or None))
    internals.build_launchers(kernels)
    for kernel in kernels:
        kernel[1, 1, 1]  # indexing by a grid loads it
