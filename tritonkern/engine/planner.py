"""Makes a `Plan` from a file's header, before any weight is read: checks the file, cuts the stages, sizes the cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from tritonkern.cache.prefixes import MAX_PREFIXES, PROTECTED
from tritonkern.cache.states import PAGE_SIZE, CacheShape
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
from tritonkern.runtime.launch import ceil_div
from tritonkern.runtime.registry import runs_kernels
from tritonkern.runtime.settings import switched_on
from tritonkern.sampling.verify import check_vocabulary

# With no `context` given, the KV pool holds one whole context, or this many tokens for each slot if that is more.
TOKENS_PER_SLOT = 8192
# Prefixes end inside pages, so even a short context needs a few more to cache them.
SPARE_PAGES = 8
# The most memory that saved recurrent states take by default.
PREFIX_CACHE_BYTES = 8 << 30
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
    prefix_cache: int | None = None,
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
    if prefix_cache is not None and (type(prefix_cache) is not int or prefix_cache < 0):
        raise ValueError(f"prefix_cache is {prefix_cache!r}; expected a number of bytes, or None")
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
        least = context or min(trained, MICRO_BATCHES[-1])
        shape = CacheShape(slots, least, ceil_div(least, PAGE_SIZE), drafting.drafts)
        parts = {
            meta_model.dtype: estimate_memory(meta_model, tensors, head_tensors, shape) for meta_model in meta_models
        }
        stages = _choose_stages(file.name, devices, meta_models[0], parts, shape, free_on)
        smallest = Plan(stages, meta_models[0], tensors + head_tensors, drafting, slots, least, shape.pages)
        return _size_caches(replace(smallest, kv_cache=kv_cache), context, trained, prefix_cache)

    on_gpus = all(device.type != "cpu" for device in devices)

    def without_head(note: str, faulty: bool = False) -> Plan:
        return plan(Drafting(note, None, mtp_max, faulty=faulty, lookup=on_gpus))

    source = mtp if isinstance(mtp, ModelFile) else file
    wanted = Drafting(f"the MTP head in {source.name}", source, mtp_max, mtp_p_min, lookup=on_gpus)
    if mtp:
        return plan(wanted)
    if mtp is not None:
        return plan(Drafting("MTP was turned off"))
    if switched_on("TRITONKERN_NO_MTP"):
        return plan(Drafting("TRITONKERN_NO_MTP is set"))
    if not declares_head(reader):
        return without_head("the file has no MTP head")
    try:
        with_head = plan(wanted)
    except (ModelFileError, UnsupportedError, TooLargeError) as error:
        return without_head(str(error), faulty=True)
    return with_head if on_gpus else without_head("on the CPU, MTP is off unless it is asked for")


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
    boundary, tokens = 2 * SCRATCH_VALUE_BYTES * meta_model.hidden_size, shape.pages * shape.page_size

    def stage(index: int, blocks: range) -> StagePlan:
        device, boundaries = devices[index], (index > 0) + (index < last)
        memory = parts[activation_dtype(device)].memory(blocks, index == 0 or (index == last and copies), index == last)
        memory = memory._replace(scratch=memory.scratch + 2 * boundaries * boundary)
        # A step's logits are held twice, beside up to four split-K partial sums, and each slot has the sampler's three
        # tables. Graphs keep the scratch space of the longest padded pass, and the boundaries of each.
        rows = (2 + 4) * min(shape.slots * (shape.drafts + 1), DECODE_TOKENS) + 3 * shape.slots
        logits = 4 * meta_model.vocabulary * rows * (index == last)
        if index == last and any(part.saved_state for part in parts[meta_model.dtype].blocks):
            memory = memory._replace(saved_state=memory.saved_state + 4 * meta_model.vocabulary)
        graphs = PADDED_LENGTHS[-1] * memory.scratch + sum(PADDED_LENGTHS) * boundaries * boundary
        return StagePlan(
            device, blocks, free[device], memory, RESERVED_BYTES + logits + graphs * (device.type != "cpu")
        )

    def cost(index: int, blocks: range) -> tuple[bool, bool, float]:
        tried = stage(index, blocks)
        fullness = tried.least_bytes(tokens) / max(tried.free, 1)
        return fullness > 1, fullness <= 1 and has_gpu and tried.device.type == "cpu", fullness

    stages = [stage(index, blocks) for index, blocks in enumerate(cut_evenly(count, len(devices), cost))]
    for each in stages:
        if (least := each.least_bytes(tokens)) > each.free:
            part = f" for blocks {each.blocks[0]} to {each.blocks[-1]} of {count}" if last else ""
            cache = each.memory.states + tokens * each.memory.cache
            raise TooLargeError(
                f"{name}{' with its MTP head' * bool(meta_model.head)} needs {gibibytes(least)}{part} "
                f"({gibibytes(each.memory.weights)} of weights, {gibibytes(cache)} of cache for {shape.context:,} "
                f"tokens, and scratch space), but {each.device} has {gibibytes(each.free)} free: "
                f"{memory_advice(each.device)}"
            )
    return stages


def _size_caches(smallest: Plan, context: int | None, trained: int, prefix_cache: int | None) -> Plan:
    """Share what the `smallest` plan leaves on each stage, among saved states, scratch space and the KV pool.

    By default the saved states get up to a quarter. Scratch space gets up to half of the rest. The pool then takes what
    it can use, but unless a `context` asks for it, leaves an eighth to other programs.
    """
    left = {
        stage: stage.spare_bytes - smallest.cache_bytes(stage) - MICRO_BATCHES[-1] * stage.memory.scratch
        for stage in smallest.stages
    }
    saved_states = 0
    if state_bytes := sum(stage.memory.saved_state for stage in left):
        fitting = min(nbytes // stage.memory.saved_state for stage, nbytes in left.items() if stage.memory.saved_state)
        saved_states = min((PREFIX_CACHE_BYTES if prefix_cache is None else prefix_cache) // state_bytes, MAX_PREFIXES)
        if prefix_cache is None:
            saved_states = min(saved_states, max(fitting // 4, min(fitting, PROTECTED)))
        elif saved_states > fitting:
            raise TooLargeError(
                f"a prefix cache of {gibibytes(prefix_cache)} does not fit; {gibibytes(fitting * state_bytes)} is left"
            )
    plan = replace(smallest, saved_states=saved_states)

    def more_pages(stage: StagePlan) -> int:
        nbytes = left[stage] - saved_states * stage.memory.saved_state
        nbytes -= min(nbytes // 2, (MICRO_BATCHES[0] - MICRO_BATCHES[-1]) * stage.memory.scratch)
        return (nbytes if context else nbytes * 7 // 8) // (stage.memory.cache * PAGE_SIZE)

    if not (paged := [stage for stage in left if stage.memory.cache]):  # with no KV, one empty page holds anything
        return replace(plan, context=context or trained, pages=plan.slots + saved_states, page_size=context or trained)
    pages = smallest.pages + min(map(more_pages, paged))
    longest = context or min(trained, pages * PAGE_SIZE)
    each = ceil_div(context or min(longest, TOKENS_PER_SLOT), PAGE_SIZE)
    wanted = max(ceil_div(longest, PAGE_SIZE), plan.slots * each) + SPARE_PAGES
    return replace(plan, context=longest, pages=min(pages, wanted))
