"""Pipeline parallelism: runs all but the last stage of a split model, each on its own stream and graphs.

The last stage is the runner, on the caller's stream. It has the only count of each sequence's tokens, so a pass starts
there: its `header` goes to the first stage, and comes back down beside the residual. `header` is int64 [4, batch]: the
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

from tritonkern.cache.slots import Cache
from tritonkern.engine.graphs import graphs_on
from tritonkern.engine.plan import Plan
from tritonkern.nets.batch import ForwardBatch, padding_of
from tritonkern.nets.decoder import Decoder, PipelineStage
from tritonkern.nets.projection import output_dtype


class DeviceStream(NamedTuple):
    """Where work is queued. The CPU has no stream."""

    device: torch.device
    stream: torch.cuda.Stream | None

    @classmethod
    def of_caller(cls, device: torch.device) -> "DeviceStream":
        return cls(device, torch.cuda.current_stream(device) if device.type == "cuda" else None)

    def in_use(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def wait_for(self, other: "DeviceStream") -> None:
        if self.stream is not None and other.stream is not None:
            self.stream.wait_stream(other.stream)


def send(
    tensors: Sequence[Tensor], source: DeviceStream, target: DeviceStream, through_host: bool = False
) -> list[Tensor]:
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


class PassKind(NamedTuple):
    """The part of a ForwardBatch that the host knows, and that selects a graph."""

    length: int
    decoding: bool
    speculative: bool = False
    padded: bool = False


class StageRunner:
    """The layers of `stage`. Its branches are cast as if the next stage (of `next_dtype`) had made them."""

    def __init__(
        self, decoder: Decoder, cache: Cache, stage: PipelineStage, next_dtype: torch.dtype, plan: Plan
    ) -> None:
        self.decoder, self.cache, self.stage, self.next_dtype = decoder, cache, stage, next_dtype
        self.queue = DeviceStream(
            stage.device, torch.cuda.Stream(stage.device) if stage.device.type == "cuda" else None
        )
        self.graphs = graphs_on(stage.device, plan)

    def __call__(self, kind: PassKind, header: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """From the tokens, or from the last stage's residual and branches, to this one's."""
        run = partial(self._run, kind)
        try:
            with self.queue.in_use():
                if self.graphs and (kind.decoding or kind.padded):
                    return self.graphs(("step" if kind.decoding else "prefill", kind), run, header, *inputs)
                return run(header, *inputs)
        finally:
            DeviceStream.of_caller(self.queue.device).wait_for(self.queue)

    def _run(self, kind: PassKind, header: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        # A row at an odd address would compile other variants.
        slots, starts, accepted, counts = (row.clone() for row in header)
        bounds = pad(counts, (1, 0)) if kind.padded else None
        padding = padding_of(kind.length, bounds)
        batch = ForwardBatch(slots, starts, kind.length, kind.decoding, accepted, kind.speculative, bounds, padding)
        residual, branches = self.decoder.forward(inputs, self.cache, batch, self.stage)
        if self.stage.dtype != self.next_dtype:
            branches = tuple(branch.to(output_dtype(branch, self.next_dtype)) for branch in branches)
        return residual, *branches


class Pipeline:
    """Its passes return the residual and branches that the last stage starts from, on the caller's stream."""

    def __init__(self, decoder: Decoder, cache: Cache, plan: Plan) -> None:
        self.cache, self.device, stages = cache, decoder.device, decoder.stages
        self.stages = [StageRunner(decoder, cache, stage, after.dtype, plan) for stage, after in pairwise(stages)]
        self._send = partial(send, through_host=plan.through_host)

    def begin(self, tokens: Tensor, slots: Tensor) -> list[Tensor]:
        """Start a call that adds `tokens` to `slots`. Returns the header and the tokens, on the first stage."""
        for stage in self.stages:
            stage.queue.wait_for(DeviceStream.of_caller(stage.queue.device))
        starts, accepted = (each.index_select(0, slots) for each in (self.cache.lengths, self.cache.pending))
        header = torch.stack([slots, starts, accepted, torch.zeros_like(slots)])
        return self._send([header, tokens], DeviceStream.of_caller(self.device), self.stages[0].queue)

    def step(self, tokens: Tensor, slots: Tensor, speculative: bool) -> list[Tensor]:
        """A decoding step of `tokens` [batch, n]."""
        return self._pass(PassKind(tokens.shape[1], True, speculative), *self.begin(tokens, slots))

    def prefill(self, begun: Sequence[Tensor], first: int, count: int, padded_to: int | None) -> list[Tensor]:
        """A pass over `count` tokens of a prompt. It starts without waiting for the last stage's previous pass."""
        length = padded_to or count
        with self.stages[0].queue.in_use():
            header, tokens = begun[0].clone(), pad(begun[1][first : first + count], (0, length - count))
            header[1].add_(first)
            header[3].fill_(count)
        return self._pass(PassKind(length, False, padded=bool(padded_to)), header, tokens)

    def _pass(self, kind: PassKind, header: Tensor, *inputs: Tensor) -> list[Tensor]:
        message = [header, *inputs]
        for stage, after in pairwise(self.stages):
            message = self._send([message[0], *stage(kind, *message)], stage.queue, after.queue)
        return self._send(self.stages[-1](kind, *message), self.stages[-1].queue, DeviceStream.of_caller(self.device))
