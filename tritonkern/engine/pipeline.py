"""Pipeline parallelism: runs all but the last stage of a split model, each on its own stream and graphs.

The last stage is the runner, on the caller's stream. Each stage gets a prefill's header from the host, so it can start
a pass before the later stages have ended the last. A decode step starts on the last stage, which has each row's tokens
and position: they go to the first stage, and the positions come back down beside the residual.

A stage's stream waits for the caller's stream on its device if the cache was edited, and the other way round after
every pass. So the cache can be cleared, saved or freed as if these streams did not exist.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonkern.cache.storage import Cache
from tritonkern.engine.graphs import graphs_on
from tritonkern.engine.passes import PassShape
from tritonkern.engine.plan import Plan
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.decoder import Decoder, PipelineStage
from tritonkern.nets.projection import output_dtype
from tritonkern.runtime.copies import to_device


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

    def __call__(self, shape: PassShape | int, header: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The residual and branches, from the last stage's. A decode step's `shape` is its tokens for each row."""
        key = ("step", shape) if isinstance(shape, int) else ("prefill", shape) if shape.has_graph else None
        return self._replay(key, partial(self._run, shape), header, *inputs)

    def commit(self, header: Tensor) -> None:
        self._replay(("commit",), partial(self.decoder.commit, self.cache, self.stage), header)

    def upload(self, header: np.ndarray) -> Tensor:
        with self.queue.in_use():
            return to_device(header, self.queue.device)

    def _replay(self, key: tuple[Hashable, ...] | None, function: Callable[..., Any], *inputs: Tensor) -> Any:
        try:
            with self.queue.in_use():
                return self.graphs(key, function, *inputs) if self.graphs and key else function(*inputs)
        finally:
            DeviceStream.of_caller(self.queue.device).wait_for(self.queue)

    def _run(self, shape: PassShape | int, header: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        if isinstance(shape, int):
            slots, starts, accepted = (row.clone() for row in header)  # an odd address would compile other variants
            batch = ForwardBatch(slots, starts, shape, accepted)
        else:
            tokens, batch, _ = shape.unpack(header)
            inputs = inputs or (tokens,)
        residual, branches = self.decoder.forward(inputs, self.cache, batch, self.stage)
        if self.stage.dtype != self.next_dtype:
            branches = tuple(branch.to(output_dtype(branch, self.next_dtype)) for branch in branches)
        return residual, *branches


class Pipeline:
    """Its passes return the residual and branches that the last stage starts from, on the caller's stream."""

    def __init__(self, decoder: Decoder, cache: Cache, plan: Plan) -> None:
        self.device, stages = decoder.device, decoder.stages
        self.stages = [StageRunner(decoder, cache, stage, after.dtype, plan) for stage, after in pairwise(stages)]
        self._cache, self._edits = cache, -1
        self._send = partial(send, through_host=plan.through_host)

    def _begin(self) -> list[DeviceStream]:
        """Returns the stream after each stage's."""
        for stage in self.stages if self._edits != self._cache.edits else ():
            stage.queue.wait_for(DeviceStream.of_caller(stage.queue.device))
        self._edits = self._cache.edits
        return [*(stage.queue for stage in self.stages[1:]), DeviceStream.of_caller(self.device)]

    def prefill(self, shape: PassShape, header: np.ndarray) -> list[Tensor]:
        message: list[Tensor] = []
        for stage, after in zip(self.stages, self._begin(), strict=True):
            message = self._send(stage(shape, stage.upload(header), *message), stage.queue, after)
        return message

    def commit(self, header: np.ndarray) -> None:
        self._begin()
        for stage in self.stages:
            stage.commit(stage.upload(header))

    def decode(self, tokens: Tensor, batch: ForwardBatch) -> list[Tensor]:
        assert batch.accepted is not None
        header, following = torch.stack([batch.slots, batch.starts, batch.accepted]), self._begin()
        message = self._send([header, tokens], following[-1], self.stages[0].queue)
        for stage, after in zip(self.stages, following, strict=True):
            onward = message[:1] if stage is not self.stages[-1] else []
            message = self._send([*onward, *stage(batch.length, *message)], stage.queue, after)
        return message
