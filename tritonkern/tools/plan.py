"""Show what loading a model would need and do, without reading its weights."""

import argparse
import json
from collections import Counter
from typing import Any

from tabulate import tabulate

from tritonkern.engine.plan import Plan, StagePlan
from tritonkern.engine.warmup import model_launches, why_no_warm_up
from tritonkern.files.model_file import ModelFile
from tritonkern.model.loading import plan_load
from tritonkern.runtime.device import device_props
from tritonkern.runtime.display import one_line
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


def describe(file: ModelFile, plan: Plan) -> str:
    return _text(_report(file, plan))


def _stage(stage: StagePlan, plan: Plan, micro_batch: int) -> dict[str, Any]:
    memory = {
        "weights": stage.memory.weights,
        "states": stage.memory.states,
        "kv_cache": plan.pool_tokens * stage.memory.cache,
        "prefix_cache": plan.saved_states * stage.memory.saved_state,
        "scratch": micro_batch * stage.memory.scratch + stage.reserved_bytes,
    }
    return {
        "device": {"id": str(stage.device), **describe_device(stage.device)},
        "blocks": [stage.blocks[0], stage.blocks[-1]],
        "memory": {**memory, "total": sum(memory.values()), "free": stage.free},
    }


def _report(file: ModelFile, plan: Plan) -> dict[str, Any]:
    micro_batch, drafting = min(plan.micro_batch(), plan.context), plan.drafting
    stages, skipped = [_stage(stage, plan, micro_batch) for stage in plan.stages], why_no_warm_up(plan)
    cards = {device_props(device) for device in plan.devices if device.type == "cuda" and not skipped}
    counts, sizes = Counter(tensor.ggml_type.name for tensor in plan.tensors), Counter[str]()
    for tensor in plan.tensors:
        sizes[tensor.ggml_type.name] += tensor.nbytes
    return {
        "format": REPORT_FORMAT,
        "model": {"name": file.name, "architecture": file.architecture, "bytes": plan.file_bytes},
        "device": stages[-1]["device"],
        "memory": {name: sum(stage["memory"][name] for stage in stages) for name in stages[0]["memory"]},
        "stages": stages,
        "context": {
            "tokens": plan.context,
            "allocated": plan.pool_tokens if any(stage.memory.cache for stage in plan.stages) else plan.context,
            "saved_states": plan.saved_states,
            "bytes_per_token": sum(stage.memory.cache for stage in plan.stages),
            "kv_cache": plan.kv_cache,
            "batch": plan.slots,
            "micro_batch": micro_batch,
        },
        "formats": {name: {"tensors": counts[name], "bytes": nbytes} for name, nbytes in sizes.most_common()},
        "drafter": {
            "mtp": bool(drafting.file),
            "lookup": drafting.lookup,
            "note": drafting.note,
            "max": drafting.drafts if drafting.file or drafting.lookup else 0,
            "p_min": drafting.p_min,
        },
        "warm_up": {"skipped": skipped, "kernels": sum(len(model_launches(plan, props)) for props in cards)},
    }


def _text(report: dict[str, Any]) -> str:
    model, stages, context, drafter, warm_up = (
        report[key] for key in ("model", "stages", "context", "drafter", "warm_up")
    )
    rows = [("model", f"{model['name']} ({model['architecture']}, {size_text(model['bytes'])})")]
    for stage in stages:
        memory = {name: size_text(nbytes) for name, nbytes in stage["memory"].items()}
        blocks = ", blocks {} to {}".format(*stage["blocks"]) if stages[1:] else ""
        sizes = (
            "{total} of {free} free: weights {weights}, states {states}, KV cache {kv_cache}, "
            "prefix cache {prefix_cache}, scratch {scratch}"
        )
        rows += (
            ("device", "{id}: {name}, {backend}".format(**stage["device"]) + blocks),
            ("memory", sizes.format(**memory)),
        )
    cache = f", {context['kv_cache']} KV cache" if context["kv_cache"] else ""
    sources = [drafter["note"]] * drafter["mtp"] + ["lookup"] * drafter["lookup"]
    no_head = "" if drafter["mtp"] else f" ({drafter['note']})"
    lines = {
        "context": f"{context['tokens']:,} tokens ({context['allocated']:,} in the KV pool), "
        f"batch {context['batch']}, micro-batch {context['micro_batch']:,}{cache}",
        "formats": ", ".join(f"{name} {size_text(each['bytes'])}" for name, each in report["formats"].items()),
        "drafter": f"{' and '.join(sources)}, up to {drafter['max']} tokens{no_head}"
        if sources
        else f"none: {drafter['note']}",
        "warm-up": f"none: {warm_up['skipped']}"
        if warm_up["skipped"]
        else f"{warm_up['kernels']} kernels, then the graphs",
    }
    return tabulate([(name, one_line(text)) for name, text in (*rows, *lines.items())], tablefmt="plain")
