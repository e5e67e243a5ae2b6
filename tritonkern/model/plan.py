"""What a model needs of a device. It is worked out from the file's header, before any weight is read."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tritonkern.matmul.tiles import DECODE_TOKENS
from tritonkern.model.building import build_head, build_network, declares_head
from tritonkern.model.cache import Room
from tritonkern.model.file import ModelFile, TensorInfo
from tritonkern.model.network import Network
from tritonkern.model.reader import Reader
from tritonkern.mtp.verify import check_vocabulary
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.runtime.discovery import free_bytes, memory_advice
from tritonkern.runtime.errors import ModelFileError, TooLargeError, UnsupportedError
from tritonkern.runtime.registry import runs_kernels

MICRO_BATCHES = (16384, 8192, 4096, 2048, 1024, 512, 256)
# A shorter pass ends before the host could launch its kernels, so it is padded to one of these and runs as a graph.
PADDED_LENGTHS = (16, 32, 48, 64, 80, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1023)
# A cache whose context was not asked for starts within both of these, and grows when a sequence needs more.
FIRST_TOKENS, FIRST_BYTES = 32768, 1 << 30
# Repacked weights may be this much larger than in the file.
REPACKED = 1.05
# Code and library workspaces.
RESERVED_BYTES = 256 << 20
# Twice what a 16-bit value takes, which leaves room for the gaps between allocations.
SCRATCH_VALUE_BYTES = 4
# With the token before them, these fill the 8 rows that cost a matmul no more than one.
DEFAULT_DRAFTS = 7


def gibibytes(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


class Drafting(NamedTuple):
    """The file that holds the MTP head, the most tokens that it drafts, and the probability at which a draft ends.

    With no head, `note` says why, and `faulty` whether the file declares one that cannot be used.
    """

    note: str
    file: ModelFile | None = None
    drafts: int = 0
    p_min: float = 0.0
    faulty: bool = False


@dataclass(frozen=True)
class Plan:
    """`outline` is the network on the meta device, and `tensors` are those that it reads.

    `room` is the bytes left for the KV cache and scratch space, beside the weights, the states and `reserved_bytes`.
    """

    device: torch.device
    outline: Network
    tensors: list[TensorInfo]
    drafting: Drafting
    slots: int
    context: int
    first_capacity: int
    room: int
    weight_bytes: int
    state_bytes: int
    reserved_bytes: int
    cache_bytes_per_token: int
    scratch_bytes_per_token: int

    @property
    def file_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def micro_batch(self, capacity: int) -> int:
        """The most tokens that one pass can take, beside a KV cache of `capacity` tokens."""
        fitting = (self.room - capacity * self.cache_bytes_per_token) // self.scratch_bytes_per_token
        return next((size for size in MICRO_BATCHES if size <= fitting), MICRO_BATCHES[-1])


def make_plan(
    file: ModelFile,
    device: torch.device,
    context: int | None = None,
    slots: int = 1,
    mtp: bool | ModelFile | None = False,
    mtp_max: int = DEFAULT_DRAFTS,
    mtp_p_min: float = 0.0,
) -> Plan:
    """Check every key and tensor of `file`, and that the model fits. The arguments are those of `load`."""
    if context is not None and (type(context) is not int or context < 1):
        raise ValueError(f"context is {context!r}; expected a positive number of tokens, or None")
    for name, value, most in (("batch", slots, DECODE_TOKENS), ("mtp_max", mtp_max, MAX_STEP_TOKENS - 1)):
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{name} is {value!r}; expected a whole number from 1 to {most}")
    if not 0 <= mtp_p_min <= 1:
        raise ValueError(f"mtp_p_min is {mtp_p_min!r}; expected 0 to 1")
    reader = Reader(file, torch.device("meta"), torch.bfloat16 if runs_kernels(device) else torch.float32)
    trunk = build_network(reader)
    check_vocabulary(trunk.vocabulary)

    def plan(drafting: Drafting) -> Plan:
        if drafting.file is None:
            return _share_memory(device, trunk, [reader], drafting, context, slots)
        head_reader = Reader(drafting.file, reader.device, reader.dtype)
        outline = trunk.with_head(build_head(head_reader, trunk))
        return _share_memory(device, outline, [reader, head_reader], drafting, context, slots)

    source = mtp if isinstance(mtp, ModelFile) else file
    wanted = Drafting(f"the MTP head in {source.name}", source, mtp_max, mtp_p_min)
    if mtp:
        return plan(wanted)
    if not declares_head(reader):
        return plan(Drafting("the file has no MTP head"))
    if mtp is not None:
        return plan(Drafting("MTP was turned off"))
    if switched_on("TRITONKERN_NO_MTP"):
        return plan(Drafting("TRITONKERN_NO_MTP is set"))
    try:
        with_head = plan(wanted)
    except (ModelFileError, UnsupportedError, TooLargeError) as error:
        return plan(Drafting(str(error), faulty=True))
    return plan(Drafting("on the CPU, MTP is off unless it is asked for")) if device.type == "cpu" else with_head


def _share_memory(
    device: torch.device, outline: Network, readers: list[Reader], drafting: Drafting, context: int | None, slots: int
) -> Plan:
    """The first reader is the trunk's. `context=None` is as much of it as fits."""
    name, trained = readers[0].file.name, readers[0].settings.count("context_length")
    if context is not None and context > trained:
        raise TooLargeError(f"a context of {context:,} tokens was asked for, but {name} has one of {trained:,}")
    tensors = [reader.file.tensors[used] for reader in readers for used in reader.used]
    sizes = [tensor.nbytes for tensor in tensors]
    empty, one_token = (outline.new_cache(Room(slots, capacity, drafting.drafts)).sizes() for capacity in (0, 1))
    growth = [after - before for before, after in zip(empty, one_token, strict=True)]
    weights, states, per_token = int(REPACKED * sum(sizes)), sum(empty), sum(growth)
    # The residual, its norm and two branches live beside a block's own values. The head's inputs are float32 pairs.
    blocks = max(8 * outline.width * bool(outline.head), *(layer.block.scratch for layer in outline.layers))
    scratch = SCRATCH_VALUE_BYTES * (4 * outline.width + blocks)
    # A round's logits are held twice, and graphs keep the scratch space of the longest padded pass.
    logits = 2 * 4 * outline.vocabulary * min(slots * (drafting.drafts + 1), DECODE_TOKENS)
    reserved = RESERVED_BYTES + logits + PADDED_LENGTHS[-1] * scratch * (device.type != "cpu")
    least_context = context or min(trained, MICRO_BATCHES[-1])
    least_cache, least_scratch = least_context * per_token, MICRO_BATCHES[-1] * scratch
    free = free_bytes(device)
    room = free - weights - states - reserved
    # While a tensor is repacked, its bytes from the file are on the device too.
    working = max(least_cache + least_scratch, max(sizes))
    if working > room:
        raise TooLargeError(
            f"{name}{' with its MTP head' * bool(outline.head)} needs {gibibytes(free - room + working)} "
            f"({gibibytes(weights)} of weights, {gibibytes(states + least_cache)} of cache for {least_context:,} "
            f"tokens, and scratch space), but {device} has {gibibytes(free)} free: {memory_advice(device)}"
        )
    if context is not None or not per_token:
        context = first_capacity = context or trained
    else:
        # While the cache grows, the old copy of one of its tensors is still there.
        context = min(trained, max((room - least_scratch) // (per_token + max(growth)), least_context))
        first_capacity = min(context, FIRST_TOKENS, max(FIRST_BYTES // per_token, least_context))
    memory = room, weights, states, reserved, per_token, scratch
    return Plan(device, outline, tensors, drafting, slots, context, first_capacity, *memory)
