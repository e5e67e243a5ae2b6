"""The maths that both chunked scans use: gates, decays within a chunk, and matrix products of any precision."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from tritonkern.runtime.lang.amd import pinned, to_bf16_ties_away
from tritonkern.runtime.lang.common import INTERPRETED, LOG2_E, dot

# 2^-160 is zero in float32. Stronger decays are cut to it, so that they do not swamp a running sum.
STRONGEST_DECAY = tl.constexpr(-160.0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log(1 + e), where e = exp(-|x|). The logarithm is 2 atanh(e / (2 + e)), which keeps a tiny e."""
    e = tl.exp2(tl.abs(x) * -LOG2_E)
    ratio = e / (2 + e)
    series = tl.zeros_like(ratio) + 2 / 13
    for power in tl.static_range(11, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return tl.maximum(x, 0.0) + ratio * series


@triton.jit
def running_decay(log_decay: tl.tensor, PRECISE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For natural-log decays [..., CHUNK]: their running sum in base 2, what its rounding lost, and the sum after each.

    A weak decay that follows strong ones is the difference of two large sums. In float32 that is good to about 1e-3,
    which serves bf16. PRECISE sums in float64.
    """
    log_decay *= LOG2_E
    terms = tl.where(log_decay < STRONGEST_DECAY, STRONGEST_DECAY, log_decay).to(tl.float64 if PRECISE else tl.float32)
    axis: tl.constexpr = len(terms.shape) - 1
    running = tl.cumsum(terms, axis)
    rounded = running.to(tl.float32)
    return rounded, (running - rounded).to(tl.float32), (tl.sum(terms, axis, keep_dims=True) - running).to(tl.float32)


@triton.jit
def fade_between(decay: tl.tensor, residue: tl.tensor, LEAN: tl.constexpr = False) -> tl.tensor:
    """[j, i]: the part of token j that is left at token i, or 0 if i comes first. `residue` may be None."""
    token = tl.arange(0, decay.shape[0])
    exponent = decay[None, :] - decay[:, None]
    if residue is not None:
        exponent += residue[None, :] - residue[:, None]
    j, i = token[:, None], token[None, :]
    # Both say j <= i. In Hopper's layout LEAN's left side is one register for each thread, and its right constants.
    is_past = (i & 6) - (j & ~8) >= (j & 8) - (i & ~6) if LEAN else j <= i
    return tl.exp2(tl.where(is_past, exponent, -float("inf")))


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """a @ b + total, with operands rounded to OPERAND. `total` may be None.

    A float32 operand is the sum of two bf16: 16 bits of precision and the whole range, on any card's matrix units.
    """
    if OPERAND.is_fp32():
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        b_high, b_low = _pinned(b_high), _pinned(b_low)
        total = dot(a_high, b_high, dot(a_high, b_low, dot(a_low, b_high, total)))
    else:
        total = dot(_rounded(a, OPERAND), _rounded(b, OPERAND), total)
    return total


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = x.to(tl.float32)
    high = _rounded(x, tl.bfloat16)
    return high, _rounded(x - high.to(tl.float32), tl.bfloat16)


@triton.jit
def _pinned(x: tl.tensor) -> tl.tensor:
    """x, computed before it is handed to the waves. Triton's AMD backend would have every wave compute all of it."""
    return pinned(x.to(tl.int16, bitcast=True)).to(x.dtype, bitcast=True)


@triton.jit
def _rounded(x: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    if x.dtype != OPERAND:
        if OPERAND.is_bf16() and (INTERPRETED or is_hip()):
            x = to_bf16_ties_away(x)
        else:
            x = x.to(OPERAND)
    return x
