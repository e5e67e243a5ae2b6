"""The GEMM kernels and their launcher: out [M, N] = x [M, K] @ W [N, K].T, where W is quantized.

M counts tokens. In an MoE it counts assignments of a token to an expert, and each uses its expert's W (routing.py).
The output is cut into tiles of BLOCK_M x BLOCK_N, and a step of the main loop covers BLOCK_K of K.

`matmul_kernel` gives each program one tile, or with split-K a part of one tile's K. All decoding (up to 64 tokens)
runs on it, and so does a prefill that does not use stream-K. `stream_k_matmul_kernel` spreads the steps of all tiles
evenly over a fixed number of programs. Both do the same for a tile:

    prologue.py   an earlier kernel has made x fp16, with a power-of-two scale for each row
    indexing.py   find the tile's rows of x and of W
    mainloop.py   dequantize a block of W to fp16, and acc += W @ x.T, so acc is float32 [BLOCK_N, BLOCK_M]
    epilogue.py   multiply by x's scales, apply any activation, and store
    reduce.py     or, if programs share the tile: store acc, for a second kernel to add up and run the epilogue on

Decoding has too few tiles to fill a GPU, so its warps also divide each step's K between them (sliced_k.py).
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.mmq.epilogue import Epilogue, Output, load_x_scales, store_tile
from tritonkern.mmq.indexing import RouteArgs, describe_problem, open_tile
from tritonkern.mmq.mainloop import mainloop
from tritonkern.mmq.prologue import PreparedInput
from tritonkern.mmq.reduce import MAX_REDUCE_M, store_partial, sum_partials
from tritonkern.mmq.routing import Routes
from tritonkern.mmq.schedule import Split, stream_k_plan, stream_k_tiles, stream_k_work
from tritonkern.mmq.tiles import Tile, launch_options, reduce_warps
from tritonkern.quant.layout import layout_of
from tritonkern.quant.nvidia import prefetch_panels
from tritonkern.quant.packing import kernel_operand
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.lang.nvidia import has_pdl, has_spare_registers, pdl_launch_dependents, pdl_wait
from tritonkern.runtime.launch import ceil_div, launch


@triton.jit(do_not_specialize=["M", "fanout", "split_k", "prefetch"])
def matmul_kernel(
    weight: tl.tuple,
    x: tl.tensor,
    x_blocks: tl.tuple,
    output: tl.tuple,
    partials: tl.tensor,
    routes: tl.tuple,
    M: int,
    fanout: int,
    N: int,
    split_k: int,
    K: int,
    prefetch: int,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEGREE: tl.constexpr,
) -> None:
    """Program p computes tile p // split_k, over every split_k-th step of K from step p % split_k.

    The tuples are a `PackedWeight`, `Q8Blocks` or None, `Output` and `RouteArgs`. TILE is a `TileConstants`, and
    LAYOUT the weight's format. Output row m reads row m // fanout of x. Without split-K, `partials` is None.
    """
    # With programmatic dependent launch, a dense tile is found and prefetched while the previous kernel still runs.
    STARTS_EARLY: tl.constexpr = has_pdl() and routes.table is None
    if not STARTS_EARLY:
        pdl_wait(False)
    pid = tl.program_id(0)
    problem = describe_problem(routes, M, N, K, fanout, TILE)
    splits = 1 if partials is None else split_k
    # An MoE's grid is an upper bound, so this loop runs once or not at all.
    has_tile = 1 if STARTS_EARLY else (pid // splits < problem.tiles_m * problem.tiles_n).to(tl.int32)
    for _ in tl.range(has_tile, disable_licm=True):
        tile_id, first_step = pid // splits, pid % splits
        tile = open_tile(tile_id, problem, weight, routes, TILE)
        if STARTS_EARLY:
            if TILE.PREFETCH and first_step == 0:
                prefetch_panels(weight, tile.first_panel, problem.panels, prefetch, TILE.BLOCK_N)
            pdl_wait(False)
        end_step = _end_step(tile, routes, first_step, problem.k_steps)
        x_scales = load_x_scales(output, tile.x_rows) if has_spare_registers() else None
        acc = mainloop(tile, x, x_blocks, M // fanout, first_step, end_step, splits, LAYOUT, TILE)
        pdl_launch_dependents()
        if partials is None:
            store_tile(acc, x_scales, output, tile, problem, routes, ACTIVATION, DEGREE)
        else:
            store_partial(acc, partials, pid, tile.mask_m)


@triton.jit(do_not_specialize=["M", "fanout", "programs"])
def stream_k_matmul_kernel(
    weight: tl.tuple,
    x: tl.tensor,
    x_blocks: tl.tuple,
    output: tl.tuple,
    partials: tl.tensor,
    routes: tl.tuple,
    M: int,
    fanout: int,
    N: int,
    programs: int,
    K: int,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEGREE: tl.constexpr,
) -> None:
    """Each of the `programs` computes whole tiles, and then its steps of the shared ones. See `matmul_kernel`."""
    pdl_wait(False)
    pid = tl.program_id(0)
    problem = describe_problem(routes, M, N, K, fanout, TILE)
    plan = stream_k_plan(problem.tiles_m * problem.tiles_n, problem.k_steps, programs)
    own = stream_k_tiles(pid, programs, plan, problem)
    for i in tl.range(own.shared + own.whole, disable_licm=True):
        work = stream_k_work(i, pid, programs, plan, own, problem.k_steps)
        tile = open_tile(work.tile_id, problem, weight, routes, TILE)
        end_step = _end_step(tile, routes, work.first_step, work.end_step)
        x_scales = load_x_scales(output, tile.x_rows) if has_spare_registers() else None
        acc = mainloop(tile, x, x_blocks, M // fanout, work.first_step, end_step, 1, LAYOUT, TILE)
        pdl_launch_dependents()
        if i >= own.whole:
            store_partial(acc, partials, pid + work.shared_tile, tile.mask_m)
        else:
            store_tile(acc, x_scales, output, tile, problem, routes, ACTIVATION, DEGREE)


@triton.jit
def _end_step(tile: tl.tuple, routes: tl.tuple, first_step: tl.tensor, end_step: tl.tensor) -> tl.tensor:
    """A tile of no expert is stored as zeros, so it runs only the one step that the main loop requires."""
    if routes.table is not None:
        end_step = tl.where(tile.expert < 0, first_step + 1, end_step)
    return end_step


@lru_cache(maxsize=4096)
def _options(
    props: DeviceProps,
    tile: Tile,
    stream_k: bool,
    ggml_type: int,
    K: int,
    int8: bool,
    activation: str | None,
    degree: int,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The constexprs and launch options of the GEMM kernel, and those of `sum_partials`."""
    epilogue = {"ACTIVATION": activation, "DEGREE": degree}
    gemm = {"LAYOUT": layout_of(ggml_type), "TILE": tile.constants(K)} | launch_options(props, tile, int8)
    reduce = {"BLOCK_M": tile.block_m, "BLOCK_N": tile.block_n, "REDUCE_M": min(MAX_REDUCE_M, tile.block_m)}
    return gemm | epilogue, reduce | epilogue | {"STREAM_K": stream_k, "num_warps": reduce_warps(props, tile)}


