"""From a tile's sums to the output: scales, the activation, and the kernel that adds up shared tiles."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.mmq.places import count_token_tiles, locate, slots_at, sources_of
from tritonkern.mmq.prologue import MAX_NORM
from tritonkern.mmq.schedule import contributors, divide
from tritonkern.runtime.lang.common import activate, downcast
from tritonkern.runtime.lang.nvidia import has_pdl, has_spare_registers, pdl_wait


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
def scales_of(result: tl.tuple, source: tl.tensor) -> tl.tensor:
    return tl.full(source.shape, 1, tl.float32) if result[1] is None else tl.load(result[1] + source)


@triton.jit
def finish(
    total: tl.tensor,
    scale: tl.tensor,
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
    """Scale and store total [row, slot], for the slots that are `filled`. See `Hidden`.

    The slots' `scale` may be None: loaded here, it takes the fewest registers.
    """
    out, _, gates, reach, out_scales = result
    place = (slot.to(tl.int64) * rows)[None, :] + row[:, None]
    mask = filled[None, :] & (row < rows)[:, None]
    if scale is None:
        scale = scales_of(result, slot // share)
    total = activate(total * scale[None, :], ACTIVATION)
    if reach is not None:
        bound = tl.load(reach + tl.maximum(expert, 0)) / MAX_NORM
        for _ in tl.static_range(POWER):
            bound *= scale * MAX_NORM
        bound = tl.maximum(bound, 1e-37)
        total *= (1 / bound)[None, :]
        tl.store(out_scales + slot, bound, filled)
    if gates is not None:
        total *= tl.load(gates + place, mask, other=0.0).to(tl.float32)
    if (
        has_spare_registers()
    ):  # there a select costs three instructions for each value; on AMD, the branch would cost registers
        tl.store(out + place, downcast(total, out.dtype.element_ty), mask & (expert >= 0))
        if expert < 0:
            tl.store(out + place, 0.0, mask)
    else:
        tl.store(out + place, downcast(tl.where(expert < 0, 0.0, total), out.dtype.element_ty), mask)


@triton.jit
def partial_sums(
    partials: tl.tensor, slot: tl.tensor, token: tl.tensor, ROWS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    return partials + tl.cast(slot, tl.int64) * (ROWS * TOKENS) + (token[None, :] * ROWS + tl.arange(0, ROWS)[:, None])


@triton.jit
def _add_two(part: tl.tensor, filled: tl.tensor, left: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The sum of the next two parts, or of as many as are `left`."""
    return tl.load(part, filled[None, :] & (left > 0), 0.0) + tl.load(part + SIZE, filled[None, :] & (left > 1), 0.0)


@triton.jit(do_not_specialize=["slots", "share", "count", "steps"])
def sum_partials(
    result: tl.tuple,
    partials: tl.tensor,
    routes: tl.tuple,
    slots: int,
    share: int,
    rows: int,
    count: int,
    steps: int,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    STREAMED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    POWER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finish BLOCK slots of one shared tile. Up to eight parts are added pairwise, as a tile's slices are."""
    EARLY: tl.constexpr = has_pdl() and routes[1] is None  # each program has a tile, and finds it before waiting
    if not EARLY:
        pdl_wait()
    SIZE: tl.constexpr = ROWS * TOKENS
    shared, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token_tiles, row_tiles = count_token_tiles(routes, slots, TOKENS), tl.cdiv(rows, ROWS)
    if STREAMED:
        whole, span = divide(token_tiles * row_tiles, steps, count)
        first, last = contributors(shared, span, steps)
        tile, first, last = whole + shared, first + shared, last + shared
    else:
        tile, first, last = shared, shared * count, (shared + 1) * count
    if tile < token_tiles * row_tiles:
        row_tile, expert, begin, end = locate(tile, token_tiles, row_tiles, routes, slots, TOKENS)
        filled, slot = begin + token < end, slots_at(routes[0], begin + token, end)
        if EARLY:
            pdl_wait()
        scales, total = scales_of(result, sources_of(routes, slot, share)), tl.zeros((ROWS, BLOCK), tl.float32)
        for batch in range(first, last, 4):  # four loads in flight
            part, left = partial_sums(partials, batch, token, ROWS, TOKENS), last - batch
            total += _add_two(part, filled, left, SIZE) + _add_two(part + 2 * SIZE, filled, left - 2, SIZE)
        row = row_tile * ROWS + tl.arange(0, ROWS)
        finish(total, scales, result, expert, row, slot, filled, rows, share, ACTIVATION, POWER)
