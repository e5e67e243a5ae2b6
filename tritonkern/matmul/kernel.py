"""The matmul kernels and their launcher, for dense and routed products alike.

A slot is a row of the output: a token, or in a routed product one choice of one token. A tile is ROWS weight rows by
TOKENS slots of one expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.matmul.loop import accumulate
from tritonkern.matmul.routing import Routes
from tritonkern.matmul.rows import MAX_NORM, Operand
from tritonkern.matmul.stream_k import Split, contributors, divide, shared_tiles
from tritonkern.matmul.tiles import Tile
from tritonkern.quant.decode import PANEL, open_rows
from tritonkern.quant.layout import layout_of
from tritonkern.quant.packing import kernel_operand
from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import ceil_div, launch
from tritonkern.runtime.primitives import activate, await_inputs, narrow

# This many token tiles pass over the weights together, so that both operands are reused from the cache.
GROUP = tl.constexpr(4)
SUM_TOKENS = 8


class Hidden(NamedTuple):
    """Makes a routed product write activation(product) * gates, and with `reach`, write it as scaled fp16 rows.

    No tile sees a whole row, so a row's scale comes from a bound: |w . x| <= |w| |x|, and |activation(v)| is at most
    |v| or v^2. `reach[expert]` is the weights' part of that bound, and `power` the exponent of |x| in it.
    """

    activation: str | None = None
    power: int = 0
    gates: Tensor | None = None
    reach: Tensor | None = None
    scales: Tensor | None = None


@triton.jit
def _token_tiles(table: tl.tensor, slots: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(slots, TOKENS) if table is None else tl.load(table)


@triton.jit
def _locate(
    tile: tl.tensor,
    token_tiles: tl.tensor,
    row_tiles: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """A tile's (row tile, expert, first place, end of places). Places are positions in the order of the slots."""
    first, within = tile // (row_tiles * GROUP) * GROUP, tile % (row_tiles * GROUP)
    size = tl.minimum(token_tiles - first, GROUP)
    token_tile = first + within % size
    if table is None:
        expert, begin, end = 0 * tile, token_tile * TOKENS, slots
    else:
        entry = table + 1 + 3 * token_tile
        expert, begin, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return within // size, expert, begin, end


