"""Compiles a model's kernels and captures its graphs at load, so that no request waits for either."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from tritonkern.cache.states import CacheShape
from tritonkern.engine.decode_step import DecodeSteps, Drafter, Readback
from tritonkern.engine.plan import PADDED_LENGTHS, Plan
from tritonkern.engine.runner import Runner
from tritonkern.mmq.tiles import TOKEN_BUCKETS, VENDOR_TOKENS, prefers_vendor_gemm
from tritonkern.nets.decoder import Decoder, weights_of
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.runtime.compiling import distinct, load_ahead
from tritonkern.runtime.device import DeviceProps, device_props
from tritonkern.runtime.launch import Launch, recording
from tritonkern.runtime.settings import switched_on
from tritonkern.sampling.settings import Sampling

# Graphs differ by whether a sample is filtered. The settings themselves stay on the device.
SAMPLINGS = (Sampling(1.0, top_k=1), Sampling())
# Longer prompts find few new kernels, and are too long to notice one.
VENDOR_LENGTHS = tuple(round(VENDOR_TOKENS * 4 ** (step / 48)) for step in range(49))


def why_no_warm_up(plan: Plan) -> str | None:
    if all(device.type != "cuda" for device in plan.devices):
        return "the CPU needs none"
    return "TRITONKERN_NO_WARMUP is set" if switched_on("TRITONKERN_NO_WARMUP") else None


def _prefill(steps: DecodeSteps, length: int) -> None:
    steps.runner.clear()
    logits = steps.runner.prefill(steps.positions.new_zeros(length))
    steps.start(0, logits, 0, steps.positions[0])


def _decode(steps: DecodeSteps, length: int) -> None:
    steps.runner.clear()
    steps.runner.decode(steps.positions.new_zeros((1, length)))


def _decode_step(steps: DecodeSteps, batch: int, drafts: int) -> None:
    """No slot has a request, so nothing is kept."""
    steps.run(batch, drafts, Drafter())


def _step_shapes(steps: DecodeSteps) -> list[tuple[int, int]]:
    batches = sorted({steps.batch_of(slots + 1) for slots in range(steps.runner.plan.slots)})
    return [(batch, drafts) for batch in batches for drafts in steps.policy.lengths(batch)]


def _prefills(steps: DecodeSteps, lengths: Iterable[int]) -> list[Callable[[], object]]:
    """The longest comes first, so that the others fit in its memory."""
    longest = min(steps.runner.micro_batch, steps.runner.cache.capacity)
    return [
        partial(_prefill, steps, length) for length in sorted({min(each, longest) for each in lengths}, reverse=True)
    ]


def _graph_passes(steps: DecodeSteps) -> Iterator[Callable[[], object]]:
    """Calls that between them use every graph."""
    yield from _prefills(steps, PADDED_LENGTHS)
    # A graph's first replay also uploads it, and the first of a kind is not replayed when it is captured.
    yield from [partial(_decode, steps, 1)] * 2
    for sampling in SAMPLINGS:
        yield partial(steps.begin, sampling, ())
        yield partial(_prefill, steps, 1)
        yield from (partial(_decode_step, steps, *shape) for shape in _step_shapes(steps))


def run_every_variant(decoder: Decoder, plan: Plan, gpus: Iterable[DeviceProps], logit_bytes: float = math.inf) -> None:
    """Passes that between them launch each kernel variant that the model can need on `gpus`.

    The logits of a whole prompt are computed only while they fit in `logit_bytes`.
    """
    decoder, capacities = decoder.shortened(), [plan.first_capacity]
    # On AMD a tensor past 2 GiB has its own variant, so the largest cache is tried too.
    largest = max(plan.meta_model.new_cache(CacheShape(plan.slots, plan.context)).sizes(), default=0)
    if largest >= 2**31 and plan.context > plan.first_capacity and any(props.backend == "hip" for props in gpus):
        capacities.append(plan.context)
    for capacity in capacities:
        steps = DecodeSteps(Runner(decoder, replace(plan, first_capacity=capacity)))
        steps.runner.largest_micro_batch = steps.runner.micro_batch  # so that a split model's are not cut finer
        longest = min(steps.runner.micro_batch, capacity)
        _prefill(steps, min(PADDED_LENGTHS[-1], longest))
        _decode(steps, min(MAX_STEP_TOKENS, capacity))
        for action in _graph_passes(steps):
            action()
        for length in sorted({min(length, longest) for length in (*PADDED_LENGTHS, *TOKEN_BUCKETS)}):
            if length > PADDED_LENGTHS[-1]:
                _prefill(steps, length)
            if 4 * length * decoder.vocabulary <= logit_bytes:
                list(steps.runner.all_logits(steps.positions.new_zeros(length)))
        del steps  # the two caches may not fit together


def model_launches(plan: Plan, props: DeviceProps) -> list[Launch]:
    """One launch of each compiled variant that the model can need on `props`, found by passes on the meta device."""
    with recording(props) as launches:
        run_every_variant(plan.meta_model, plan, [props])
    return distinct(launches, props)


def load_kernels(plan: Plan, progress: bool) -> dict[DeviceProps, list[Launch]]:
    """Compile on every core, and load the code onto each GPU. Returns the variants."""
    gpus = {device: device_props(device) for device in plan.devices if device.type == "cuda"}
    launches = {props: model_launches(plan, props) for props in set(gpus.values())}
    for device, props in gpus.items():
        with torch.cuda.device(device):
            load_ahead(launches[props], props, progress)
    return launches


def _load_vendor_kernels(runner: Runner) -> None:
    """cuBLAS picks one of a hundred kernels by a GEMM's exact size, and takes 3 ms to load each at its first use."""
    decoder, longest = runner.decoder, min(runner.micro_batch, runner.plan.context)
    layers = [*decoder.layers, *(decoder.head.layers if decoder.head else ())]
    matrices = {(w.device, *w.shape) for w in weights_of([layer.block for layer in layers]) if len(w.shape) == 2}
    lengths = sorted({min(length, longest) for length in VENDOR_LENGTHS}, reverse=True)
    for device, rows, columns in matrices:
        if prefers_vendor_gemm(device_props(device), lengths[0], rows * columns):
            x, w = (torch.empty((count, columns), dtype=torch.bfloat16, device=device) for count in (lengths[0], rows))
            for length in lengths:
                torch.mm(x[:length], w.T)
            del x, w
            torch.cuda.empty_cache()  # the next shape may not fit these blocks


def prepare_graphs(steps: DecodeSteps, bar: Callable[..., Iterable[Callable[[], object]]]) -> None:
    """Capture the graphs, and time each shape of decode step."""
    _load_vendor_kernels(steps.runner)
    for graphs in steps.runner.all_graphs():
        graphs.warming = True
    for action in bar(list(_graph_passes(steps)), "Capturing graphs"):
        action()
    for graphs in steps.runner.all_graphs():
        graphs.warming = False
    for batch, drafts in 2 * _step_shapes(steps):
        readback = Readback(steps.runner.plan.device, batch, drafts)
        steps.policy.note_time(batch, drafts, readback.send(steps.run(batch, drafts, Drafter())).read()[1])
    steps.runner.clear()
