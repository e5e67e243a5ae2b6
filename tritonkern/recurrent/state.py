"""A state [value_dim, key_dim] in registers, as a tuple of slices of BLOCK_K key channels each.

RDNA's WMMA duplicates its operands in both half-waves, so there are registers for only one slice's operands at a time.
Slices also keep the padding small when key_dim is no power of two.
"""

import triton
import triton.language as tl

from tritonkern.recurrent.blocks import load_tokens
from tritonkern.recurrent.chunks import chunk_dot, pinned_16bit
from tritonkern.runtime.lang.amd import is_rdna


@triton.jit
def load_keys(
    x: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor,
    KEYS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A chunk's keys or queries, in slices [CHUNK, BLOCK_K]."""
    slices: tl.tuple = ()
    for column in tl.static_range(0, KEYS, BLOCK_K):
        slices += (load_tokens(x, stride, first, end, head, column, KEYS, CHUNK, BLOCK_K),)
    return slices


@triton.jit
def _state_offsets(
    rows: tl.tensor, column: tl.constexpr,
    VALUES: tl.constexpr, KEYS: tl.constexpr, BLOCK_K: tl.constexpr, KEYS_LAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    values, keys = rows[:, None], column + tl.arange(0, BLOCK_K)[None, :]
    return values * KEYS + keys if KEYS_LAST else keys * VALUES + values, (values < VALUES) & (keys < KEYS)


@triton.jit
def load_state(
    states: tl.tensor, index: tl.tensor, rows: tl.tensor,
    VALUES: tl.constexpr, KEYS: tl.constexpr, BLOCK_K: tl.constexpr, KEYS_LAST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`rows` of state number `index`, or zeros if `states` is None. It is stored [KEYS, VALUES] unless KEYS_LAST."""
    state: tl.tuple = ()
    for column in tl.static_range(0, KEYS, BLOCK_K):
        if states is None:
            state += (tl.zeros((rows.shape[0], BLOCK_K), tl.float32),)
        else:
            offsets, mask = _state_offsets(rows, column, VALUES, KEYS, BLOCK_K, KEYS_LAST)
            state += (tl.load(states + index.to(tl.int64) * (VALUES * KEYS) + offsets, mask, 0.0).to(tl.float32),)
    return state


@triton.jit
def store_state(
    states: tl.tensor, index: tl.tensor, rows: tl.tensor, state: tl.tuple,
    VALUES: tl.constexpr, KEYS: tl.constexpr, BLOCK_K: tl.constexpr, KEYS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(len(state)):
        offsets, mask = _state_offsets(rows, i * BLOCK_K, VALUES, KEYS, BLOCK_K, KEYS_LAST)
        tl.store(states + index.to(tl.int64) * (VALUES * KEYS) + offsets, state[i], mask)


@triton.jit
def transposed_slice(keys: tl.tuple, i: tl.constexpr) -> tl.tensor:
    """keys[i].T, as a dot's right operand.

    Triton's AMD backend converts every slice to the operand layout as soon as it is loaded. Past a key_dim of 128 that
    would spill on RDNA, so there a slice is pinned, and converted only here.
    """
    x = keys[i]
    if is_rdna() and len(keys) * x.shape[1] > 128 and not x.dtype.is_fp32():
        x = pinned_16bit(x)
    return x.T


@triton.jit
def inner_products(a: tl.tuple, b: tl.tuple, DOT_DTYPE: tl.constexpr) -> tl.tensor:
    """a b^T, from slices of both."""
    acc = chunk_dot(a[0], transposed_slice(b, 0), None, DOT_DTYPE)
    for i in tl.static_range(1, len(a)):
        acc = chunk_dot(a[i], transposed_slice(b, i), acc, DOT_DTYPE)
    return acc


@triton.jit
def advance_state(
    state: tl.tuple, decay: tl.tensor, updates: tl.tensor, keys: tl.tuple, DOT_DTYPE: tl.constexpr
) -> tl.tuple:
    """decay * state + updates [values, CHUNK] @ keys [CHUNK, keys]."""
    result: tl.tuple = ()
    for i in tl.static_range(len(state)):
        result += (chunk_dot(updates, keys[i], state[i] * decay, DOT_DTYPE),)
    return result
