"""MoE top-k routing: from router logits [T, experts] to each token's expert ids and weights, both [T, top_k]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.layers.arguments import packed_rows
from tritonkern.layers.tiles import row_warps
from tritonkern.ref import router as reference
from tritonkern.runtime.checks import check_choice, check_tensor
from tritonkern.runtime.lang.common import sigmoid
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_pow2, launch, props_of
from tritonkern.runtime.registry import register

SMALLEST_SUM = tl.constexpr(reference.SMALLEST_SUM)


@triton.jit
def _top_k_mask(x: tl.tensor, mask: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """True for exactly TOP_K of the elements in `mask`, whatever x holds. On a tie the lowest index wins.

    A radix select, one bit at a time, from the highest. It stops as soon as exactly TOP_K elements reach the threshold.
    """
    bits = x.to(tl.int32, bitcast=True)
    # These unsigned keys have the order of the floats. Padding gets the lowest, and loses ties by its index.
    keys = tl.where(mask, bits ^ ((bits >> 31) | -0x80000000), 0).to(tl.uint32, bitcast=True)
    threshold = tl.zeros([], tl.uint32)
    bit = tl.full([], 0x80000000, tl.uint32)
    while bit != 0:
        passing = tl.sum((keys >= (threshold | bit)).to(tl.int32))
        threshold = tl.where(passing >= TOP_K, threshold | bit, threshold)
        bit = tl.where(passing == TOP_K, 0, bit >> 1)
    above, tied = keys > threshold, keys == threshold
    return above | (tied & (tl.cumsum(tied.to(tl.int32)) <= TOP_K - tl.sum(above.to(tl.int32))))


@triton.jit
def choose_experts_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    stride: int,
    scale: float,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """One token a program. Up to 512 experts fit one warp, whose sums need no barrier."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK)
    mask = experts < EXPERTS
    scores = tl.load(logits + token * stride + experts, mask, float("-inf"))
    if SCORING == "sigmoid":
        scores = sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranked = scores
    if bias is not None:
        ranked += tl.load(bias + experts, mask, 0.0)
    chosen = _top_k_mask(ranked, mask, TOP_K)
    if RENORMALIZE:
        scale /= tl.maximum(tl.sum(tl.where(chosen, scores, 0.0)), SMALLEST_SUM)
    offsets = token * TOP_K + (tl.cumsum(chosen.to(tl.int32)) - 1)
    tl.store(ids + offsets, experts, chosen)
    tl.store(weights + offsets, scores * scale, chosen)


def _allocate(logits: Tensor, bias: Tensor | None, top: int, *_: object) -> tuple[Tensor, Tensor]:
    return logits.new_empty((logits.shape[0], top), dtype=torch.int32), logits.new_empty((logits.shape[0], top))


def _launch(
    logits: Tensor, bias: Tensor | None, top: int, scoring: str, renormalise: bool, scale: float
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    props, block, logits = props_of(logits), ceil_pow2(experts), packed_rows(logits)
    ids, weights = _allocate(logits, bias, top)
    launch(
        choose_experts_kernel, props, (tokens,), logits, bias, ids, weights, logits.stride(0), scale,
        EXPERTS=experts, BLOCK=block, TOP_K=top, SCORING=scoring, RENORMALIZE=renormalise,
        num_warps=row_warps(props, experts),
    )  # fmt: skip
    return ids, weights


_op = register("choose_experts", _launch, reference.choose_experts, _allocate)


def choose_experts(
    logits: Tensor, top: int, scoring: str, bias: Tensor | None = None, renormalise: bool = True, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """From float32 logits [T, experts]: int32 ids [T, top], in order of id, and float32 weights [T, top].

    `scoring` is "sigmoid" or "softmax". Experts are ranked by score + bias and weighted by the score alone.
    """
    check_tensor("logits", logits, ("tokens", "experts"), (torch.float32,))
    check_choice("scoring", scoring, reference.SCORINGS)
    if not 1 <= top <= logits.shape[1]:
        raise ValueError(f"top is {top}; expected 1 to {logits.shape[1]}, the number of experts")
    if bias is not None:
        check_tensor("bias", bias, logits.shape[1:], (torch.float32,), logits.device)
        bias = bias.contiguous()
    return _op(logits, bias, top, scoring, renormalise, scale)
