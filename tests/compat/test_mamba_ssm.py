from itertools import pairwise

import pytest
import torch

from tests.recurrent.cases import SSD, bounds, take
from tritonkern.compat.mamba_ssm import mamba_chunk_scan_combined, selective_state_update
from tritonkern.ref import compat as reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error

LIMIT = TOLERANCES["scan"]


def test_scan_takes_the_librarys_positions(device):
    inputs = SSD.inputs(device, torch.bfloat16, 70, batch=2)
    initial, limit = SSD.states(inputs, 2), (0.01, 0.2)
    x, dt, A, B, C, D, z, bias = (inputs[name] for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias"))
    results = mamba_chunk_scan_combined(x, dt, A, B, C, 256, D, z, bias, initial, None, None, True, limit, True)
    SSD.check(inputs | {"initial_state": initial, "dt_limit": limit}, results)


@pytest.mark.parametrize("rows", [[[3, 1, 5]], [[4, 5], [9], [1, 1, 7]]], ids=["varlen", "batch"])
def test_seq_idx_separates_sequences(references, device, rows):
    """Every row starts with the id that the row before it may end with."""
    inputs = SSD.inputs(device, torch.bfloat16, 9, batch=len(rows))
    initial = SSD.states(inputs, len(rows))
    seq_idx = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in rows]).to(device)
    varlen = {"cu_seqlens": bounds(device, rows[0]), "return_varlen_states": True} if len(rows) == 1 else {}
    y, final, *each = mamba_chunk_scan_combined(
        **inputs, chunk_size=64, initial_states=initial, seq_idx=seq_idx, return_final_states=True, **varlen
    )
    assert len(each) == bool(varlen)
    for row, lengths in enumerate(rows):
        for index, (start, end) in enumerate(pairwise(bounds("cpu", lengths).tolist())):
            alone = take(inputs, slice(row, row + 1), slice(start, end))
            out, state = SSD.expected(alone | {"initial_state": initial[row, None] if index == 0 else None})
            assert relative_error(y[row, start:end], out[0]) < LIMIT[y.dtype]
            assert not varlen or relative_error(each[0][index], state[0]) < LIMIT[y.dtype]
        assert relative_error(final[row], state[0]) < LIMIT[y.dtype]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_varlen_states": True}, "needs cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 4])}, "without seq_idx"),
        ({"seq_idx": torch.zeros(1, 3, dtype=torch.int32)}, "seq_idx has shape"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"D": torch.ones(2, requires_grad=True)}, "D needs a gradient"),
    ],
)
def test_bad_scans_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mamba_chunk_scan_combined(**SSD.inputs("cpu", torch.float32, 4) | {"chunk_size": 64} | options)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_mamba2_step_equals_a_scan_of_one_token(device, state_dtype):
    inputs = SSD.inputs(device, torch.bfloat16, 1, batch=3, heads=4, head_dim=80, groups=2, state_dim=24)
    pool = SSD.states(inputs, 5).to(state_dtype)
    before, slots = pool.clone(), torch.tensor([4, -1, 0], device=device)
    x, dt, B, C, z = (inputs[name][:, 0] for name in ("x", "dt", "B", "C", "z"))
    A, D, bias = (inputs[name][:, None].expand(4, 80) for name in ("A", "D", "dt_bias"))
    A, dt = A[..., None].expand(4, 80, 24), dt[..., None].expand(3, 4, 80)
    y = selective_state_update(pool, x, dt, A, B, C, D, z, bias, True, slots)
    out, states = SSD.expected(take(inputs, slice(0, 3, 2)) | {"initial_state": before[[4, 0]]})
    assert relative_error(y[::2], out[:, 0]) < LIMIT[y.dtype]
    assert relative_error(pool[[4, 0]], states) < LIMIT[state_dtype]
    assert not y[1].any() and torch.equal(pool[1:4], before[1:4])


def test_mamba1_step_with_no_head_axis_and_a_transposed_state(device):
    state, A = torch.randn(2, 16, 70).to(device).mT, -torch.rand(70, 16).to(device)
    x, dt, B, C = (torch.rand(2, size).to(device) for size in (70, 70, 16, 16))
    expected = torch.exp(dt.double()[..., None] * A) * state + (dt * x)[..., None] * B[:, None]
    wide = [each.double()[:, None] for each in (state, x, dt)], A[None], B[:, None], C[:, None]
    by_reference = reference.selective_update(*wide[0], *wide[1:], None, None, None, False, None)[:, 0]
    y = selective_state_update(state, x, dt, A, B, C)
    assert relative_error(state, expected) < LIMIT[torch.float32]
    for out in y, by_reference:
        assert relative_error(out, (expected * C[:, None]).sum(-1)) < LIMIT[torch.float32]


def test_bad_steps_are_refused():
    state, x, A, B = torch.zeros(2, 3, 8, 16), torch.ones(2, 3, 8), torch.ones(3, 8, 16), torch.ones(2, 1, 16)
    with pytest.raises(ValueError, match="1 states for a batch of 2"):
        selective_state_update(state[:1], x, x, A, B, B)
    with pytest.raises(ValueError, match="multiple of B's 2 groups"):
        selective_state_update(state, x, x, A, B.expand(2, 2, 16), B.expand(2, 2, 16))
    with pytest.raises(ValueError, match="A has shape"):
        selective_state_update(state, x, x, A[:, 0, 0], B, B)
    assert not state.any()
