"""The recurrent ops as the compile cache sees them."""

import subprocess
import sys

import pytest
import torch

from tests.recurrent.cases import DELTA, OPS, SSD
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import recording


def count_variants():
    """Print how many compiled kernels each op needs for one long prompt and one step, and then for many."""
    from tritonkern.runtime.compiling import distinct

    def count(op, props, lengths, steps):
        with recording(props) as launches:
            for length in lengths:
                inputs = op.inputs("meta", torch.bfloat16, length)
                op.scan(**inputs)
            state = op.scan(**inputs)[1]
            for batch, tokens in steps:
                op.step(state.new_empty((batch, *state.shape[1:])), **op.inputs("meta", torch.bfloat16, tokens, batch))
        return len(distinct(launches, props))

    for op in OPS:
        for props in KNOWN_DEVICES["gfx90a"], KNOWN_DEVICES["sm_90"]:
            many = count(op, props, [1, 16, 17, 67, 512, 4097], [(1, 1), (16, 1), (1, 16), (3, 5)])
            print(count(op, props, [2048], [(2, 2)]), many)


@pytest.mark.parametrize("op", [SSD, DELTA], ids=["ssd", "delta"])
def test_a_padded_sequence_keeps_the_tile_of_a_prompt(op):
    def scan_options(sequences):
        bounds = torch.empty(sequences + 1, dtype=torch.int32, device="meta") if sequences else None
        with recording(KNOWN_DEVICES["sm_90"]) as launches:
            op.scan(**op.inputs("meta", torch.bfloat16, 700, heads=128), cu_seqlens=bounds)
        return launches[-2].options

    assert scan_options(None) == scan_options(1) != scan_options(4) == scan_options(200)


@pytest.mark.launches_nothing
def test_no_length_or_batch_needs_its_own_kernel(monkeypatch, pytestconfig):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    script = "from tests.recurrent.test_variants import count_variants; count_variants()"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines() == ["5 5", "5 5", "4 4", "4 4", "2 2", "2 2"]
