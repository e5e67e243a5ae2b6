"""The maths that both chunked scans use: gates, decays within a chunk, and matrix products of any precision."""

import triton
import triton.language as tl

from tritonkern.runtime.primitives import LOG2_E, dot, narrow

# Keys (SSD's state_dim) are held whole by one program.
MAX_KEYS = 512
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
def running_decay(log_decay: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For natural-log decays [..., CHUNK]: their running sum in base 2, what its rounding lost, and the sum after each.

    Sums run in float64, because a weak decay that follows strong ones is the difference of two large sums.
    """
    log_decay *= LOG2_E
    wide = tl.where(log_decay < STRONGEST_DECAY, STRONGEST_DECAY, log_decay).to(tl.float64)
    axis: tl.constexpr = len(wide.shape) - 1
    running = tl.cumsum(wide, axis)
    rounded = running.to(tl.float32)
    return rounded, (running - rounded).to(tl.float32), (tl.sum(wide, axis, keep_dims=True) - running).to(tl.float32)


@triton.jit
def fade_between(decay: tl.tensor, residue: tl.tensor) -> tl.tensor:
    """[j, i]: the part of token j that is left at token i, and 0 if i comes first. `residue` may be None."""
    token = tl.arange(0, decay.shape[0])
    exponent = decay[None, :] - decay[:, None]
    if residue is not None:
        exponent += residue[None, :] - residue[:, None]
    return tl.exp2(tl.where(token[:, None] <= token[None, :], exponent, -float("inf")))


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
        a_high, b_high = narrow(a, tl.bfloat16), narrow(b, tl.bfloat16)
        total = dot(narrow(a - a_high.to(tl.float32), tl.bfloat16), b_high, total)
        total = dot(a_high, narrow(b - b_high.to(tl.float32), tl.bfloat16), total)
        total = dot(a_high, b_high, total)
    else:
        total = dot(_rounded(a, OPERAND), _rounded(b, OPERAND), total)
    if FLIP:
        total = total.T
    return total


@triton.jit
def _rounded(x: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    if x.dtype != OPERAND:
        x = narrow(x, OPERAND)
    return x


@triton.jit
def chunk_pointers(
    rows: tl.tensor, stride: tl.tensor, first: tl.tensor, columns: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """Pointers to `columns` of the CHUNK tokens from `first` on."""
    return rows + first.to(tl.int64) * stride + (tl.arange(0, CHUNK)[:, None] * stride + columns[None, :])


@triton.jit
def chunk_mask(count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Which of [CHUNK, columns] lie within `count` tokens of WIDTH."""
    mask = tl.arange(0, CHUNK)[:, None] < count
    if tl.constexpr(WIDTH) % columns.shape[0] != 0:
        mask &= columns[None, :] < WIDTH
    return mask
