"""The recurrent ops as PyTorch and the compile cache see them."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.recurrent.cases import OPS, name_of


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tritonkern":
            self.seen.append((func, args))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("op", OPS, ids=name_of)
def test_schemas_and_fakes(references, op):
    inputs = op.inputs("cpu", torch.float32, 2)
    with Calls() as calls:
        _, states = op.scan(**inputs)
        op.step(states, **inputs, record=op.record(states, 2), speculative=True)
    assert len(calls.seen) == 2
    for func, args in calls.seen:
        torch.library.opcheck(func, args, test_utils=("test_schema", "test_faketensor"))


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
    script = "from tests.recurrent.test_registration import count_variants; count_variants()"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines() == ["4 4", "4 4", "3 3", "3 3", "2 2", "2 2"]
