"""What a model needs of its devices. It is worked out from the file's header, before any weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from tritonkern.cache.slots import Room
from tritonkern.engine.memory import SCRATCH_VALUE_BYTES, Needs, Parts, cut_evenly, list_parts
from tritonkern.files.model_file import ModelFile, TensorInfo
from tritonkern.mmq.tiles import DECODE_TOKENS
from tritonkern.nets.build import build_head, build_network, declares_head
from tritonkern.nets.decoder import Network
from tritonkern.nets.reader import Reader
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.runtime.checks import check_choice
from tritonkern.runtime.discovery import free_bytes, memory_advice
from tritonkern.runtime.errors import ModelFileError, TooLargeError, UnsupportedError
from tritonkern.runtime.registry import runs_kernels
from tritonkern.runtime.settings import switched_on
from tritonkern.sampling.verify import check_vocabulary

MICRO_BATCHES = (16384, 8192, 4096, 2048, 1024, 512, 256)
# A split model cuts a prompt no finer than this to overlap its stages: experts need many tokens each.
LEAST_PIPELINED = 2048
# A shorter pass ends before the host could launch its kernels, so it is padded to one of these and runs as a graph.
PADDED_LENGTHS = (16, 32, 48, 64, 80, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1023)
# A cache whose context was not asked for starts within both of these, and grows when a sequence needs more.
FIRST_TOKENS, FIRST_BYTES = 32768, 1 << 30
# Code and library workspaces.
RESERVED_BYTES = 256 << 20
# With the token before them, these fill the 8 rows that cost a matmul no more than one.
DEFAULT_DRAFTS = 7
KV_CACHES = ("q8_0",)


def gibibytes(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


class Drafting(NamedTuple):
    """The file that holds the MTP head, the most tokens that it drafts, and the probability at which a draft ends.

    With no head, `note` says why, and `faulty` whether the file declares one that cannot be used.
    """

    note: str
    file: ModelFile | None = None
    drafts: int = 0
    p_min: float = 0.0
    faulty: bool = False


class Stage(NamedTuple):
    """A run of the trunk's `blocks` on one device, and their bytes. `free` is its share of the device's memory."""

    device: torch.device
    blocks: range
    free: int
    needs: Needs
    reserved_bytes: int

    @property
    def room(self) -> int:
        """The bytes left for the KV cache and scratch space."""
        return self.free - self.needs.weights - self.needs.states - self.reserved_bytes

    def least_bytes(self, context: int) -> int:
        """While a tensor is repacked, its bytes from the file may be on the device too."""
        working = context * self.needs.cache + MICRO_BATCHES[-1] * self.needs.scratch
        return self.free - self.room + max(working, self.needs.largest_tensor)

    def longest_context(self) -> int:
        """While the cache grows, the old copy of one of its tensors is still there."""
        return (self.room - MICRO_BATCHES[-1] * self.needs.scratch) // (self.needs.cache + self.needs.largest_cache)


@dataclass(frozen=True)
class Plan:
    """`outline` is the network on the meta device, in one piece, and `tensors` are those that it reads.

    The self-test turns `graphs` off, or sends the copies between stages `through_host`, where the driver corrupts them.
    """

    stages: list[Stage]
    outline: Network
    tensors: list[TensorInfo]
    drafting: Drafting
    slots: int
    context: int
    first_capacity: int
    kv_cache: str | None = None
    graphs: bool = field(default_factory=lambda: not switched_on("TRITONKERN_NO_GRAPHS"))
    through_host: bool = False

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
        return _copies_embedding(self.outline, self.devices)

    def micro_batch(self, capacity: int, prompt: int | None = None) -> int:
        """The most tokens that one pass can take on every stage, beside a KV cache of `capacity` tokens.

        A split model cuts a `prompt` of that many tokens finer, into two passes a stage, so that the stages overlap.
        """
        most = min((stage.room - capacity * stage.needs.cache) // stage.needs.scratch for stage in self.stages)
        if prompt is not None and len(self.stages) > 1:
            most = min(most, max(prompt // (2 * len(self.stages)), LEAST_PIPELINED))
        return next((size for size in MICRO_BATCHES if size <= most), MICRO_BATCHES[-1])


def passed_on(device: torch.device) -> torch.dtype:
    """The type that ops on `device` pass to each other."""
    return torch.bfloat16 if runs_kernels(device) else torch.float32


def make_plan(
    file: ModelFile,
    device: torch.device | Sequence[torch.device],
    context: int | None = None,
    slots: int = 1,
    mtp: bool | ModelFile | None = False,
    mtp_max: int = DEFAULT_DRAFTS,
    mtp_p_min: float = 0.0,
    kv_cache: str | None = None,
) -> Plan:
    """Check every key and tensor of `file`, and that the model fits. The arguments are those of `load`."""
    if context is not None and (type(context) is not int or context < 1):
        raise ValueError(f"context is {context!r}; expected a positive number of tokens, or None")
    for name, value, most in (("batch", slots, DECODE_TOKENS), ("mtp_max", mtp_max, MAX_STEP_TOKENS - 1)):
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{name} is {value!r}; expected a whole number from 1 to {most}")
    if not 0 <= mtp_p_min <= 1:
        raise ValueError(f"mtp_p_min is {mtp_p_min!r}; expected 0 to 1")
    check_choice("kv_cache", kv_cache, (None, *KV_CACHES))
    devices = [device] if isinstance(device, torch.device) else list(device)
    # The types of a cache differ between a GPU and the CPU, so there may be two outlines. The kernels' comes first.
    dtypes = sorted(set(map(passed_on, devices)), key=lambda dtype: dtype.itemsize)
    readers = [Reader(file, torch.device("meta"), dtype, kv_cache=kv_cache) for dtype in dtypes]
    reader, trunks = readers[0], list(map(build_network, readers))
    check_vocabulary(trunks[0].vocabulary)

    def plan(drafting: Drafting) -> Plan:
        outlines, tensors, head_tensors = trunks, [file.tensors[name] for name in reader.used], []
        if drafting.file:
            heads = [replace(each, file=drafting.file, used=set()) for each in readers]
            outlines = [trunk.with_head(build_head(head, trunk)) for trunk, head in zip(trunks, heads, strict=True)]
            head_tensors = [drafting.file.tensors[name] for name in heads[0].used]
        trained = reader.settings.count("context_length")
        if context is not None and context > trained:
            raise TooLargeError(
                f"a context of {context:,} tokens was asked for, but {file.name} has one of {trained:,}"
            )
        room = Room(slots, context or min(trained, MICRO_BATCHES[-1]), drafting.drafts)
        parts = {outline.dtype: list_parts(outline, tensors, head_tensors, room) for outline in outlines}
        stages = _choose_stages(file.name, devices, outlines[0], parts, room)
        lengths = (context, context) if context else _fitting_context(stages, room.capacity, trained)
        return Plan(stages, outlines[0], tensors + head_tensors, drafting, slots, *lengths, kv_cache)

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
    on_cpu = any(device.type == "cpu" for device in devices)
    return plan(Drafting("on the CPU, MTP is off unless it is asked for")) if on_cpu else with_head


def _copies_embedding(outline: Network, devices: list[torch.device]) -> bool:
    """A tied output matrix and the MTP head read the embedding on the last device."""
    read_last = outline.output, outline.head.embedding if outline.head else None
    return devices[0] != devices[-1] and outline.embedding in read_last


def _choose_stages(
    name: str, devices: list[torch.device], outline: Network, parts: dict[torch.dtype, Parts], room: Room
) -> list[Stage]:
    """Cut the blocks so that the fullest device is as empty as it can be. Beside a GPU, the CPU gets few."""
    count, last = len(parts[outline.dtype].blocks), len(devices) - 1
    if len(devices) > count:
        raise ValueError(f"device has {len(devices)} entries, but {name} has only {count} blocks")
    free = {device: free_bytes(device) // devices.count(device) for device in set(devices)}
    copies, has_gpu = _copies_embedding(outline, devices), any(device.type != "cpu" for device in devices)
    # The residual and its branches, as they enter or leave a stage.
    boundary = 2 * SCRATCH_VALUE_BYTES * outline.width

    def stage(index: int, blocks: range) -> Stage:
        device, boundaries = devices[index], (index > 0) + (index < last)
        needs = parts[passed_on(device)].needs(blocks, index == 0 or (index == last and copies), index == last)
        needs = needs._replace(scratch=needs.scratch + 2 * boundaries * boundary)
        # A round's logits are held twice, and summed from up to four parts. Graphs keep the scratch space of the
        # longest padded pass, and the boundaries of each.
        logits = (2 + 4) * 4 * outline.vocabulary * min(room.slots * (room.drafts + 1), DECODE_TOKENS) * (index == last)
        graphs = PADDED_LENGTHS[-1] * needs.scratch + sum(PADDED_LENGTHS) * boundaries * boundary
        return Stage(device, blocks, free[device], needs, RESERVED_BYTES + logits + graphs * (device.type != "cpu"))

    def strain(index: int, blocks: range) -> tuple[bool, bool, float]:
        tried = stage(index, blocks)
        fullness = tried.least_bytes(room.capacity) / max(tried.free, 1)
        return fullness > 1, fullness <= 1 and has_gpu and tried.device.type == "cpu", fullness

    stages = [stage(index, blocks) for index, blocks in enumerate(cut_evenly(count, len(devices), strain))]
    for each in stages:
        if (least := each.least_bytes(room.capacity)) > each.free:
            part = f" for blocks {each.blocks[0]} to {each.blocks[-1]} of {count}" if last else ""
            cache = each.needs.states + room.capacity * each.needs.cache
            raise TooLargeError(
                f"{name}{' with its MTP head' * bool(outline.head)} needs {gibibytes(least)}{part} "
                f"({gibibytes(each.needs.weights)} of weights, {gibibytes(cache)} of cache for {room.capacity:,} "
                f"tokens, and scratch space), but {each.device} has {gibibytes(each.free)} free: "
                f"{memory_advice(each.device)}"
            )
    return stages


def _fitting_context(stages: list[Stage], least: int, trained: int) -> tuple[int, int]:
    """As much of the trained context as fits every stage, and how much of that is allocated at load."""
    if not (caching := [stage for stage in stages if stage.needs.cache]):
        return trained, trained
    context = min(trained, max(min(stage.longest_context() for stage in caching), least))
    return context, min(context, FIRST_TOKENS, max(FIRST_BYTES // max(stage.needs.cache for stage in caching), least))
