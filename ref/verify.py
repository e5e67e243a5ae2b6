"""Logit processors, sampling, the acceptance of drafts, and the end of a request.

Sampling is Gumbel-max: argmax of p[i] / E[i], with independent E[i] ~ Exp(1), is a sample of p. E depends on a seed,
the position and the token alone, so drafts without logits never change the outcome.
"""

from typing import Any

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
# The target's weight in the residual after a rejection. It decides only when rounding leaves nothing else.
FALLBACK = 1e-20
# A draft this much less likely than its row's likeliest token was not drawn from that row, so the row is ignored.
LEAST_DRAFT_WEIGHT = 2.0**-40
# With `require_finite`, this stands for the token for a row of logits that holds NaN or an infinity.
NOT_FINITE = -2
# What the logit processors give a token that a grammar forbids, and at least any other. Both are finite.
FORBIDDEN = -torch.finfo(torch.float32).max
LEAST_LOGIT = FORBIDDEN / 2


def philox(seeds: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    """Philox-4x32-10 (Salmon et al., 2011) of the counter (first, second, 0, 0), as four words in int64."""
    low, high = seeds & WORD, (seeds >> 32) & WORD
    a, b, c, d = first & WORD, second & WORD, torch.zeros_like(first), torch.zeros_like(first)
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = ((right >> 32) ^ b ^ low) & WORD, right & WORD, ((left >> 32) ^ d ^ high) & WORD, left & WORD
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a, b, c, d


def _clean(logits: Tensor) -> Tensor:
    return logits.double().nan_to_num(-torch.inf, torch.finfo(torch.float32).max, -torch.inf)


def probabilities(logits: Tensor, temperature: float, top_k: int = 0, top_p: float = 1, min_p: float = 0) -> Tensor:
    """Temperature first, then top-k (0 is off), top-p and min-p. Of equal logits, the lowest id ranks first."""
    logits, ids = _clean(logits).sort(dim=-1, descending=True, stable=True)
    weights = ((logits - logits[..., :1]) / temperature).exp().nan_to_num(0)
    if top_k:
        weights[..., top_k:] = 0
    if top_p < 1:
        weights[..., 1:] *= weights.cumsum(-1)[..., :-1] < top_p * weights.sum(-1, keepdim=True)
    weights *= weights >= min_p
    return torch.zeros_like(weights).scatter(-1, ids, weights / weights.sum(-1, keepdim=True).clamp(min=1))


def process_logits(
    logits: Tensor, drafts: Tensor, slots: Tensor, settings: Tensor, seen: Tensor, bias: Tensor, masks: Tensor
) -> Tensor:
    """Bias, penalties and a grammar's masks for logits [B, n + 1, V]. Row j counts drafts[:, :j] as part of the reply.

    `settings` [B, 8] ends with the repetition, presence and frequency penalties, and whether `masks` [B, n + 1, V / 32]
    apply. `seen` [slots, V] is twice a token's count in the reply, plus 1 if it is in the prompt. `bias` is [slots, V].
    """
    ids, slots = torch.arange(logits.shape[2], device=logits.device), slots.clamp(min=0)
    repetition, presence, frequency, constrained = settings[:, 4:, None, None].unbind(1)
    seen = seen[slots, None] + 2 * torch.nn.functional.pad((drafts[..., None] == ids).cumsum(1), (0, 0, 1, 0))
    x = logits + bias[slots, None]
    x = x.where(seen == 0, (x / repetition).where(x > 0, x * repetition))
    x = (x - frequency * (seen // 2) - presence * (seen > 1)).clamp(LEAST_LOGIT, -FORBIDDEN)
    if constrained.any():
        x = x.where((constrained == 0) | (masks[..., ids // 32] >> ids % 32 & 1 == 1), FORBIDDEN)
    return x.where(logits.isfinite(), logits)


def verify_drafts(
    target_logits: Tensor,
    draft_tokens: Tensor,
    draft_logits: Tensor | None,
    settings: Tensor | None,
    seeds: Tensor | None,
    positions: Tensor | None,
    filtered: bool,
    require_finite: bool,
) -> tuple[Tensor, Tensor]:
    """`settings` starts with (temperature, top_k, top_p, min_p), of which the last three count only if `filtered`.

    It has a row for each sequence, or is one row for all, or is None for greedy decoding.
    """
    if settings is not None and settings.dim() > 1:
        batched = target_logits, draft_tokens, draft_logits, settings, seeds, positions
        results = []
        for row in range(len(settings)):
            one: list[Any] = [None if each is None else each[row : row + 1] for each in batched]
            results.append(
                verify_drafts(one[0], one[1], one[2], settings[row], one[4], one[5], filtered, require_finite)
            )
        return torch.cat([tokens for tokens, _ in results]), torch.cat([counts for _, counts in results])
    _, length, vocabulary = target_logits.shape
    ids, index = (torch.arange(size, device=target_logits.device) for size in (vocabulary, length))
    drafts = torch.nn.functional.pad(draft_tokens.long(), (0, 1), value=-1)
    scores = _clean(target_logits)
    if settings is not None and seeds is not None and settings[0] > 0:
        temperature, top_k, top_p, min_p = settings[:4].tolist()
        p = probabilities(scores, temperature, *((int(top_k), top_p, min_p) if filtered else ()))
        at = index if positions is None else positions[:, None] + index
        uniforms = [(word.double() + 0.5) / 2**32 for word in philox(seeds[:, None, None], ids, at[..., None])]
        if draft_logits is None:
            scores = p / -torch.log1p(-uniforms[0])
        else:
            # Keep a draft with probability p / q; otherwise draw from the residual max(p - q, 0).
            q = probabilities(draft_logits, temperature) * (draft_logits < torch.inf).all(-1, keepdim=True)
            q = torch.nn.functional.pad(q, (0, 0, 0, 1))
            drafted = (ids == drafts[..., None]) & (q > LEAST_DRAFT_WEIGHT * q.amax(-1, keepdim=True))
            q *= drafted.any(-1, keepdim=True)
            scores = ((p - q).clamp(min=0) + FALLBACK * p) / -torch.log1p(-uniforms[1])
            scores[drafted & (uniforms[2] * q < p)] = torch.inf
    samples = scores.argmax(-1)
    if require_finite:
        samples[~target_logits.isfinite().all(-1)] = NOT_FINITE
    counts = ((samples == drafts) & (samples >= 0)).cumprod(1).sum(1) + 1
    return samples.where(index < counts[:, None], -1), counts


def commit_tokens(
    tokens: Tensor,
    slots: Tensor,
    stops: Tensor,
    seen: Tensor,
    positions: Tensor,
    lengths: Tensor,
    limits: Tensor,
    kept: Tensor,
    latest: Tensor,
    counts: Tensor,
) -> None:
    kept.fill_(-1)
    counts.zero_()
    for row, sampled in enumerate(tokens.tolist()):
        for index, token in enumerate(sampled):
            if token == NOT_FINITE and positions[row] < limits[row]:
                kept[row, index], limits[row] = token, positions[row]
            if token < 0 or positions[row] >= limits[row]:
                break
            kept[row, index] = latest[row] = token
            counts[row] += 1
            positions[row] += 1
            seen[slots[row], token] += 2
            if stops[slots[row], token]:
                limits[row] = positions[row]
    lengths.copy_(positions - 1)
