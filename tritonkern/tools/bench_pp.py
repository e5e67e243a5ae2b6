"""Time prompt processing, after checking the kernels against the reference."""

import argparse
import json
from typing import Any

from tritonkern.files.model_file import open_model
from tritonkern.mmq.schedule import STREAM_K_VARIABLE, forcing_stream_k, stream_k_setting
from tritonkern.model.loading import load
from tritonkern.runtime.discovery import choose_devices
from tritonkern.runtime.display import markdown_table
from tritonkern.timing.pp import PrefillWorkload, default_model, measure
from tritonkern.tools.options import add_placement, positive, say
from tritonkern.tools.reports import describe_model, model_cells, note_cpu, rate_cell

STREAM_K = {"on": True, "off": False, "auto": None}


def _lengths(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--len", type=_lengths, nargs="+", action="extend", metavar="N", help="prompt lengths (default: 16384)"
    )
    parser.add_argument("-m", "--model", "-hf", metavar="FILE", help="a GGUF file (default: a synthetic Nemotron)")
    parser.add_argument("-ub", "--micro-batch", type=positive, metavar="N", help="default: the largest that fits")
    parser.add_argument("-r", "--repetitions", type=positive, metavar="N", help="default: 5 on a GPU, 2 on the CPU")
    parser.add_argument("--stream-k", choices=STREAM_K, help=f"default: ${STREAM_K_VARIABLE}, or auto")
    parser.add_argument("--profile", action="store_true", help="list each kernel's share of one more run")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_placement(parser)


def run(options: argparse.Namespace) -> None:
    stream_k = STREAM_K[options.stream_k] if options.stream_k else stream_k_setting()
    devices = choose_devices(options.device)
    lengths = [length for group in options.len or [[16384]] for length in group]
    on_gpu = all(device.type == "cuda" for device in devices)
    note_cpu(devices, options.device)
    file, note = (open_model(options.model), None) if options.model else default_model(devices, max(lengths))
    if note:
        say(f"No --model given: using {note}.")
    with forcing_stream_k(stream_k):
        model = load(file, options.device, mtp=False, context=max(lengths), kv_cache=options.kv_cache)
        repetitions = options.repetitions or (5 if on_gpu else 2)
        workload = PrefillWorkload(lengths, repetitions, int(on_gpu), options.micro_batch, options.profile)
        report = measure(model, workload, say)
    report["stream_k"] = next(name for name, value in STREAM_K.items() if value is stream_k)
    report["model"] = describe_model(file, model, note)
    print(json.dumps(report, indent=2) if options.json else _tables(report))


def _tables(report: dict[str, Any]) -> str:
    rows, profiles = [], []
    for result in report["results"]:
        test = f"pp{result['length']}"
        rows.append((*model_cells(report), result["micro_batch"], test, rate_cell(result["tokens_per_second"])))
        if "profile" in result:
            shares = [
                (share["name"][:70], share["calls"], f"{1e3 * share['seconds']:.3f}", f"{share['share']:.1%}")
                for share in result["profile"]
            ]
            profiles.append(markdown_table(shares, (f"kernel, {test}", "calls", "ms", "share")))
    speeds = markdown_table(rows, ("model", "size", "device", "backend", "ub", "test", "t/s"))
    return "\n\n".join([speeds, *profiles])
