"""A row's probabilities under temperature, top-k, top-p and min-p, found without a sort.

A token's rank is an integer that orders tokens by logit, and equal logits by id. Top-k and top-p each keep the ranks
from some cut upwards. The cut is found DIGIT_BITS a launch: every part of the row tallies its tokens by their next
digit, and the next launch adds the tallies and picks the digit at which they reach the goal.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.runtime.lang.common import LOG2_E
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, launch, props_of
from tritonkern.sampling.tiles import row_parts

DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(1 << DIGIT_BITS.value)
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
TEMPERATURE, TOP_K, TOP_P, MIN_P = map(tl.constexpr, range(4))


class Distribution(NamedTuple):
    """`logits` [rows, V]; each part's largest logit and its sum of kept weights, [rows, parts]; and `cuts` [rows]."""

    logits: Tensor | None = None
    peaks: Tensor | None = None
    cuts: Tensor | None = None
    totals: Tensor | None = None


@triton.jit
def own_part(PART: tl.constexpr, PARTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row and token ids."""
    return (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * PART + tl.arange(0, PART)


@triton.jit
def load_raw_logits(logits: tl.tensor, row: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Padding is -inf."""
    return tl.load(logits + row * VOCABULARY + ids, ids < VOCABULARY, float("-inf")).to(tl.float32)


@triton.jit
def clean_logits(x: tl.tensor) -> tl.tensor:
    """NaN counts as -inf, and +inf as the largest float."""
    return tl.where(x == x, tl.minimum(x, LARGEST), float("-inf"))


@triton.jit
def load_logits(logits: tl.tensor, row: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return clean_logits(load_raw_logits(logits, row, ids, VOCABULARY))


@triton.jit
def load_parts(
    table: tl.tensor, row: tl.tensor, other: tl.constexpr, PARTS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    parts = tl.arange(0, PADDED)
    return tl.load(table + row * PARTS + parts, parts < PARTS, other)


@triton.jit
def _ranks(x: tl.tensor, ids: tl.tensor, IDS: tl.constexpr) -> tl.tensor:
    """The float's order times IDS, plus the id counted from the top. The two zeros get the same order."""
    bits = x.to(tl.int32, bitcast=True)
    order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 0x7FFFFFFF
    return order * IDS + (IDS - 1 - ids)


@triton.jit
def kept_weights(
    x: tl.tensor, row: tl.tensor, ids: tl.tensor, settings: tl.tensor, peaks: tl.tensor, cuts: tl.tensor,
    PARTS: tl.constexpr, PADDED: tl.constexpr, WITH_MIN_P: tl.constexpr = True,
) -> tl.tensor:  # fmt: skip
    """Probabilities relative to the likeliest token's. With `cuts`, they are 0 for the tokens that are filtered out."""
    peak = tl.maximum(tl.max(load_parts(peaks, row, float("-inf"), PARTS, PADDED)), -LARGEST)
    weights = tl.exp2((x - peak) * (LOG2_E / tl.load(settings + TEMPERATURE)))
    if cuts is not None:
        kept = _ranks(x, ids, PADDED * ids.shape[0]) >= tl.load(cuts + row)
        if WITH_MIN_P:
            kept &= weights >= tl.load(settings + MIN_P)
        weights = tl.where(kept, weights, 0.0)
    return weights


@triton.jit
def find_peaks(
    logits: tl.tensor, peaks: tl.tensor, IS_DRAFT: tl.constexpr,
    VOCABULARY: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """NaN or +inf in a draft's row gives it a maximum of +inf, and so a probability of 0 for every token."""
    pdl_wait()
    row, ids = own_part(PART, PARTS)
    x = load_raw_logits(logits, row, ids, VOCABULARY)
    x = tl.where(x == x, x, float("inf")) if IS_DRAFT else clean_logits(x)
    tl.store(peaks + tl.program_id(0), tl.max(x))


@triton.jit
def sum_weights(
    logits: tl.tensor, settings: tl.tensor, peaks: tl.tensor, cuts: tl.tensor, totals: tl.tensor,
    VOCABULARY: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    row, ids = own_part(PART, PARTS)
    x = load_logits(logits, row, ids, VOCABULARY)
    tl.store(totals + tl.program_id(0), tl.sum(kept_weights(x, row, ids, settings, peaks, cuts, PARTS, PADDED)))


@triton.jit(do_not_specialize=["step"])
def narrow_cut(
    logits: tl.tensor, settings: tl.tensor, peaks: tl.tensor, cuts: tl.tensor,
    tallies: tl.tensor, prefixes: tl.tensor, goals: tl.tensor, step: int, FILTER: tl.constexpr, STEPS: tl.constexpr,
    VOCABULARY: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Pick the digit that the step before tallied, then tally the next. Step STEPS raises the row's cut.

    `tallies` [rows, 2, PARTS, DIGITS], `prefixes` and `goals` [rows, 2] are read in one half and written in the other.
    """
    pdl_wait()
    goal = tl.load(settings + FILTER)
    if goal == (0 if FILTER == TOP_K else 1):
        return
    row, ids = own_part(PART, PARTS)
    part, digits, parts = tl.program_id(0) % PARTS, tl.arange(0, DIGITS), tl.arange(0, PADDED)[:, None]
    before, now = 2 * row + (step + 1) % 2, 2 * row + step % 2
    prefix = tl.zeros([], tl.int64)
    if step > 0:
        # reached[d] counts, or weighs, the tokens with this prefix whose next digit is d or more.
        reached = tl.sum(tl.load(tallies + (before * PARTS + parts) * DIGITS + digits[None, :], parts < PARTS, 0.0), 0)
        goal = tl.load(goals + before)
        if FILTER == TOP_P:
            goal = tl.where(step == 1, tl.maximum(goal * tl.max(reached), 0.5), goal)
        digit = tl.max(tl.where(reached >= goal, digits, 0))
        goal -= tl.sum(tl.where(digits == digit + 1, reached, 0.0))
        prefix = tl.load(prefixes + before) * DIGITS + digit
    if step == STEPS:
        if part == 0:
            tl.store(cuts + row, tl.maximum(tl.load(cuts + row), prefix))
        return
    tl.store(prefixes + now, prefix, part == 0)
    tl.store(goals + now, goal, part == 0)
    x = load_logits(logits, row, ids, VOCABULARY)
    leading = _ranks(x, ids, PADDED * PART) >> (DIGIT_BITS * (STEPS - 1 - step))
    weights = 1.0
    if FILTER == TOP_P:
        weights = kept_weights(x, row, ids, settings, peaks, cuts, PARTS, PADDED, False)
    weights = tl.where(leading >> DIGIT_BITS == prefix, weights, 0.0)
    reaching = (leading.to(tl.int32) & (DIGITS - 1))[None, :] >= digits[:, None]
    tl.store(tallies + (now * PARTS + part) * DIGITS + digits, tl.sum(tl.where(reaching, weights[None, :], 0.0), 1))


def weigh(logits: Tensor, settings: Tensor, filtered: bool, normalised: bool, is_draft: bool = False) -> Distribution:
    """Of contiguous logits [rows, V]. There are cuts only if `filtered`, and totals only if `normalised`."""
    props, rows = props_of(logits), len(logits)
    shape = row_parts(props, logits.shape[1])
    grid, peaks, cuts, totals = (rows * shape["PARTS"],), settings.new_empty((rows, shape["PARTS"])), None, None
    launch(find_peaks, props, grid, logits, peaks, IS_DRAFT=is_draft, **shape)
    if filtered:
        cuts = logits.new_zeros(rows, dtype=torch.int64)
        tallies = peaks.new_empty((rows, 2, shape["PARTS"], DIGITS.value))
        search = logits, settings, peaks, cuts, tallies, cuts.new_empty((rows, 2)), peaks.new_empty((rows, 2))
        steps = ceil_div(32 + (shape["PADDED"] * shape["PART"] - 1).bit_length(), DIGIT_BITS.value)
        for name in (TOP_K, TOP_P):
            for step in range(steps + 1):
                launch(narrow_cut, props, grid, *search, step, FILTER=name.value, STEPS=steps, **shape)
    if normalised:
        totals = torch.empty_like(peaks)
        launch(sum_weights, props, grid, logits, settings, peaks, cuts, totals, **shape)
    return Distribution(logits, peaks, cuts, totals)
