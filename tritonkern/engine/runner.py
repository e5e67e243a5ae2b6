"""The model runner: prefill in micro-batches, and decoding and short prefills through captured graphs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonkern.cache.states import CacheShape
from tritonkern.engine.graphs import Graphs, graphs_on
from tritonkern.engine.pipeline import Pipeline
from tritonkern.engine.plan import PADDED_LENGTHS, Plan
from tritonkern.mmq.tiles import DECODE_TOKENS
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.decoder import Decoder
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.runtime.errors import TooLargeError


class Checkpoint(NamedTuple):
    """A sequence's recurrent states after `length` tokens. It holds until the slot goes back to before that."""

    length: int
    saved: list[Tensor]


class Runner:
    """Owns the cache. Tokens are int64 tensors on the device, and no method waits for the device to finish.

    The host has its own copy of each slot's length, counts the `rewinds` of each, and knows which are `uncommitted`,
    with accepted drafts still pending. `largest_micro_batch` caps the plan's choice. In a split model it runs the last
    stage, from the tensors that have `arrived` through its `pipeline`.
    """

    def __init__(self, decoder: Decoder, plan: Plan) -> None:
        self.decoder, self.plan = decoder, plan
        self.cache = decoder.new_cache(CacheShape(plan.slots, plan.first_capacity, plan.drafting.drafts))
        self.lengths, self.rewinds = [0] * plan.slots, [0] * plan.slots
        self.uncommitted: set[int] = set()
        self.largest_micro_batch: int | None = None
        self.graphs = graphs_on(decoder.device, plan)
        self.pipeline = Pipeline(decoder, self.cache, plan) if len(decoder.stages) > 1 else None
        self.padded_lengths = () if all(stage.device.type == "cpu" for stage in decoder.stages) else PADDED_LENGTHS
        # What a prompt's pass reads, at the addresses that its graph holds.
        self._slot, self._bounds, self._padded = (
            self.cache.slots.new_zeros(size) for size in (1, 2, PADDED_LENGTHS[-1])
        )

    @property
    def micro_batch(self) -> int:
        fitting = self.plan.micro_batch(self.cache.capacity)
        return min(fitting, self.largest_micro_batch or fitting)

    def micro_batch_for(self, tokens: int) -> int:
        """The micro-batch of a prompt. Stages overlap only if it takes several."""
        return self.micro_batch if self.largest_micro_batch else self.plan.micro_batch(self.cache.capacity, tokens)

    def all_graphs(self) -> list[Graphs]:
        stages = self.pipeline.stages if self.pipeline else []
        return [graphs for graphs in (*(stage.graphs for stage in stages), self.graphs) if graphs]

    def pass_length(self, tokens: int) -> int:
        return next((length for length in self.padded_lengths if length >= tokens), tokens)

    def replay(self, key: tuple[Hashable, ...], function: Callable[..., Any], *inputs: Tensor) -> Any:
        """Call `function`, on a GPU through the graph that `key` names."""
        return self.graphs(key, function, *inputs) if self.graphs else function(*inputs)

    def clear(self, slot: int = 0) -> None:
        self.rewind(Checkpoint(0, []), slot)

    def checkpoint(self, slot: int = 0) -> Checkpoint:
        if slot in self.uncommitted:
            raise ValueError(f"slot {slot} has accepted drafts that are not yet in its state; add a token first")
        return Checkpoint(self.lengths[slot], self.cache.save(slot))

    def rewind(self, checkpoint: Checkpoint, slot: int = 0) -> None:
        self.cache.rewind(slot, *checkpoint)
        self.lengths[slot] = checkpoint.length
        self.rewinds[slot] += 1
        self.uncommitted.discard(slot)

    def reserve(self, length: int) -> None:
        """Grow the cache to hold sequences of `length` tokens."""
        if length > self.plan.context:
            raise TooLargeError(f"{length:,} tokens do not fit the context of {self.plan.context:,}")
        if length > self.cache.capacity:
            for graphs in self.all_graphs():
                graphs.clear()
            self.cache.grow(min(max(length, 2 * self.cache.capacity), self.plan.context))

    def prefill(self, tokens: Tensor, slot: int = 0) -> Tensor:
        """Add `tokens` [T], at least one, to a sequence, and return the last one's logits [1, V]."""
        self.reserve(self.lengths[slot] + len(tokens))
        if slot in self.uncommitted:  # only a decoding step applies what is pending
            logits, tokens = self.decode(tokens[None, :1], [slot])[0], tokens[1:]
        for chunk, arrived in self._passes(tokens, slot):
            run, padded = partial(self._last_logits, chunk), len(chunk) in self.padded_lengths
            logits = self.replay(("prefill", len(chunk)), run, *arrived) if padded else run(*arrived)
        return logits.clone()

    def all_logits(self, tokens: Tensor, slot: int = 0) -> Iterator[Tensor]:
        """Start a sequence afresh with `tokens` [T], and yield the logits of each micro-batch."""
        self.reserve(len(tokens))
        self.clear(slot)
        done = 0
        for chunk, arrived in self._passes(tokens, slot):
            yield self.forward(chunk[None], self._prefill_batch(len(chunk)), arrived)[: self.lengths[slot] - done]
            done = self.lengths[slot]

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
            groups = (slice(first, first + most) for first in range(0, batch, most))
            return torch.cat([self.decode(tokens[chunk], slots[chunk]).clone() for chunk in groups])
        for slot in slots:
            self.lengths[slot] += length
        self.uncommitted.difference_update(slots)
        # Gathered on the device, since a copy from the host would wait for it.
        chosen = torch.stack([self.cache.slots[slot] for slot in slots])
        arrived = self.pipeline.step(tokens, chosen, False) if self.pipeline else ()
        return self.replay(("decode",), self._decode, tokens, chosen, *arrived)

    def forward(self, tokens: Tensor, forward_batch: ForwardBatch, arrived: Sequence[Tensor] = ()) -> Tensor:
        """The logits [batch * n, V] of a step's `tokens` [batch, n]. An MTP head keeps up with the trunk."""
        decoder = self.decoder
        outputs = decoder.outputs(decoder.forward(arrived or [tokens], self.cache, forward_batch, decoder.stages[-1]))
        if decoder.head:
            decoder.head.follow(tokens, outputs, self.cache, forward_batch)
        return decoder.logits(outputs)

    def _decode(self, tokens: Tensor, slots: Tensor, *arrived: Tensor) -> Tensor:
        forward_batch = ForwardBatch.extend(self.cache, slots, tokens.shape[1], decoding=True)
        return self.forward(tokens, forward_batch, arrived).view(*tokens.shape, -1)

    def _passes(self, tokens: Tensor, slot: int) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        """The inputs of each pass, once its slot and bounds are set. Padding holds whatever came before."""
        self._slot.fill_(slot)
        size, pipeline = self.micro_batch_for(len(tokens)), self.pipeline
        begun = pipeline.begin(tokens, self._slot) if pipeline else ()
        for first in range(0, len(tokens), size):
            chunk = tokens[first : first + size]
            self.lengths[slot] += len(chunk)
            self._bounds[1:].fill_(len(chunk))
            padded = (length := self.pass_length(len(chunk))) in self.padded_lengths
            arrived = pipeline.prefill(begun, first, len(chunk), length if padded else None) if pipeline else ()
            if padded:
                self._padded[: len(chunk)] = chunk
                yield self._padded[:length], arrived
            else:  # a slice at an odd address would compile another variant of the embedding
                yield chunk.clone(), arrived

    def _prefill_batch(self, length: int) -> ForwardBatch:
        return ForwardBatch.extend(
            self.cache, self._slot, length, False, self._bounds if length in self.padded_lengths else None
        )

    def _last_logits(self, tokens: Tensor, *arrived: Tensor) -> Tensor:
        """The last row is normalised apart from the others, so that its bits are the same with or without a head."""
        decoder, forward_batch = self.decoder, self._prefill_batch(len(tokens))
        stream = decoder.forward(arrived or [tokens], self.cache, forward_batch, decoder.stages[-1])
        last = stream.rows(self._bounds[1:] - 1)
        if decoder.head:
            decoder.head.follow(tokens[None], decoder.outputs(stream), self.cache, forward_batch)
        return decoder.logits(decoder.outputs(last))
