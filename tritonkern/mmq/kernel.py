"""The matmul kernel and its launcher, for dense and routed products alike. places.py defines slots and tiles."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.mmq.epilogue import Hidden, finish, partial_sums, scales_of, sum_partials
from tritonkern.mmq.mainloop import accumulate
from tritonkern.mmq.places import count_token_tiles, locate, slots_at, sources_of
from tritonkern.mmq.prologue import Operand
from tritonkern.mmq.routing import Routes
from tritonkern.mmq.schedule import Split, divide, shared_tiles
from tritonkern.mmq.tiles import Tile
from tritonkern.quant.layout import layout_of
from tritonkern.quant.packing import kernel_operand
from tritonkern.quant.reading import PANEL, open_rows, prefetch
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.lang.amd import pinned
from tritonkern.runtime.lang.nvidia import has_pdl, has_spare_registers, pdl_launch_dependents, pdl_wait
from tritonkern.runtime.launch import ceil_div, launch

SUM_TOKENS = 8


@triton.jit(do_not_specialize=["slots", "share", "count", "ahead"])
def multiply_tiles(
    weight: tl.tuple,
    x: tl.tensor,
    blocks: tl.tuple,
    result: tl.tuple,
    partials: tl.tensor,
    routes: tl.tuple,
    slots: int,
    share: int,
    rows: int,
    count: int,
    columns: int,
    ahead: int,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    STREAMED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    POWER: tl.constexpr,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    TAIL: tl.constexpr,
    STAGES: tl.constexpr,
    SLICES: tl.constexpr,
    RUN: tl.constexpr,
    ALONE: tl.constexpr,
    STRANDS: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> None:
    """Slot s reads row s // share of x. With `partials`, tiles are shared as stream_k.py describes.

    `count` is the number of programs if STREAMED, and else of a tile's parts. `ahead` is the share to `prefetch`.
    """
    order, table, _ = routes
    ONE_TILE: tl.constexpr = has_pdl() and table is None and not STREAMED  # it can be found before the inputs come
    if not ONE_TILE:
        pdl_wait(False)
    program, steps, panels = tl.program_id(0), tl.cdiv(columns, DEPTH), tl.cdiv(rows, PANEL)
    token_tiles, row_tiles = count_token_tiles(routes, slots, TOKENS), tl.cdiv(rows, ROWS)
    parts = 1 if partials is None or STREAMED else count
    if STREAMED:
        whole, span = divide(token_tiles * row_tiles, steps, count)
        rounds = whole // count
        first_shared, turns = shared_tiles(program, token_tiles * row_tiles - whole, span, steps)
        turns += rounds
    else:
        turns = 1 if ONE_TILE else (program // parts < token_tiles * row_tiles).to(tl.int32)
    for turn in tl.range(turns, disable_licm=True):
        if STREAMED:
            shared = first_shared + turn - rounds
            tile = tl.where(turn < rounds, turn * count + program, whole + shared)
            first_step = tl.where(turn < rounds, 0, tl.maximum(program * span - shared * steps, 0))
            end_step = tl.where(turn < rounds, steps, tl.minimum((program + 1) * span - shared * steps, steps))
        else:
            tile, first_step, end_step = program // parts, program % parts, steps
        row_tile, expert, begin, end = locate(tile, token_tiles, row_tiles, routes, slots, TOKENS)
        panel, run, token = row_tile * (ROWS // PANEL), tl.arange(0, ROWS // RUN) * RUN, tl.arange(0, TOKENS)
        if ROWS < PANEL:
            panel, run = row_tile * ROWS // PANEL, run + row_tile * ROWS % PANEL
        inside = tl.minimum(run // PANEL, panels - 1 - panel)
        at = open_rows(weight, tl.maximum(expert, 0) * panels + panel, inside, run % PANEL, columns, RUN)
        filled = begin + token < end
        read = tl.full((1,), True, tl.int1) if TOKENS == 1 else filled  # repeats of the last row would queue for it
        slot = slots_at(order, begin + token, end)
        source = sources_of(routes, slot, share)
        if ONE_TILE:
            if PREFETCHES and first_step == 0:
                for i in tl.static_range((ROWS + PANEL - 1) // PANEL):
                    prefetch(weight, tl.minimum(panel + i, panels - 1), ahead)
            pdl_wait(False)
        if table is not None:
            end_step = tl.where(expert < 0, first_step + 1, end_step)
        scale = (
            scales_of(result, source) if has_spare_registers() else None
        )  # AMD has no registers to hold it through the loop
        total = accumulate(
            at, x, blocks, source, read, slots // share, first_step, end_step, parts,
            LAYOUT, DEPTH, TAIL, STAGES, SLICES, ALONE, STRANDS,
        )  # fmt: skip
        pdl_launch_dependents()
        if partials is not None and (turn >= rounds if STREAMED else True):
            place = partial_sums(partials, program + shared if STREAMED else program, token, ROWS, TOKENS)
            tl.store(place, total, filled[None, :])
        else:
            row = row_tile * ROWS + tl.arange(0, ROWS)
            if (
                not has_spare_registers()
            ):  # nor the slots, or the addresses that LLVM would compute before the last step
                slot = slots_at(order, pinned(begin + token), end)
            finish(total, scale, result, expert, row, slot, filled, rows, share, ACTIVATION, POWER)


@lru_cache(maxsize=4096)
def _constants(
    props: DeviceProps,
    tile: Tile,
    split: Split,
    ggml_type: int,
    columns: int,
    integers: bool,
    activation: str | None,
    power: int,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `multiply_tiles` and of `sum_partials`."""
    shape: dict[str, Any] = {"ROWS": tile.rows, "TOKENS": tile.tokens, "STREAMED": split.programs > 0}
    shape |= {"ACTIVATION": activation, "POWER": power}
    loop = {"DEPTH": tile.depth, "STAGES": tile.stages, "SLICES": tile.slices, "ALONE": tile.resident == 1}
    loop |= {"STRANDS": tile.strands, "PREFETCHES": tile.ahead > 0}
    loop |= {"LAYOUT": layout_of(ggml_type), "TAIL": columns % tile.depth != 0, "RUN": min(tile.run, tile.rows)}
    adding = {"BLOCK": min(SUM_TOKENS, tile.tokens), "num_warps": tile.summing_warps(props)}
    return shape | loop | tile.options(props, integers), shape | adding


