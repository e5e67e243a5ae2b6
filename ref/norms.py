"""RMS norms."""

from torch import Tensor

from tritonkern.ref.activations import activate
from tritonkern.ref.precision import widen


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = widen(x)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def add_rms_norm(
    residual: Tensor, first: Tensor | None, second: Tensor | None, branch_scale: float, weight: Tensor, eps: float
) -> Tensor:
    """Add the scaled branches to `residual` [T, D] in place, and return its norm."""
    for branch in (first, second):
        if branch is not None:
            residual += branch_scale * widen(branch)
    return rms_norm(residual, weight, eps)


def gated_group_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gate_first: bool = True) -> Tensor:
    """Multiply x by silu(gate) and normalise each group, or the reverse. Both are [T, groups * size]."""
    x, gate = (each.unflatten(-1, weight.shape) for each in (widen(x), activate(widen(gate), "silu")))
    return (rms_norm(x * gate, weight, eps) if gate_first else rms_norm(x, weight, eps) * gate).flatten(-2)
