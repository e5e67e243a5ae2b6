"""From a tile's number to its rows of x, of the weight and of the output.

A tile is BLOCK_M output rows that use one expert, by BLOCK_N of that expert's weight rows. An MoE takes its output rows
sorted by expert, so a tile covers a range of *positions* in the sorted order. With no sort, position m is row m.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonkern.quant.reading import PANEL, open_rows
from tritonkern.runtime.lang.nvidia import skips_needless_divisions

# Grouped ordering: this many tiles along M pass over the weight together, so both operands are reused from L2.
GROUP_M = tl.constexpr(4)


class RouteArgs(NamedTuple):
    """routing.py's `Routes` as a kernel argument. For a dense GEMM every field is None."""

    order: Any
    table: Any
    experts: int | None


class Problem(NamedTuple):
    """A GEMM's sizes, inside a kernel. Output row m reads row m // fanout of x."""

    M: tl.tensor
    N: tl.tensor
    K: tl.tensor
    fanout: tl.tensor
    k_steps: tl.tensor
    panels: tl.tensor  # of one expert's weight; a panel is 16 rows, stored together
    tiles_m: tl.tensor
    tiles_n: tl.tensor


class TileRange(NamedTuple):
    """A tile's index along N, and its positions: BLOCK_M from `begin`, but only those below `end`."""

    pid_n: tl.tensor
    expert: tl.tensor  # 0 if dense, and -1 for ids that name no expert
    begin: tl.tensor
    end: tl.tensor


class TileView(NamedTuple):
    """A `TileRange`'s fields, and what the main loop and the epilogue address with. Vectors are [BLOCK_M]."""

    pid_n: tl.tensor
    expert: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    first_panel: tl.tensor
    weights: tl.tuple  # a `Cursor` on the BLOCK_N weight rows
    mask_m: tl.tensor  # which positions are below `end`
    load_mask: tl.tensor  # the same, but a constant where BLOCK_M is 1
    out_rows: tl.tensor
    x_rows: tl.tensor


@triton.jit
def count_tiles_m(routes: tl.tuple, M: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    if routes.table is None:
        count = tl.cdiv(M, BLOCK_M)
    else:
        count = M if routes.order is None else tl.load(routes.table)
    return count


@triton.jit
def describe_problem(routes: tl.tuple, M: int, N: int, K: int, fanout: int, TILE: tl.constexpr) -> tl.tuple:
    k_steps, panels = tl.cdiv(K, TILE.BLOCK_K), tl.cdiv(N, PANEL)
    return Problem(M, N, K, fanout, k_steps, panels, count_tiles_m(routes, M, TILE.BLOCK_M), tl.cdiv(N, TILE.BLOCK_N))


@triton.jit
def locate_tile(
    tile_id: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, routes: tl.tuple, M: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """The `TileRange` of a tile."""
    order, table, experts = routes
    pid_n, pid_m = tile_id, 0 * tile_id
    if table is not None and order is None:
        pid_n, pid_m = tile_id // tiles_m, tile_id % tiles_m
    elif tiles_m > 1 if skips_needless_divisions() else True:
        first_m, in_group = tile_id // (tiles_n * GROUP_M) * GROUP_M, tile_id % (tiles_n * GROUP_M)
        group_size = tl.minimum(tiles_m - first_m, GROUP_M)
        pid_n, pid_m = in_group // group_size, first_m + in_group % group_size
    if table is None:  # dense
        expert, begin, end = 0 * tile_id, pid_m * BLOCK_M, M
    elif order is None:  # unsorted: a tile for each output row, and the table holds their expert ids
        expert, begin, end = tl.load(table + pid_m), pid_m, pid_m + 1
        expert = tl.where((expert >= 0) & (expert < experts), expert, -1).to(tl.int32)
    else:
        entry = table + 1 + 3 * pid_m
        expert, begin, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return TileRange(pid_n, expert, begin, end)


@triton.jit
def out_rows_at(routes: tl.tuple, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The output row at each position. Positions from `end` on repeat the last row, so that they are safe to read."""
    rows = tl.minimum(positions, end - 1)
    if routes.order is not None:
        rows = tl.load(routes.order + rows)
    return rows


@triton.jit
def x_rows_of(routes: tl.tuple, out_rows: tl.tensor, fanout: tl.tensor) -> tl.tensor:
    """The row of x that each output row reads. A dense GEMM's fanout is 1."""
    return out_rows if routes.table is None and skips_needless_divisions() else out_rows // fanout


@triton.jit
def open_tile(
    tile_id: tl.tensor, problem: tl.tuple, weight: tl.tuple, routes: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    """The `TileView` of a tile. Panels past the end of the weight repeat the last one; the epilogue masks them."""
    BLOCK_M: tl.constexpr = TILE.BLOCK_M
    BLOCK_N: tl.constexpr = TILE.BLOCK_N
    ROW_RUN: tl.constexpr = TILE.ROW_RUN
    pid_n, expert, begin, end = locate_tile(tile_id, problem.tiles_m, problem.tiles_n, routes, problem.M, BLOCK_M)
    first_panel, run_starts = pid_n * (BLOCK_N // PANEL), tl.arange(0, BLOCK_N // ROW_RUN) * ROW_RUN
    offs_m = tl.arange(0, BLOCK_M)
    if BLOCK_N < PANEL:
        first_panel, run_starts = pid_n * BLOCK_N // PANEL, run_starts + pid_n * BLOCK_N % PANEL
    run_panels = tl.minimum(run_starts // PANEL, problem.panels - 1 - first_panel)
    base_panel = tl.maximum(expert, 0) * problem.panels + first_panel
    weights = open_rows(weight, base_panel, run_panels, run_starts % PANEL, problem.K, ROW_RUN)
    mask_m = begin + offs_m < end
    # Loads of x are masked although they are in bounds: repeats of the last row would queue for one cache line.
    load_mask = tl.full((1,), True, tl.int1) if BLOCK_M == 1 else mask_m
    out_rows = out_rows_at(routes, begin + offs_m, end)
    x_rows = x_rows_of(routes, out_rows, problem.fanout)
    return TileView(pid_n, expert, begin, end, first_panel, weights, mask_m, load_mask, out_rows, x_rows)
