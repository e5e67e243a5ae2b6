"""Runs all but the last stage of a split model, each on a stream and through graphs of its own.

The last stage is the runner, on the caller's stream. It has the only count of each sequence's tokens, so a pass starts
there: its `place` goes to the first stage, and comes back down beside the residual. `place` is int64 [4, batch]: the
slots, the first positions, the accepted drafts, and how many of the tokens are not padding.

A stage's stream waits for the caller's stream on its device when a call starts, and the other way round after every
pass. So the cache can be cleared, saved, grown or freed as if these streams did not exist.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritonkern.cache.slots import Cache, Step, padding_of
from tritonkern.engine.graphs import graphs_on
from tritonkern.engine.plan import Plan
from tritonkern.nets.decoder import Network, Span
from tritonkern.nets.reader import passed_dtype


class Lane(NamedTuple):
    """Where work is queued. The CPU has no stream."""

    device: torch.device
    stream: torch.cuda.Stream | None

    @classmethod
    def of_caller(cls, device: torch.device) -> "Lane":
        return cls(device, torch.cuda.current_stream(device) if device.type == "cuda" else None)

    def in_use(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def wait_for(self, other: "Lane") -> None:
        if self.stream is not None and other.stream is not None:
            self.stream.wait_stream(other.stream)


def send(tensors: Sequence[Tensor], source: Lane, target: Lane, through_host: bool = False) -> list[Tensor]:
    """Copies that belong to `target`. Between GPUs the host does not wait, unless they go `through_host`.

    Each tensor is freed on the stream that made it, after its last use there. The source first waits for the target,
    whose earlier work may still use the memory of the copies. That also keeps a stage at most one pass ahead.
    """
    with target.in_use():
        copies = [torch.empty(each.shape, dtype=each.dtype, device=target.device) for each in tensors]
    source.wait_for(target)
    with target.in_use(), source.in_use():
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor.contiguous().cpu() if through_host else tensor.contiguous())
    target.wait_for(source)
    return copies


class Kind(NamedTuple):
    """What the host knows of a pass."""

    length: int
    decoding: bool
    speculative: bool = False
    padded: bool = False


class Stage:
    """The layers of `span`. Its branches leave in the types that a stage which passes `next_dtype` would make."""

    def __init__(self, network: Network, cache: Cache, span: Span, next_dtype: torch.dtype, plan: Plan) -> None:
        self.network, self.cache, self.span, self.next_dtype = network, cache, span, next_dtype
        self.lane = Lane(span.device, torch.cuda.Stream(span.device) if span.device.type == "cuda" else None)
        self.graphs = graphs_on(span.device, plan)

    def __call__(self, kind: Kind, place: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """From the tokens, or from the last stage's residual and branches, to this one's."""
        run = partial(self._run, kind)
        try:
            with self.lane.in_use():
                if self.graphs and (kind.decoding or kind.padded):
                    return self.graphs(("step" if kind.decoding else "prefill", kind), run, place, *inputs)
                return run(place, *inputs)
        finally:
            Lane.of_caller(self.lane.device).wait_for(self.lane)

    def _run(self, kind: Kind, place: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        # A row at an odd address would compile other variants.
        slots, starts, accepted, counts = (row.clone() for row in place)
        bounds = pad(counts, (1, 0)) if kind.padded else None
        padding = padding_of(kind.length, bounds)
        step = Step(slots, starts, kind.length, kind.decoding, accepted, kind.speculative, bounds, padding)
        residual, branches = self.network.forward(inputs, self.cache, step, self.span)
        if self.span.dtype != self.next_dtype:
            branches = tuple(branch.to(passed_dtype(branch, self.next_dtype)) for branch in branches)
        return residual, *branches


class Pipeline:
    """Its passes return the residual and branches that the last stage starts from, on the caller's stream."""

    def __init__(self, network: Network, cache: Cache, plan: Plan) -> None:
        self.cache, self.device, spans = cache, network.device, network.spans
        self.stages = [Stage(network, cache, span, after.dtype, plan) for span, after in pairwise(spans)]
        self._send = partial(send, through_host=plan.through_host)

    def begin(self, tokens: Tensor, slots: Tensor) -> list[Tensor]:
        """Start a call that adds `tokens` to `slots`. Returns their place and the tokens, on the first stage."""
        for stage in self.stages:
            stage.lane.wait_for(Lane.of_caller(stage.lane.device))
        starts, accepted = (each.index_select(0, slots) for each in (self.cache.lengths, self.cache.pending))
        place = torch.stack([slots, starts, accepted, torch.zeros_like(slots)])
        return self._send([place, tokens], Lane.of_caller(self.device), self.stages[0].lane)

    def step(self, tokens: Tensor, slots: Tensor, speculative: bool) -> list[Tensor]:
        """A decoding step of `tokens` [batch, n]."""
        return self._pass(Kind(tokens.shape[1], True, speculative), *self.begin(tokens, slots))

    def read(self, begun: Sequence[Tensor], first: int, count: int, padded_to: int | None) -> list[Tensor]:
        """A pass over `count` tokens of a prompt. It starts without waiting for the last stage's previous pass."""
        length = padded_to or count
        with self.stages[0].lane.in_use():
            place, tokens = begun[0].clone(), pad(begun[1][first : first + count], (0, length - count))
            place[1].add_(first)
            place[3].fill_(count)
        return self._pass(Kind(length, False, padded=bool(padded_to)), place, tokens)

    def _pass(self, kind: Kind, place: Tensor, *inputs: Tensor) -> list[Tensor]:
        message = [place, *inputs]
        for stage, after in pairwise(self.stages):
            message = self._send([message[0], *stage(kind, *message)], stage.lane, after.lane)
        return self._send(self.stages[-1](kind, *message), self.stages[-1].lane, Lane.of_caller(self.device))
