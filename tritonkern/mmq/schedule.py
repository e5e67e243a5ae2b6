"""How programs share the (tile, K step) iterations of a product.

Without a split, program p computes tile p. With stream-k, a fixed number of programs first take whole tiles in
rounds, which keeps neighbours on the same columns for the cache. The tiles left over are laid end to end, and each
program takes an equal span of their steps, and writes what it has of shared tile t to slot `program + t`.

With `parts`, that many programs take a tile's steps in turn, however many tiles there are, and each writes to its own
slot. A token's sums then do not depend on the other tokens.

A second kernel adds a tile's slots in a fixed order.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import triton
import triton.language as tl

STREAM_K_VARIABLE = "TRITONKERN_STREAM_K"
_forced: ContextVar[bool | None] = ContextVar("forced_stream_k")


class Split(NamedTuple):
    """Stream-k over `programs`, or every tile in `parts`. Neither means no split."""

    programs: int = 0
    parts: int = 0


@contextmanager
def forcing_stream_k(stream_k: bool | None) -> Iterator[None]:
    """In this thread, turn stream-K on or off, or with None make it automatic, whatever the environment says."""
    token = _forced.set(stream_k)
    try:
        yield
    finally:
        _forced.reset(token)


def stream_k_setting(stream_k: bool | None = None) -> bool | None:
    """A call's own argument, else that of `forcing_stream_k`, else the environment's. None is automatic."""
    if stream_k is not None:
        return stream_k
    with suppress(LookupError):
        return _forced.get()
    text = os.environ.get(STREAM_K_VARIABLE)
    if text and text not in ("0", "1"):
        raise ValueError(f"{STREAM_K_VARIABLE} is {text!r}; expected 0 or 1")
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