def launch_matmul(
    props: DeviceProps,
    x: PreparedInput,
    data: Tensor,
    ggml_type: int,
    out: Tensor,
    tile: Tile,
    split: Split,
    routes: Routes | None = None,
    epilogue: Epilogue = Epilogue(),  # noqa: B008
) -> None:
    """Fill the contiguous out [M, N] from x [M / fanout, K] and a `QuantWeight`'s `data`."""
    N, (x_rows, K) = out.shape[-1], x.values.shape
    if x_rows == 0 or (M := out.numel() // N) == 0:
        return
    order, table, tiles_m = routes or (None, None, ceil_div(M, tile.block_m))
    tiles, k_steps = tiles_m * ceil_div(N, tile.block_n), ceil_div(K, tile.block_k)
    if stream_k := split.stream_k_programs > 0:
        programs = sharers = split.stream_k_programs
        shared_tiles = min(tiles, programs) if routes else tiles % programs  # an MoE's `tiles` is an upper bound
        partial_count = programs + shared_tiles if shared_tiles else 1
    else:
        sharers, shared_tiles = max(min(split.split_k, k_steps), 1), tiles
        programs = partial_count = tiles * sharers
    partials = out.new_empty(partial_count, tile.block_m, tile.block_n, dtype=torch.float32) if any(split) else None

    inputs = kernel_operand(data, ggml_type, K), x.values, x.blocks
    output = Output(out, x.scales, epilogue.gates, epilogue.weight_bounds, epilogue.out_scales)
    common = output, partials, RouteArgs(order, table, data.shape[0] if routes else None), M, M // x_rows, N, sharers
    gemm_options, reduce_options = _options(
        props, tile, stream_k, ggml_type, K, x.blocks is not None, epilogue.activation, epilogue.degree
    )
    if stream_k:
        launch(stream_k_matmul_kernel, props, (programs,), *inputs, *common, K, **gemm_options)
    else:
        launch(matmul_kernel, props, (programs,), *inputs, *common, K, tile.prefetch, **gemm_options)
    if partials is not None:
        grid = shared_tiles, ceil_div(min(tile.block_m, M), MAX_REDUCE_M)
        launch(sum_partials, props, grid, *common, k_steps, **reduce_options)
