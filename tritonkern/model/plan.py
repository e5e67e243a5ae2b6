"""What a model needs of a device. It is worked out from the file's header, before any weight is read."""

from dataclasses import dataclass

import torch

from tritonkern.model.architectures import ARCHITECTURES
from tritonkern.model.file import ModelFile
from tritonkern.model.network import Network
from tritonkern.model.reader import Reader
from tritonkern.runtime.discovery import free_bytes, memory_advice
from tritonkern.runtime.errors import TooLargeError, UnsupportedError
from tritonkern.runtime.registry import runs_kernels

MICRO_BATCHES = (16384, 8192, 4096, 2048, 1024, 512, 256)
# A cache whose context was not asked for starts within both of these, and grows when a sequence needs more.
FIRST_TOKENS, FIRST_BYTES = 32768, 1 << 30
# Repacked weights may be this much larger than in the file.
REPACKED = 1.05
# Code, graphs and library workspaces.
RESERVED_BYTES = 256 << 20
# Twice what a 16-bit value takes, which leaves room for the gaps between allocations.
SCRATCH_VALUE_BYTES = 4


def gibibytes(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


def build_network(reader: Reader) -> Network:
    """The file's network. A trailing MTP block is left out; any other tensor that is not used is refused."""
    file, settings = reader.file, reader.settings
    if file.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedError(f"the architecture {file.architecture!r:.60} is not supported; these are: {known}")
    blocks, drafting = settings.count("block_count"), settings.count("nextn_predict_layers", 0, least=0)
    if drafting >= blocks or drafting > len(file.tensors):
        raise settings.wrong("nextn_predict_layers", f"fewer than the {blocks} blocks")
    network = ARCHITECTURES[file.architecture](reader, map(reader.block, range(blocks - drafting)))
    head = tuple(f"blk.{index}." for index in range(blocks - drafting, blocks))
    if unused := [name for name in file.tensors if name not in reader.used and not name.startswith(head)]:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise UnsupportedError(f"{file.name} has a tensor that {file.architecture} does not use: {unused[0]!r}{more}")
    return network


@dataclass(frozen=True)
class Plan:
    """`outline` is the network on the meta device. `room` is the bytes left for the KV cache and scratch space."""

    device: torch.device
    outline: Network
    slots: int
    context: int
    first_capacity: int
    file_bytes: int
    room: int
    cache_bytes_per_token: int
    scratch_bytes_per_token: int

    def micro_batch(self, capacity: int) -> int:
        """The most tokens that one pass can take, beside a KV cache of `capacity` tokens."""
        fitting = (self.room - capacity * self.cache_bytes_per_token) // self.scratch_bytes_per_token
        return next((size for size in MICRO_BATCHES if size <= fitting), MICRO_BATCHES[-1])


def make_plan(file: ModelFile, device: torch.device, context: int | None = None, slots: int = 1) -> Plan:
    """Check every key and tensor of `file`, and that the model fits. `context=None` is as much of it as fits."""
    if context is not None and (type(context) is not int or context < 1):
        raise ValueError(f"context is {context!r}; expected a positive number of tokens, or None")
    reader = Reader(file, torch.device("meta"), torch.bfloat16 if runs_kernels(device) else torch.float32)
    outline = build_network(reader)
    trained = reader.settings.count("context_length")
    if context is not None and context > trained:
        raise TooLargeError(f"a context of {context:,} tokens was asked for, but {file.name} has one of {trained:,}")

    sizes = [file.tensors[name].nbytes for name in reader.used]
    empty, one_token = (outline.new_cache(slots, capacity).sizes() for capacity in (0, 1))
    growth = [after - before for before, after in zip(empty, one_token, strict=True)]
    weights, states, per_token = int(REPACKED * sum(sizes)), sum(empty), sum(growth)
    # The residual, its norm and two branches live beside a block's own values.
    scratch = SCRATCH_VALUE_BYTES * (4 * outline.width + max(layer.block.scratch for layer in outline.layers))
    least_context = context or min(trained, MICRO_BATCHES[-1])
    least_cache, least_scratch = least_context * per_token, MICRO_BATCHES[-1] * scratch
    free = free_bytes(device)
    room = free - weights - states - RESERVED_BYTES
    # While a tensor is repacked, its bytes from the file are on the device too.
    working = max(least_cache + least_scratch, max(sizes))
    if working > room:
        raise TooLargeError(
            f"{file.name} needs {gibibytes(free - room + working)} ({gibibytes(weights)} of weights, "
            f"{gibibytes(states + least_cache)} of cache for {least_context:,} tokens, and scratch space), "
            f"but {device} has {gibibytes(free)} free: {memory_advice(device)}"
        )
    if context is not None or not per_token:
        context = first_capacity = context or trained
    else:
        # While the cache grows, the old copy of one of its tensors is still there.
        context = min(trained, max((room - least_scratch) // (per_token + max(growth)), least_context))
        first_capacity = min(context, FIRST_TOKENS, max(FIRST_BYTES // per_token, least_context))
    return Plan(device, outline, slots, context, first_capacity, sum(sizes), room, per_token, scratch)
