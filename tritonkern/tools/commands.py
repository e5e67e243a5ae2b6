"""The commands of `tritonkern`."""

import argparse
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tritonkern.tools import bench_pp, bench_tg, chat, check, generate, inspect, perplexity, plan, serve, tune


def _add_command(commands: Any, name: str, module: ModuleType) -> None:
    parser = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)


def run(arguments: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(prog="tritonkern", description="Run GGUF models on Triton kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_command(commands, "generate", generate)
    _add_command(commands, "chat", chat)
    _add_command(commands, "perplexity", perplexity)
    _add_command(commands, "serve", serve)
    _add_command(commands, "plan", plan)
    benchmarks = commands.add_parser("bench", help="Measure speed.").add_subparsers(required=True, metavar="BENCHMARK")
    _add_command(benchmarks, "pp", bench_pp)
    _add_command(benchmarks, "tg", bench_tg)
    _add_command(commands, "check", check)
    _add_command(commands, "inspect", inspect)
    _add_command(commands, "tune", tune)
    options = parser.parse_args(arguments)
    options.run(options)
