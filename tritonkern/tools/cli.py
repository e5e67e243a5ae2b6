"""The `tritonkern` command."""

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from tritonkern.runtime.errors import DeviceError
from tritonkern.timing.check import CheckError
from tritonkern.tools import bench_pp, bench_tg, chat, check, generate, inspect, plan, tune


def _add_command(commands: Any, name: str, module: ModuleType) -> None:
    parser = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 after a one-line error, or 130 after Ctrl-C. Bad options exit with 2."""
    parser = argparse.ArgumentParser(prog="tritonkern", description="Run GGUF models on Triton kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_command(commands, "generate", generate)
    _add_command(commands, "chat", chat)
    _add_command(commands, "plan", plan)
    benchmarks = commands.add_parser("bench", help="Measure speed.").add_subparsers(required=True, metavar="BENCHMARK")
    _add_command(benchmarks, "pp", bench_pp)
    _add_command(benchmarks, "tg", bench_tg)
    _add_command(commands, "check", check)
    _add_command(commands, "inspect", inspect)
    _add_command(commands, "tune", tune)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, OSError, DeviceError, CheckError, torch.OutOfMemoryError) as error:
        print(f"tritonkern: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return 0
