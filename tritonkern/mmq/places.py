"""Where a matmul's tile lies.

A slot is a row of the output: a token, or in a routed product one choice of one token. A tile is ROWS weight rows by
TOKENS slots of one expert.

`routes` is (order, table, the number of experts), from `Routes`. For a dense product all three are None.
"""

import triton
import triton.language as tl

from tritonkern.runtime.lang.nvidia import has_pdl

# This many token tiles pass over the weights together, so that both operands are reused from the cache.
GROUP = tl.constexpr(4)


@triton.jit
def count_token_tiles(routes: tl.tuple, slots: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    order, table, _ = routes
    if table is None:
        count = tl.cdiv(slots, TOKENS)
    else:
        count = slots if order is None else tl.load(table)
    return count


@triton.jit
def locate(
    tile: tl.tensor,
    token_tiles: tl.tensor,
    row_tiles: tl.tensor,
    routes: tl.tuple,
    slots: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """A tile's (row tile, expert, first place, end of places). Places are positions in the order of the slots."""
    order, table, experts = routes
    row_tile, token_tile = tile, 0 * tile
    if table is not None and order is None:
        row_tile, token_tile = tile // token_tiles, tile % token_tiles
    elif token_tiles > 1 if has_pdl() else True:  # divisions would delay a short kernel's first load
        first, within = tile // (row_tiles * GROUP) * GROUP, tile % (row_tiles * GROUP)
        size = tl.minimum(token_tiles - first, GROUP)
        row_tile, token_tile = within // size, first + within % size
    if table is None:
        expert, begin, end = 0 * tile, token_tile * TOKENS, slots
    elif order is None:
        expert, begin, end = tl.load(table + token_tile), token_tile, token_tile + 1
        expert = tl.where((expert >= 0) & (expert < experts), expert, -1).to(tl.int32)
    else:
        entry = table + 1 + 3 * token_tile
        expert, begin, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return row_tile, expert, begin, end


@triton.jit
def slots_at(order: tl.tensor, place: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Places past the end repeat the last slot, so that they are safe to read."""
    slot = tl.minimum(place, end - 1)
    if order is not None:
        slot = tl.load(order + slot)
    return slot


@triton.jit
def sources_of(routes: tl.tuple, slot: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The row of x that each slot reads. A dense share is 1, but AMD's loops come out shorter with the division."""
    return slot if routes[1] is None and has_pdl() else slot // share
