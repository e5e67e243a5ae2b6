"""State pools, which decode steps update in place, and the rollback log, which lets a step be taken back.

A pool is [slots, *state], and a sequence's slot is its index there. `record` is the public name of the rollback log.

A speculative step leaves its state alone and logs each token's rank-one update. The next step replays the accepted ones
with the same arithmetic, so the bits are those of plain decoding. That step also overwrites the log, so no two programs
may share an entry: each owns STEP_BLOCK values of one head, with its own copy of the key.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.sequences import contiguous_or_none
from tritonkern.ref import recurrent
from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.lang.common import fma
from tritonkern.runtime.launch import ceil_div

MAX_STEP_TOKENS = 16
STEP_BLOCK = tl.constexpr(recurrent.STEP_BLOCK)
# A log entry is the key, then STEP_BLOCK values, then the decay, padded to 16 bytes.
ENTRY_TAIL = tl.constexpr(recurrent.STEP_BLOCK + 4)
# Entries are loaded this many at a time, so that their latencies overlap.
REPLAY_GROUP = tl.constexpr(4)


class StepProgram(NamedTuple):
    """What one program of a step kernel owns."""

    row: tl.tensor  # in the batch
    block: tl.tensor  # the program's number within that row
    head: tl.tensor
    values: tl.tensor  # STEP_BLOCK indices into the head's values


class PoolSlot(NamedTuple):
    slot: tl.tensor
    live: tl.tensor  # False for a padding row
    accepted: tl.tensor  # how many logged tokens to replay


def update_record_shape(heads: int, keys: int, values: int) -> tuple[int | str, ...]:
    return heads, ceil_div(values, STEP_BLOCK.value), "tokens", keys + ENTRY_TAIL.value


def new_record(states: Tensor, shape: tuple[int | str, ...], tokens: int) -> Tensor:
    """A rollback log for each slot of `states`. In every log's shape, "tokens" is the last axis but one."""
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
    """The first ten arguments of every step kernel.

    `capacity` is the tokens that a slot's log holds. `max_accepted` is the same, or 0 if nothing is to be replayed.
    Speculation is a run-time flag, so plain and speculative steps share their machine code, and so their bits.
    """
    capacity = 0 if record is None else record.shape[-2]
    record = states if record is None else record
    max_accepted = 0 if accepted is None else capacity
    sizes = states.stride()[0], record.stride()[0], states.shape[0], capacity, max_accepted
    return states, record, contiguous_or_none(slots), contiguous_or_none(accepted), *sizes, int(speculative)


# For `do_not_specialize`. They stay separate arguments, because Triton specializes every member of a tuple.
POOL_SCALARS = ("record_stride", "pool_size", "capacity", "max_accepted", "speculative", "tokens", "slots", "accepted")


@triton.jit
def find_slot(
    slots: tl.tensor, accepted: tl.tensor, row: tl.tensor, pool_size: tl.tensor, max_accepted: tl.tensor
) -> PoolSlot:
    """The slot of batch row `row`. A padding row, whose slot is outside the pool, gets slot 0 and replays nothing."""
    slot, count = row, max_accepted
    if slots is not None:
        slot = tl.load(slots + row)
    if accepted is not None:
        count = tl.minimum(tl.maximum(tl.load(accepted + row), 0), max_accepted).to(tl.int32)
    live = (slot >= 0) & (slot < pool_size)
    return PoolSlot(tl.where(live, slot, 0).to(tl.int64), live, tl.where(live, count, 0))


@triton.jit
def add_update(decayed: tl.tensor, key: tl.tensor, value: tl.tensor) -> tl.tensor:
    """decayed [STEP_BLOCK, keys] + value key^T."""
    value, key = tl.broadcast(value[:, None], key[None, :])
    return fma(value, key, decayed)


@triton.jit
def log_update(
    entries: tl.tensor, token: tl.tensor, decay: tl.tensor, key: tl.tensor, value: tl.tensor, KEYS: tl.constexpr
) -> None:
    entry, keys = entries + token * (KEYS + ENTRY_TAIL), tl.arange(0, key.shape[0])
    tl.store(entry + keys, key, keys < KEYS)
    tl.store(entry + KEYS + tl.arange(0, STEP_BLOCK), value)
    tl.store(entry + KEYS + STEP_BLOCK, decay)


@triton.jit
def step_program(HEADS: tl.constexpr, VALUES: tl.constexpr) -> StepProgram:
    """The grid is (batch row, head, block of STEP_BLOCK values), flattened."""
    blocks: tl.constexpr = (VALUES + STEP_BLOCK - 1) // STEP_BLOCK
    row, block = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) % (HEADS * blocks)
    return StepProgram(row, block, block // blocks, block % blocks * STEP_BLOCK + tl.arange(0, STEP_BLOCK))


@triton.jit
def replay_log(
    state: tl.tensor, state_pointers: tl.tensor, state_mask: tl.tensor, slot_record: tl.tensor, block: tl.tensor,
    capacity: tl.tensor, count: tl.tensor, speculative: tl.tensor, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Apply the first `count` log entries to state [STEP_BLOCK, keys]. A speculative step also stores the result.

    Returns the state, and a pointer to this program's entries. Afterwards the pool and the log may be written.
    """
    entries = slot_record + block * capacity * (KEYS + ENTRY_TAIL)
    values, keys = tl.arange(0, STEP_BLOCK), tl.arange(0, state.shape[1])
    for first in range(0, count, REPLAY_GROUP):
        updates: tl.tuple = ()
        for offset in tl.static_range(REPLAY_GROUP):
            entry, kept = entries + (first + offset) * (KEYS + ENTRY_TAIL), first + offset < count
            key = tl.load(entry + keys, kept & (keys < KEYS), 0.0)
            value = tl.load(entry + KEYS + values, kept & (values < STEP_BLOCK), 0.0)
            updates += ((tl.load(entry + KEYS + STEP_BLOCK, kept, 1.0), key, value),)
        for offset in tl.static_range(REPLAY_GROUP):
            decay, key, value = updates[offset]
            state = add_update(state * decay, key, value)
    # Every thread has read what another is about to overwrite.
    tl.debug_barrier()
    if (speculative != 0) & (count > 0):
        tl.store(state_pointers, state, state_mask)
    return state, entries
