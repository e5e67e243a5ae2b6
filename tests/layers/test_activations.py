import pytest
import torch

from tests.layers.rows import assert_rows_close
from tritonkern.layers.activations import ffn_activation


def test_swiglu(device):
    up, gate = (torch.randn(3, 2 * 1536, device=device) * 4).bfloat16().chunk(2, 1)
    assert_rows_close(ffn_activation(up, gate, "silu"), up.double() * gate.double() * gate.double().sigmoid())


def test_squares_beyond_fp16_do_not_overflow(device):
    up = (torch.randn(3, 5376, device=device) * torch.tensor([[1e-10], [1], [1e10]], device=device)).bfloat16()
    assert_rows_close(ffn_activation(up, None, "relu2"), up.double().clamp(min=0) ** 2)


def test_sigmoid_gates(device):
    x, gate, row_gate = (torch.randn(3, 2 * 1536 + 1, device=device) * 4).split(1536, 1)
    expected = x.double() * gate.double().sigmoid() * row_gate.double().sigmoid()
    assert_rows_close(ffn_activation(x, gate, "sigmoid", row_gate), expected)


def test_unknown_activation(device):
    with pytest.raises(ValueError, match="activation is 'gelu'"):
        ffn_activation(torch.zeros(1, 4, device=device), None, "gelu")
