"""Starts a command, and shows each error or warning as one line. It needs no Triton, so it can report its absence."""

import io
import pkgutil
import sys
import warnings
from collections.abc import Sequence


def run_program(name: str, entry: str, arguments: Sequence[str] | None) -> int:
    """Call `entry`, a "module:function". Returns 0, 1 after an error, or 130 after Ctrl-C. Bad options exit with 2."""
    try:
        from tritonkern.runtime import errors
        from tritonkern.timing.block_check import CheckError
        from tritonkern.tools.options import say
    except ImportError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    import torch

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as input is, in any locale
    ours = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]
    expected: tuple[type[Exception], ...] = (*ours, ValueError, OSError, CheckError, torch.OutOfMemoryError)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"{name}: warning: {message}")
            pkgutil.resolve_name(entry)(arguments)
    except expected as error:
        say(f"{name}: {error}")
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program("tritonkern", "tritonkern.tools.commands:run", arguments)
