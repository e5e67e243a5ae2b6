import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import rms_norm, silu

from tests.layers.rows import assert_rows_close
from tritonkern.layers.norms import add_rms_norm, gated_group_norm
from tritonkern.ref import norms as reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error


def test_references_match_torch():
    x, gate, weight = torch.randn(3, 12).double(), torch.randn(3, 12).double(), torch.randn(12).double()
    assert torch.allclose(reference.rms_norm(x, weight, 0.1), rms_norm(x, [12], weight, 0.1))
    groups = [rms_norm(part, [4], eps=0.1) for part in (x * silu(gate)).split(4, 1)]
    assert torch.allclose(reference.gated_group_norm(x, gate, weight.view(3, 4), 0.1), torch.cat(groups, 1) * weight)


@pytest.mark.parametrize(("width", "count"), [(576, 0), (4096, 1), (2688, 2), (7, 1)])
def test_add_rms_norm(device, width, count):
    residual, weight = torch.randn(3, width, device=device), torch.randn(width, device=device)
    residual[0] *= 1e-3
    residual[1, 0] = 1e6
    branches = [torch.randn(3, width, device=device).bfloat16() for _ in range(count)]
    summed = residual.double()
    expected = reference.add_rms_norm(summed, *[*branches, None, None][:2], 0.22, weight, 1e-5)
    assert_rows_close(add_rms_norm(residual, branches, weight, 1e-5, 0.22), expected)
    assert relative_error(residual, summed, per_row=True) < TOLERANCES["elementwise"][torch.float32]


def assert_gated_norm_close(device, tokens, groups, size, gate_first=True):
    x, _, gate = torch.randn(tokens, 3 * groups * size, device=device).bfloat16().split(groups * size, 1)
    x.mul_(torch.logspace(-2, 5, groups, device=device).repeat_interleave(size))
    weight = torch.randn(groups, size, device=device)
    expected = reference.gated_group_norm(x.double(), gate.double(), weight, 1e-5, gate_first)
    assert_rows_close(gated_group_norm(x, gate, weight, 1e-5, gate_first), expected)


@pytest.mark.parametrize(("groups", "size"), [(8, 1024), (1, 3072), (8, 1280), (3, 5)])
def test_gated_group_norm(device, groups, size):
    assert_gated_norm_close(device, 3, groups, size)


def test_the_gate_after_the_norm(device):
    assert_gated_norm_close(device, 3, 48, 128, gate_first=False)


@given(st.integers(0, 9))
def test_any_number_of_tokens(device, tokens):
    assert_gated_norm_close(device, tokens, 1, 3072)


def test_bad_arguments(device):
    x, weight = torch.zeros(2, 8, device=device), torch.zeros(8, device=device)
    with pytest.raises(ValueError, match="3 branches"):
        add_rms_norm(x, [x] * 3, weight, 1e-5)
    with pytest.raises(ValueError, match="residual has strides"):
        add_rms_norm(x[:, :4], [], weight[:4], 1e-5)
    with pytest.raises(ValueError, match=r"x has shape \[2, 8\]"):
        gated_group_norm(x, x, weight[:6].view(2, 3), 1e-5)
