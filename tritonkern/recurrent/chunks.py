"""The maths that both chunked scans use: gates, decays within a chunk, and matrix products of any precision."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from tritonkern.runtime.card import Card
from tritonkern.runtime.primitives import INTERPRETED, LOG2_E, dot

# Keys (SSD's state_dim) are held whole by one program.
MAX_KEYS = 512
# 2^-160 is zero in float32. Stronger decays are cut to it, so that they do not swamp a running sum.
STRONGEST_DECAY = tl.constexpr(-160.0)


def matrix_options(card: Card) -> dict[str, int]:
    """On CDNA, the 16 x 16 instruction gives each wave whole rows of the state, so that it never passes through LDS."""
    return {"matrix_instr_nonkdim": 16} if card.family == "cdna" else {}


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
def fade_between(decay: tl.tensor, residue: tl.tensor) -> tl.tensor:
    """[i, j]: the part of token j that is left at token i, or 0 if i comes first. `residue` may be None."""
    token = tl.arange(0, decay.shape[0])
    exponent = decay[:, None] - decay[None, :]
    if residue is not None:
        exponent += residue[:, None] - residue[None, :]
    return tl.exp2(tl.where(token[:, None] >= token[None, :], exponent, -float("inf")))


@triton.jit
def product(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, OPERAND: tl.constexpr, FLIP: tl.constexpr = False
) -> tl.tensor:
    """a @ b + total, with operands rounded to OPERAND. `total` may be None. FLIP computes it as (b^T @ a^T)^T.

    A float32 operand is the sum of two bf16: 16 bits of precision and the whole range, on any card's matrix units.
    """
    if FLIP:
        a, b = b.T, a.T
        if total is not None:
            total = total.T
    if tl.float32 == OPERAND:
        a, b = a.to(tl.float32), b.to(tl.float32)
        a_high, b_high = _rounded(a, tl.bfloat16), _rounded(b, tl.bfloat16)
        total = dot(_rounded(a - a_high.to(tl.float32), tl.bfloat16), b_high, total)
        total = dot(a_high, _rounded(b - b_high.to(tl.float32), tl.bfloat16), total)
        total = dot(a_high, b_high, total)
    else:
        total = dot(_rounded(a, OPERAND), _rounded(b, OPERAND), total)
    if FLIP:
        total = total.T
    return total


@triton.jit
def _rounded(x: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    if x.dtype != OPERAND:
        if OPERAND == tl.bfloat16 and (INTERPRETED or is_hip()):
            # AMD cards round to bf16 in software. Sending ties away from zero takes one instruction, and to even four.
            x = ((x.to(tl.uint32, bitcast=True) + 0x8000) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        else:
            x = x.to(OPERAND)
    return x
