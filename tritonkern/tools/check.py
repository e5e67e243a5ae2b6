"""Check every op, and perhaps a model, on each GPU. Run it before you trust a card."""

import argparse
from contextlib import suppress
from pathlib import Path

import torch

from tritonkern.files.model_file import ModelFile, open_model
from tritonkern.model.loading import plan_load
from tritonkern.runtime.discovery import choose_devices
from tritonkern.runtime.registry import runs_kernels
from tritonkern.runtime.writing import check_output
from tritonkern.timing.block_check import CheckError
from tritonkern.tools.options import add_model, add_placement, positive, say
from tritonkern.validation.check.baseline import BASELINE, Baseline
from tritonkern.validation.check.gate import Gate
from tritonkern.validation.check.model_checks import MODEL_CHECKS
from tritonkern.validation.check.report import FAIL, REPORT, Report
from tritonkern.validation.health import MAX_CELSIUS


def add_temperature(parser: argparse.ArgumentParser) -> None:
    text = "stop when the GPU's hottest sensor reaches this (default: %(default)s)"
    parser.add_argument("--max-temperature", type=positive, default=MAX_CELSIUS, metavar="CELSIUS", help=text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser, "a GGUF file to check as well")
    add_placement(parser, "every GPU")
    add("--all", action="store_true", help="every format at every tile and on every path")
    add("--skip", nargs="+", default=[], choices=("ops", *MODEL_CHECKS), help="groups of checks to leave out")
    against = parser.add_mutually_exclusive_group().add_argument
    against("--baseline", type=Path, metavar="FILE", help="compare the model with this baseline")
    against("--reference", action="store_true", help="compare it with the CPU's references, even above 2 GiB")
    add("--save-baseline", type=Path, metavar="FILE", help="store the model's results, if no check fails")
    add("--needle", type=positive, default=8192, metavar="N", help="tokens in the long prompt (default: %(default)s)")
    add("--report", type=Path, default="tritonkern-check.json", metavar="FILE", help="default: %(default)s")
    add("--show", type=Path, metavar="FILE", help="print a stored report, and check nothing")
    add_temperature(parser)


def _default_split(file: ModelFile, kv_cache: str | None) -> list[torch.device]:
    """The stages of a model that is too large for one card. A file that cannot be loaded fails in the report."""
    with suppress(ValueError):
        if len(stages := plan_load(file, kv_cache=kv_cache)[1].devices) > 1:
            return stages
    return []


def _check_outputs(options: argparse.Namespace) -> None:
    """Every part of a model is safe wherever it lies, since a GGUF file is of neither kind."""
    inputs = [Path(name) for name in (options.model, options.baseline) if name]
    check_output(options.report, REPORT.kind, inputs)
    if options.save_baseline:
        check_output(options.save_baseline, BASELINE.kind, [*inputs, options.report])


def _check(options: argparse.Namespace) -> Report:
    if not options.model and (options.baseline or options.reference or options.save_baseline or "ops" in options.skip):
        raise ValueError("--baseline, --reference, --save-baseline and --skip ops need a model")
    if options.save_baseline and "logits" in options.skip:
        raise ValueError("--save-baseline stores the logits, so they cannot be skipped")
    _check_outputs(options)
    devices = choose_devices(options.device)
    if options.device is None and devices[0].type == "cuda":
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not any(map(runs_kernels, devices)):
        say("On the CPU the ops are their references, so no kernel is checked. TRITON_INTERPRET=1 runs the kernels.")
    file = open_model(options.model) if options.model else None
    baseline = Baseline.read(options.baseline, file) if file and options.baseline else None
    settings = options.needle, options.all, options.skip, options.max_temperature
    gate = Gate(file, baseline, options.reference, bool(options.save_baseline), *settings, options.kv_cache)
    if file and len(devices) > 1:
        gate.split = devices if options.device else _default_split(file, options.kv_cache)
    report = gate.run(list(dict.fromkeys(devices)), options.report)
    say(f"The report is in {options.report}.")
    if gate.made and not report.named(FAIL):
        gate.made.write(options.save_baseline)
        say(f"The baseline is in {options.save_baseline}.")
    return report


def run(options: argparse.Namespace) -> None:
    report = Report.read(options.show) if options.show else _check(options)
    print(report.markdown())
    if failed := report.named(FAIL):
        raise CheckError(f"{failed[0]!r}{f' and {len(failed) - 1} more checks' if failed[1:] else ''} failed")
    if not report.finished:
        raise CheckError("the run did not finish")
