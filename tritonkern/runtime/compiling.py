"""Compile recorded launches for a card, whether or not it is present."""

import gc
import multiprocessing
import os
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from tqdm import tqdm
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import Launch


class _AbsentCard:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, card: Card) -> None:
        self.card = card

    def get_current_device(self) -> str:
        return self.card.arch

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        arch = self.card.arch
        return GPUTarget(self.card.backend, int(arch[3:]) if self.card.backend == "cuda" else arch, self.card.wave)


def _as_card(card: Card, action: Any) -> Any:
    previous = driver._active
    driver.set_active(_AbsentCard(card))
    try:
        return action()
    finally:
        driver.set_active(previous)


def compile_launch(launch: Launch, card: Card) -> Any:
    """Triton's compiled kernel, specialised on the arguments exactly as the real launch would be."""
    return _as_card(card, lambda: launch.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.options))


def variant(launch: Launch, card: Card) -> Hashable:
    """Equal for two launches if they run the same compiled code. It comes from Triton's own argument binder."""
    binder = _as_card(card, lambda: launch.kernel.device_caches[card.arch][-1])
    _, specialisation, options = binder(*launch.args, **launch.options)
    return launch.kernel, repr(specialisation), repr(sorted(options.items()))


def distinct(launches: Iterable[Launch], card: Card) -> list[Launch]:
    return list({variant(launch, card): launch for launch in launches}.values())


_inherited: list[tuple[Launch, Card]] = []


def _compile_inherited(index: int) -> None:
    compile_launch(*_inherited[index])


def precompile(launches: list[Launch], card: Card) -> Iterator[Launch]:
    """Fill Triton's disk cache on every core, and yield each launch when it is done.

    The workers are forked, so they need no imports and no copy of the arguments. They must never touch the GPU, so
    they leave the parent's garbage, which may hold graphs, uncollected.
    """
    _inherited[:] = [(launch, card) for launch in launches]
    workers = max(min(len(os.sched_getaffinity(0)), len(launches)), 1)
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), gc.freeze) as pool:
            for launch, _ in zip(launches, pool.map(_compile_inherited, range(len(launches))), strict=True):
                yield launch
    finally:
        _inherited.clear()


def compile_all(launches: list[Launch], card: Card) -> Iterator[Any]:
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
            yield from map(compiled, precompile(list(left), card))


def load_ahead(launches: Iterable[Launch], card: Card, progress: bool = True) -> None:
    """Compile for the current GPU and load the code onto it, so that no later launch waits."""
    unique = distinct(launches, card)
    done = compile_all(unique, card)
    kernels = list(tqdm(done, "Compiling kernels", len(unique), leave=False, disable=not progress or None))
    with ThreadPoolExecutor() as builders:  # Triton 3.6 compiles a launcher in C for each signature
        list(builders.map(lambda kernel: driver.active.launcher_cls(kernel.src, kernel.metadata), kernels))
    for kernel in kernels:
        kernel[1, 1, 1]  # indexing by a grid loads it
