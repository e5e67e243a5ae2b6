"""Makes a `Plan` from a file's header, before any weight is read: checks the file, cuts the stages, sizes the cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from tritonkern.cache.states import CacheShape
from tritonkern.engine.memory import (
    SCRATCH_VALUE_BYTES,
    ModelMemory,
    cut_evenly,
    estimate_memory,
    gibibytes,
)
from tritonkern.engine.plan import MICRO_BATCHES, PADDED_LENGTHS, Drafting, Plan, StagePlan, copies_embedding
from tritonkern.files.model_file import ModelFile
from tritonkern.mmq.tiles import DECODE_TOKENS
from tritonkern.nets.build import build_decoder, build_head, declares_head
from tritonkern.nets.decoder import Decoder
from tritonkern.nets.reader import Reader
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.runtime.checks import check_choice
from tritonkern.runtime.discovery import free_bytes, memory_advice
from tritonkern.runtime.errors import ModelFileError, TooLargeError, UnsupportedError
from tritonkern.runtime.registry import runs_kernels
from tritonkern.runtime.settings import switched_on
from tritonkern.sampling.verify import check_vocabulary

# A cache whose context was not asked for starts within both of these, and grows when a sequence needs more.
FIRST_TOKENS, FIRST_BYTES = 32768, 1 << 30
# Code and library workspaces.
RESERVED_BYTES = 256 << 20
# With the token before them, these fill the 8 rows that cost a matmul no more than one.
DEFAULT_DRAFTS = 7
KV_CACHES = ("q8_0",)


def activation_dtype(device: torch.device) -> torch.dtype:
    """The type of the activations between ops on `device`."""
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
    free_on: Callable[[torch.device], int] = free_bytes,
) -> Plan:
    """Check every key and tensor of `file`, and that the model fits in `free_on(device)`. The rest is as in `load`."""
    if context is not None and (type(context) is not int or context < 1):
        raise ValueError(f"context is {context!r}; expected a positive number of tokens, or None")
    for name, value, most in (("batch", slots, DECODE_TOKENS), ("mtp_max", mtp_max, MAX_STEP_TOKENS - 1)):
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{name} is {value!r}; expected a whole number from 1 to {most}")
    if not 0 <= mtp_p_min <= 1:
        raise ValueError(f"mtp_p_min is {mtp_p_min!r}; expected 0 to 1")
    check_choice("kv_cache", kv_cache, (None, *KV_CACHES))
    devices = [device] if isinstance(device, torch.device) else list(device)
    # The types of a cache differ between a GPU and the CPU, so there may be two meta models. The kernels' comes first.
    dtypes = sorted(set(map(activation_dtype, devices)), key=lambda dtype: dtype.itemsize)
    readers = [Reader(file, torch.device("meta"), dtype, kv_cache=kv_cache) for dtype in dtypes]
    reader, trunks = readers[0], list(map(build_decoder, readers))
    check_vocabulary(trunks[0].vocabulary)

    def plan(drafting: Drafting) -> Plan:
        meta_models, tensors, head_tensors = trunks, [file.tensors[name] for name in reader.used], []
        if drafting.file:
            heads = [replace(each, file=drafting.file, used=set()) for each in readers]
            meta_models = [trunk.with_head(build_head(head, trunk)) for trunk, head in zip(trunks, heads, strict=True)]
            head_tensors = [drafting.file.tensors[name] for name in heads[0].used]
        trained = reader.hparams.count("context_length")
        if context is not None and context > trained:
            raise TooLargeError(
                f"a context of {context:,} tokens was asked for, but {file.name} has one of {trained:,}"
            )
        shape = CacheShape(slots, context or min(trained, MICRO_BATCHES[-1]), drafting.drafts)
        parts = {
            meta_model.dtype: estimate_memory(meta_model, tensors, head_tensors, shape) for meta_model in meta_models
        }
        stages = _choose_stages(file.name, devices, meta_models[0], parts, shape, free_on)
        lengths = (context, context) if context else _fitting_context(stages, shape.capacity, trained)
        return Plan(stages, meta_models[0], tensors + head_tensors, drafting, slots, *lengths, kv_cache)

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


def _choose_stages(
    name: str,
    devices: list[torch.device],
    meta_model: Decoder,
    parts: dict[torch.dtype, ModelMemory],
    shape: CacheShape,
    free_on: Callable[[torch.device], int],
) -> list[StagePlan]:
    """Cut the blocks so that the fullest device is as empty as it can be. Beside a GPU, the CPU gets few."""
    count, last = len(parts[meta_model.dtype].blocks), len(devices) - 1
    if len(devices) > count:
        raise ValueError(f"device has {len(devices)} entries, but {name} has only {count} blocks")
    free = {device: free_on(device) // devices.count(device) for device in set(devices)}
    copies, has_gpu = copies_embedding(meta_model, devices), any(device.type != "cpu" for device in devices)
    # The residual and its branches, as they enter or leave a stage.
    boundary = 2 * SCRATCH_VALUE_BYTES * meta_model.hidden_size

    def stage(index: int, blocks: range) -> StagePlan:
        device, boundaries = devices[index], (index > 0) + (index < last)
        memory = parts[activation_dtype(device)].memory(blocks, index == 0 or (index == last and copies), index == last)
        memory = memory._replace(scratch=memory.scratch + 2 * boundaries * boundary)
        # A step's logits are held twice, beside up to four split-K partial sums. Graphs keep the scratch space of
        # the longest padded pass, and the boundaries of each.
        logits = (
            (2 + 4) * 4 * meta_model.vocabulary * min(shape.slots * (shape.drafts + 1), DECODE_TOKENS) * (index == last)
        )
        graphs = PADDED_LENGTHS[-1] * memory.scratch + sum(PADDED_LENGTHS) * boundaries * boundary
        return StagePlan(
            device, blocks, free[device], memory, RESERVED_BYTES + logits + graphs * (device.type != "cpu")
        )

    def cost(index: int, blocks: range) -> tuple[bool, bool, float]:
        tried = stage(index, blocks)
        fullness = tried.least_bytes(shape.capacity) / max(tried.free, 1)
        return fullness > 1, fullness <= 1 and has_gpu and tried.device.type == "cpu", fullness

    stages = [stage(index, blocks) for index, blocks in enumerate(cut_evenly(count, len(devices), cost))]
    for each in stages:
        if (least := each.least_bytes(shape.capacity)) > each.free:
            part = f" for blocks {each.blocks[0]} to {each.blocks[-1]} of {count}" if last else ""
            cache = each.memory.states + shape.capacity * each.memory.cache
            raise TooLargeError(
                f"{name}{' with its MTP head' * bool(meta_model.head)} needs {gibibytes(least)}{part} "
                f"({gibibytes(each.memory.weights)} of weights, {gibibytes(cache)} of cache for {shape.capacity:,} "
                f"tokens, and scratch space), but {each.device} has {gibibytes(each.free)} free: "
                f"{memory_advice(each.device)}"
            )
    return stages


def _fitting_context(stages: list[StagePlan], least: int, trained: int) -> tuple[int, int]:
    """As much of the trained context as fits every stage, and how much of that is allocated at load."""
    if not (caching := [stage for stage in stages if stage.memory.cache]):
        return trained, trained
    context = min(trained, max(min(stage.longest_context() for stage in caching), least))
    return context, min(context, FIRST_TOKENS, max(FIRST_BYTES // max(stage.memory.cache for stage in caching), least))
