"""How a GEMM's programs divide its tiles and its steps of K.

Data-parallel: program p computes all of tile p.

Split-K: `split_k` programs take a tile's steps in rotation, and program p writes partial sum p. The factor does not
depend on the number of tiles, so a token's bits do not depend on the other tokens. Decoding uses it for that reason.

Stream-K: a fixed number of programs first compute whole tiles in waves, which keeps neighbours at the same K for the
cache. The tiles left over are *shared*: their steps are laid end to end, and each program takes an equal span of them.
Program p writes what it has of shared tile t as partial sum p + t, a number that no other (p, t) has.

reduce.py adds a tile's partial sums in a fixed order. Nothing uses atomics, or waits for another program.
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
    """At most one field is set. With neither, the schedule is data-parallel."""

    stream_k_programs: int = 0
    split_k: int = 0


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


class StreamKPlan(NamedTuple):
    whole_tiles: tl.tensor  # those before the shared ones
    span: tl.tensor  # each program's steps of the shared tiles


class ProgramTiles(NamedTuple):
    """A program computes so many `whole` tiles, and then works on so many `shared` ones, from `first_shared`."""

    whole: tl.tensor
    shared: tl.tensor
    first_shared: tl.tensor


class StreamKWork(NamedTuple):
    """A range of one tile's steps. If the tile is shared, `shared_tile` is its index among those."""

    tile_id: tl.tensor
    first_step: tl.tensor
    end_step: tl.tensor
    shared_tile: tl.tensor


@triton.jit
def stream_k_plan(tiles: tl.tensor, k_steps: tl.tensor, programs: tl.tensor) -> tl.tuple:
    whole_tiles = tiles // programs * programs
    span = tl.maximum(tl.cdiv((tiles - whole_tiles) * k_steps, programs), 4)  # fewer are not worth a partial sum
    return StreamKPlan(whole_tiles, span)


@triton.jit
def stream_k_tiles(pid: tl.tensor, programs: tl.tensor, plan: tl.tuple, problem: tl.tuple) -> tl.tuple:
    """The `ProgramTiles` of program `pid`."""
    whole, all_shared = plan.whole_tiles // programs, problem.tiles_m * problem.tiles_n - plan.whole_tiles
    first = pid * plan.span // problem.k_steps
    end = tl.minimum(tl.cdiv((pid + 1) * plan.span, problem.k_steps), all_shared)
    return ProgramTiles(whole, tl.maximum(end - first, 0), first)


@triton.jit
def stream_k_work(
    i: tl.tensor, pid: tl.tensor, programs: tl.tensor, plan: tl.tuple, own: tl.tuple, k_steps: tl.tensor
) -> tl.tuple:
    """The `StreamKWork` for the i-th of a program's `own` tiles."""
    shared_tile, is_whole = own.first_shared + i - own.whole, i < own.whole
    tile_id = tl.where(is_whole, i * programs + pid, plan.whole_tiles + shared_tile)
    first_step = tl.where(is_whole, 0, tl.maximum(pid * plan.span - shared_tile * k_steps, 0))
    end_step = tl.where(is_whole, k_steps, tl.minimum((pid + 1) * plan.span - shared_tile * k_steps, k_steps))
    return StreamKWork(tile_id, first_step, end_step, shared_tile)


@triton.jit
def stream_k_sharers(shared_tile: tl.tensor, plan: tl.tuple, k_steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first program that works on a shared tile, and one past the last."""
    return shared_tile * k_steps // plan.span, tl.cdiv((shared_tile + 1) * k_steps, plan.span)
