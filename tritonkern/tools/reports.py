"""The parts that the model benchmarks' reports share."""

from typing import Any

import torch

from tritonkern.files.model_file import ModelFile
from tritonkern.model.model import Model
from tritonkern.tools.options import say


def note_cpu(devices: list[torch.device], asked_for: object) -> None:
    if any(device.type == "cpu" for device in devices):
        say(f"{'Running' if asked_for else 'No GPU found: running'} on the CPU, so this is not the kernels' speed.")


def describe_model(file: ModelFile, model: Model, synthetic: str | None) -> dict[str, Any]:
    return {
        "name": file.name,
        "architecture": file.architecture,
        "layers": len({layer.index_in_file for layer in model.engine.decoder.layers}),
        "bytes": model.engine.plan.file_bytes,
        "synthetic": synthetic,
        "devices": list(map(str, model.devices)),
        "kv_cache": model.engine.plan.kv_cache,
    }


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


def model_cells(report: dict[str, Any]) -> tuple[str, ...]:
    """The model, its size, the device and the backend."""
    model, device = report["model"], report["device"]
    name = f"{model['name']}, {model['layers']} layers{', random weights' if model['synthetic'] else ''}"
    name += f", {model['kv_cache']} KV cache" if model["kv_cache"] else ""
    where = " + ".join(model["devices"]) + f" (last: {device['name']})" if model["devices"][1:] else device["name"]
    return name, size_text(model["bytes"]), where, device["backend"]


def rate_cell(speed: dict[str, Any]) -> str:
    spread = "(1 run)" if speed["deviation"] is None else f"± {speed['deviation']:.2f}"
    return f"{speed['mean']:.2f} {spread}"
