"""Compiles a model's kernels and captures its graphs at load, so that no request waits for either."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from tritonkern.engine.decode_step import DecodeSteps, Joining, Sampler
from tritonkern.engine.draft_policy import DraftPolicy, StepShape
from tritonkern.engine.engine import Engine
from tritonkern.engine.pacing import PassTimes
from tritonkern.engine.passes import PromptChunk
from tritonkern.engine.plan import PADDED_LENGTHS, Plan
from tritonkern.engine.request import Request
from tritonkern.engine.runner import LOGIT_ROWS, Prefilled, Runner
from tritonkern.mmq.tiles import DECODE_TOKENS, TOKEN_BUCKETS, VENDOR_TOKENS, prefers_vendor_gemm
from tritonkern.nets.decoder import Decoder, weights_of
from tritonkern.runtime.capture import release_cached_memory
from tritonkern.runtime.compiling import distinct, load_ahead
from tritonkern.runtime.copies import Readback
from tritonkern.runtime.device import DeviceProps, device_props
from tritonkern.runtime.launch import Launch, recording
from tritonkern.runtime.settings import switched_on

# Graphs differ by what a step's sampler does. The settings themselves stay on the device.
SAMPLERS = tuple(Sampler(filtered, processed) for filtered in (True, False) for processed in (True, False))
# The scans' tiles differ for passes of one, of a few and of many sequences.
SHARING = (2, 4)
# Longer prompts find few new kernels, and are too long to notice one.
VENDOR_LENGTHS = tuple(round(VENDOR_TOKENS * 4 ** (step / 48)) for step in range(49))


def why_no_warm_up(plan: Plan) -> str | None:
    if all(device.type != "cuda" for device in plan.devices):
        return "the CPU needs none"
    return "TRITONKERN_NO_WARMUP is set" if switched_on("TRITONKERN_NO_WARMUP") else None


def _prefill(steps: DecodeSteps, length: int, sequences: int = 1, with_outputs: bool = False) -> Prefilled:
    """No slot has pages, so no keys are stored."""
    chunks = [PromptChunk([0] * (length // sequences), slot, 0) for slot in range(sequences)]
    return steps.runner.prefill(chunks, with_outputs)


def _first_token(steps: DecodeSteps, sampler: Sampler) -> None:
    steps.join([Joining(Request([0], 0), 0, [0], 0)], steps.logits(1, 0)[0].clone(), sampler)
    steps.clear()


def _decode_step(steps: DecodeSteps, shape: StepShape, samplers: Iterable[Sampler] = SAMPLERS) -> None:
    """Every row is padding, so nothing is kept."""
    for index, steps.sampler in enumerate(samplers):
        if shape.uses_head and not steps.sampler.processed:
            steps.draft(shape.batch, shape.drafts)
        if not index:
            steps.verify(shape.batch, shape.drafts)
        steps.accept(shape.batch, shape.drafts)


def _step_shapes(steps: DecodeSteps) -> list[StepShape]:
    plan, has_head = steps.runner.plan, bool(steps.runner.decoder.head)
    batches, policy = sorted({plan.batch_of(rows + 1) for rows in range(plan.slots)}), DraftPolicy(plan.drafting.drafts)
    return [StepShape(batch, drafts, has_head and drafts > 0) for batch in batches for drafts in policy.lengths(batch)]


def _lengths(plan: Plan, lengths: Iterable[int]) -> list[int]:
    """The longest comes first, so that the others fit in its memory."""
    return sorted({min(each, plan.micro_batch(), plan.slots * plan.context) for each in lengths}, reverse=True)


def _graph_passes(steps: DecodeSteps) -> Iterator[Callable[[], object]]:
    """Calls that between them use every graph."""
    yield from (partial(_prefill, steps, length) for length in _lengths(steps.runner.plan, PADDED_LENGTHS))
    yield from (partial(_first_token, steps, sampler) for sampler in SAMPLERS)
    yield from (partial(_decode_step, steps, shape) for shape in _step_shapes(steps))
    if steps.runner.cache.is_recurrent:
        yield partial(steps.runner.commit, -1, 0)


def run_every_variant(decoder: Decoder, plan: Plan) -> None:
    """Passes that between them launch each kernel variant that the model can need."""
    steps = DecodeSteps(Runner(decoder.shortened(), plan))
    for action in _graph_passes(steps):
        action()
    for length in _lengths(plan, TOKEN_BUCKETS):
        if length > PADDED_LENGTHS[-1]:
            _prefill(steps, length)
    for length in _lengths(plan, (DECODE_TOKENS, PADDED_LENGTHS[-1], VENDOR_TOKENS)):
        outputs = _prefill(steps, length, with_outputs=True).outputs
        assert outputs
        for rows in LOGIT_ROWS:
            list(steps.runner.logits(outputs, 0, min(length, rows)))
        for sequences in SHARING:
            if sequences <= min(plan.slots, length):
                _prefill(steps, length, sequences)


def model_launches(plan: Plan, props: DeviceProps) -> list[Launch]:
    """One launch of each compiled variant that the model can need on `props`, found by passes on the meta device."""
    with recording(props) as launches:
        run_every_variant(plan.meta_model, plan)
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
    decoder, longest = runner.decoder, _lengths(runner.plan, VENDOR_LENGTHS)[0]
    layers = [*decoder.layers, *(decoder.head.layers if decoder.head else ())]
    matrices = {(w.device, *w.shape) for w in weights_of([layer.block for layer in layers]) if len(w.shape) == 2}
    lengths = sorted({min(length, longest) for length in VENDOR_LENGTHS}, reverse=True)
    for device, rows, columns in matrices:
        if prefers_vendor_gemm(device_props(device), lengths[0], rows * columns):
            x, w = (torch.empty((count, columns), dtype=torch.bfloat16, device=device) for count in (lengths[0], rows))
            for length in lengths:
                torch.mm(x[:length], w.T)
            del x, w
            release_cached_memory()  # the next shape may not fit these blocks


def prepare_graphs(engine: Engine, bar: Callable[..., Iterable[Callable[[], object]]]) -> None:
    """Capture the graphs, and time a prefill and each shape of decode step."""
    steps, runner = engine.steps, engine.runner
    _load_vendor_kernels(runner)
    for graphs in runner.all_graphs():
        graphs.warming = True
    for action in bar(list(_graph_passes(steps)), "Capturing graphs"):
        action()
    for graphs in runner.all_graphs():
        graphs.warming = False

    def seconds(action: Callable[[], object]) -> float:
        readback = Readback(engine.plan.device)
        action()
        return readback.send().read()[1]

    # A graph's first replay also uploads it, and the first of a kind is not replayed when it is captured.
    lengths, pace = _lengths(engine.plan, (PADDED_LENGTHS[0], PADDED_LENGTHS[-1]))[::-1], engine.prefilling.pace
    graph_seconds = [min(seconds(partial(_prefill, steps, length)) for _ in range(2)) for length in lengths]
    pace.note(lengths[-1], graph_seconds[-1])
    if engine.plan.slots > 1:  # a pass of two tokens keeps the device waiting for the host
        pace.times = PassTimes(lengths, graph_seconds, min(seconds(partial(_prefill, steps, 2, 2)) for _ in range(2)))
    for shape in _step_shapes(steps):
        for timed in 2 * [shape] + [shape._replace(uses_head=False)] * shape.uses_head:
            engine.decoding.policy.note_time(timed, seconds(partial(_decode_step, steps, timed, [Sampler()])))
