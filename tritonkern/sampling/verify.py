"""Gumbel-max sampling over vocabulary blocks, and the acceptance of speculative drafts.

A sequence with n drafts has n + 1 rows of target logits, and a token is sampled from each row. The sequence keeps those
samples up to and including the first that differs from its draft. With n = 0 this is plain sampling.

Gumbel-max: with independent E[i] ~ Exp(1), argmax of p[i] / E[i] is a sample of p. That is the argmax of logit[i] -
temperature * log E[i], so it needs no softmax, and each block of the vocabulary can find its own best token. Greedy
decoding is the same with no noise. E[i] comes from Philox, keyed by the seed, with the token id and the position as its
counter. So drafts without logits never change which tokens come out.

With the drafts' logits it is speculative sampling. Let p be the target's distribution and q the draft's. The draft
token is accepted with probability min(1, p / q), and then gets an infinite score. Otherwise the sample comes from the
residual max(p - q, 0), again by Gumbel-max. Either way the token has the distribution p.

The launches are:

1. those of filters.py, only for top-k, top-p, min-p or draft logits;
2. gumbel_max_kernel, with a program for each block of each row, which writes the block's best score and token;
3. accept_drafts_kernel, with a program for each sequence, which reduces over the blocks and compares with the drafts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.ref import verify as reference
from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import launch, props_of
from tritonkern.runtime.registry import register
from tritonkern.sampling.filters import (
    FLOAT_MAX,
    TEMPERATURE,
    Distribution,
    clean_logits,
    filter_logits,
    kept_weights,
    load_logits,
    load_per_block,
    load_raw_logits,
    program_block,
    settings_stride,
)
from tritonkern.sampling.settings import Sampling, row_seeds
from tritonkern.sampling.tiles import MAX_VOCABULARY, vocab_blocks

FALLBACK = tl.constexpr(reference.FALLBACK)
LEAST_DRAFT_WEIGHT = tl.constexpr(reference.LEAST_DRAFT_WEIGHT)
NOT_FINITE = tl.constexpr(reference.NOT_FINITE)
BLOCK_ROWS = tl.constexpr(16)


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    """32 random bits as a float32 strictly between 0 and 1."""
    return tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def _exponential(word: tl.tensor) -> tl.tensor:
    """An Exp(1) variate, -log(1 - u).

    An unlikely token wins only with a tiny u, which 1 - u would round away, so a small u takes the Taylor series.
    """
    u = _uniform(word)
    return tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -tl.log(1 - u))


@triton.jit
def _row_sum(sums: tl.tensor, row: tl.tensor, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr) -> tl.tensor:
    """The sum of a row's kept weights. It is 1 or more, except in a row with no finite logit."""
    return tl.maximum(tl.sum(load_per_block(sums, row, 0.0, BLOCKS, PADDED_BLOCKS)), 1.0)


