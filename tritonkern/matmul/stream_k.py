"""How programs share the (tile, K step) iterations of a product.

Without a split, program p computes tile p. With stream-k, a fixed number of programs first take whole tiles in
rounds, which keeps neighbours on the same columns for the cache. The tiles left over are laid end to end, and each
program takes an equal span of their steps. With `parts`, every tile is cut into that many spans, however many tiles
there are: a token's sums then do not depend on the other tokens.

A program writes what it has of shared tile t to slot `program + t`. A second kernel adds a tile's slots in order.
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
def divide(tiles: tl.tensor, steps: tl.tensor, programs: tl.tensor, parts: tl.tensor) -> tl.tuple:
    """(tiles computed whole, a program's span of steps, the steps that a shared tile takes up)."""
    if parts > 0:
        whole, span = 0 * tiles, tl.cdiv(steps, parts)
        pitch = span * parts
    else:
        whole, pitch = tiles // programs * programs, 0 * tiles + steps
        span = tl.maximum(tl.cdiv((tiles - whole) * steps, programs), 4)  # fewer steps do not pay for a partial sum
    return whole, span, pitch


@triton.jit
def shared_tiles(program: tl.tensor, count: tl.tensor, span: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """The first of the `count` shared tiles that `program` works on, and how many it works on."""
    first = program * span // pitch
    return first, tl.maximum(tl.minimum(tl.cdiv((program + 1) * span, pitch), count) - first, 0)


@triton.jit
def contributors(tile: tl.tensor, span: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """The range of programs that work on a shared tile."""
    return tile * pitch // span, tl.cdiv((tile + 1) * pitch, span)
