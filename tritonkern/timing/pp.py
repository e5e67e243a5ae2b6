"""The prompt-processing benchmark: tokens a second from token ids to the first token of the reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton

from tritonkern.engine.planner import make_plan
from tritonkern.files.model_file import ModelFile
from tritonkern.model.model import Model
from tritonkern.runtime.device import device_props
from tritonkern.runtime.errors import NotFiniteError, TooLargeError
from tritonkern.runtime.registry import runs_kernels
from tritonkern.synthetic.model import synthetic_model
from tritonkern.timing.block_check import CHECKED_TOKENS, CheckError, check_blocks
from tritonkern.timing.clocks import seconds
from tritonkern.timing.profile import kernel_shares
from tritonkern.timing.statistics import summarise

# Raised when a field of the report changes its meaning or goes away.
REPORT_FORMAT = 1
GPU_LAYERS, CPU_LAYERS = 26, 4


@dataclass(frozen=True)
class PrefillWorkload:
    lengths: Sequence[int]
    repetitions: int
    warm_ups: int
    micro_batch: int | None = None
    profile: bool = False


def default_model(devices: Sequence[torch.device], context: int) -> tuple[ModelFile, str]:
    """The model that is timed when none is given, and a sentence that says what it is."""
    if any(device.type == "cpu" for device in devices):
        note = f"a tiny Nemotron with random weights and {CPU_LAYERS} layers; its speed says nothing about a real model"
        return synthetic_model("nemotron-tiny", CPU_LAYERS), note
    layers = GPU_LAYERS
    while True:
        file = synthetic_model("nemotron-super", layers)
        try:
            make_plan(file, devices, context)
            break
        except TooLargeError:
            if layers == max(len(devices), 2):
                raise
            layers -= 1
    fewer = "" if layers == GPU_LAYERS else f" ({GPU_LAYERS} do not fit)"
    return file, f"Nemotron-3-Super's shapes and Q4_K_M type mix, with random weights and {layers} layers{fewer}"


def describe_device(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name, backend = torch.cuda.get_device_name(device), f"Triton ({device_props(device).arch})"
    else:
        name = f"CPU, {torch.get_num_threads()} threads"
        backend = "Triton interpreter" if runs_kernels(device) else "PyTorch reference"
    return {"name": name, "backend": backend, "torch": torch.__version__, "triton": triton.__version__}


def _time_length(model: Model, length: int, workload: PrefillWorkload) -> dict[str, Any]:
    tokens = torch.randint(model.vocabulary, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    run = partial(model.generate, tokens, 1, lookup=False, stop_tokens=())
    try:
        times = [seconds(run, model.device) for _ in range(workload.warm_ups + workload.repetitions)]
    except NotFiniteError:
        raise CheckError(f"the logits after {length:,} tokens are not finite") from None
    times = times[workload.warm_ups :]
    result = {
        "length": length,
        "micro_batch": min(model.engine.plan.micro_batch(length), length),
        "seconds": times,
        "tokens_per_second": summarise([length / each for each in times])._asdict(),
    }
    if workload.profile:
        result["profile"] = [share._asdict() for share in kernel_shares(run, model.device)]
    return result


def measure(model: Model, workload: PrefillWorkload, say: Callable[[str], object]) -> dict[str, Any]:
    """Check the blocks, then time each length. Raises CheckError, and returns no speed, if anything is wrong."""
    if workload.micro_batch:
        model.engine.limit_micro_batch(workload.micro_batch)
    runner = model.engine.runner
    sizes = {length: runner.plan.micro_batch(length) for length in workload.lengths}
    parts = (part for length, most in sizes.items() for part in (min(length, most), length % most) if part)
    passes, has_kernels = set(map(runner.pass_length, parts)), any(map(runs_kernels, model.devices))
    # The references have no tiles, so one size stands for all.
    checks = check_blocks(runner.decoder, sorted(passes) if has_kernels else [CHECKED_TOKENS])
    blocks, worst = len({(check.block, check.kind) for check in checks}), max(check.error for check in checks)
    say(f"Checked {blocks} blocks against the float64 reference: the largest relative error is {worst:.1e}.")
    return {
        "format": REPORT_FORMAT,
        "device": describe_device(model.device),
        "warm_ups": workload.warm_ups,
        "checks": [check._asdict() for check in checks],
        "results": [_time_length(model, length, workload) for length in workload.lengths],
    }
