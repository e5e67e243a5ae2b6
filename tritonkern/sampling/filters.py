"""Temperature, top-k, top-p and min-p over logits [rows, V], without a sort.

A token's weight is exp((logit - the row's maximum) / temperature): its probability before normalizing. Nothing of the
size of the logits is written. The kernels find a few numbers for each row, a Distribution, from which `kept_weights`
recomputes any token's weight. In each kernel, a program takes one block of BLOCK_V tokens of one row.

A token's sort key is an integer that orders tokens by logit, and equal logits by id. Top-k and top-p each keep the keys
from some threshold upwards, and a radix select finds that threshold, RADIX_BITS bits of the logit a launch. Every
block writes a histogram of the next digit of the logits that match the threshold's digits so far. The next launch adds
the histograms, and picks the highest digit at which they reach the target. Top-k counts tokens, and top-p adds the
weights of those that top-k kept. A prefix sum over the tokens that tie at that logit gives the threshold's id. Min-p
needs no search: it compares each weight with min_p.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.runtime.lang.common import LOG2_E
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import launch, props_of
from tritonkern.sampling.tiles import vocab_blocks

RADIX_BITS = tl.constexpr(4)
RADIX = tl.constexpr(1 << RADIX_BITS.value)
PASSES = tl.constexpr(32 // RADIX_BITS.value)
FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)
# Indices into a row of `settings`, which is `Sampling.row()` in float32.
TEMPERATURE, TOP_K, TOP_P, MIN_P = map(tl.constexpr, range(4))


class Distribution(NamedTuple):
    """What `kept_weights` needs. A field is None where the settings have no use for it."""

    logits: Tensor | None = None  # [rows, V]
    maxima: Tensor | None = None  # [rows, BLOCKS]: each block's largest logit
    thresholds: Tensor | None = None  # [rows]: the lowest sort key that top-k and top-p keep
    sums: Tensor | None = None  # [rows, BLOCKS]: each block's sum of kept weights


@triton.jit
def program_block(BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row and token ids."""
    return (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)


