"""Checks of copies and graphs. Drivers have got both wrong in silence, and only in some processes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from tritonkern.engine.decode_step import Drafter
from tritonkern.engine.engine import Engine
from tritonkern.engine.pipeline import DeviceStream, send
from tritonkern.engine.plan import Plan
from tritonkern.engine.request import MAX_LOGPROBS, Request
from tritonkern.runtime.capture import capturing
from tritonkern.runtime.errors import DeviceError

# In int32. Drivers copy small and large buffers with different engines.
PATTERN_SIZES = (2, 1 << 14, 1 << 21)
REPLAYS, PROBE_STEPS, PROMPT_TOKENS = 3, 32, 8

_log = logging.getLogger("tritonkern")


def same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    pairs = ([each.contiguous().cpu().view(torch.uint8) for each in pair] for pair in zip(first, second, strict=True))
    return all(torch.equal(*pair) for pair in pairs)


def copy_is_sound(source: torch.device, target: torch.device, through_host: bool = False) -> bool:
    """Whether a test pattern arrives whole, by the way that a split model's activations take."""
    generator = torch.Generator()
    generator.seed()  # so that memory left by an earlier test cannot pass
    pattern = [torch.randint(1 << 31, (size,), generator=generator, dtype=torch.int32) for size in PATTERN_SIZES]
    lanes = DeviceStream.of_caller(source), DeviceStream.of_caller(target)
    return same_bits(send([each.to(source) for each in pattern], *lanes, through_host), pattern)


def replay_is_sound(function: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether a graph of `function` gives the bits that a plain call does, for several values of x."""
    with torch.cuda.device(x.device):
        fixed = x.clone()
        function(fixed)  # loads its kernels
        with capturing() as graph:
            replayed = function(fixed)
        for shift in range(REPLAYS):
            fixed.copy_(x.roll(shift))
            graph.replay()
            if not same_bits([replayed], [function(x.roll(shift))]):
                return False
    return True


def _probe(x: Tensor) -> Tensor:
    """A chain of the nodes that a model's graphs have: kernels, fills and copies."""
    for _ in range(PROBE_STEPS):
        padded = x.new_zeros(len(x) + 1)
        padded[1:].copy_(x)
        x = 3 * x + padded[:-1]
    return x


def _warn_of_graphs(device: torch.device) -> None:
    _log.warning(
        "Running without graphs, which is slower: on %s a graph's replay gave other results than a plain run. "
        "Another release of ROCm may fix that",
        device,
    )


def check_transfers(plan: Plan) -> Plan:
    """`plan`, with graphs off or with copies through the host if that is the safe way. Else a DeviceError."""
    gpus = [device for device in dict.fromkeys(plan.devices) if device.type == "cuda"]
    for gpu in gpus:
        if not copy_is_sound(torch.device("cpu"), gpu):
            raise DeviceError(
                f"a test pattern that was copied to {gpu} and back has changed: "
                "try HSA_ENABLE_SDMA=0, booting with iommu=pt, or another driver"
            )
    for source, target in pairwise([plan.device, *plan.devices] if plan.devices[1:] else []):
        if source in gpus and target in gpus and not copy_is_sound(source, target, plan.through_host):
            if not copy_is_sound(source, target, through_host=True):
                raise DeviceError(f"copies from {source} to {target} corrupt data, even through the host: use one GPU")
            _log.warning(
                "Copying between GPUs through the host, which is slower: a direct copy from %s to %s corrupted data. "
                "Booting with iommu=pt may fix that",
                *(source, target),
            )
            plan = replace(plan, through_host=True)
    for gpu in gpus:
        if plan.graphs and not replay_is_sound(_probe, torch.arange(1 << 12, device=gpu)):
            _warn_of_graphs(gpu)
            plan = replace(plan, graphs=False)
    return plan


def _short_replies(engine: Engine) -> str:
    """The tokens and log-probabilities of a reply with drafts and of one without, to the last bit."""
    plan, outputs = engine.plan, []
    prompt = [token % engine.decoder.vocabulary for token in range(min(PROMPT_TOKENS, plan.context))]
    for drafts in plan.drafting.drafts, 0:
        engine.add(Request(prompt, 3, logprobs=MAX_LOGPROBS, drafter=Drafter(), draft_length=drafts))
        while engine.busy:
            outputs += engine.step()
    return repr([logprob for output in outputs for logprob in output.logprobs])


def check_model_graphs(engine: Engine) -> None:
    """Turns the model's graphs off if their replay differs from a plain run."""
    if not (graphs := engine.runner.all_graphs()):
        return
    replayed = _short_replies(engine)
    for each in graphs:
        each.enabled = False
    if (plain := _short_replies(engine)) == replayed:
        for each in graphs:
            each.enabled = True
    elif plain == _short_replies(engine):
        _warn_of_graphs(engine.plan.device)
    else:
        raise DeviceError(
            f"on {engine.plan.device} the same request gives different logits each time: "
            "run `tritonkern check`, and try another release of Triton or ROCm"
        )
