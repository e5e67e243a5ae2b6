"""Sort a batch's slots by expert and cut them into tiles, on the device.

It is a stable counting sort. Each program takes a run of slots: `count_slots` counts its experts, and `place_slots`
works out from all the counts where its slots go. A decode batch is sorted by one small kernel.
Ids that name no expert are sorted last, as expert -1.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch

BLOCK = tl.constexpr(128)
MAX_RUNS = 128
MAX_EXPERTS = 4095


class Routes(NamedTuple):
    """`order` lists the slots, expert by expert. `table` holds the number of tiles, which is at most `max_tiles`,
    and then for each tile its expert, its first place in the order, and the end of that expert's places.

    With no `order`, each slot is a tile of its own, and `table` holds the slots' ids as they were given.
    """

    order: Tensor | None
    table: Tensor
    max_tiles: int


@triton.jit
def _load_bins(ids: tl.tensor, slot: tl.tensor, slots: tl.tensor, experts: tl.tensor) -> tl.tensor:
    expert = tl.load(ids + slot, slot < slots, other=-1)
    return tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)


@triton.jit
def _count_where(holds: tl.tensor) -> tl.tensor:
    return tl.sum(holds.to(tl.int32), 0)


@triton.jit
def _rank(bins: tl.tensor) -> tl.tensor:
    """How many earlier slots of the block are in the same bin."""
    lane = tl.arange(0, bins.shape[0])
    return _count_where((bins[:, None] == bins[None, :]) & (lane[:, None] < lane[None, :]))


@triton.jit
def _write(
    routes: tl.tuple,
    slot: tl.tensor,
    live: tl.tensor,
    bins: tl.tensor,
    rank: tl.tensor,
    begin: tl.tensor,
    size: tl.tensor,
    first_tile: tl.tensor,
) -> None:
    """Put each live slot at place begin + rank. The first slot of a tile also writes the tile's entry."""
    order, table, experts, tile = routes
    tl.store(order + begin + rank, slot, live)
    entry, opens = table + 1 + 3 * (first_tile + rank // tile), live & (rank % tile == 0)
    tl.store(entry, tl.where(bins < experts, bins, -1), opens)
    tl.store(entry + 1, begin + rank, opens)
    tl.store(entry + 2, begin + size, opens)


@triton.jit(do_not_specialize=["slots", "experts", "tile"])
def place_few_slots(
    ids: tl.tensor, order: tl.tensor, table: tl.tensor, slots: int, experts: int, tile: int, COUNT: tl.constexpr
) -> None:
    """One program compares each of at most COUNT slots with every other."""
    pdl_wait()
    slot = tl.arange(0, COUNT)
    bins = tl.where(slot < slots, _load_bins(ids, slot, slots, experts), experts + 1)
    rank, lower = _rank(bins), bins[:, None] < bins[None, :]
    opens = (slot < slots) & (rank % tile == 0)
    size, first_tile = _count_where(bins[:, None] == bins[None, :]), _count_where(lower & opens[:, None])
    _write((order, table, experts, tile), slot, slot < slots, bins, rank, _count_where(lower), size, first_tile)
    tl.store(table, _count_where(opens))


@triton.jit(do_not_specialize=["slots", "run", "experts"])
def count_slots(ids: tl.tensor, counts: tl.tensor, slots: int, run: int, experts: int, BINS: tl.constexpr) -> None:
    pdl_wait()
    program, own = tl.program_id(0), tl.zeros((BINS,), tl.int32)
    end = tl.minimum((program + 1) * run, slots)
    for start in range(program * run, end, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        own += tl.histogram(_load_bins(ids, slot, end, experts), BINS, slot < end)
    tl.store(counts + program * BINS + tl.arange(0, BINS), own)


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
    pdl_wait()
    program, programs = tl.program_id(0), tl.num_programs(0)
    seen, sizes = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, programs, 8):
        for i in tl.static_range(8):  # eight loads in flight
            other = tl.load(counts + (first + i) * BINS + tl.arange(0, BINS), first + i < programs, other=0)
            sizes += other
            seen += tl.where(first + i < program, other, 0)
    tiles = tl.cdiv(sizes, tile)
    starts, first_tiles = tl.cumsum(sizes, 0) - sizes, tl.cumsum(tiles, 0) - tiles
    if program == 0:
        tl.store(table, tl.sum(tiles))
    end = tl.minimum((program + 1) * run, slots)
    for start in range(program * run, end, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        bins = _load_bins(ids, slot, end, experts)
        rank, begin, size = (
            tl.gather(seen, bins, 0) + _rank(bins),
            tl.gather(starts, bins, 0),
            tl.gather(sizes, bins, 0),
        )
        _write(
            (order, table, experts, tile), slot, slot < end, bins, rank, begin, size, tl.gather(first_tiles, bins, 0)
        )
        if start + BLOCK < end:
            seen += tl.histogram(bins, BINS)


def route(props: DeviceProps, expert_ids: Tensor, experts: int, tile: int) -> Routes:
    """Routes for tiles of `tile` slots. Slot t * top + i is choice i of token t."""
    ids, slots = expert_ids.contiguous(), expert_ids.numel()
    if tile == 1 or len(expert_ids) == 1:  # sorting would bring no slots together: one token's experts differ
        return Routes(None, ids, slots)
    max_tiles = min(slots, slots // tile + experts + 1)
    order, table = ids.new_empty(slots, dtype=torch.int32), ids.new_empty(1 + 3 * max_tiles, dtype=torch.int32)
    if slots <= BLOCK.value:
        launch(
            place_few_slots,
            props,
            (min(slots, 1),),
            ids,
            order,
            table,
            slots,
            experts,
            tile,
            COUNT=32 if slots <= 32 else BLOCK.value,
        )
    else:
        run, bins = ceil_div(slots, MAX_RUNS * BLOCK.value) * BLOCK.value, max(ceil_pow2(experts + 1), 64)
        counts = ids.new_empty((ceil_div(slots, run), bins), dtype=torch.int32)
        launch(count_slots, props, (len(counts),), ids, counts, slots, run, experts, BINS=bins)
        launch(place_slots, props, (len(counts),), ids, counts, order, table, slots, run, experts, tile, BINS=bins)
    return Routes(order, table, max_tiles)
