"""A state [values, keys] in registers, as a tuple of slices along the keys.

RDNA holds a product's operands twice over, so it only has the registers for one slice at a time. Slices also keep
the padding small when the number of keys is no power of two.
"""

import triton
import triton.language as tl

from tritonkern.recurrent.blocks import load_tokens
from tritonkern.recurrent.chunks import product


@triton.jit
def load_keys(
    x: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor,
    KEYS: tl.constexpr, CHUNK: tl.constexpr, SLICE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A chunk's keys or queries, in slices [CHUNK, SLICE]."""
    slices: tl.tuple = ()
    for column in tl.static_range(0, KEYS, SLICE):
        slices += (load_tokens(x, stride, first, end, head, column, KEYS, CHUNK, SLICE),)
    return slices


@triton.jit
def _cells(
    rows: tl.tensor, column: tl.constexpr,
    VALUES: tl.constexpr, KEYS: tl.constexpr, SLICE: tl.constexpr, KEYS_LAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    values, keys = rows[:, None], column + tl.arange(0, SLICE)[None, :]
    return values * KEYS + keys if KEYS_LAST else keys * VALUES + values, (values < VALUES) & (keys < KEYS)


@triton.jit
def load_state(
    states: tl.tensor, index: tl.tensor, rows: tl.tensor,
    VALUES: tl.constexpr, KEYS: tl.constexpr, SLICE: tl.constexpr, KEYS_LAST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`rows` of state number `index`, or zeros if `states` is None. It is stored [KEYS, VALUES] unless KEYS_LAST."""
    state: tl.tuple = ()
    for column in tl.static_range(0, KEYS, SLICE):
        if states is None:
            state += (tl.zeros((rows.shape[0], SLICE), tl.float32),)
        else:
            cells, mask = _cells(rows, column, VALUES, KEYS, SLICE, KEYS_LAST)
            state += (tl.load(states + index.to(tl.int64) * (VALUES * KEYS) + cells, mask, 0.0).to(tl.float32),)
    return state


@triton.jit
def store_state(
    states: tl.tensor, index: tl.tensor, rows: tl.tensor, state: tl.tuple,
    VALUES: tl.constexpr, KEYS: tl.constexpr, SLICE: tl.constexpr, KEYS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    for part in tl.static_range(len(state)):
        cells, mask = _cells(rows, part * SLICE, VALUES, KEYS, SLICE, KEYS_LAST)
        tl.store(states + index.to(tl.int64) * (VALUES * KEYS) + cells, state[part], mask)


@triton.jit
def inner_products(a: tl.tuple, b: tl.tuple, OPERAND: tl.constexpr) -> tl.tensor:
    """a b^T, from slices of both."""
    total = product(a[0], b[0].T, None, OPERAND)
    for part in tl.static_range(1, len(a)):
        total = product(a[part], b[part].T, total, OPERAND)
    return total


@triton.jit
def advance_state(
    state: tl.tuple, fade: tl.tensor, updates: tl.tensor, keys: tl.tuple, OPERAND: tl.constexpr
) -> tl.tuple:
    """fade * state + updates [values, CHUNK] @ keys."""
    result: tl.tuple = ()
    for part in tl.static_range(len(state)):
        result += (product(updates, keys[part], state[part] * fade, OPERAND),)
    return result
