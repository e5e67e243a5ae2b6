"""The plan of a load: each stage's blocks and memory, the cache's size, and how to draft. planner.py makes it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tritonkern.cache.states import PAGE_SIZE, CacheShape
from tritonkern.engine.memory import MemoryEstimate
from tritonkern.files.model_file import ModelFile, TensorInfo
from tritonkern.nets.decoder import Decoder
from tritonkern.runtime.settings import switched_on

MICRO_BATCHES = (16384, 8192, 4096, 2048, 1024, 512, 256)
# A split model cuts a prompt no finer than this to overlap its stages: experts need many tokens each.
LEAST_PIPELINED = 2048
# A shorter prefill is bound by launch overhead, so it is padded to one of these lengths and runs as a graph.
PADDED_LENGTHS = (16, 32, 48, 64, 80, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1023)
# A decode step is padded to one of these numbers of rows.
BATCHES = (1, 2, 4, 8, 16, 32, 48, 64)


class Drafting(NamedTuple):
    """The file that holds the MTP head, the most tokens in any draft, and the probability at which the head's end.

    With no head, `note` says why, and `faulty` whether the file declares one that cannot be used. `lookup` is whether
    a request drafts from its own text by default.
    """

    note: str
    file: ModelFile | None = None
    drafts: int = 0
    p_min: float = 0.0
    faulty: bool = False
    lookup: bool = False


class StagePlan(NamedTuple):
    """A pipeline stage: consecutive `blocks` on one device. `free` is the device's memory that it may take."""

    device: torch.device
    blocks: range
    free: int
    memory: MemoryEstimate
    reserved_bytes: int

    @property
    def spare_bytes(self) -> int:
        """The bytes left for the KV cache, saved states and scratch space."""
        return self.free - self.memory.weights - self.memory.states - self.reserved_bytes

    def least_bytes(self, context: int) -> int:
        """While a tensor is repacked, its bytes from the file may be on the device too."""
        working = context * self.memory.cache + MICRO_BATCHES[-1] * self.memory.scratch
        return self.free - self.spare_bytes + max(working, self.memory.largest_tensor)


@dataclass(frozen=True)
class Plan:
    """`meta_model` is the decoder on the meta device, in one piece, and `tensors` are those that it reads.

    `slots` sequences of up to `context` tokens share a pool of `pages`, and the prefix cache has `saved_states`.
    The self-test turns `graphs` off, or sends the copies between stages `through_host`, where the driver corrupts them.
    """

    stages: list[StagePlan]
    meta_model: Decoder
    tensors: list[TensorInfo]
    drafting: Drafting
    slots: int
    context: int
    pages: int
    saved_states: int = 0
    page_size: int = PAGE_SIZE
    kv_cache: str | None = None
    graphs: bool = field(default_factory=lambda: not switched_on("TRITONKERN_NO_GRAPHS"))
    through_host: bool = False
    largest_micro_batch: int | None = None

    @property
    def devices(self) -> list[torch.device]:
        return [stage.device for stage in self.stages]

    @property
    def device(self) -> torch.device:
        """Where the logits are made."""
        return self.stages[-1].device

    @property
    def file_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def copies_embedding(self) -> bool:
        return copies_embedding(self.meta_model, self.devices)

    @property
    def pool_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.slots, self.context, self.pages, self.drafting.drafts, self.page_size)

    def batch_of(self, rows: int) -> int:
        """The smallest batch with graphs of its own that has so many rows."""
        return min(next(batch for batch in BATCHES if batch >= rows), self.slots)

    def cache_bytes(self, stage: StagePlan) -> int:
        return self.pool_tokens * stage.memory.cache + self.saved_states * stage.memory.saved_state

    def micro_batch(self, prompt: int | None = None) -> int:
        """The most tokens that one pass can take on every stage, or `largest_micro_batch` if that is less.

        Without that, a split model cuts a `prompt` of so many tokens into two passes a stage, so that stages overlap.
        """
        most = min((stage.spare_bytes - self.cache_bytes(stage)) // stage.memory.scratch for stage in self.stages)
        if prompt is not None and len(self.stages) > 1 and not self.largest_micro_batch:
            most = min(most, max(prompt // (2 * len(self.stages)), LEAST_PIPELINED))
        fitting = next((size for size in MICRO_BATCHES if size <= most), MICRO_BATCHES[-1])
        return min(fitting, self.largest_micro_batch or fitting)


def copies_embedding(meta_model: Decoder, devices: list[torch.device]) -> bool:
    """A tied output matrix and the MTP head read the embedding on the last device."""
    read_last = meta_model.output, meta_model.head.embedding if meta_model.head else None
    return devices[0] != devices[-1] and meta_model.embedding in read_last
