"""The second kernel of split-K and stream-K: add up a shared tile's partial sums, and run the epilogue.

`partials` is float32 [partial sum, BLOCK_M, BLOCK_N], numbered as in schedule.py, so a tile's are consecutive.
Program (t, j) takes the j-th REDUCE_M output rows of shared tile t.
"""

import triton
import triton.language as tl

from tritonkern.mmq.epilogue import epilogue, load_x_scales
from tritonkern.mmq.indexing import count_tiles_m, locate_tile, out_rows_at, x_rows_of
from tritonkern.mmq.schedule import stream_k_plan, stream_k_sharers
from tritonkern.runtime.lang.nvidia import has_pdl, pdl_wait

MAX_REDUCE_M = 8


@triton.jit
def _partial_ptrs(
    partials: tl.tensor, index: tl.tensor, offs_m: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """[BLOCK_N, offs_m] of one partial sum."""
    first = partials + tl.cast(index, tl.int64) * (BLOCK_N * BLOCK_M)
    return first + (offs_m[None, :] * BLOCK_N + tl.arange(0, BLOCK_N)[:, None])


@triton.jit
def store_partial(acc: tl.tensor, partials: tl.tensor, index: tl.tensor, mask_m: tl.tensor) -> None:
    """Write a GEMM program's acc [BLOCK_N, BLOCK_M] as partial sum `index`."""
    tl.store(
        _partial_ptrs(partials, index, tl.arange(0, acc.shape[1]), acc.shape[1], acc.shape[0]), acc, mask_m[None, :]
    )


@triton.jit
def _add_two(ptrs: tl.tensor, mask_m: tl.tensor, left: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The sum of the next two partial sums, or of as many as are `left`."""
    return tl.load(ptrs, mask_m[None, :] & (left > 0), 0.0) + tl.load(ptrs + SIZE, mask_m[None, :] & (left > 1), 0.0)


@triton.jit(do_not_specialize=["M", "fanout", "sharers", "k_steps"])
def sum_partials(
    output: tl.tuple,
    partials: tl.tensor,
    routes: tl.tuple,
    M: int,
    fanout: int,
    N: int,
    sharers: int,
    k_steps: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    REDUCE_M: tl.constexpr,
    STREAM_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEGREE: tl.constexpr,
) -> None:
    """`sharers` is the number of stream-K programs, or else the split-K factor.

    For up to eight partial sums, the order of adding is that of `sum_slices`. So split-K gives the bits of sliced-K.
    """
    # With programmatic dependent launch, a dense tile is found while the GEMM kernel still runs.
    STARTS_EARLY: tl.constexpr = has_pdl() and routes.table is None
    if not STARTS_EARLY:
        pdl_wait()
    SIZE: tl.constexpr = BLOCK_N * BLOCK_M
    shared_tile, offs_m = tl.program_id(0), tl.program_id(1) * REDUCE_M + tl.arange(0, REDUCE_M)
    tiles_m, tiles_n = count_tiles_m(routes, M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if STREAM_K:
        plan = stream_k_plan(tiles_m * tiles_n, k_steps, sharers)
        first, end = stream_k_sharers(shared_tile, plan, k_steps)
        tile_id, first, end = plan.whole_tiles + shared_tile, first + shared_tile, end + shared_tile
    else:
        tile_id, first, end = shared_tile, shared_tile * sharers, (shared_tile + 1) * sharers
    if tile_id < tiles_m * tiles_n:  # an MoE's grid is an upper bound
        tile = locate_tile(tile_id, tiles_m, tiles_n, routes, M, BLOCK_M)
        mask_m, out_rows = tile.begin + offs_m < tile.end, out_rows_at(routes, tile.begin + offs_m, tile.end)
        if STARTS_EARLY:
            pdl_wait()
        x_scales = load_x_scales(output, x_rows_of(routes, out_rows, fanout))
        acc = tl.zeros((BLOCK_N, REDUCE_M), tl.float32)
        for index in range(first, end, 4):  # four loads in flight
            ptrs, left = _partial_ptrs(partials, index, offs_m, BLOCK_M, BLOCK_N), end - index
            acc += _add_two(ptrs, mask_m, left, SIZE) + _add_two(ptrs + 2 * SIZE, mask_m, left - 2, SIZE)
        offs_n = tile.pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
        epilogue(acc, x_scales, output, tile.expert, offs_n, out_rows, mask_m, N, fanout, ACTIVATION, DEGREE)
