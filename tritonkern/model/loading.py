"""`load`: from a file to a model that is ready for its first request."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from tritonkern.engine.engine import Engine
from tritonkern.engine.plan import Plan
from tritonkern.engine.planner import DEFAULT_DRAFTS, activation_dtype, make_plan
from tritonkern.engine.selftest.kernels import check_kernels
from tritonkern.engine.selftest.transfers import check_model_graphs, check_transfers
from tritonkern.engine.warmup import load_kernels, prepare_graphs, why_no_warm_up
from tritonkern.files.model_file import ModelFile, open_model
from tritonkern.model.model import Model
from tritonkern.nets.build import build_decoder, build_head
from tritonkern.nets.decoder import Decoder
from tritonkern.nets.reader import Placement, Reader
from tritonkern.runtime.capture import release_cached_memory
from tritonkern.runtime.copies import on_default_streams
from tritonkern.runtime.discovery import choose_devices, wider_choices
from tritonkern.runtime.errors import NotFiniteError, TooLargeError
from tritonkern.text.tokenizer import load_tokenizer

__all__ = ["Model", "load", "plan_load"]

Source = str | os.PathLike[str] | ModelFile
Device = torch.device | str | int


def _open(source: Source) -> ModelFile:
    return source if isinstance(source, ModelFile) else open_model(source)


def plan_load(
    path: Source,
    device: Device | Sequence[Device] | None = None,
    mtp: bool | Source | None = None,
    context: int | None = None,
    *,
    batch: int = 1,
    mtp_max: int = DEFAULT_DRAFTS,
    mtp_p_min: float = 0.0,
    kv_cache: str | None = None,
    prefix_cache: int | None = None,
) -> tuple[ModelFile, Plan]:
    """What `load` would do with these arguments. No weight is read."""
    file, head = _open(path), mtp if mtp is None or isinstance(mtp, bool) else _open(mtp)
    settings, devices = (context, batch, head, mtp_max, mtp_p_min, kv_cache, prefix_cache), choose_devices(device)
    try:
        return file, make_plan(file, devices, *settings)
    except TooLargeError as error:
        refusals = [error]
    for wider in wider_choices(devices[0]) if device is None else ():
        try:
            return file, make_plan(file, wider, *settings)
        except TooLargeError as error:
            refusals.append(error)
    raise refusals[:2][-1]  # that of all the GPUs, if there are several


def read_decoder(file: ModelFile, plan: Plan, on_read: Callable[[int], object] = lambda nbytes: None) -> Decoder:
    """Put each weight on its stage's device."""
    last = Reader(file, plan.device, activation_dtype(plan.device), on_read, kv_cache=plan.kv_cache)
    placements = tuple(
        Placement(stage.blocks.start, stage.device, activation_dtype(stage.device)) for stage in plan.stages
    )
    decoder = build_decoder(replace(last, placements=placements, copies_embedding=plan.copies_embedding))
    if plan.drafting.file:
        return decoder.with_head(build_head(replace(last, file=plan.drafting.file, used=set()), decoder))
    return decoder


def _start_engine(file: ModelFile, plan: Plan, progress: bool) -> Engine:
    hidden, warms_up = None if progress else True, not why_no_warm_up(plan)
    with tqdm(desc="Loading", total=plan.file_bytes, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        decoder = read_decoder(file, plan, bar.update)
    if warms_up:
        check_kernels(decoder, plan, load_kernels(plan, progress))
    release_cached_memory()  # what repacking and the checks used, before the cache and the states can settle in it
    engine = Engine(decoder, plan)
    # These passes would take a stage on the CPU minutes.
    if warms_up and all(device.type == "cuda" for device in plan.devices):
        prepare_graphs(engine, partial(tqdm, leave=False, disable=hidden))
        check_model_graphs(engine)
    return engine


def _make_first_requests(model: Model) -> None:
    """torch loads each of its own kernels at its first use, so these requests take every path between the graphs."""
    controls: dict[str, Any] = {"logprobs": 1, "presence_penalty": 1.0, "logit_bias": {0: 1.0}, "cache_prompt": True}
    drafts: dict[str, Any] = {"lookup": True, "draft_length": 1} if model.engine.plan.drafting.drafts else {}
    prompts = [[0] * min(length, model.context) for length in (2, 3, 2)]
    for options in {"prompt_logprobs": 1, "stop_tokens": [0]}, controls | drafts | {"share_passes": True}, controls:
        with suppress(NotFiniteError):  # a real request reports it, on any device
            model.generate_batch(prompts, 3, seed=0, **options)
    model.engine.restart()


def load(
    path: Source,
    device: Device | Sequence[Device] | None = None,
    mtp: bool | Source | None = None,
    context: int | None = None,
    *,
    batch: int = 1,
    mtp_max: int = DEFAULT_DRAFTS,
    mtp_p_min: float = 0.0,
    kv_cache: str | None = None,
    prefix_cache: int | None = None,
    progress: bool = True,
) -> Model:
    """Load a GGUF file. The file is checked before a weight is read, and a GPU before the model is returned.

    A list of devices splits the layers over them, in that order. `device=None` is the best device, or all the GPUs if
    the model is too large for it. `context=None` is the file's context, or as much of it as fits. `mtp=None` uses the
    file's own head on a GPU; True and False force that, and a path loads a head from its own file. A draft has up to
    `mtp_max` tokens, and ends at one less likely than `mtp_p_min`. `batch` sequences can run at once.
    `kv_cache="q8_0"` keeps keys and values in 8 bits. The recurrent states of cached prefixes take up to
    `prefix_cache` bytes. Progress bars go to stderr when it is a terminal.
    """
    file, plan = plan_load(
        path, device, mtp, context,
        batch=batch, mtp_max=mtp_max, mtp_p_min=mtp_p_min, kv_cache=kv_cache, prefix_cache=prefix_cache,
    )  # fmt: skip
    tokenizer = load_tokenizer(file.metadata)
    if plan.drafting.faulty:
        logging.getLogger("tritonkern").warning("Running without MTP: %s", plan.drafting.note)
    with on_default_streams(plan.devices):
        model = Model(file.name, _start_engine(file, check_transfers(plan), progress), tokenizer, file.metadata)
        if not why_no_warm_up(plan):
            _make_first_requests(model)
    return model
