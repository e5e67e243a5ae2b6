"""Pools of states that steps change in place, and the records that let a step be taken back.

A speculative step leaves its state alone and notes each token's rank-one update. The next step replays the accepted
ones with the same arithmetic, so the bits are those of plain decoding. That step also overwrites the record, so no
two programs share an entry: each owns PART values of one head, with its own copy of the key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.sequences import packed
from tritonkern.ref import recurrent
from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.lang.common import fma
from tritonkern.runtime.launch import ceil_div

MAX_STEP_TOKENS = 16
PART = tl.constexpr(recurrent.PART)
# An entry is the key, then the values, then the decay, padded to 16 bytes.
ENTRY_TAIL = tl.constexpr(recurrent.PART + 4)
# Entries are loaded this many at a time, so that their latencies overlap.
REPLAY_GROUP = tl.constexpr(4)


def update_record_shape(heads: int, keys: int, values: int) -> tuple[int | str, ...]:
    return heads, ceil_div(values, PART.value), "tokens", keys + ENTRY_TAIL.value


def new_record(states: Tensor, shape: tuple[int | str, ...], tokens: int) -> Tensor:
    """A record for each slot of `states`. In every record's shape, "tokens" is the last axis but one."""
    if not 1 <= tokens <= MAX_STEP_TOKENS:
        raise ValueError(f"tokens is {tokens}; expected 1 to {MAX_STEP_TOKENS}")
    return states.new_zeros([states.shape[0], *(tokens if isinstance(size, str) else size for size in shape)])


def check_pool(
    states: Tensor,
    x: Tensor,
    state_shape: tuple[int, ...],
    record_shape: tuple[int | str, ...],
    slots: Tensor | None,
    record: Tensor | None,
    accepted: Tensor | None,
    speculative: bool,
) -> None:
    batch, tokens = x.shape[:2]
    check_tensor("states", states, ("slots", *state_shape), (torch.float32,), x.device)
    _check_slots_are_dense("states", states)
    if tokens > MAX_STEP_TOKENS:
        raise ValueError(f"a step has {tokens} tokens a sequence; expected at most {MAX_STEP_TOKENS}: use the scan")
    if slots is not None:
        check_tensor("slots", slots, (batch,), INDICES, x.device)
    elif batch > states.shape[0]:
        raise ValueError(f"states has {states.shape[0]} slots; expected one for each of the {batch} sequences")
    if accepted is not None:
        check_tensor("accepted", accepted, (batch,), INDICES, x.device)
    if record is not None:
        check_tensor("record", record, (states.shape[0], *record_shape), (torch.float32,), x.device)
        _check_slots_are_dense("record", record)
        if speculative and tokens > record.shape[-2]:
            raise ValueError(f"record holds {record.shape[-2]} tokens; expected room for this step's {tokens}")
    elif speculative or accepted is not None:
        raise ValueError("record is None; speculative and accepted need one")


def _check_slots_are_dense(name: str, pool: Tensor) -> None:
    if not (pool.is_contiguous() or pool[:1].is_contiguous()):
        raise ValueError(f"{name} has strides {list(pool.stride())}; expected each slot to be contiguous")


def pool_arguments(
    states: Tensor, slots: Tensor | None, record: Tensor | None, accepted: Tensor | None, speculative: bool
) -> tuple[Tensor | int | None, ...]:
    """The first arguments of every step kernel.

    Speculation is a run-time flag, so plain and speculative steps share their arithmetic's code, and so their bits.
    """
    capacity = 0 if record is None else record.shape[-2]
    record = states if record is None else record
    limit = 0 if accepted is None else capacity
    sizes = states.stride()[0], record.stride()[0], states.shape[0], capacity, limit
    return states, record, packed(slots), packed(accepted), *sizes, int(speculative)


POOL_SCALARS = ("record_stride", "pool_size", "capacity", "limit", "speculative", "tokens", "slots", "accepted")


@triton.jit
def find_slot(
    slots: tl.tensor, accepted: tl.tensor, row: tl.tensor, pool_size: tl.tensor, limit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's slot, whether it is live and not padding, and how many recorded tokens it accepts."""
    slot, count = row, limit
    if slots is not None:
        slot = tl.load(slots + row)
    if accepted is not None:
        count = tl.minimum(tl.maximum(tl.load(accepted + row), 0), limit).to(tl.int32)
    live = (slot >= 0) & (slot < pool_size)
    return tl.where(live, slot, 0).to(tl.int64), live, tl.where(live, count, 0)


@triton.jit
def add_update(decayed: tl.tensor, key: tl.tensor, value: tl.tensor) -> tl.tensor:
    """decayed [PART, keys] + value key^T."""
    value, key = tl.broadcast(value[:, None], key[None, :])
    return fma(value, key, decayed)


@triton.jit
def note_update(
    entries: tl.tensor, token: tl.tensor, decay: tl.tensor, key: tl.tensor, value: tl.tensor, KEYS: tl.constexpr
) -> None:
    entry, keys = entries + token * (KEYS + ENTRY_TAIL), tl.arange(0, key.shape[0])
    tl.store(entry + keys, key, keys < KEYS)
    tl.store(entry + KEYS + tl.arange(0, PART), value)
    tl.store(entry + KEYS + PART, decay)


@triton.jit
def own_part(HEADS: tl.constexpr, VALUES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A step program's batch row, its number within the row, its head, and its PART values of that head."""
    parts: tl.constexpr = (VALUES + PART - 1) // PART
    row, part = tl.program_id(0) // (HEADS * parts), tl.program_id(0) % (HEADS * parts)
    return row, part, part // parts, part % parts * PART + tl.arange(0, PART)


@triton.jit
def catch_up(
    state: tl.tensor, stored: tl.tensor, inside: tl.tensor, slot_record: tl.tensor, part: tl.tensor,
    capacity: tl.tensor, count: tl.tensor, speculative: tl.tensor, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Apply the first `count` entries of `part` to state [PART, keys]. A speculative step writes that to `stored`.

    Returns the state and the entries. Afterwards the pool and the entries may be written.
    """
    entries = slot_record + part * capacity * (KEYS + ENTRY_TAIL)
    values, keys = tl.arange(0, PART), tl.arange(0, state.shape[1])
    for first in range(0, count, REPLAY_GROUP):
        updates: tl.tuple = ()
        for offset in tl.static_range(REPLAY_GROUP):
            entry, kept = entries + (first + offset) * (KEYS + ENTRY_TAIL), first + offset < count
            key = tl.load(entry + keys, kept & (keys < KEYS), 0.0)
            value = tl.load(entry + KEYS + values, kept & (values < PART), 0.0)
            updates += ((tl.load(entry + KEYS + PART, kept, 1.0), key, value),)
        for offset in tl.static_range(REPLAY_GROUP):
            decay, key, value = updates[offset]
            state = add_update(state * decay, key, value)
    # Every thread has read what another is about to overwrite.
    tl.debug_barrier()
    if (speculative != 0) & (count > 0):
        tl.store(stored, state, inside)
    return state, entries
