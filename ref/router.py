"""Choosing each token's experts."""

import torch
from torch import Tensor

from tritonkern.ref.precision import widen

SCORINGS = ("sigmoid", "softmax")
SMALLEST_SUM = 2.0**-14


def expert_scores(logits: Tensor, scoring: str) -> Tensor:
    return widen(logits).sigmoid() if scoring == "sigmoid" else widen(logits).softmax(-1)


def expert_weights(scores: Tensor, ids: Tensor, renormalise: bool, scale: float) -> Tensor:
    weights = scores.gather(-1, ids.long())
    return scale * (weights / weights.sum(-1, keepdim=True).clamp(min=SMALLEST_SUM) if renormalise else weights)


def choose_experts(
    logits: Tensor, bias: Tensor | None, top: int, scoring: str, renormalise: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The `top` experts by score + bias, in order of id, and their weights. On a tie the lowest id wins."""
    scores = expert_scores(logits, scoring)
    ranking = (scores if bias is None else scores + bias).argsort(dim=-1, descending=True, stable=True)
    ids = ranking[:, :top].sort().values
    return ids.to(torch.int32), expert_weights(scores, ids, renormalise, scale)
