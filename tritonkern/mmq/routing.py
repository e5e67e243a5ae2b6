"""Sort an MoE batch's assignments by expert and cut them into tiles of BLOCK_M, on the device.

Assignment t * top_k + i is token t's i-th expert, and is also that row of the GEMM's output. The sort is a stable
counting sort. Each program takes a run of assignments: `count_assignments` makes its histogram of experts, and
`scatter_assignments` finds from all the histograms where its assignments go. A decode batch is sorted by one small
kernel. Ids that name no expert are sorted last, as expert -1.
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
MAX_EXPERTS = 4095


class Routes(NamedTuple):
    """`order` lists the assignments, expert by expert. `table` holds the number of tiles, at most `max_tiles`, and then
    three values for each tile: its expert, its first position in `order`, and the end of that expert's positions.

    With no `order`, each assignment is a tile of its own, and `table` holds the expert ids as they were given.
    """

    order: Tensor | None
    table: Tensor
    max_tiles: int


@triton.jit
def _load_bins(ids: tl.tensor, offs_m: tl.tensor, M: tl.tensor, experts: tl.tensor) -> tl.tensor:
    expert = tl.load(ids + offs_m, offs_m < M, other=-1)
    return tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)


@triton.jit
def _count_where(holds: tl.tensor) -> tl.tensor:
    return tl.sum(holds.to(tl.int32), 0)


@triton.jit
def _rank(bins: tl.tensor) -> tl.tensor:
    """How many earlier assignments of the block are in the same bin."""
    lane = tl.arange(0, bins.shape[0])
    return _count_where((bins[:, None] == bins[None, :]) & (lane[:, None] < lane[None, :]))


@triton.jit
def _write(
    order: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    block_m: tl.tensor,
    offs_m: tl.tensor,
    live: tl.tensor,
    bins: tl.tensor,
    rank: tl.tensor,
    begin: tl.tensor,
    size: tl.tensor,
    first_tile: tl.tensor,
) -> None:
    """Put each live assignment at position begin + rank. The first of a tile also writes the tile's entry."""
    tl.store(order + begin + rank, offs_m, live)
    entry, opens = table + 1 + 3 * (first_tile + rank // block_m), live & (rank % block_m == 0)
    tl.store(entry, tl.where(bins < experts, bins, -1), opens)
    tl.store(entry + 1, begin + rank, opens)
    tl.store(entry + 2, begin + size, opens)


@triton.jit(do_not_specialize=["M", "experts", "block_m"])
def sort_few_assignments(
    ids: tl.tensor, order: tl.tensor, table: tl.tensor, M: int, experts: int, block_m: int, COUNT: tl.constexpr
) -> None:
    """One program compares each of at most COUNT assignments with every other."""
    pdl_wait()
    offs_m = tl.arange(0, COUNT)
    bins = tl.where(offs_m < M, _load_bins(ids, offs_m, M, experts), experts + 1)
    rank, lower = _rank(bins), bins[:, None] < bins[None, :]
    opens = (offs_m < M) & (rank % block_m == 0)
    size, first_tile = _count_where(bins[:, None] == bins[None, :]), _count_where(lower & opens[:, None])
    _write(order, table, experts, block_m, offs_m, offs_m < M, bins, rank, _count_where(lower), size, first_tile)
    tl.store(table, _count_where(opens))


@triton.jit(do_not_specialize=["M", "run", "experts"])
def count_assignments(ids: tl.tensor, counts: tl.tensor, M: int, run: int, experts: int, BINS: tl.constexpr) -> None:
    pdl_wait()
    pid, histogram = tl.program_id(0), tl.zeros((BINS,), tl.int32)
    end = tl.minimum((pid + 1) * run, M)
    for start in range(pid * run, end, BLOCK):
        offs_m = start + tl.arange(0, BLOCK)
        histogram += tl.histogram(_load_bins(ids, offs_m, end, experts), BINS, offs_m < end)
    tl.store(counts + pid * BINS + tl.arange(0, BINS), histogram)


@triton.jit(do_not_specialize=["M", "run", "experts", "block_m"])
def scatter_assignments(
    ids: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    M: int,
    run: int,
    experts: int,
    block_m: int,
    BINS: tl.constexpr,
) -> None:
    pdl_wait()
    pid, programs = tl.program_id(0), tl.num_programs(0)
    seen, sizes = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, programs, 8):
        for i in tl.static_range(8):  # eight loads in flight
            other = tl.load(counts + (first + i) * BINS + tl.arange(0, BINS), first + i < programs, other=0)
            sizes += other
            seen += tl.where(first + i < pid, other, 0)
    tiles = tl.cdiv(sizes, block_m)
    starts, first_tiles = tl.cumsum(sizes, 0) - sizes, tl.cumsum(tiles, 0) - tiles
    if pid == 0:
        tl.store(table, tl.sum(tiles))
    end = tl.minimum((pid + 1) * run, M)
    for start in range(pid * run, end, BLOCK):
        offs_m = start + tl.arange(0, BLOCK)
        bins = _load_bins(ids, offs_m, end, experts)
        rank = tl.gather(seen, bins, 0) + _rank(bins)
        begin, size = tl.gather(starts, bins, 0), tl.gather(sizes, bins, 0)
        first_tile = tl.gather(first_tiles, bins, 0)
        _write(order, table, experts, block_m, offs_m, offs_m < end, bins, rank, begin, size, first_tile)
        if start + BLOCK < end:
            seen += tl.histogram(bins, BINS)


def route(props: DeviceProps, expert_ids: Tensor, experts: int, block_m: int, max_programs: int = 128) -> Routes:
    """The routes for expert_ids [T, top_k], by a sort of at most `max_programs` programs."""
    ids, M = expert_ids.contiguous(), expert_ids.numel()
    if block_m == 1 or len(expert_ids) == 1:  # sorting would group nothing: one token's experts differ
        return Routes(None, ids, M)
    max_tiles = min(M, M // block_m + experts + 1)
    order, table = ids.new_empty(M, dtype=torch.int32), ids.new_empty(1 + 3 * max_tiles, dtype=torch.int32)
    if BLOCK.value >= M:
        count = 32 if M <= 32 else BLOCK.value
        launch(sort_few_assignments, props, (min(M, 1),), ids, order, table, M, experts, block_m, COUNT=count)
    else:
        run, bins = ceil_div(M, max_programs * BLOCK.value) * BLOCK.value, max(ceil_pow2(experts + 1), 64)
        counts = ids.new_empty((ceil_div(M, run), bins), dtype=torch.int32)
        launch(count_assignments, props, (len(counts),), ids, counts, M, run, experts, BINS=bins)
        launch(
            scatter_assignments, props, (len(counts),), ids, counts, order, table, M, run, experts, block_m, BINS=bins
        )
    return Routes(order, table, max_tiles)
