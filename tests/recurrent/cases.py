"""Inputs for the three recurrent ops, behind one interface, so that a property is tested once for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tritonkern import delta, ssd
from tritonkern.layers import conv
from tritonkern.ref import conv as conv_reference
from tritonkern.ref import delta as delta_reference
from tritonkern.ref import ssd as ssd_reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.runtime.launch import recording

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def projection(device, dtype, batch, length, **shapes):
    """Random tensors [batch, length, *shape], as slices of one wider tensor whose rows are aligned."""
    widths = [torch.Size(shape).numel() for shape in shapes.values()]
    padded = [width + -width % 16 for width in widths]
    parts = torch.randn(batch, length, sum(padded)).to(device, dtype).split(padded, -1)
    return {
        name: part[..., :width].unflatten(-1, shape)
        for (name, shape), part, width in zip(shapes.items(), parts, widths, strict=True)
    }


def ssd_inputs(device, dtype, length, batch=1, heads=2, head_dim=64, groups=1, state_dim=32):
    """Heads decay at rates from weak to strong: strong decay alone would hide a broken hand-over between chunks."""
    values, keys = (heads, head_dim), (groups, state_dim)
    return projection(device, dtype, batch, length, z=values, x=values, B=keys, C=keys, dt=(heads,)) | {
        "A": -torch.logspace(-2, 1, heads, device=device),
        "D": torch.randn(heads).to(device),
        "dt_bias": (torch.rand(heads) - 3).to(device),
        "dt_softplus": True,
    }


def delta_inputs(device, dtype, length, batch=1, heads=2, value_dim=64, key_heads=1, key_dim=32):
    keys = (key_heads, key_dim)
    return projection(device, dtype, batch, length, q=keys, k=keys, v=(heads, value_dim), g=(heads,), beta=(heads,)) | {
        "A": -torch.logspace(-2, 1, heads, device=device),
        "dt_bias": (torch.rand(heads) - 3).to(device),
        "normalize": True,
        "beta_sigmoid": True,
    }


def conv_inputs(device, dtype, length, batch=1, channels=48, width=4):
    return {
        "x": projection(device, dtype, batch, length, other=(16,), x=(channels,))["x"],
        "weight": torch.randn(channels, width).to(device),
        "bias": torch.randn(channels).to(device),
        "activation": "silu",
    }


def is_per_token(value):
    return torch.is_tensor(value) and value.ndim >= 3


def take(inputs, rows=slice(None), tokens=slice(None)):
    return {name: value[rows, tokens] if is_per_token(value) else value for name, value in inputs.items()}


class Op(NamedTuple):
    """`values` names the input that the output is like."""

    name: str
    inputs: Callable
    scan: Callable
    step: Callable
    record: Callable
    reference: Callable
    values: str
    tolerances: dict

    def expected(self, inputs):
        """The float64 result, computed where the inputs are if that is worth a launch for every token."""
        device = inputs[self.values].device if inputs[self.values].shape[2] >= 32 else "cpu"
        wide = {
            name: value.to(device, torch.float64 if value.is_floating_point() else value.dtype)
            for name, value in inputs.items()
            if torch.is_tensor(value)
        }
        return self.reference(**inputs | wide)

    def check(self, inputs, results=None):
        """Compare the output and the state with float64, and return them."""
        out, state = results or self.scan(**inputs)
        like = inputs[self.values]
        assert (out.dtype, state.dtype) == (like.dtype, torch.float32)
        errors = [relative_error(*pair) for pair in zip((out, state), self.expected(inputs), strict=True)]
        assert max(errors) < self.tolerances[like.dtype], errors
        return out, state

    def states(self, inputs, count):
        shape = self.expected(take(inputs, slice(1), slice(0)))[1].shape[1:]
        return torch.randn(count, *shape).to(inputs[self.values].device)


SSD = Op("ssd", ssd_inputs, ssd.ssd_scan, ssd.ssd_step, ssd.ssd_record, ssd_reference.ssd_scan, "x", TOLERANCES["scan"])
DELTA = Op(
    "delta", delta_inputs, delta.delta_scan, delta.delta_step, delta.delta_record, delta_reference.delta_scan, "v",
    TOLERANCES["scan"],
)  # fmt: skip
CONV = Op(
    "conv", conv_inputs, conv.causal_conv1d, conv.causal_conv1d_step, conv.causal_conv1d_record,
    conv_reference.causal_conv1d, "x", TOLERANCES["elementwise"],
)  # fmt: skip
OPS = [SSD, DELTA, CONV]


def name_of(value):
    return value.name if isinstance(value, Op) else str(value).removeprefix("torch.")


def bounds(device, lengths):
    return torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)


def count_launches(kernel_name, props, op, inputs):
    """How often `op` would launch that kernel on `props`."""
    on_meta = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in inputs.items()}
    with recording(props) as launches:
        op(**on_meta)
    return sum(launch.kernel.__name__ == kernel_name for launch in launches)
