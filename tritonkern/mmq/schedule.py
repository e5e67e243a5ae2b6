"""How programs share the (tile, K step) iterations of a product.

Without a split, program p computes tile p. With stream-k, a fixed number of programs first take whole tiles in
rounds, which keeps neighbours on the same columns for the cache. The tiles left over are laid end to end, and each
program takes an equal span of their steps, and writes what it has of shared tile t to slot `program + t`.

With `parts`, that many programs take a tile's steps in turn, however many tiles there are, and each writes to its own
slot. A token's sums then do not depend on the other tokens.

A second kernel adds a tile's slots in a fixed order.
"""

import os
from typing import NamedTuple

import triton
import triton.language as tl

SWITCH = "TRITONKERN_STREAM_K"


class Split(NamedTuple):
    """Stream-k over `programs`, or every tile in `parts`. Neither means no split."""

    programs: int = 0
    parts: int = 0


def setting(stream_k: bool | None) -> bool | None:
    """The caller's choice, else the environment's."""
    if stream_k is not None:
        return stream_k
    text = os.environ.get(SWITCH)
    if text and text not in ("0", "1"):
        raise ValueError(f"{SWITCH} is {text!r}; expected 0 or 1")
    return text == "1" if text else None


@triton.jit
def divide(tiles: tl.tensor, steps: tl.tensor, programs: tl.tensor) -> tl.tuple:
    """(tiles computed whole, a program's span of steps)."""
    whole = tiles // programs * programs
    return whole, tl.maximum(tl.cdiv((tiles - whole) * steps, programs), 4)  # fewer steps do not pay for a partial sum


@triton.jit
def shared_tiles(program: tl.tensor, count: tl.tensor, span: tl.tensor, steps: tl.tensor) -> tl.tuple:
    """The first of the `count` shared tiles that `program` works on, and how many it works on."""
    first = program * span // steps
    return first, tl.maximum(tl.minimum(tl.cdiv((program + 1) * span, steps), count) - first, 0)


@triton.jit
def contributors(tile: tl.tensor, span: tl.tensor, steps: tl.tensor) -> tl.tuple:
    """The range of programs that work on a shared tile."""
    return tile * steps // span, tl.cdiv((tile + 1) * steps, span)
