"""An emulated card. Inside `device.active()`, tritonkern's ops on CPU tensors run their AMD code."""

import struct
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tests.amd.emulator.machine import Outcome, Program
from tests.amd.emulator.memory import Region
from tritonkern.runtime.compiling import compile_launch, variant
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.lang.common import INTERPRETED
from tritonkern.runtime.launch import Launch, redirecting
from tritonkern.validation.inspect.machine_code import spilled_registers

SPILL = "registers spill"
_FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_decoded = lru_cache(128)(Program)


class Binary(NamedTuple):
    """What a launch needs of a compiled kernel."""

    assembly: str
    signature: dict[str, Any]
    warps: int
    lds_bytes: int
    spills: int


_binaries: dict[tuple[DeviceProps, Hashable], Binary] = {}


class Run(NamedTuple):
    kernel: str
    program: Program
    outcome: Outcome


def _compiled(launch: Launch, props: DeviceProps) -> Binary:
    key = props, variant(launch, props)
    if key not in _binaries:
        kernel = compile_launch(launch, props)
        sizes = kernel.metadata.num_warps, kernel.metadata.shared, spilled_registers(kernel)
        _binaries[key] = Binary(kernel.asm["amdgcn"], kernel.src.signature, *sizes)
    return _binaries[key]


def _region(name: str, tensor: Tensor) -> Region:
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    size, strides = tensor.element_size(), [stride * tensor.element_size() for stride in tensor.stride()]
    start = tensor.storage_offset() * size
    length = sum((n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True)) + size
    if not tensor.numel() or tensor.is_contiguous():
        return Region(name, storage, start, start + tensor.nbytes)
    owned = np.zeros(length, np.bool_)
    np.lib.stride_tricks.as_strided(owned, (*tensor.shape, size), (*strides, 1))[...] = True
    return Region(name, storage, start, start + length, None if owned.all() else owned)


def _flattened(name: str, kind: Any, value: Any) -> Iterator[Region | bytes]:
    if isinstance(kind, tuple):
        for index, pair in enumerate(zip(kind, value, strict=True)):
            yield from _flattened(f"{name}[{index}]", *pair)
    elif kind.startswith("*"):
        yield _region(name, value)
    elif kind != "constexpr":
        yield struct.pack(f"<{_FORMATS[kind]}", value)


@dataclass
class Device:
    """`edit` may change a kernel's assembly before it runs, to plant a fault. `seconds` says where the time went."""

    props: DeviceProps
    races: bool = True
    edit: Callable[[str], str] = str
    runs: list[Run] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def active(self) -> Iterator["Device"]:
        if INTERPRETED:
            raise RuntimeError("the emulator needs compiled kernels: unset TRITON_INTERPRET")
        with redirecting(self.props, self.run):
            yield self

    def findings(self) -> list[str]:
        """Everything suspicious in the runs so far, each once."""
        found = ((run.kernel, *each) for run in self.runs for each in run.outcome.findings)
        return list(dict.fromkeys(f"{kernel}: {what}, at {where}" for kernel, what, where in found))

    def start(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Runs a kernel that is not one of the package's."""
        self.run(Launch(kernel, grid, args, {"enable_fp_fusion": True} | options))

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        began = time.process_time()
        yield
        self.seconds[stage] += time.process_time() - began

    def load(self, launch: Launch) -> tuple[Binary, Program]:
        """Compiles and decodes, which checks the waits. The launch may hold meta tensors."""
        with self._timing("compiling"):
            binary = _compiled(launch, self.props)
        with self._timing("decoding"):
            return binary, _decoded(self.edit(binary.assembly))

    def run(self, launch: Launch) -> None:
        if 0 in launch.grid:
            return
        binary, program = self.load(launch)
        with self._timing("emulating"):
            given = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.options
            values = [
                each for name, kind in binary.signature.items() for each in _flattened(name, kind, given.get(name))
            ]
            values += [bytes(8), bytes(8)]  # Triton's two scratch pointers: null, so that any use of them faults
            outcome = program.launch(launch.grid, binary.warps, binary.lds_bytes, values, self.races)
        if binary.spills:
            constants = (f"{name}={getattr(value, 'name', value)}" for name, value in launch.options.items())
            outcome.findings[f"{binary.spills} {SPILL}", ", ".join(constants)] += 1
        self.runs.append(Run(launch.kernel.__name__, program, outcome))
