"""Sort a batch's slots by expert and cut them into tiles, on the device.

It is a stable counting sort. Each program takes a run of slots: `count_slots` counts its experts, and `place_slots`
works out from all the counts where its slots go. Ids that name no expert are sorted last, as expert -1.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch
from tritonkern.runtime.primitives import await_inputs

BLOCK = tl.constexpr(128)
MAX_RUNS = 128
MAX_EXPERTS = 4095


class Routes(NamedTuple):
    """`order` lists the slots, expert by expert. `table` holds the number of tiles, which is at most `max_tiles`,
    and then for each tile its expert, its first place in the order, and the end of that expert's places."""

    order: Tensor
    table: Tensor
    max_tiles: int


@triton.jit
def _load_bins(ids: tl.tensor, slot: tl.tensor, slots: tl.tensor, experts: tl.tensor) -> tl.tensor:
    expert = tl.load(ids + slot, slot < slots, other=-1)
    return tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)


@triton.jit
def _count(ids: tl.tensor, begin: tl.tensor, end: tl.tensor, experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(begin, end, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        counts += tl.histogram(_load_bins(ids, slot, end, experts), BINS, slot < end)
    return counts


@triton.jit(do_not_specialize=["slots", "run", "experts"])
def count_slots(ids: tl.tensor, counts: tl.tensor, slots: int, run: int, experts: int, BINS: tl.constexpr) -> None:
    await_inputs()
    begin = tl.program_id(0) * run
    own = _count(ids, begin, tl.minimum(begin + run, slots), experts, BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), own)


@triton.jit(do_not_specialize=["slots", "run", "experts", "tile"])
def place_slots(
    ids: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    slots: int,
    run: int,
    experts: int,
    tile: int,
    BINS: tl.constexpr,
) -> None:
    """With no `counts` there is one program, and it counts for itself."""
    await_inputs()
    program, lane = tl.program_id(0), tl.arange(0, BLOCK)
    seen = tl.zeros((BINS,), tl.int32)
    if counts is None:
        totals = _count(ids, 0, slots, experts, BINS)
    else:
        totals = seen
        for first in range(0, tl.num_programs(0), 8):
            for i in tl.static_range(8):
                other = tl.load(
                    counts + (first + i) * BINS + tl.arange(0, BINS), first + i < tl.num_programs(0), other=0
                )
                totals += other
                seen += tl.where(first + i < program, other, 0)
    tiles = tl.cdiv(totals, tile)
    starts, first_tiles = tl.cumsum(totals, 0) - totals, tl.cumsum(tiles, 0) - tiles
    if program == 0:
        tl.store(table, tl.sum(tiles))
    end = tl.minimum((program + 1) * run, slots)
    for start in range(program * run, end, BLOCK):
        slot = start + lane
        bins = _load_bins(ids, slot, end, experts)
        earlier = (bins[:, None] == bins[None, :]) & (lane[:, None] < lane[None, :])
        rank, begin = tl.gather(seen, bins, 0) + tl.sum(earlier.to(tl.int32), 0), tl.gather(starts, bins, 0)
        tl.store(order + begin + rank, slot, slot < end)
        entry = table + 1 + 3 * (tl.gather(first_tiles, bins, 0) + rank // tile)
        opens = (slot < end) & (rank % tile == 0)
        tl.store(entry, tl.where(bins < experts, bins, -1), opens)
        tl.store(entry + 1, begin + rank, opens)
        tl.store(entry + 2, begin + tl.gather(totals, bins, 0), opens)
        if start + BLOCK < end:
            seen += tl.histogram(bins, BINS)


def route(card: Card, expert_ids: Tensor, experts: int, tile: int) -> Routes:
    """Routes for tiles of `tile` slots. Slot t * top + i is choice i of token t."""
    ids, slots, bins = expert_ids.contiguous(), expert_ids.numel(), max(ceil_pow2(experts + 1), 64)
    max_tiles = min(slots, slots // tile + experts + 1)
    order, table = ids.new_empty(slots, dtype=torch.int32), ids.new_empty(1 + 3 * max_tiles, dtype=torch.int32)
    run = max(ceil_div(slots, MAX_RUNS * BLOCK.value), 1) * BLOCK.value
    runs, counts = ceil_div(slots, run), None
    if runs > 1:
        counts = ids.new_empty((runs, bins), dtype=torch.int32)
        launch(count_slots, card, (runs,), ids, counts, slots, run, experts, BINS=bins)
    launch(place_slots, card, (runs,), ids, counts, order, table, slots, run, experts, tile, BINS=bins, num_warps=4)
    return Routes(order, table, max_tiles)