@triton.jit(do_not_specialize=["draft_tokens", "seeds", "positions", "drafts", "token_stride", "settings_stride"])
def gumbel_max_kernel(
    logits: tl.tensor, maxima: tl.tensor, thresholds: tl.tensor, sums: tl.tensor,
    draft_logits: tl.tensor, draft_maxima: tl.tensor, draft_thresholds: tl.tensor, draft_sums: tl.tensor,
    draft_tokens: tl.tensor, settings: tl.tensor, seeds: tl.tensor, positions: tl.tensor,
    score_bases: tl.tensor, best_scores: tl.tensor, best_ids: tl.tensor, drafts: int, token_stride: int,
    settings_stride: int, REQUIRE_FINITE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """The first eight arguments are the target's Distribution and the draft's. `settings` is None for greedy decoding.

    A block's score is score_bases + best_scores, both [rows, BLOCKS]. The base is the block's largest logit, or 0. It
    is kept apart so that a large logit cannot round a small temperature's noise away. With REQUIRE_FINITE, a row that
    holds NaN or an infinity gives the token NOT_FINITE.
    """
    pdl_wait()
    row, ids = program_block(BLOCK_V, BLOCKS)
    raw = load_raw_logits(logits, row, ids, VOCAB_SIZE)
    scores, score_base = clean_logits(raw), 0.0
    if settings is not None:
        sequence, index = row // (drafts + 1), row % (drafts + 1)
        settings += sequence * settings_stride
        temperature = tl.load(settings + TEMPERATURE)
        if temperature > 0:
            position = index if positions is None else index + tl.load(positions + sequence)
            zeros = tl.zeros_like(ids)
            sample_bits, residual_bits, accept_bits, _ = tl.philox(
                tl.load(seeds + sequence), ids, zeros + position.to(tl.int32), zeros, zeros
            )
            if maxima is not None:
                p = kept_weights(scores, row, ids, settings, maxima, thresholds, BLOCKS, PADDED_BLOCKS)
                scores = tl.where(p > 0, scores, float("-inf"))
            if draft_logits is None:
                # These scores have the order of p / E, and need neither the row's maximum nor its sum.
                score_base = tl.maximum(tl.max(scores), -FLOAT_MAX)
                scores = (scores - score_base) - temperature * tl.log(_exponential(sample_bits))
            else:
                # q stays 0, so that the sample comes from p, in the last row and where the draft is no token.
                token = tl.load(draft_tokens + sequence * token_stride + index, index < drafts, -1)
                p, q = p / _row_sum(sums, row, BLOCKS, PADDED_BLOCKS), tl.zeros_like(p)
                if (token >= 0) & (token < VOCAB_SIZE):
                    # The drafts have one row fewer for each sequence.
                    draft_row = row - sequence
                    x = load_logits(draft_logits, draft_row, token, VOCAB_SIZE)
                    if (
                        kept_weights(x, draft_row, ids, settings, draft_maxima, None, BLOCKS, PADDED_BLOCKS)
                        < LEAST_DRAFT_WEIGHT
                    ):
                        # So unlikely a token was not drawn from this row of draft logits, so both are ignored.
                        token = tl.full((), -1, token.dtype)
                    else:
                        row_logits = load_logits(draft_logits, draft_row, ids, VOCAB_SIZE)
                        q = kept_weights(
                            row_logits, draft_row, ids, settings, draft_maxima, draft_thresholds, BLOCKS, PADDED_BLOCKS
                        )
                        q /= _row_sum(draft_sums, draft_row, BLOCKS, PADDED_BLOCKS)
                # FALLBACK is tiny. It decides only when rounding leaves the residual all zero.
                scores = (tl.maximum(p - q, 0.0) + FALLBACK * p) / _exponential(residual_bits)
                scores = tl.where((ids == token) & (_uniform(accept_bits) * q < p), float("inf"), scores)
    if REQUIRE_FINITE:
        broken = (ids < VOCAB_SIZE) & ~(tl.abs(raw) <= FLOAT_MAX)
        scores, ids = tl.where(broken, float("inf"), scores), tl.where(broken, NOT_FINITE, ids)
    best = tl.max(scores)
    tl.store(score_bases + tl.program_id(0), score_base)
    tl.store(best_scores + tl.program_id(0), best)
    tl.store(best_ids + tl.program_id(0), tl.min(tl.where(scores == best, ids, VOCAB_SIZE - 1)))


@triton.jit(do_not_specialize=["draft_tokens", "drafts", "token_stride"])
def accept_drafts_kernel(
    score_bases: tl.tensor, best_scores: tl.tensor, best_ids: tl.tensor, draft_tokens: tl.tensor,
    tokens: tl.tensor, counts: tl.tensor, drafts: int, token_stride: int,
    VOCAB_SIZE: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `tokens` [B, drafts + 1], padded with -1, and `counts` [B]. On equal scores the lowest id wins."""
    pdl_wait()
    sequence, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS)[None, :]
    last = drafts  # the first row whose sample is not its draft, which is the last that is kept
    for first in range(0, drafts + 1, BLOCK_ROWS):
        indices = first + tl.arange(0, BLOCK_ROWS)
        rows = sequence * (drafts + 1) + indices
        cells, present = rows[:, None] * BLOCKS + blocks, (indices <= drafts)[:, None] & (blocks < BLOCKS)
        scores, ids = tl.load(best_scores + cells, present, float("-inf")), tl.load(best_ids + cells, present, 0)
        score_base = tl.load(score_bases + cells, present, -FLOAT_MAX)
        scores += tl.maximum(score_base - tl.max(score_base, 1)[:, None], -FLOAT_MAX)
        drafted = tl.load(draft_tokens + sequence * token_stride + indices, indices < drafts, -1)
        samples = tl.min(tl.where(present & (scores == tl.max(scores, 1)[:, None]), ids, VOCAB_SIZE - 1), 1)
        last = tl.min(tl.where((samples == drafted) & (samples >= 0), last, tl.minimum(indices, last)))
        tl.store(tokens + rows, tl.where(indices <= last, samples, -1), indices <= drafts)
    tl.store(counts + sequence, last + 1)


def _allocate(target_logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tokens = target_logits.new_empty(target_logits.shape[:2], dtype=torch.int64)
    return tokens, tokens.new_empty(target_logits.shape[:1])


def _launch(
    target_logits: Tensor,
    draft_tokens: Tensor,
    draft_logits: Tensor | None,
    settings: Tensor | None,
    seeds: Tensor | None,
    positions: Tensor | None,
    filtered: bool,
    require_finite: bool,
) -> tuple[Tensor, Tensor]:
    batch, length, vocabulary = target_logits.shape
    props, target_logits = props_of(target_logits), target_logits.contiguous()
    target, draft = Distribution(target_logits), Distribution()
    if settings is not None and draft_logits is not None:
        # The draft's distribution has the temperature, and no filter.
        draft = filter_logits(draft_logits, settings, filtered=False, normalized=True, is_draft=True)
    if settings is not None and (filtered or draft_logits is not None):
        target = filter_logits(target_logits, settings, filtered, normalized=draft_logits is not None)
    shape, (tokens, counts) = vocab_blocks(props, vocabulary), _allocate(target_logits)
    programs = batch * length * shape["BLOCKS"]
    best = [tokens.new_empty(programs, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32)]
    draft_tokens = draft_tokens if draft_tokens.stride(1) == 1 else draft_tokens.contiguous()
    sizes = length - 1, draft_tokens.stride(0)
    launch(
        gumbel_max_kernel, props, (programs,), *target, *draft, draft_tokens, settings, seeds, positions, *best, *sizes,
        settings_stride(settings), REQUIRE_FINITE=require_finite, **shape,
    )  # fmt: skip
    launch(
        accept_drafts_kernel, props, (batch,), *best, draft_tokens, tokens, counts, *sizes,
        VOCAB_SIZE=vocabulary, BLOCKS=shape["BLOCKS"], PADDED_BLOCKS=shape["PADDED_BLOCKS"],
    )  # fmt: skip
    return tokens, counts


# The engine calls this itself, with a row of settings for each request. They stay on the device, for its graphs.
verify = register("verify_drafts", _launch, reference.verify_drafts, _allocate)


def check_vocabulary(size: int) -> None:
    if not 1 <= size <= MAX_VOCABULARY:
        raise ValueError(f"the vocabulary has {size:,} tokens; expected 1 to {MAX_VOCABULARY:,}")


def verify_drafts(
    target_logits: Tensor,
    draft_tokens: Tensor,
    draft_logits: Tensor | None = None,
    temperature: float = 0.0,
    *,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    seed: int | Tensor | None = None,
    positions: Tensor | None = None,
    draft_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The accepted drafts and one more token: int64 tokens [B, n + 1], padded with -1, and their counts [B].

    target_logits is [B, n + 1, V] and draft_tokens [B, n]; n = 0 just samples. A draft ends after draft_lengths [B]
    tokens, or at an id outside the vocabulary. The tokens have the target's distribution. Give draft_logits [B, n, V]
    only if the drafts were drawn from softmax(draft_logits / temperature); more of them are then accepted.

    `seed` is a number, int64 [B], or None for torch's generator. Row j draws the noise of position positions[b] + j.
    """
    sampling = Sampling(temperature, top_k, top_p, min_p)
    check_tensor("draft_tokens", draft_tokens, ("B", "n"), INDICES)
    (batch, drafts), device = draft_tokens.shape, draft_tokens.device
    check_tensor("target_logits", target_logits, (batch, drafts + 1, "V"), device=device)
    check_vocabulary(target_logits.shape[2])
    if draft_logits is not None:
        check_tensor("draft_logits", draft_logits, (batch, drafts, target_logits.shape[2]), device=device)
    if isinstance(seed, Tensor):
        check_tensor("seed", seed, (batch,), (torch.int64,), device)
    if positions is not None:
        check_tensor("positions", positions, (batch,), INDICES, device)
        positions = positions.contiguous()
    if draft_lengths is not None:
        check_tensor("draft_lengths", draft_lengths, (batch,), INDICES, device)
        draft_tokens = draft_tokens.where(torch.arange(drafts, device=device) < draft_lengths[:, None], -1)
    if sampling.greedy:
        return verify(target_logits, draft_tokens, None, None, None, None, False, False)
    settings = target_logits.new_empty(4, dtype=torch.float32)
    for cell, value in zip(settings, sampling.row(), strict=False):
        cell.fill_(value)  # a copy from the host could not be captured in a graph
    seeds = seed.contiguous() if isinstance(seed, Tensor) else row_seeds(seed, batch, device)
    draft_logits = draft_logits if drafts else None
    return verify(target_logits, draft_tokens, draft_logits, settings, seeds, positions, sampling.filtered, False)
