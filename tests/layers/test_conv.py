import pytest
import torch

from tests.recurrent.cases import CONV, conv_inputs
from tritonkern.layers.conv import causal_conv1d, causal_conv1d_step
from tritonkern.ref import conv as reference
from tritonkern.ref.accuracy import relative_error


def test_the_reference_is_torchs_convolution():
    x, weight, bias, window = (torch.randn(shape).double() for shape in ((2, 9, 5), (5, 4), (5,), (2, 3, 5)))
    expected = torch.nn.functional.conv1d(torch.cat([window, x], 1).mT, weight[:, None], bias, groups=5).mT
    y, state = reference.causal_conv1d(x, weight, bias, None, window)
    assert relative_error(y, expected) < 1e-12
    assert torch.equal(state, x[:, -3:])


@pytest.mark.parametrize(("width", "channels"), [(2, 1024), (3, 1536), (4, 2048), (7, 1024), (9, 130)])
def test_widths(device, width, channels):
    for batch, length in (4, 1), (1, 5), (1, 64 if channels < 1024 else 9):
        inputs = conv_inputs(device, torch.float32, length, batch, channels, width)
        CONV.check(inputs | {"initial_state": CONV.states(inputs, batch)})


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_no_bias_or_activation_at_any_size(device, size):
    inputs = conv_inputs(device, torch.bfloat16, 9)
    inputs = {"x": inputs["x"] * size, "weight": inputs["weight"].bfloat16()}
    _, state = CONV.check(inputs)
    states = torch.zeros_like(state)
    CONV.check(inputs, (causal_conv1d_step(states, **inputs), states))


def test_bad_arguments_are_refused():
    inputs = conv_inputs("cpu", torch.float32, 4)
    for message, change in [
        ("weight has shape", {"weight": torch.zeros(47, 4)}),
        ("width of 17", {"weight": torch.zeros(48, 17)}),
        ("bias has shape", {"bias": torch.zeros(1)}),
        ("activation is 'gelu'", {"activation": "gelu"}),
    ]:
        with pytest.raises(ValueError, match=message):
            causal_conv1d(**inputs | change)
