"""Compiles candidate kernels, each in a process of its own, since an odd tile can crash or stall the compiler."""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Hashable
from multiprocessing.connection import wait
from typing import Any

from tritonkern.runtime.compiling import compile_launch, variant
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import Launch
from tritonkern.validation.inspect.machine_code import spilled_registers


def _compile(launch: Launch, props: DeviceProps) -> None:
    gc.freeze()  # collecting the parent's garbage could call the GPU driver, which a forked process must not
    for stream in 1, 2:  # a failed compile prints the whole module
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    kernel = compile_launch(launch, props)
    spills = props.backend == "hip" and spilled_registers(kernel) > 0
    sys.exit(spills or kernel.metadata.shared > props.lds_bytes)


class Screen:
    """Remembers which variants are usable: they compile in time, fit the LDS, and on AMD spill nothing."""

    def __init__(self, props: DeviceProps, seconds: float = 30) -> None:
        self.props, self.seconds = props, seconds
        self._usable: dict[Hashable, bool] = {}

    def usable(self, candidates: list[list[Launch]]) -> list[bool]:
        """For each candidate, whether all its launches are. The usable ones are then in Triton's disk cache."""
        keyed = [{variant(launch, self.props): launch for launch in launches} for launches in candidates]
        self._compile({key: launch for each in keyed for key, launch in each.items() if key not in self._usable})
        return [all(self._usable[key] for key in each) for each in keyed]

    def _compile(self, waiting: dict[Hashable, Launch]) -> None:
        running: dict[Hashable, tuple[Any, float]] = {}
        try:
            while waiting or running:
                while waiting and len(running) < len(os.sched_getaffinity(0)):
                    key, launch = waiting.popitem()
                    process = multiprocessing.get_context("fork").Process(target=_compile, args=(launch, self.props))
                    process.start()
                    running[key] = process, time.monotonic() + self.seconds
                wait([process.sentinel for process, _ in running.values()], timeout=0.5)
                for key, (process, deadline) in list(running.items()):
                    if not process.is_alive() or time.monotonic() > deadline:
                        process.kill()
                        process.join()
                        self._usable[key] = running.pop(key)[0].exitcode == 0
        finally:
            for process, _ in running.values():
                process.kill()
                process.join()