@triton.jit
def _slots_at(order: tl.tensor, place: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Places past the end repeat the last slot, so that loads need no mask."""
    slot = tl.minimum(place, end - 1)
    if order is not None:
        slot = tl.load(order + slot)
    return slot


@triton.jit
def _finish(
    total: tl.tensor,
    result: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    filled: tl.tensor,
    rows: int,
    share: tl.tensor,
    ACTIVATION: tl.constexpr,
    POWER: tl.constexpr,
) -> None:
    """Scale and store total [row, slot], for the slots that are `filled`. See `Hidden`."""
    out, x_scales, gates, reach, out_scales = result
    place = (slot.to(tl.int64) * rows)[None, :] + row[:, None]
    mask = filled[None, :] & (row < rows)[:, None]
    if x_scales is not None:
        scale = tl.load(x_scales + slot // share)
        total *= scale[None, :]
    total = activate(total, ACTIVATION)
    if reach is not None:
        bound = tl.load(reach + tl.maximum(expert, 0)) / MAX_NORM
        for _ in tl.static_range(POWER):
            bound *= scale * MAX_NORM
        bound = tl.maximum(bound, 1e-37)
        total *= (1 / bound)[None, :]
        tl.store(out_scales + slot, bound, filled)
    if gates is not None:
        total *= tl.load(gates + place, mask, other=0.0).to(tl.float32)
    tl.store(out + place, narrow(tl.where(expert < 0, 0.0, total), out.dtype.element_ty), mask)


@triton.jit
def _partial(
    partials: tl.tensor, slot: tl.tensor, token: tl.tensor, ROWS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    return partials + slot.to(tl.int64) * (ROWS * TOKENS) + (token[None, :] * ROWS + tl.arange(0, ROWS)[:, None])


@triton.jit(do_not_specialize=["slots", "share", "programs", "parts"])
def multiply_tiles(
    weight: tl.tuple,
    x: tl.tensor,
    blocks: tl.tensor,
    result: tl.tuple,
    partials: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    slots: int,
    share: int,
    rows: int,
    programs: int,
    parts: int,
    columns: int,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    POWER: tl.constexpr,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    TAIL: tl.constexpr,
    STAGES: tl.constexpr,
    SLICES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Slot s reads row s // share of x. With `partials`, tiles are shared as stream_k.py describes."""
    await_inputs()
    program, steps, panels = tl.program_id(0), tl.cdiv(columns, DEPTH), tl.cdiv(rows, PANEL)
    token_tiles, row_tiles = _token_tiles(table, slots, TOKENS), tl.cdiv(rows, ROWS)
    if partials is None:
        turns = (program < token_tiles * row_tiles).to(tl.int32)
    else:
        whole, span, pitch = divide(token_tiles * row_tiles, steps, programs, parts)
        rounds = whole // programs
        first_shared, turns = shared_tiles(program, token_tiles * row_tiles - whole, span, pitch)
        turns += rounds
    for turn in tl.range(turns, disable_licm=True):
        if partials is None:
            tile, first_step, end_step = program, 0, steps
        else:
            shared = first_shared + turn - rounds
            tile = tl.where(turn < rounds, turn * programs + program, whole + shared)
            first_step = tl.where(turn < rounds, 0, tl.maximum(program * span - shared * pitch, 0))
            end_step = tl.where(turn < rounds, steps, tl.minimum((program + 1) * span - shared * pitch, steps))
        row_tile, expert, begin, end = _locate(tile, token_tiles, row_tiles, table, slots, TOKENS)
        row, token = tl.arange(0, ROWS), tl.arange(0, TOKENS)
        panel = row_tile * (ROWS // PANEL)
        run = tl.arange(0, ROWS // RUN) * RUN
        inside = tl.minimum(run // PANEL, panels - 1 - panel)
        at = open_rows(weight, tl.maximum(expert, 0) * panels + panel, inside, run % PANEL, columns, RUN)
        source, filled = _slots_at(order, begin + token, end) // share, begin + token < end
        if table is not None:
            end_step = tl.where(expert < 0, first_step + 1, end_step)
        total = accumulate(
            at, x, blocks, source, filled, slots // share, first_step, end_step, LAYOUT, DEPTH, TAIL, STAGES, SLICES
        )
        if partials is not None and turn >= rounds:
            tl.store(_partial(partials, program + shared, token, ROWS, TOKENS), total, filled[None, :])
        else:
            slot = _slots_at(order, begin + token, end)
            _finish(total, result, expert, row_tile * ROWS + row, slot, filled, rows, share, ACTIVATION, POWER)


@triton.jit(do_not_specialize=["slots", "share", "programs", "parts", "steps"])
def sum_partials(
    result: tl.tuple,
    partials: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    slots: int,
    share: int,
    rows: int,
    programs: int,
    parts: int,
    steps: int,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    POWER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finish BLOCK slots of one shared tile, adding its parts in the order of K."""
    await_inputs()
    shared, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token_tiles, row_tiles = _token_tiles(table, slots, TOKENS), tl.cdiv(rows, ROWS)
    whole, span, pitch = divide(token_tiles * row_tiles, steps, programs, parts)
    if whole + shared < token_tiles * row_tiles:
        row_tile, expert, begin, end = _locate(whole + shared, token_tiles, row_tiles, table, slots, TOKENS)
        filled = begin + token < end
        first, last = contributors(shared, span, pitch)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for batch in range(first, last, 4):
            for i in tl.static_range(4):  # four loads in flight
                part = _partial(partials, batch + i + shared, token, ROWS, TOKENS)
                total += tl.load(part, filled[None, :] & (batch + i < last), other=0.0)
        row, slot = row_tile * ROWS + tl.arange(0, ROWS), _slots_at(order, begin + token, end)
        _finish(total, result, expert, row, slot, filled, rows, share, ACTIVATION, POWER)


def multiply(
    card: Card,
    x: Operand,
    data: Tensor,
    ggml_type: int,
    out: Tensor,
    tile: Tile,
    split: Split,
    routes: Routes | None = None,
    hidden: Hidden = Hidden(),  # noqa: B008
) -> None:
    """Fill out [slots, N] from x [slots or tokens, K] and a weight's `data`."""
    (slots, rows), columns = out.shape, x.values.shape[1]
    if slots == 0:
        return
    order, table, token_tiles = routes or (None, None, ceil_div(slots, tile.tokens))
    tiles = token_tiles * ceil_div(rows, tile.rows)
    steps = ceil_div(columns, tile.depth)
    parts = split.parts and ceil_div(steps, ceil_div(steps, split.parts))  # so that none is empty
    programs = split.programs or tiles * max(parts, 1)
    shared = min(tiles, programs) if routes or split.parts else tiles % programs
    partials = None
    if any(split):
        partials = out.new_empty((programs + shared if shared else 1, tile.tokens, tile.rows), dtype=torch.float32)
    result = out, x.scales, hidden.gates, hidden.reach, hidden.scales
    common = result, partials, order, table, slots, slots // len(x.values), rows, programs, parts
    shape = {"ROWS": tile.rows, "TOKENS": tile.tokens, "ACTIVATION": hidden.activation, "POWER": hidden.power}
    loop = {"DEPTH": tile.depth, "STAGES": tile.stages, "SLICES": tile.slices, "RUN": tile.run}
    loop |= {
        "LAYOUT": layout_of(ggml_type),
        "TAIL": columns % tile.depth != 0,
        **tile.options(card, x.blocks is not None),
    }
    operands = kernel_operand(data, ggml_type, columns), x.values, x.blocks
    launch(multiply_tiles, card, (programs,), *operands, *common, columns, **shape, **loop)
    if partials is not None:
        grid = (shared, ceil_div(min(tile.tokens, slots), SUM_TOKENS))
        launch(sum_partials, card, grid, *common, steps, **shape, BLOCK=SUM_TOKENS)
