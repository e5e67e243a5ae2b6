"""Show what loading a model would need and do, without reading its weights."""

import argparse
import json
from collections import Counter
from typing import Any

from tabulate import tabulate

from tritonkern.model.file import ModelFile
from tritonkern.model.loading import plan_load
from tritonkern.model.plan import Plan
from tritonkern.model.warmup import model_launches, why_no_warm_up
from tritonkern.runtime.card import describe
from tritonkern.timing.pp import describe_device
from tritonkern.tools.options import add_loading, load_arguments, positive
from tritonkern.tools.reports import size_text

# Raised when a field of the report changes its meaning or goes away.
REPORT_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-b", "--batch", type=positive, default=1, metavar="N", help="sequences at once (default: 1)")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    add_loading(parser)


def run(options: argparse.Namespace) -> None:
    report = _report(*plan_load(**load_arguments(options), batch=options.batch))
    print(json.dumps(report, indent=2) if options.json else _text(report))


def _report(file: ModelFile, plan: Plan) -> dict[str, Any]:
    micro_batch, drafting, skipped = (
        min(plan.micro_batch(plan.first_capacity), plan.context),
        plan.drafting,
        why_no_warm_up(plan),
    )
    memory = {
        "weights": plan.weight_bytes,
        "states": plan.state_bytes,
        "kv_cache": plan.first_capacity * plan.cache_bytes_per_token,
        "scratch": micro_batch * plan.scratch_bytes_per_token + plan.reserved_bytes,
    }
    free = plan.room + plan.weight_bytes + plan.state_bytes + plan.reserved_bytes
    counts, sizes = Counter(tensor.ggml_type.name for tensor in plan.tensors), Counter[str]()
    for tensor in plan.tensors:
        sizes[tensor.ggml_type.name] += tensor.nbytes
    return {
        "format": REPORT_FORMAT,
        "model": {"name": file.name, "architecture": file.architecture, "bytes": plan.file_bytes},
        "device": {"id": str(plan.device), **describe_device(plan.device)},
        "memory": {**memory, "total": sum(memory.values()), "free": free},
        "context": {
            "tokens": plan.context,
            "allocated": plan.first_capacity,
            "bytes_per_token": plan.cache_bytes_per_token,
            "batch": plan.slots,
            "micro_batch": micro_batch,
        },
        "formats": {name: {"tensors": counts[name], "bytes": nbytes} for name, nbytes in sizes.most_common()},
        "drafter": {"mtp": bool(drafting.file), "note": drafting.note, "max": drafting.drafts, "p_min": drafting.p_min},
        "warm_up": {"skipped": skipped, "kernels": 0 if skipped else len(model_launches(plan, describe(plan.device)))},
    }


def _text(report: dict[str, Any]) -> str:
    model, device, context, drafter, warm_up = (
        report[key] for key in ("model", "device", "context", "drafter", "warm_up")
    )
    memory = {name: size_text(nbytes) for name, nbytes in report["memory"].items()}
    lines = {
        "model": f"{model['name']} ({model['architecture']}, {size_text(model['bytes'])})",
        "device": f"{device['id']}: {device['name']}, {device['backend']}",
        "memory": "{total} of {free} free: weights {weights}, states {states}, KV cache {kv_cache}, "
        "scratch {scratch}".format(**memory),
        "context": f"{context['tokens']:,} tokens ({context['allocated']:,} allocated at load), "
        f"batch {context['batch']}, micro-batch {context['micro_batch']:,}",
        "formats": ", ".join(f"{name} {size_text(each['bytes'])}" for name, each in report["formats"].items()),
        "drafter": f"{drafter['note']}, up to {drafter['max']} tokens"
        if drafter["mtp"]
        else f"none: {drafter['note']}",
        "warm-up": f"none: {warm_up['skipped']}"
        if warm_up["skipped"]
        else f"{warm_up['kernels']} kernels, then the graphs",
    }
    return tabulate(lines.items(), tablefmt="plain")
