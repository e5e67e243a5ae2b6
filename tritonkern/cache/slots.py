"""What a model remembers of its sequences. Each sequence has a slot, which is an index into every tensor here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Pool(NamedTuple):
    """A recurrent op's states [slots, ...], and its record of the last speculative step."""

    states: Tensor
    record: Tensor


class Step(NamedTuple):
    """One pass over `length` new tokens of each sequence. Activations are [batch * length, ...].

    `slots` and `starts` (each sequence's first position) are int64 [batch] on the device, so a captured graph serves
    every slot and position. `decoding` selects the batch-invariant kernels, which first apply the `accepted` tokens of
    the last speculative step. A padded pass has one sequence, of bounds[1] tokens; `padding` marks the other rows.
    """

    slots: Tensor
    starts: Tensor
    length: int
    decoding: bool
    accepted: Tensor | None = None
    speculative: bool = False
    bounds: Tensor | None = None
    padding: Tensor | None = None

    def by_sequence(self, x: Tensor, *shape: int) -> Tensor:
        """[batch * length, ...] -> [batch, length, *shape], as a view."""
        return x.view(self.slots.shape[0], self.length, *shape)

    def recur(
        self, scan: Callable[..., Any], step: Callable[..., Tensor], pool: Pool, *inputs: Any, **options: Any
    ) -> Tensor:
        """Advance this step's slots of `pool` by a recurrent op: its step when decoding, else its scan."""
        states, record = pool
        if self.decoding:
            rollback = {"record": record, "accepted": self.accepted, "speculative": self.speculative}
            return step(states, *inputs, slots=self.slots, **rollback, **options)
        alone = len(states) == 1
        initial = states if alone else states.index_select(0, self.slots)
        y, final = scan(*inputs, initial_state=initial, cu_seqlens=self.bounds, **options)
        if alone:
            states.copy_(final)
        else:
            states.index_copy_(0, self.slots, final)
        return y


def padding_of(length: int, bounds: Tensor | None) -> Tensor | None:
    return None if bounds is None else torch.arange(length, device=bounds.device)[:, None] >= bounds[1:]


class State:
    """A layer's part of the cache. This one holds nothing."""

    def tensors(self) -> tuple[Tensor, ...]:
        return ()

    def summaries(self) -> tuple[Tensor, ...]:
        """The tensors that every token overwrites. They start at zero, and only a copy can take them back."""
        return ()

    def grow(self, capacity: int) -> None:
        """Make room for `capacity` tokens in every slot, keeping what is there."""


class Recurrent(State):
    """A conv's last inputs and a scan's state."""

    def __init__(self, window: Pool, scan: Pool) -> None:
        self.window, self.scan = window, scan

    def tensors(self) -> tuple[Tensor, ...]:
        return *self.window, *self.scan

    def summaries(self) -> tuple[Tensor, ...]:
        return self.window.states, self.scan.states


class KeyValues(State):
    """[slots, kv_heads, capacity, head_dim]. Positions past a sequence's length are never read, so never cleared.

    With `scales`, they are q8_0 codes.
    """

    def __init__(self, keys: Tensor, values: Tensor, scales: Tensor | None = None) -> None:
        self.keys, self.values, self.scales = keys, values, scales

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.keys, self.values) if self.scales is None else (self.keys, self.values, self.scales)

    def grow(self, capacity: int) -> None:
        def larger(old: Tensor) -> Tensor:
            new = old.new_empty((*old.shape[:2], capacity, *old.shape[3:]))
            new[:, :, : old.shape[2]] = old
            return new

        self.keys = larger(self.keys)
        self.values = larger(self.values)
        self.scales = None if self.scales is None else larger(self.scales)


class Room(NamedTuple):
    """A cache holds `slots` sequences of `capacity` tokens, and can take back `drafts` tokens of each."""

    slots: int
    capacity: int
    drafts: int = 0


class HasState(Protocol):
    def new_state(self, room: Room) -> State: ...


class Cache:
    """A state for each block. On `device` it has each sequence's length, and how much of that is still `pending`.

    A speculative step only notes its tokens in the pools' records. Those that are accepted count as added, and the next
    decoding step applies them.
    """

    def __init__(self, blocks: Sequence[HasState], room: Room, device: torch.device) -> None:
        self.capacity = room.capacity
        self.states = [block.new_state(room) for block in blocks]
        self.slots = torch.arange(room.slots, device=device)
        self.lengths, self.pending = torch.zeros_like(self.slots), torch.zeros_like(self.slots)
        self._summaries = [
            [each[slot] for state in self.states for each in state.summaries()] for slot in range(room.slots)
        ]

    @property
    def is_recurrent(self) -> bool:
        return bool(self._summaries[0])

    def sizes(self) -> list[int]:
        """The bytes of each tensor."""
        return [tensor.nbytes for state in self.states for tensor in state.tensors()]

    def advance(self, slots: Tensor, length: int, decoding: bool, bounds: Tensor | None = None) -> Step:
        """The step that adds `length` tokens to each of `slots`, or with `bounds` fewer. They count from now on."""
        starts, accepted = self.lengths.index_select(0, slots), self.pending.index_select(0, slots)
        self.lengths.index_copy_(0, slots, starts + (length if bounds is None else bounds[1:]))
        self.pending.index_fill_(0, slots, 0)
        return Step(slots, starts, length, decoding, accepted, False, bounds, padding_of(length, bounds))

    def speculate(self, batch: int, length: int) -> Step:
        """The step that tries `length` tokens in each of the first `batch` slots. The caller then sets `pending`."""
        return Step(self.slots[:batch], self.lengths[:batch], length, True, self.pending[:batch], True)

    def save(self, slot: int) -> list[Tensor]:
        """A copy of what `rewind` cannot recover. Nothing may be pending."""
        return [summary.clone() for summary in self._summaries[slot]]

    def rewind(self, slot: int, length: int, saved: list[Tensor]) -> None:
        """Go back to the `length` at which the sequence was saved. With nothing saved, its summaries become zero."""
        self.lengths[slot].fill_(length)
        self.pending[slot].zero_()
        if saved:
            torch._foreach_copy_(self._summaries[slot], saved)
        elif self._summaries[slot]:
            torch._foreach_zero_(self._summaries[slot])

    def grow(self, capacity: int) -> None:
        for state in self.states:
            state.grow(capacity)
        self.capacity = capacity
