"""SSD's per-token scalars: the step size dt, and the decays that follow from it."""

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.chunks import softplus

# The scan's scratch `gates` is [chunks, heads, GATE_ROWS, CHUNK]. For token i of a chunk, its rows hold:
#   LOG2_DECAY  L[i], the sum of dt * A over the chunk's tokens up to and including i, in log2
#   STEP        dt[i]
#   WEIGHT      dt[i] * 2^(L[last] - L[i]), the token's weight in the state at the chunk's end
#   RESIDUE     what rounding L[i] to float32 lost; for bf16 inputs it is unused, or is nvidia.py's EARLY_DECAY
GATE_ROWS = tl.constexpr(4)
LOG2_DECAY, STEP, WEIGHT, RESIDUE = map(tl.constexpr, range(GATE_ROWS.value))


@triton.jit
def step_size(dt: tl.tensor, bias: tl.tensor, low: tl.tensor, high: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tensor:
    """clamp(softplus(dt + bias), low, high), with the softplus only if SOFTPLUS. A NaN stays NaN."""
    step = dt.to(tl.float32) + bias
    if SOFTPLUS:
        step = softplus(step)
    return tl.where(step < low, low, tl.where(step > high, high, step))


def skip_arguments(D: Tensor | None) -> tuple[Tensor | None, int, int]:
    """D, and its strides along heads and head_dim."""
    return (None, 0, 0) if D is None else (D, D.stride(0), D.stride(1) if D.ndim > 1 else 0)
