"""The maths that both chunked scans use: gates, decays within a chunk, and matrix products of any precision."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from tritonkern.runtime.primitives import INTERPRETED, LOG2_E, dot, pinned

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
def chained(x: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """x, as if it depended on the result `earlier` of the same shape. The choice folds away in the machine code.

    Triton's AMD backend gives each wave whole rows only in products that feed one another. In the others it splits
    the columns too, and the state would pass through LDS at every chunk.
    """
    if is_hip():
        x = tl.where(tl.arange(0, x.shape[1])[None, :] >= 0, x, earlier)
    return x


@triton.jit
def spare_buffer(slices: tl.tuple) -> None:
    """Have Triton's pipeline keep one buffer less for these operands, as it does for blocks that go to registers.

    The read is dropped from the machine code. Every product of them must have ended by the end of the loop's body.
    """
    if not INTERPRETED:
        for part in tl.static_range(len(slices)):
            bits = slices[part].to(tl.int16, bitcast=True)
            tl.inline_asm_elementwise("", "=r,r", [bits], tl.int16, is_pure=False, pack=2)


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
            # AMD cards round to bf16 in software. Sending ties away from zero takes one instruction, and to even four.
            x = ((x.to(tl.uint32, bitcast=True) + 0x8000) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        else:
            x = x.to(OPERAND)
    return x