@triton.jit
def load_raw_logits(logits: tl.tensor, row: tl.tensor, ids: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    """Padding is -inf."""
    return tl.load(logits + row * VOCAB_SIZE + ids, ids < VOCAB_SIZE, float("-inf")).to(tl.float32)


@triton.jit
def clean_logits(x: tl.tensor) -> tl.tensor:
    """NaN counts as -inf, and +inf as the largest float."""
    return tl.where(x == x, tl.minimum(x, FLOAT_MAX), float("-inf"))


@triton.jit
def load_logits(logits: tl.tensor, row: tl.tensor, ids: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tensor:
    return clean_logits(load_raw_logits(logits, row, ids, VOCAB_SIZE))


@triton.jit
def load_per_block(
    table: tl.tensor, row: tl.tensor, other: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr
) -> tl.tensor:
    """One row of `table` [rows, BLOCKS], padded with `other`."""
    blocks = tl.arange(0, PADDED_BLOCKS)
    return tl.load(table + row * BLOCKS + blocks, blocks < BLOCKS, other)


@triton.jit
def _order(x: tl.tensor) -> tl.tensor:
    """A uint32 in the order of the floats x. It is the same for 0 and -0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.uint32, bitcast=True) + 0x7FFFFFFF


@triton.jit
def _sort_keys(order: tl.tensor, ids: tl.tensor, ID_RANGE: tl.constexpr) -> tl.tensor:
    """Of equal logits, the lower id has the larger key."""
    return order.to(tl.int64) * ID_RANGE + (ID_RANGE - 1 - ids)


@triton.jit
def kept_weights(
    x: tl.tensor, row: tl.tensor, ids: tl.tensor, settings: tl.tensor, maxima: tl.tensor, thresholds: tl.tensor,
    BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, WITH_MIN_P: tl.constexpr = True,
) -> tl.tensor:  # fmt: skip
    """The weights of the logits x of tokens `ids`. With `thresholds`, they are 0 for tokens that a filter drops."""
    row_max = tl.maximum(tl.max(load_per_block(maxima, row, float("-inf"), BLOCKS, PADDED_BLOCKS)), -FLOAT_MAX)
    weights = tl.exp2((x - row_max) * (LOG2_E / tl.load(settings + TEMPERATURE)))
    if thresholds is not None:
        kept = _sort_keys(_order(x), ids, PADDED_BLOCKS * ids.shape[0]) >= tl.load(thresholds + row)
        if WITH_MIN_P:
            kept &= weights >= tl.load(settings + MIN_P)
        weights = tl.where(kept, weights, 0.0)
    return weights


@triton.jit
def block_max_kernel(
    logits: tl.tensor, maxima: tl.tensor, IS_DRAFT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """NaN or +inf in a draft's row gives it a maximum of +inf, and so a probability of 0 for every token."""
    pdl_wait()
    row, ids = program_block(BLOCK_V, BLOCKS)
    x = load_raw_logits(logits, row, ids, VOCAB_SIZE)
    x = tl.where(x == x, x, float("inf")) if IS_DRAFT else clean_logits(x)
    tl.store(maxima + tl.program_id(0), tl.max(x))


@triton.jit(do_not_specialize=["length", "settings_stride"])
def block_sum_kernel(
    logits: tl.tensor, settings: tl.tensor, maxima: tl.tensor, thresholds: tl.tensor, sums: tl.tensor,
    length: int, settings_stride: int,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    row, ids = program_block(BLOCK_V, BLOCKS)
    settings += row // length * settings_stride
    x = load_logits(logits, row, ids, VOCAB_SIZE)
    tl.store(
        sums + tl.program_id(0), tl.sum(kept_weights(x, row, ids, settings, maxima, thresholds, BLOCKS, PADDED_BLOCKS))
    )


@triton.jit(do_not_specialize=["length", "settings_stride", "radix_pass"])
def radix_select_kernel(
    logits: tl.tensor, settings: tl.tensor, maxima: tl.tensor, thresholds: tl.tensor,
    histograms: tl.tensor, prefixes: tl.tensor, targets: tl.tensor,
    length: int, settings_stride: int, radix_pass: int, FILTER: tl.constexpr,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """One pass of the radix select for FILTER, which is TOP_K or TOP_P.

    Every program picks the same digit from the previous pass's histograms, and then writes its own histogram of the
    next digit. The last pass, number PASSES, then knows the logit, and the block in which the target is reached finds
    the id. It raises the row's threshold to the result.

    `prefixes` [rows, 2] holds the digits so far. `targets` [rows, 2] holds the count or weight that is still to be kept
    among the keys with that prefix. `histograms` [rows, 2, BLOCKS, RADIX] are cumulative, from the highest digit down.
    All three are double-buffered: a pass reads one half and writes the other.
    """
    pdl_wait()
    row, ids = program_block(BLOCK_V, BLOCKS)
    settings += row // length * settings_stride
    target = tl.load(settings + FILTER)
    # top_k = 0 and top_p = 1 keep every token.
    if target == (0 if FILTER == TOP_K else 1):
        return
    block, digits, blocks = tl.program_id(0) % BLOCKS, tl.arange(0, RADIX), tl.arange(0, PADDED_BLOCKS)
    before, now = 2 * row + (radix_pass + 1) % 2, 2 * row + radix_pass % 2
    x = load_logits(logits, row, ids, VOCAB_SIZE)
    order, weights = _order(x), tl.full([BLOCK_V], 1.0, tl.float32)
    # The last pass writes the threshold that `kept_weights` reads. To avoid a race, only the writer reads it there.
    if FILTER == TOP_P and radix_pass < PASSES:
        weights = kept_weights(x, row, ids, settings, maxima, thresholds, BLOCKS, PADDED_BLOCKS, False)
    earlier = histograms + (before * BLOCKS + blocks) * RADIX
    prefix = tl.zeros([], tl.int64)
    if radix_pass > 0:
        # reached[d] counts, or weighs, the tokens with this prefix whose next digit is d or more.
        reached = tl.sum(tl.load(earlier[:, None] + digits[None, :], blocks[:, None] < BLOCKS, 0.0), 0)
        target = tl.load(targets + before)
        if FILTER == TOP_P:
            # The first histogram covers the whole row, which turns top_p into a weight. The likeliest token weighs 1,
            # so a target of at least 0.5 keeps it.
            target = tl.where(radix_pass == 1, tl.maximum(target * tl.max(reached), 0.5), target)
        digit = tl.max(tl.where(reached >= target, digits, 0))
        # The tokens with a higher digit are all kept.
        target -= tl.sum(tl.where(digits == digit + 1, reached, 0.0))
        prefix = tl.load(prefixes + before) * RADIX + digit
        if radix_pass == PASSES:
            ties = tl.load(earlier + digit, blocks < BLOCKS, 0.0)
            ties -= tl.load(earlier + digit + 1, (blocks < BLOCKS) & (digit + 1 < RADIX), 0.0)
            last_block = tl.max(tl.where((ties > 0) & (tl.cumsum(ties, 0) - ties < target), blocks, 0))
            if block == last_block:
                if FILTER == TOP_P:
                    weights = kept_weights(x, row, ids, settings, maxima, thresholds, BLOCKS, PADDED_BLOCKS, False)
                target -= tl.sum(tl.where(blocks < block, ties, 0.0))
                tied = tl.where(order == prefix.to(tl.uint32), weights, 0.0)
                last_id = tl.max(tl.where((tied > 0) & (tl.cumsum(tied, 0) - tied < target), ids, 0))
                threshold = _sort_keys(prefix, last_id, PADDED_BLOCKS * BLOCK_V)
                tl.store(thresholds + row, tl.maximum(tl.load(thresholds + row), threshold))
    if radix_pass < PASSES:
        tl.store(prefixes + now, prefix, block == 0)
        tl.store(targets + now, target, block == 0)
        leading = order >> tl.cast((PASSES.value - 1 - radix_pass) * RADIX_BITS.value, tl.uint32)
        matching = tl.where(leading >> RADIX_BITS == prefix.to(tl.uint32), weights, 0.0)
        reaching = (leading & (RADIX - 1)).to(tl.int32)[None, :] >= digits[:, None]
        histogram = tl.sum(tl.where(reaching, matching[None, :], 0.0), 1)
        tl.store(histograms + (now * BLOCKS + block) * RADIX + digits, histogram)


def settings_stride(settings: Tensor | None) -> int:
    """`settings` has a row for each sequence, or is one row for all."""
    return settings.stride(0) if settings is not None and settings.dim() > 1 else 0


def filter_logits(
    logits: Tensor, settings: Tensor, filtered: bool, normalized: bool, is_draft: bool = False
) -> Distribution:
    """For logits [B, n, V]. There are thresholds only if `filtered`, and sums only if `normalized`."""
    lookup, logits = (logits.shape[1], settings_stride(settings)), logits.flatten(0, 1).contiguous()
    props, rows = props_of(logits), len(logits)
    shape = vocab_blocks(props, logits.shape[1])
    grid, maxima, thresholds, sums = (rows * shape["BLOCKS"],), settings.new_empty((rows, shape["BLOCKS"])), None, None
    launch(block_max_kernel, props, grid, logits, maxima, IS_DRAFT=is_draft, **shape)
    if filtered:
        thresholds = logits.new_zeros(rows, dtype=torch.int64)
        histograms = maxima.new_empty((rows, 2, shape["BLOCKS"], RADIX.value))
        search = histograms, thresholds.new_empty((rows, 2)), maxima.new_empty((rows, 2))
        for name in (TOP_K, TOP_P):
            for radix_pass in range(PASSES.value + 1):
                launch(
                    radix_select_kernel, props, grid, logits, settings, maxima, thresholds, *search,
                    *lookup, radix_pass, FILTER=name.value, **shape,
                )  # fmt: skip
    if normalized:
        sums = torch.empty_like(maxima)
        launch(block_sum_kernel, props, grid, logits, settings, maxima, thresholds, sums, *lookup, **shape)
    return Distribution(logits, maxima, thresholds, sums)
