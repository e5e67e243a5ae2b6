"""The recurrent ops as the compile cache sees them."""

import subprocess
import sys

import torch

from tests.recurrent.cases import OPS


def count_variants():
    """Print how many compiled kernels each op needs for one long prompt and one step, and then for many."""
    from tritonkern.runtime.card import CARDS
    from tritonkern.runtime.compiling import distinct
    from tritonkern.runtime.launch import recording

    def count(op, card, lengths, steps):
        with recording(card) as launches:
            for length in lengths:
                inputs = op.inputs("meta", torch.bfloat16, length)
                op.scan(**inputs)
            state = op.scan(**inputs)[1]
            for batch, tokens in steps:
                op.step(state.new_empty((batch, *state.shape[1:])), **op.inputs("meta", torch.bfloat16, tokens, batch))
        return len(distinct(launches, card))

    for op in OPS:
        for card in CARDS["gfx90a"], CARDS["sm_90"]:
            many = count(op, card, [1, 16, 17, 67, 512, 4097], [(1, 1), (16, 1), (1, 16), (3, 5)])
            print(count(op, card, [2048], [(2, 2)]), many)


def test_no_length_or_batch_needs_its_own_kernel(monkeypatch, pytestconfig):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    script = "from tests.recurrent.test_variants import count_variants; count_variants()"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines() == ["4 4", "4 4", "3 3", "3 3", "2 2", "2 2"]
