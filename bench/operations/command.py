"""Check single ops, and time them beside the peers that are installed.

A time covers the whole call: casts, routing and reductions. "ceiling" is the least time that the measured
bandwidth and matrix rate allow, as a fraction of the time taken.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import triton
from tqdm import tqdm

from bench.operations import matmuls, recurrences, shapes
from bench.operations.measuring import Ceilings, OpBenchmark, graph_seconds, measure_ceilings, plain_seconds
from bench.peers.ggml import Ggml
from tritonkern.runtime.compiling import load_ahead
from tritonkern.runtime.device import device_props
from tritonkern.runtime.discovery import choose_device
from tritonkern.runtime.display import markdown_table
from tritonkern.runtime.launch import recording
from tritonkern.runtime.writing import check_output, json_kind, write_text
from tritonkern.timing.block_check import CheckError
from tritonkern.tools.options import add_device, positive, say

FORMAT_VERSION = 1
RESULTS = json_kind("result of ops.py", lambda fields: fields.keys() >= {"version", "ceilings", "rows"})
OPS: dict[str, Callable[[argparse.Namespace, Ggml | None], Iterator[OpBenchmark]]] = {
    "dense": matmuls.dense,
    "moe": matmuls.moe,
    **{name: partial(recurrences.cases, name) for name in recurrences.OPS},
}
Row = dict[str, Any]


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="+", choices=OPS)
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 8, 64, 512, 2048, 8192])
    parser.add_argument(
        "--packs", nargs="+", type=recurrences.pack, default=[], help="also scan these packed lengths: 5,70,200x37"
    )
    parser.add_argument("--models", nargs="+", choices=shapes.DENSE, default=list(shapes.DENSE), help="whose shapes")
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=lambda text: tuple(map(positive, text.split("x"))),
        help="in place of the models': NxK (dense), EXPERTSxTOPKxINNERxHIDDEN (moe) or HEADSxGROUPS (the others)",
    )
    parser.add_argument("--formats", nargs="+", default=["Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--activations", choices=["q8_1"])
    parser.add_argument("--stream-k", choices=["on", "off", "auto"], default="auto")
    parser.add_argument("--plain", action="store_true", help="also time plain Python calls, outside a graph")
    parser.add_argument("--llama", type=Path, metavar="DIR", help="the folder of llama.cpp's libggml.so")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    add_device(parser)
    options = parser.parse_args(arguments)
    options.dtype, options.stream_k = getattr(torch, options.dtype), {"on": True, "off": False}.get(options.stream_k)
    return options


def _cases(options: argparse.Namespace, llama: Ggml | None) -> Iterator[OpBenchmark]:
    for op in options.ops:
        yield from OPS[op](options, llama)


def _compile_ahead(options: argparse.Namespace) -> None:
    props = device_props(options.device)
    with recording(props) as launches:
        for case in _cases(argparse.Namespace(**vars(options) | {"device": torch.device("meta")}), None):
            case.run(0)
    load_ahead(launches, props)


def _measure(case: OpBenchmark, ceilings: Ceilings, options: argparse.Namespace) -> Row:
    row: Row = {"op": case.op, "shape": case.shape, "variant": case.variant, "tokens": case.tokens}
    error = case.error()
    if not error <= case.tolerance:
        raise CheckError(f"{' '.join(map(str, row.values()))} has an error of {error:.2g}, above {case.tolerance}")
    taken = graph_seconds(case.run, case.calls, options.device)
    row |= {"error": error, "us": 1e6 * taken, "TFLOPS": case.flops / taken / 1e12, "GB/s": case.nbytes / taken / 1e9}
    row["ceiling"] = max(case.flops / ceilings.flops, case.nbytes / ceilings.nbytes) / taken
    if options.plain:
        row["plain us"] = 1e6 * plain_seconds(case.run, case.calls, options.device)
    for name, peer in case.peers.items():
        theirs = peer()
        row |= {f"{name} us": 1e6 * theirs, f"x {name}": theirs / taken}
    return row


def _means(rows: list[Row]) -> Iterator[Row]:
    """Geometric means over shapes and formats."""
    for (op, tokens), same in groupby(sorted(rows, key=_group), _group):
        group = list(same)
        ratios = [name for name in group[0] if name == "ceiling" or name.startswith("x ")]
        means = {name: geometric_mean(row[name] for row in group) for name in ratios}
        yield {"op": op, "tokens": tokens, "cases": len(group), **means}


def _group(row: Row) -> tuple[str, int]:
    return row["op"], row["tokens"]


def run(arguments: Sequence[str] | None) -> None:
    options = _parse(arguments)
    if options.json:
        check_output(options.json, RESULTS)
    device = options.device = choose_device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, which runs the references"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        _compile_ahead(options)
    llama = Ggml(options.llama, device) if options.llama else None
    if llama is None and {"dense", "moe"} & set(options.ops):
        say("llama.cpp is skipped: --llama names the folder of its libraries.")
    ceilings = measure_ceilings(device)
    print(f"On {name}. Measured ceilings: {ceilings.flops / 1e12:.3g} TFLOPS, {ceilings.nbytes / 1e9:.0f} GB/s.\n")
    report = {"version": FORMAT_VERSION, "device": name, "torch": torch.__version__, "triton": triton.__version__}
    report |= {"options": {key: str(value) for key, value in vars(options).items()}, "ceilings": ceilings._asdict()}
    rows: list[Row] = []
    try:
        for case in tqdm(_cases(options, llama), "Timing", leave=False, disable=None):
            rows.append(_measure(case, ceilings, options))
    finally:  # an interrupted run keeps what it measured
        for table in rows, list(_means(rows)):
            print(markdown_table(table, float_format=".4g"), end="\n\n")
        if options.json and rows:
            write_text(options.json, RESULTS, json.dumps(report | {"rows": rows}, indent=1))
