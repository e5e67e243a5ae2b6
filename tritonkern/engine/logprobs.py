"""Log-probabilities of the model's raw logits: a few numbers for each row are made on the device, and read back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonkern.engine.request import Logprob


def score(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """For logits [..., V] and `tokens` [...]: each token's log-probability, and the `top` ids with theirs."""
    logprobs = logits.log_softmax(-1)
    best = logprobs.topk(min(top, logits.shape[-1]))
    return logprobs.gather(-1, tokens.clamp(min=0)[..., None])[..., 0], best.indices, best.values


def as_logprobs(tokens: Sequence[int], scores: Sequence[Any], top: int) -> list[Logprob]:
    """`scores` are the lists of `score` for a run of rows, of which the first are those of `tokens`."""
    return [
        Logprob(token, own, list(zip(ids[:top], values[:top], strict=True)))
        for token, own, ids, values in zip(tokens, *scores, strict=False)
    ]
