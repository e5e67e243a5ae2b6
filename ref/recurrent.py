"""What the recurrent references share: varlen batches, state pools, and `record`, a speculative step's rollback log.

SSD and the delta rule both change a state [heads, keys, values] by one rank-one update a token.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# A log is [slots, heads, blocks, tokens, entry]. A block covers this many values, and has its own copy of each key.
STEP_BLOCK = 32


class Update(NamedTuple):
    """`decay` is [heads], `key` [heads, keys] and `value` [heads, values]."""

    decay: Tensor
    key: Tensor
    value: Tensor

    def apply(self, state: Tensor) -> Tensor:
        return self.decay[:, None, None] * state + self.key[:, :, None] * self.value[:, None, :]


# (state, row, token) -> the new state, the update that made it, and the token's output
Recurrence = Callable[[Tensor, int, int], tuple[Tensor, Update, Tensor]]


def read(state: Tensor, query: Tensor) -> Tensor:
    return (state * query[:, :, None]).sum(1)


def sequences(x: Tensor, cu_seqlens: Tensor | None) -> list[tuple[int, int, int]]:
    """The batch row, first token and end of each sequence of x [batch, T, ...]."""
    if cu_seqlens is None:
        return [(row, 0, x.shape[1]) for row in range(len(x))]
    bounds = cu_seqlens.tolist()
    if any(start > end for start, end in pairwise([0, *bounds, x.shape[1]])):
        raise ValueError(f"cu_seqlens must rise from 0 to at most the {x.shape[1]} tokens given")
    return [(0, start, end) for start, end in pairwise(bounds)]


def live_rows(
    batch: int, states: Tensor, slots: Tensor | None, accepted: Tensor | None
) -> Iterator[tuple[int, int, int]]:
    """Each row of a step that is not padding, with its slot and how many logged tokens it accepts."""
    for row in range(batch):
        slot = row if slots is None else int(slots[row])
        if 0 <= slot < len(states):
            yield row, slot, 0 if accepted is None else max(int(accepted[row]), 0)


def scan(
    recurrence: Recurrence, x: Tensor, keys: int, initial_state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs, like x [batch, T, heads, values], and the final states.

    The state is carried in float64: a decay of 0.9999 rounded to float32 is 1e-4 off after 10,000 tokens.
    """
    bounds = sequences(x, cu_seqlens)
    out = x.new_zeros(x.shape)
    states = x.new_zeros((len(bounds), x.shape[2], keys, x.shape[3]), dtype=torch.promote_types(x.dtype, torch.float32))
    for index, (row, start, end) in enumerate(bounds):
        state = (states if initial_state is None else initial_state)[index].double()
        for token in range(start, end):
            state, _, out[row, token] = recurrence(state, row, token)
        states[index] = state
    return out, states


def step(
    recurrence: Recurrence,
    states: Tensor,
    x: Tensor,
    slots: Tensor | None,
    record: Tensor | None,
    accepted: Tensor | None,
    speculative: bool,
) -> Tensor:
    """The outputs, like x. Mutates `states` and, if speculative, `record`."""
    out = x.new_zeros(x.shape)
    keys, values = states.shape[2:]
    for row, slot, count in live_rows(len(x), states, slots, accepted):
        entries = () if record is None else record[slot].unbind(2)
        for entry in entries[:count]:
            value = entry[..., keys : keys + STEP_BLOCK].flatten(1)[:, :values]
            states[slot] = Update(entry[:, 0, keys + STEP_BLOCK], entry[:, 0, :keys], value).apply(states[slot])
        state = states[slot]
        for token in range(x.shape[1]):
            state, update, out[row, token] = recurrence(state, row, token)
            if speculative:
                _log(entries[token], update)
        if not speculative:
            states[slot] = state
    return out


def _log(entry: Tensor, update: Update) -> None:
    keys, values = update.key.shape[1], update.value.shape[1]
    entry[..., :keys] = update.key[:, None]
    entry[..., keys : keys + STEP_BLOCK] = torch.nn.functional.pad(update.value, (0, -values % STEP_BLOCK)).unflatten(
        1, (-1, STEP_BLOCK)
    )
    entry[..., keys + STEP_BLOCK] = update.decay[:, None]
