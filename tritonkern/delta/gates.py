"""The delta rule's per-token scalars, which the scan and the step share: decay, beta, and the norms of q and k."""

from typing import NamedTuple

import triton
import triton.language as tl

from tritonkern.recurrent.chunks import softplus
from tritonkern.ref.delta import NORM_EPSILON
from tritonkern.runtime.lang.common import sigmoid

# Values are shrunk by this much before they are squared, so that both 1e30 and the epsilon fit float32.
SHRINK = tl.constexpr(2.0**-42)
SHRUNK_EPSILON = tl.constexpr(NORM_EPSILON * SHRINK.value**2)

# The scan's scratch `gates` is [chunks, heads, GATE_ROWS, CHUNK]. Let L[i] be the log2 decay from the chunk's start up
# to and including token i. The prepare kernel scales each key to about 1; let size[i] be the factor that undoes this.
#   KEY_DECAY    2^L[i], times the factor that normalizes the key
#   QUERY_DECAY  2^L[i], times the factor that normalizes the query, times `scale`
#   LOG2_DECAY   L[i]
#   RESIDUE      what rounding L[i] to float32 lost; unused for bf16 inputs
#   COUPLING     -beta[i] * size[i]^2
#   RATE         beta[i] * size[i]
#   TO_END       2^(L[last] - L[i])
#   QUERY_SIZE   the query's size, times `scale`
# The inter-chunk scan reads the first two rows and L[last]. Only the prepare kernel reads the others.
KEY_DECAY, QUERY_DECAY, LOG2_DECAY, RESIDUE, COUPLING, RATE, TO_END, QUERY_SIZE, GATE_ROWS = map(tl.constexpr, range(9))


class DeltaHead(NamedTuple):
    """A head's parameters: its log decay is A * softplus(g + dt_bias)."""

    A: tl.tensor
    dt_bias: tl.tensor


@triton.jit
def inverse_norm(shrunk_squares: tl.tensor) -> tl.tensor:
    """1 / sqrt(|x|^2 + epsilon), from |x * SHRINK|^2."""
    return tl.rsqrt(shrunk_squares + SHRUNK_EPSILON) * SHRINK


@triton.jit
def load_decay_constants(A: tl.tensor, dt_bias: tl.tensor, head: tl.tensor) -> DeltaHead:
    factor, bias = 1.0, 0.0
    if A is not None:
        factor = tl.load(A + head).to(tl.float32)
    if dt_bias is not None:
        bias = tl.load(dt_bias + head).to(tl.float32)
    return DeltaHead(factor, bias)


@triton.jit
def log_decay_and_rate(
    g: tl.tensor, beta: tl.tensor, constants: DeltaHead, SOFTPLUS: tl.constexpr, SIGMOID: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The natural log of the decay, and the rate beta, after their optional activations."""
    log_decay, rate = g.to(tl.float32), beta.to(tl.float32)
    if SOFTPLUS:
        log_decay = constants.A * softplus(log_decay + constants.dt_bias)
    if SIGMOID:
        rate = sigmoid(rate)
    return log_decay, rate


@triton.jit
def key_head_of(head: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr) -> tl.tensor:
    """The key head that a value head reads. TILED is head_order="tiled"."""
    return head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
