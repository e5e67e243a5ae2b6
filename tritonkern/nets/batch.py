"""What every block needs to know of a forward pass: which sequences it extends, and from which positions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonkern.cache.slots import Cache
from tritonkern.cache.states import StatePool


class ForwardBatch(NamedTuple):
    """One pass over `length` new tokens of each sequence. Activations are [sequences * length, ...].

    `slots` and `starts` (each sequence's first new position) are int64 [sequences] on the device, so one captured graph
    serves every slot and position. `decoding` selects the batch-invariant kernels, which first commit the `accepted`
    tokens of the last speculative step. A `speculative` step writes the rollback logs in place of the recurrent states.

    A prefill that is padded to a graph's length has one sequence. `bounds` is then its cu_seqlens, [0, real tokens],
    and `padding` [length, 1] is True in the other rows.
    """

    slots: Tensor
    starts: Tensor
    length: int
    decoding: bool
    accepted: Tensor | None = None
    speculative: bool = False
    bounds: Tensor | None = None
    padding: Tensor | None = None

    @classmethod
    def extend(
        cls, cache: Cache, slots: Tensor, length: int, decoding: bool, bounds: Tensor | None = None
    ) -> "ForwardBatch":
        """The pass that adds `length` tokens to each of `slots`, or with `bounds` fewer. The cache counts them now."""
        starts, accepted = cache.extend(slots, length if bounds is None else bounds[1:])
        return cls(slots, starts, length, decoding, accepted, False, bounds, padding_of(length, bounds))

    @classmethod
    def speculate(cls, cache: Cache, sequences: int, length: int) -> "ForwardBatch":
        """The pass that tries `length` tokens in each of the first slots. The caller then sets `cache.pending`."""
        return cls(cache.slots[:sequences], cache.lengths[:sequences], length, True, cache.pending[:sequences], True)

    def by_sequence(self, x: Tensor, *shape: int) -> Tensor:
        """[sequences * length, ...] -> [sequences, length, *shape], as a view."""
        return x.view(self.slots.shape[0], self.length, *shape)

    def recur(
        self, scan: Callable[..., Any], step: Callable[..., Tensor], pool: StatePool, *inputs: Any, **options: Any
    ) -> Tensor:
        """Advance this batch's slots of `pool` by a recurrent op: its `step` in decoding, its `scan` in prefill."""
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
