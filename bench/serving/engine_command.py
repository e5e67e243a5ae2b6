"""Measure the engine's scheduling, controls and lookup drafts, in one process. Only the cases about drafts have any."""

import argparse
from collections.abc import Sequence

from bench.serving.engine_cases import CASES
from bench.serving.workloads import Prompts
from tritonkern.files.model_file import open_model
from tritonkern.model.loading import load
from tritonkern.runtime.display import markdown_table
from tritonkern.synthetic.model import synthetic_model
from tritonkern.synthetic.presets import PRESETS
from tritonkern.tools.options import add_device, positive, say


def run(arguments: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=f"a GGUF file, or random weights in the shape of {', '.join(PRESETS)}")
    add("--cases", nargs="+", choices=CASES, default=[name for name in CASES if name != "edits"])
    add(
        "--shrink", type=positive, default=1, metavar="N", help="divide every length and count by this, for a slow card"
    )
    add("--parallel", type=positive, default=48, metavar="N", help="slots (default: %(default)s)")
    add_device(parser)
    options = parser.parse_args(arguments)
    file = synthetic_model(options.model, mtp=False) if options.model in PRESETS else open_model(options.model)
    model, rows = load(file, options.device, batch=options.parallel), []
    for name in options.cases:
        for what, value in CASES[name](model, Prompts(model.vocabulary, name), options.shrink):
            rows.append({"case": name, "measure": what, "value": value})
            say(f"{name}, {what}: {value:,.2f}")
    print(markdown_table(rows, float_format=",.2f"))
