"""The maths that both chunked scans use: softplus, decays within a chunk, and a dot for any input type."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from tritonkern.recurrent.nvidia import wgmma_causal_mask
from tritonkern.runtime.lang.amd import pinned, to_bf16_ties_away
from tritonkern.runtime.lang.common import INTERPRETED, LOG2_E, dot

# 2^-160 is zero in float32. A token's log2 decay is clamped to this, so that it does not swamp the cumulative sum.
STRONGEST_DECAY = tl.constexpr(-160.0)


class CumulativeDecay(NamedTuple):
    """For each token of a chunk, in log2."""

    from_start: tl.tensor  # the decay from the chunk's start, up to and including the token
    residue: tl.tensor  # what rounding `from_start` to float32 lost
    to_end: tl.tensor  # the decay of the tokens after it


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
def cumulative_decay(log_decay: tl.tensor, PRECISE: tl.constexpr) -> CumulativeDecay:
    """The cumulative sums of natural-log decays [..., CHUNK].

    A weak decay that follows strong ones is the difference of two large sums. In float32 that is good to about 1e-3,
    which serves bf16 inputs. PRECISE sums in float64.
    """
    log_decay *= LOG2_E
    terms = tl.where(log_decay < STRONGEST_DECAY, STRONGEST_DECAY, log_decay).to(tl.float64 if PRECISE else tl.float32)
    axis: tl.constexpr = len(terms.shape) - 1
    running = tl.cumsum(terms, axis)
    rounded = running.to(tl.float32)
    residue = (running - rounded).to(tl.float32)
    return CumulativeDecay(rounded, residue, (tl.sum(terms, axis, keep_dims=True) - running).to(tl.float32))


@triton.jit
def decay_matrix(log2_decay: tl.tensor, residue: tl.tensor, WGMMA_MASK: tl.constexpr = False) -> tl.tensor:
    """[j, i]: the decay from token j to token i, 2^(log2_decay[i] - log2_decay[j]), or 0 if i < j.

    The arguments are a CumulativeDecay's `from_start` and `residue`. `residue` may be None.
    """
    token = tl.arange(0, log2_decay.shape[0])
    exponent = log2_decay[None, :] - log2_decay[:, None]
    if residue is not None:
        exponent += residue[None, :] - residue[:, None]
    j, i = token[:, None], token[None, :]
    is_past = wgmma_causal_mask(j, i) if WGMMA_MASK else j <= i
    return tl.exp2(tl.where(is_past, exponent, -float("inf")))


@triton.jit
def chunk_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DOT_DTYPE: tl.constexpr) -> tl.tensor:
    """a @ b + acc, with operands rounded to DOT_DTYPE. `acc` may be None.

    float32 means bf16x3: each operand is split into a high and a low bf16, and three dots stand for one. That gives 16
    bits of precision and float32's range, on any GPU's matrix cores.
    """
    if DOT_DTYPE.is_fp32():
        a_high, a_low = _split_bf16(a)
        b_high, b_low = _split_bf16(b)
        b_high, b_low = pinned_16bit(b_high), pinned_16bit(b_low)
        acc = dot(a_high, b_high, dot(a_high, b_low, dot(a_low, b_high, acc)))
    else:
        acc = dot(_rounded(a, DOT_DTYPE), _rounded(b, DOT_DTYPE), acc)
    return acc


@triton.jit
def _split_bf16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = x.to(tl.float32)
    high = _rounded(x, tl.bfloat16)
    return high, _rounded(x - high.to(tl.float32), tl.bfloat16)


@triton.jit
def pinned_16bit(x: tl.tensor) -> tl.tensor:
    """16-bit x, computed before its layout conversion. Triton's AMD backend would have every wave compute all of it."""
    return pinned(x.to(tl.int16, bitcast=True)).to(x.dtype, bitcast=True)


@triton.jit
def _rounded(x: tl.tensor, DOT_DTYPE: tl.constexpr) -> tl.tensor:
    if x.dtype != DOT_DTYPE:
        if DOT_DTYPE.is_bf16() and (INTERPRETED or is_hip()):
            x = to_bf16_ties_away(x)
        else:
            x = x.to(DOT_DTYPE)
    return x
