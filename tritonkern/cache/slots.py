"""The cache of a whole model: a state for each layer, and the length of the sequence in each slot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tritonkern.cache.states import CacheShape, HasState
from tritonkern.runtime.internals import foreach_copy, foreach_zero


class Cache:
    """`lengths` and `pending` are int64 [slots], on the device, so that no step waits for the host.

    A speculative step writes its tokens only to the rollback logs. Those that are accepted count in `lengths` at once,
    but are `pending` until the next decode step commits them to the recurrent states.
    """

    def __init__(self, blocks: Sequence[HasState], shape: CacheShape, device: torch.device) -> None:
        self.capacity = shape.capacity
        self.states = [block.new_state(shape) for block in blocks]
        self.slots = torch.arange(shape.slots, device=device)
        self.lengths, self.pending = torch.zeros_like(self.slots), torch.zeros_like(self.slots)
        self._recurrent_states = [
            [each[slot] for state in self.states for each in state.recurrent_states()] for slot in range(shape.slots)
        ]

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent_states[0])

    def sizes(self) -> list[int]:
        """The bytes of each tensor."""
        return [tensor.nbytes for state in self.states for tensor in state.tensors()]

    def extend(self, slots: Tensor, count: int | Tensor) -> tuple[Tensor, Tensor]:
        """Count `count` more tokens in each of `slots`. Returns their old lengths, and the counts that were pending."""
        starts, accepted = self.lengths.index_select(0, slots), self.pending.index_select(0, slots)
        self.lengths.index_copy_(0, slots, starts + count)
        self.pending.index_fill_(0, slots, 0)
        return starts, accepted

    def save(self, slot: int) -> list[Tensor]:
        """A copy of the slot's recurrent states. Nothing may be pending."""
        return [state.clone() for state in self._recurrent_states[slot]]

    def rewind(self, slot: int, length: int, saved: list[Tensor]) -> None:
        """Go back to the `length` at which the sequence was saved. With nothing saved, its states become zero."""
        self.lengths[slot].fill_(length)
        self.pending[slot].zero_()
        if saved:
            foreach_copy(self._recurrent_states[slot], saved)
        elif self._recurrent_states[slot]:
            foreach_zero(self._recurrent_states[slot])

    def grow(self, capacity: int) -> None:
        for state in self.states:
            state.grow(capacity)
        self.capacity = capacity
