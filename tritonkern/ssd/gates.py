"""The per-token parts of SSD that the scan and the step share."""

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.chunks import softplus


@triton.jit
def step_size(dt: tl.tensor, bias: tl.tensor, low: tl.tensor, high: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tensor:
    step = dt.to(tl.float32) + bias
    if SOFTPLUS:
        step = softplus(step)
    return tl.where(step < low, low, tl.where(step > high, high, step))


def skip_arguments(D: Tensor | None) -> tuple[Tensor | None, int, int]:
    """D, and its strides along heads and head_dim."""
    return (None, 0, 0) if D is None else (D, D.stride(0), D.stride(1) if D.ndim > 1 else 0)
