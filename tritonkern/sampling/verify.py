"""`verify_drafts`: every part of a row of logits runs its own race, and one program for each sequence judges them."""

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
    LARGEST,
    TEMPERATURE,
    Distribution,
    clean_logits,
    kept_weights,
    load_logits,
    load_parts,
    load_raw_logits,
    own_part,
    weigh,
)
from tritonkern.sampling.settings import Sampling, row_seeds
from tritonkern.sampling.tiles import MAX_VOCABULARY, row_parts

FALLBACK = tl.constexpr(reference.FALLBACK)
LEAST_DRAFT_WEIGHT = tl.constexpr(reference.LEAST_DRAFT_WEIGHT)
NOT_FINITE = tl.constexpr(reference.NOT_FINITE)
PLACES_AT_ONCE = tl.constexpr(16)


@triton.jit
def _uniform(word: tl.tensor) -> tl.tensor:
    return tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def _clock(word: tl.tensor) -> tl.tensor:
    """-log(1 - u). An unlikely token wins only with a tiny u, which 1 - u would round away, so those take a series."""
    u = _uniform(word)
    return tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -tl.log(1 - u))


@triton.jit
def _total(totals: tl.tensor, row: tl.tensor, PARTS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """It is 1 or more, except in a row with no finite logit."""
    return tl.maximum(tl.sum(load_parts(totals, row, 0.0, PARTS, PADDED)), 1.0)


@triton.jit(do_not_specialize=["draft_tokens", "seeds", "positions", "drafts", "token_stride"])
def race_parts(
    logits: tl.tensor, peaks: tl.tensor, cuts: tl.tensor, totals: tl.tensor,
    draft_logits: tl.tensor, draft_peaks: tl.tensor, draft_cuts: tl.tensor, draft_totals: tl.tensor,
    draft_tokens: tl.tensor, settings: tl.tensor, seeds: tl.tensor, positions: tl.tensor,
    offsets: tl.tensor, best_scores: tl.tensor, best_ids: tl.tensor, drafts: int, token_stride: int,
    REQUIRE_FINITE: tl.constexpr,
    VOCABULARY: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """The first arguments are two Distributions. A draft that is kept by its odds gets an infinite score.

    A part's score is offsets + best_scores. Kept apart, a large logit cannot round a small temperature's noise away.
    """
    pdl_wait()
    row, ids = own_part(PART, PARTS)
    raw = load_raw_logits(logits, row, ids, VOCABULARY)
    scores, offset = clean_logits(raw), 0.0
    if settings is not None:
        temperature = tl.load(settings + TEMPERATURE)
        if temperature > 0:
            sequence, place = row // (drafts + 1), row % (drafts + 1)
            position = place if positions is None else place + tl.load(positions + sequence)
            zeros = tl.zeros_like(ids)
            words = tl.philox(tl.load(seeds + sequence), ids, zeros + position.to(tl.int32), zeros, zeros)
            if peaks is not None:
                p = kept_weights(scores, row, ids, settings, peaks, cuts, PARTS, PADDED)
                scores = tl.where(p > 0, scores, float("-inf"))
            if draft_logits is None:
                # The order of p / clock, with no need for the row's peak or total.
                offset = tl.maximum(tl.max(scores), -LARGEST)
                scores = (scores - offset) - temperature * tl.log(_clock(words[0]))
            else:
                token = tl.load(draft_tokens + sequence * token_stride + place, place < drafts, -1)
                p, q = p / _total(totals, row, PARTS, PADDED), tl.zeros_like(p)
                if (token >= 0) & (token < VOCABULARY):
                    draft_row = row - sequence
                    x = load_logits(draft_logits, draft_row, token, VOCABULARY)
                    if kept_weights(x, draft_row, ids, settings, draft_peaks, None, PARTS, PADDED) < LEAST_DRAFT_WEIGHT:
                        token = tl.full((), -1, token.dtype)
                    else:
                        row_logits = load_logits(draft_logits, draft_row, ids, VOCABULARY)
                        q = kept_weights(row_logits, draft_row, ids, settings, draft_peaks, draft_cuts, PARTS, PADDED)
                        q /= _total(draft_totals, draft_row, PARTS, PADDED)
                scores = (tl.maximum(p - q, 0.0) + FALLBACK * p) / _clock(words[1])
                scores = tl.where((ids == token) & (_uniform(words[2]) * q < p), float("inf"), scores)
    if REQUIRE_FINITE:
        broken = (ids < VOCABULARY) & ~(tl.abs(raw) <= LARGEST)
        scores, ids = tl.where(broken, float("inf"), scores), tl.where(broken, NOT_FINITE, ids)
    best = tl.max(scores)
    tl.store(offsets + tl.program_id(0), offset)
    tl.store(best_scores + tl.program_id(0), best)
    tl.store(best_ids + tl.program_id(0), tl.min(tl.where(scores == best, ids, VOCABULARY - 1)))


@triton.jit(do_not_specialize=["draft_tokens", "drafts", "token_stride"])
def accept_drafts(
    offsets: tl.tensor, best_scores: tl.tensor, best_ids: tl.tensor, draft_tokens: tl.tensor,
    tokens: tl.tensor, counts: tl.tensor, drafts: int, token_stride: int,
    VOCABULARY: tl.constexpr, PARTS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence keeps its winners up to the first that is not its draft."""
    pdl_wait()
    sequence, parts = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    last = drafts
    for first in range(0, drafts + 1, PLACES_AT_ONCE):
        places = first + tl.arange(0, PLACES_AT_ONCE)
        rows = sequence * (drafts + 1) + places
        cells, present = rows[:, None] * PARTS + parts, (places <= drafts)[:, None] & (parts < PARTS)
        scores, ids = tl.load(best_scores + cells, present, float("-inf")), tl.load(best_ids + cells, present, 0)
        offset = tl.load(offsets + cells, present, -LARGEST)
        scores += tl.maximum(offset - tl.max(offset, 1)[:, None], -LARGEST)
        drafted = tl.load(draft_tokens + sequence * token_stride + places, places < drafts, -1)
        winners = tl.min(tl.where(present & (scores == tl.max(scores, 1)[:, None]), ids, VOCABULARY - 1), 1)
        last = tl.min(tl.where((winners == drafted) & (winners >= 0), last, tl.minimum(places, last)))
        tl.store(tokens + rows, tl.where(places <= last, winners, -1), places <= drafts)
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
    batch, places, vocabulary = target_logits.shape
    props, rows = props_of(target_logits), target_logits.flatten(0, 1).contiguous()
    target, draft = Distribution(rows), Distribution()
    if settings is not None and draft_logits is not None:
        draft = weigh(draft_logits.flatten(0, 1).contiguous(), settings, False, True, is_draft=True)
    if settings is not None and (filtered or draft_logits is not None):
        target = weigh(rows, settings, filtered, draft_logits is not None)
    shape, (tokens, counts) = row_parts(props, vocabulary), _allocate(target_logits)
    programs = batch * places * shape["PARTS"]
    best = [tokens.new_empty(programs, dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32)]
    draft_tokens = draft_tokens if draft_tokens.stride(1) == 1 else draft_tokens.contiguous()
    sizes = places - 1, draft_tokens.stride(0)
    launch(
        race_parts, props, (programs,), *target, *draft, draft_tokens, settings, seeds, positions, *best, *sizes,
        REQUIRE_FINITE=require_finite, **shape,
    )  # fmt: skip
    launch(
        accept_drafts, props, (batch,), *best, draft_tokens, tokens, counts, *sizes,
        VOCABULARY=vocabulary, PARTS=shape["PARTS"], PADDED=shape["PADDED"],
    )  # fmt: skip
    return tokens, counts


# Generation calls this itself, with settings that stay on the device, so that its graphs serve every request.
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

    `seed` is a number, int64 [B], or None for torch's generator. Place j draws the noise of position positions[b] + j.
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
    settings = sampling.write(target_logits.new_empty(4, dtype=torch.float32))
    seeds = seed.contiguous() if isinstance(seed, Tensor) else row_seeds(seed, batch, device)
    draft_logits = draft_logits if drafts else None
    return verify(target_logits, draft_tokens, draft_logits, settings, seeds, positions, sampling.filtered, False)
