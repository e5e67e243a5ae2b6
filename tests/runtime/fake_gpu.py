"""Triton's real launch path, from its binder to its launcher, with a driver that compiles and runs nothing."""

from types import SimpleNamespace

import triton.compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver


class Driver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, props):
        self.props, self.device, self.stream = props, 0, 7

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return device, self.stream

    def get_current_target(self):
        arch = self.props.arch
        return GPUTarget(self.props.backend, int(arch[3:]) if arch.startswith("sm_") else arch, self.props.warp_size)


class FakeGpu(Driver):
    """`started` holds what each launcher was given: grid, stream, code and metadata, and then the arguments."""

    def __init__(self, props, monkeypatch):
        super().__init__(props)
        self.started, self.compiled = [], 0
        monkeypatch.setattr(driver, "_active", self)
        monkeypatch.setattr(triton.compiler, "compile", self.compile)

    def compile(self, src, **_):
        self.compiled += 1
        return _FakeKernel(src, self.launcher)

    def launcher(self, x, y, z, stream, function, metadata, launch_metadata, before, after, *args):
        if before is not None:
            before(launch_metadata)
        self.started.append(((x, y, z), stream, function, metadata, args))


class _FakeKernel(CompiledKernel):
    def __init__(self, src, launcher):
        self.src, self.name, self._run = src, src.name, launcher
        self.function, self.packed_metadata = object(), SimpleNamespace(of=id(self))
        self.module, self._module_pid = object(), None

    def __del__(self):
        """Nothing was loaded, so nothing is unloaded."""
