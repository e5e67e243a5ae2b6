import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from tests.model.variants import MODELS
from tritonkern.model import plan
from tritonkern.model.loading import load
from tritonkern.model.warmup import model_launches
from tritonkern.runtime.card import CARDS
from tritonkern.runtime.compiling import distinct
from tritonkern.runtime.launch import recording
from tritonkern.timing.synthetic import synthetic_model

LENGTHS = (1, 2, 3, 9, 16, 17, 63, 67, 74, 129, 200, 300, 500, 777, 1000, 1500, 3000, 5000, 6001, 11000, 16383)


def test_recorded_passes_reach_every_variant():
    """Triton tells variants apart only outside its interpreter, so this runs the file's last lines in a new process."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, Path(__file__)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.large
def test_nothing_compiles_after_the_warm_up(device, monkeypatch):
    monkeypatch.delenv("TRITONKERN_NO_WARMUP", raising=False)
    model, compiled = load(MODELS["nemotron-tiny"](), device), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for length in LENGTHS:
        assert len(model.generate([5] * length, 3, stop_tokens=()).tokens) == 3
    assert not compiled


def missed_kernels(file, card):
    made = plan.make_plan(file, torch.device("meta"))
    network, slots = made.outline, torch.empty(1, dtype=torch.int64, device="meta")
    warmed, cache = model_launches(made, card), network.new_cache(1, 20001)
    with recording(card) as launches:
        for length in LENGTHS:
            network.logits(network.forward(slots.new_empty((1, length)), slots, cache, False).last_token())
    return {str(launch.kernel) for launch in distinct(warmed + launches, card)[len(warmed) :]}


if __name__ == "__main__":
    plan.free_bytes = lambda device: 64 << 30
    for arch in ("gfx90a", "gfx1151", "sm_90"):
        for file in (synthetic_model("nemotron-super", 8), synthetic_model("llama-tiny", 1)):
            assert not (missed := missed_kernels(file, CARDS[arch])), (arch, file.name, missed)
