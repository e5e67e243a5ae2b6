"""The per-token parts of the delta rule that the scan and the step share."""

import triton
import triton.language as tl

from tritonkern.recurrent.chunks import softplus
from tritonkern.ref.delta import NORM_EPSILON
from tritonkern.runtime.lang.common import sigmoid

# Values are shrunk by this much before they are squared, so that both 1e30 and the epsilon fit float32.
SHRINK = tl.constexpr(2.0**-42)
SHRUNK_EPSILON = tl.constexpr(NORM_EPSILON * SHRINK.value**2)


@triton.jit
def inverse_norm(shrunk_squares: tl.tensor) -> tl.tensor:
    """1 / sqrt(|x|^2 + epsilon), from |x * SHRINK|^2."""
    return tl.rsqrt(shrunk_squares + SHRUNK_EPSILON) * SHRINK


@triton.jit
def load_decay_constants(A: tl.tensor, dt_bias: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    factor, bias = 1.0, 0.0
    if A is not None:
        factor = tl.load(A + head).to(tl.float32)
    if dt_bias is not None:
        bias = tl.load(dt_bias + head).to(tl.float32)
    return factor, bias


@triton.jit
def log_decay_and_rate(
    g: tl.tensor, beta: tl.tensor, constants: tl.tuple, SOFTPLUS: tl.constexpr, SIGMOID: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    log_decay, rate = g.to(tl.float32), beta.to(tl.float32)
    if SOFTPLUS:
        log_decay = constants[0] * softplus(log_decay + constants[1])
    if SIGMOID:
        rate = sigmoid(rate)
    return log_decay, rate


@triton.jit
def key_head_of(head: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr) -> tl.tensor:
    return head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
