"""What a model remembers of its sequences. Each sequence has a slot, which is an index into every tensor here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Step(NamedTuple):
    """One pass over `length` new tokens of each sequence. Activations are [batch * length, ...].

    `slots` and `starts` (each sequence's first position) are int64 [batch] on the device, so a captured graph serves
    every slot and position. `decoding` selects the batch-invariant kernels.
    """

    slots: Tensor
    starts: Tensor
    length: int
    decoding: bool

    def by_sequence(self, x: Tensor, *shape: int) -> Tensor:
        """[batch * length, ...] -> [batch, length, *shape], as a view."""
        return x.view(self.slots.shape[0], self.length, *shape)

    def recur(self, scan: Callable[..., Any], step: Callable[..., Tensor], pool: Tensor, *inputs: Any) -> Tensor:
        """Advance this step's slots of `pool` by a recurrent op: its step when decoding, else its scan."""
        if self.decoding:
            return step(pool, *inputs, slots=self.slots)
        y, states = scan(*inputs, initial_state=pool.index_select(0, self.slots))
        pool.index_copy_(0, self.slots, states)
        return y


class State:
    """A layer's part of the cache. This one holds nothing."""

    def tensors(self) -> tuple[Tensor, ...]:
        return ()

    def clear(self, slot: int) -> None:
        """Forget a sequence."""

    def grow(self, capacity: int) -> None:
        """Make room for `capacity` tokens in every slot, keeping what is there."""


class Recurrent(State):
    """A conv's last inputs and a scan's state, both [slots, ...]."""

    def __init__(self, window: Tensor, scan: Tensor) -> None:
        self.window, self.scan = window, scan

    def tensors(self) -> tuple[Tensor, ...]:
        return self.window, self.scan

    def clear(self, slot: int) -> None:
        for tensor in self.tensors():
            tensor[slot].zero_()


class KeyValues(State):
    """[slots, kv_heads, capacity, head_dim]. Positions past a sequence's length are never read, so never cleared."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values

    def tensors(self) -> tuple[Tensor, ...]:
        return self.keys, self.values

    def grow(self, capacity: int) -> None:
        def larger(old: Tensor) -> Tensor:
            new = old.new_empty((*old.shape[:2], capacity, old.shape[3]))
            new[:, :, : old.shape[2]] = old
            return new

        self.keys = larger(self.keys)
        self.values = larger(self.values)


class HasState(Protocol):
    def new_state(self, slots: int, capacity: int) -> State: ...


class Cache:
    """A state for each block, and each sequence's length, which lives on the device."""

    def __init__(self, blocks: Sequence[HasState], slots: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.states = [block.new_state(slots, capacity) for block in blocks]
        self.lengths = torch.zeros(slots, dtype=torch.int64, device=device)

    def sizes(self) -> list[int]:
        """The bytes of each tensor."""
        return [tensor.nbytes for state in self.states for tensor in state.tensors()]

    def advance(self, slots: Tensor, length: int, decoding: bool) -> Step:
        """The step that adds `length` tokens to each of `slots`. They count as added from now on."""
        starts = self.lengths.index_select(0, slots)
        self.lengths.index_copy_(0, slots, starts + length)
        return Step(slots, starts, length, decoding)

    def clear(self, slot: int) -> None:
        self.lengths[slot].zero_()
        for state in self.states:
            state.clear(slot)

    def grow(self, capacity: int) -> None:
        for state in self.states:
            state.grow(capacity)
        self.capacity = capacity