def multiply(
    props: DeviceProps,
    x: Operand,
    data: Tensor,
    ggml_type: int,
    out: Tensor,
    tile: Tile,
    split: Split,
    routes: Routes | None = None,
    hidden: Hidden = Hidden(),  # noqa: B008
) -> None:
    """Fill the contiguous out [..., N] from x [slots or tokens, K] and a weight's `data`."""
    rows, (sources, columns) = out.shape[-1], x.values.shape
    if sources == 0 or (slots := out.numel() // rows) == 0:
        return
    order, table, token_tiles = routes or (None, None, ceil_div(slots, tile.tokens))
    tiles, steps = token_tiles * ceil_div(rows, tile.rows), ceil_div(columns, tile.depth)
    count = split.programs or max(min(split.parts, steps), 1)
    programs, shared, places = tiles * count, tiles, tiles * count
    if split.programs:
        programs, shared = count, min(tiles, count) if routes else tiles % count
        places = programs + shared if shared else 1
    partials = out.new_empty(places, tile.tokens, tile.rows, dtype=torch.float32) if any(split) else None
    result = out, x.scales, hidden.gates, hidden.reach, hidden.scales
    common = result, partials, (order, table, data.shape[0] if routes else None), slots, slots // sources
    constants = _constants(
        props, tile, split, ggml_type, columns, x.blocks is not None, hidden.activation, hidden.power
    )
    operands = kernel_operand(data, ggml_type, columns), x.values, x.blocks
    launch(multiply_tiles, props, (programs,), *operands, *common, rows, count, columns, tile.ahead, **constants[0])
    if partials is not None:
        grid = (shared, ceil_div(min(tile.tokens, slots), SUM_TOKENS))
        launch(sum_partials, props, grid, *common, rows, count, steps, **constants[1])
