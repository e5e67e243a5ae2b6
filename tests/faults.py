"""Plants faults through the package's own seams: around an op's call, or around a kernel's launch."""

import torch

from tritonkern.runtime.intercepting import intercepting
from tritonkern.runtime.launch import props_at, redirecting


def wrapping_op(name, wrapper):
    """In this block the op `name` returns `wrapper(call, arguments by name)`. `call(arguments)` is the real op."""

    def intercept(op, args):
        def call(args):
            return getattr(torch.ops.tritonkern, op.name)(*args.values())

        return wrapper(call, args) if op.name == name else call(args)

    return intercepting(intercept)


def run_launch(launch):
    if 0 not in launch.grid:
        launch.kernel[launch.grid](*launch.args, **launch.options)


def changing_launches(device, kernel_name, change):
    """In this block each launch of that kernel is replaced by `change(launch)`."""

    def run(launch):
        run_launch(change(launch) if launch.kernel.__name__ == kernel_name else launch)

    return redirecting(props_at(device), run, device.type)
