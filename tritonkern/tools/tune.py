"""Search for faster matmul tiles on this GPU. They are stored, and used from then on."""

import argparse
from contextlib import nullcontext

import torch
from tqdm import tqdm

from tritonkern.files.model_file import open_model
from tritonkern.mmq.tiles import TOKEN_BUCKETS
from tritonkern.runtime.device import device_props
from tritonkern.runtime.discovery import choose_device
from tritonkern.runtime.display import markdown_table
from tritonkern.runtime.errors import DeviceError
from tritonkern.runtime.registry import runs_kernels
from tritonkern.runtime.tuning import tuning_path, write_tuning
from tritonkern.runtime.writing import ANY_FILE, check_output
from tritonkern.synthetic.model import synthetic_model
from tritonkern.tools.check import add_temperature
from tritonkern.tools.options import add_device, add_model, positive, say
from tritonkern.validation.health import Health
from tritonkern.validation.tune.jobs import model_jobs
from tritonkern.validation.tune.search import SearchOutcome, pending, tune

# Presets, and how many of their layers: all, or for the interpreter one.
DEFAULT_MODELS: dict[str, dict[str, int | None]] = {
    "cuda": {"qwen-27b": None, "nemotron-super": None},
    "cpu": {"mamba2-tiny": 1},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser, "a GGUF file (default: the shapes of Qwen3.5-27B and Nemotron-3-Super)")
    add("--budget", type=positive, default=600, metavar="SECONDS", help="default: %(default)s")
    add("--max-tokens", type=positive, default=TOKEN_BUCKETS[-1], metavar="N", help="the longest prompt to tune for")
    add("--again", action="store_true", help="forget what was tuned on this card, and start afresh")
    add_temperature(parser)
    add_device(parser)


def run(options: argparse.Namespace) -> None:
    device = choose_device(options.device)
    if not runs_kernels(device):
        raise DeviceError("there are no kernels to tune on the CPU: tune needs a GPU")
    props, presets = device_props(device), DEFAULT_MODELS[device.type].items()
    check_output(path := tuning_path(props), ANY_FILE)
    files = [open_model(options.model)] if options.model else [synthetic_model(*preset) for preset in presets]
    jobs = model_jobs(props, files, options.max_tokens)
    if options.again:
        write_tuning(props, {}, afresh=True)
    left, health, outcomes = pending(jobs, device), Health(device, options.max_temperature), []
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            searches = tune(left, device, options.budget, health.watch)
            for outcome in tqdm(searches, "Tuning", len(jobs), initial=len(jobs) - len(left), disable=None):
                outcomes.append(outcome)
    finally:
        if outcomes:
            print(markdown_table(map(_columns, outcomes)))
        remaining = len(pending(jobs, device))
        say(f"{len(jobs) - remaining} of {len(jobs)} matmuls are tuned in {path}.")
        if remaining:
            say("Run the same command again to go on.")
        if health.hottest is not None:
            say(f"The highest temperature was {health.hottest:.0f} C.")
    if resets := health.resets():
        raise DeviceError(f"the driver logged {resets} faults or resets while tuning: run `tritonkern check`")


def _columns(outcome: SearchOutcome) -> dict[str, object]:
    tuned = outcome.tuned
    tile = " ".join(f"{name}={value}" for name, value in {**tuned.tile, "split": tuned.split}.items())
    return {
        "matmul": outcome.job.key,
        "tokens": outcome.job.gemm.tokens,
        "default, us": f"{1e6 * outcome.default_seconds:.1f}",
        "gain": f"{tuned.gain:.2f}",
        "tile": tile if tuned.tile else "the default",
        **{name: getattr(outcome, name) for name in ("tried", "unusable", "wrong")},
    }
