"""Feeds tokens to a network: prompts in micro-batches, and decode steps through graphs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tritonkern.matmul.tiles import DECODE_TOKENS
from tritonkern.model.graphs import Graphs
from tritonkern.model.network import Network, Stream
from tritonkern.model.plan import Plan
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.runtime.errors import TooLargeError


class Runner:
    """Owns the cache. Tokens are int64 tensors on the device, and no method waits for the device to finish.

    `lengths` is the host's copy of each slot's length. `largest_micro_batch` caps the plan's choice.
    """

    def __init__(self, network: Network, plan: Plan) -> None:
        self.network, self.plan = network, plan
        self.cache = network.new_cache(plan.slots, plan.first_capacity)
        self.lengths = [0] * plan.slots
        self.largest_micro_batch: int | None = None
        self.graphs = Graphs(network.device) if network.device.type == "cuda" else None
        self._slot_ids = torch.arange(plan.slots, device=network.device)

    @property
    def micro_batch(self) -> int:
        fitting = self.plan.micro_batch(self.cache.capacity)
        return min(fitting, self.largest_micro_batch or fitting)

    def clear(self, slot: int = 0) -> None:
        self.cache.clear(slot)
        self.lengths[slot] = 0

    def reserve(self, length: int) -> None:
        """Make room for sequences of `length` tokens."""
        if length > self.plan.context:
            raise TooLargeError(f"{length:,} tokens do not fit the context of {self.plan.context:,}")
        if length > self.cache.capacity:
            if self.graphs:
                self.graphs.clear()
            self.cache.grow(min(max(length, 2 * self.cache.capacity), self.plan.context))

    def micro_batches(self, tokens: Tensor, slot: int = 0) -> Iterator[Stream]:
        """Add `tokens` [T] to a sequence, yielding the residual stream of each micro-batch."""
        self.reserve(self.lengths[slot] + len(tokens))
        for part in tokens.split(self.micro_batch):
            self.lengths[slot] += len(part)
            yield self.network.forward(part[None], self._slots([slot]), self.cache, decoding=False)

    def prefill(self, tokens: Tensor, slot: int = 0) -> Tensor:
        """Add `tokens` [T], at least one, to a sequence, and return the last one's logits [1, V]."""
        for stream in self.micro_batches(tokens, slot):
            last = stream.last_token()
        return self.network.logits(last)

    def decode(self, tokens: Tensor, slots: Sequence[int] = (0,)) -> Tensor:
        """Add `tokens` [batch, n] to the sequences in `slots`. The logits [batch, n, V] last until the next call."""
        batch, length = tokens.shape
        if not 1 <= length <= MAX_STEP_TOKENS or len(set(slots)) != batch or len(slots) != batch:
            raise ValueError(
                f"tokens has shape {[batch, length]} for slots {list(slots)}; "
                f"expected a different slot for each row, and 1 to {MAX_STEP_TOKENS} tokens in it"
            )
        self.reserve(max(self.lengths[slot] for slot in slots) + length)
        if batch > (most := DECODE_TOKENS // length):
            parts = (slice(first, first + most) for first in range(0, batch, most))
            return torch.cat([self.decode(tokens[part], slots[part]).clone() for part in parts])
        for slot in slots:
            self.lengths[slot] += length
        inputs = tokens, self._slots(slots)
        return self.graphs(self._decode, *inputs) if self.graphs else self._decode(*inputs)

    def _decode(self, tokens: Tensor, slots: Tensor) -> Tensor:
        stream = self.network.forward(tokens, slots, self.cache, decoding=True)
        return self.network.logits(stream).view(*tokens.shape, -1)

    def _slots(self, slots: Sequence[int]) -> Tensor:
        """Gathered on the device, since a copy from the host would wait for it."""
        return torch.stack([self._slot_ids[slot] for slot in slots])
