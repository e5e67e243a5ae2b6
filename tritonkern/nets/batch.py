"""What every block needs to know of a forward pass: which sequences it extends, and from which positions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonkern.cache.states import KVCache, StatePool
from tritonkern.ref.attention import PagedBatch


class ForwardBatch(NamedTuple):
    """`slots` and `starts` (each sequence's first new position) are int64 [sequences] on the device.

    So one captured graph serves every slot and position. A pass is one of two kinds:

    - A decode step has `length` tokens of each sequence, and a slot of -1 is padding. It runs the batch-invariant
      kernels, which commit the `accepted` tokens of the last step to the recurrent states, and log the new ones.
    - A prefill has `length` tokens in all, divided by `cu_seqlens`. `padding` [length, 1] marks any after its end.
    """

    slots: Tensor
    starts: Tensor
    length: int
    accepted: Tensor | None = None
    cu_seqlens: Tensor | None = None
    padding: Tensor | None = None

    @classmethod
    def prefill(cls, slots: Tensor, starts: Tensor, cu_seqlens: Tensor, length: int, padded: bool) -> "ForwardBatch":
        padding = torch.arange(length, device=slots.device)[:, None] >= cu_seqlens[-1:] if padded else None
        return cls(slots, starts, length, None, cu_seqlens, padding)

    @property
    def decoding(self) -> bool:
        return self.cu_seqlens is None

    def by_sequence(self, x: Tensor, *shape: int) -> Tensor:
        """A view of x [tokens, ...] as the ops take it: [sequences, length, *shape], or for a prefill [1, ...]."""
        return x.view(len(x) // self.length, self.length, *shape)

    def paged(self, state: KVCache) -> PagedBatch:
        return PagedBatch(state.tables, self.slots, self.starts, self.cu_seqlens)

    def recur(
        self, scan: Callable[..., Any], step: Callable[..., Tensor], pool: StatePool, *inputs: Any, **options: Any
    ) -> Tensor:
        """Advance this batch's slots of `pool` by a recurrent op: its `step` in decoding, its `scan` in prefill."""
        states, record = pool
        if self.decoding:
            rollback = {"record": record, "accepted": self.accepted, "speculative": True}
            return step(states, *inputs, slots=self.slots, **rollback, **options)
        alone = len(states) == 1
        initial = states if alone else states.index_select(0, self.slots)
        y, final = scan(*inputs, initial_state=initial, cu_seqlens=self.cu_seqlens, **options)
        if alone:
            states.copy_(final)
        else:
            states.index_copy_(0, self.slots, final)
        return y
