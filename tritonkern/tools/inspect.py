"""Compile the kernels for an AMD GPU and report on their machine code. It needs no GPU."""

import argparse
import json
from typing import Any

import triton
from tabulate import tabulate

from tritonkern.files.model_file import open_model
from tritonkern.ref.formats import format_of
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.errors import DeviceError
from tritonkern.runtime.lang.common import INTERPRETED
from tritonkern.synthetic.model import synthetic_model
from tritonkern.tools.options import say
from tritonkern.validation.inspect.inspection import inspect, model_samples, op_samples, select
from tritonkern.validation.inspect.machine_code import RATES

PUBLISHED = ("nemotron-super", "nemotron-nano", "qwen-27b")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, choices=list(RATES), metavar="ARCH", help=", ".join(RATES))
    what = parser.add_mutually_exclusive_group()
    what.add_argument("model", nargs="?", help="a GGUF file: inspect the kernels that it needs")
    what.add_argument("--all", action="store_true", help="every format at every tile and compute dtype, and 3 models")
    parser.add_argument("--name", default="", metavar="TEXT", help="only the rows whose name has this text")
    parser.add_argument("--role", nargs="+", default=[], help="only these roles, such as prefill-matmul or scan")
    parser.add_argument("--format", nargs="+", default=[], type=str.upper, help="only these formats, such as Q4_K")
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(options: argparse.Namespace) -> None:
    props, formats = KNOWN_DEVICES[options.target], [format_of(name).type.name for name in options.format]
    if INTERPRETED:
        raise DeviceError("TRITON_INTERPRET is set, so kernels are not compiled: unset it")
    if options.model:
        samples = list(model_samples(open_model(options.model), props))
    else:
        samples = list(op_samples(props, options.all))
        for preset in PUBLISHED if options.all else ():
            samples += model_samples(synthetic_model(preset), props)
    chosen = select(samples, props, options.name, options.role, formats)
    if not chosen:
        raise ValueError(f"no kernel passes the filters; the roles are {', '.join(sorted({s.role for s in samples}))}")
    rows = inspect(chosen, props)
    if options.json:
        print(json.dumps(rows, indent=2, default=str))
    else:
        print(tabulate(map(_columns, rows), "keys", "github", disable_numparse=True))
    missing = sum(bool(row["missed"]) for row in rows)
    say(
        f"{len(rows)} kernels for {props.arch} from Triton {triton.__version__}; {missing} miss a target. None was run."
    )


def _columns(row: dict[str, Any]) -> dict[str, Any]:
    traffic = f"{row['cycles_per_byte']:.2f} / {row['memory_cycles_per_byte']:.2f}" if "cycles_per_byte" in row else ""
    return {
        **{name: row[name] for name in ("name", "role", "format", "vgprs", "spills", "lds_bytes")},
        "waves": f"{row['waves']:g}",
        "loads": " ".join(f"{count}x{bits}" for bits, count in row["loads"].items()),
        **{kind: row["instructions"][kind] for kind in ("matrix", "vector", "lds", "barrier")},
        "vector/matrix": f"{row['vector_cycles'] / row['matrix_cycles']:.2f}" if row["matrix_cycles"] else "",
        "cycles/byte": traffic,
        "missed": ", ".join(row["missed"]),
    }
