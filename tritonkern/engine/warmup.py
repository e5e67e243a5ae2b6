"""Compiles a model's kernels and captures its graphs at load, so that no request waits for either."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from tritonkern.cache.slots import Room
from tritonkern.engine.plan import PADDED_LENGTHS, Plan
from tritonkern.engine.rounds import Drafter, Report, Rounds
from tritonkern.engine.runner import Runner
from tritonkern.mmq.tiles import TOKEN_BUCKETS, VENDOR_TOKENS, prefers_vendor_gemm
from tritonkern.nets.decoder import Network, weights_of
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


def _read(rounds: Rounds, length: int) -> None:
    rounds.runner.clear()
    logits = rounds.runner.prefill(rounds.positions.new_zeros(length))
    rounds.start(0, logits, 0, rounds.positions[0])


def _decode(rounds: Rounds, length: int) -> None:
    rounds.runner.clear()
    rounds.runner.decode(rounds.positions.new_zeros((1, length)))


def _round(rounds: Rounds, batch: int, drafts: int) -> None:
    """No slot has a reply, so nothing is kept."""
    rounds.run(batch, drafts, Drafter())


def _round_shapes(rounds: Rounds) -> list[tuple[int, int]]:
    batches = sorted({rounds.batch_of(slots + 1) for slots in range(rounds.runner.plan.slots)})
    return [(batch, drafts) for batch in batches for drafts in rounds.pacer.lengths(batch)]


def _reads(rounds: Rounds, lengths: Iterable[int]) -> list[Callable[[], object]]:
    """The longest comes first, so that the others fit in its memory."""
    longest = min(rounds.runner.micro_batch, rounds.runner.cache.capacity)
    return [partial(_read, rounds, length) for length in sorted({min(each, longest) for each in lengths}, reverse=True)]


def _graph_passes(rounds: Rounds) -> Iterator[Callable[[], object]]:
    """Calls that between them use every graph."""
    yield from _reads(rounds, PADDED_LENGTHS)
    # A graph's first replay also uploads it, and the first of a kind is not replayed when it is captured.
    yield from [partial(_decode, rounds, 1)] * 2
    for sampling in SAMPLINGS:
        yield partial(rounds.begin, sampling, ())
        yield partial(_read, rounds, 1)
        yield from (partial(_round, rounds, *shape) for shape in _round_shapes(rounds))


def run_every_variant(
    network: Network, plan: Plan, cards: Iterable[DeviceProps], logit_bytes: float = math.inf
) -> None:
    """Passes that between them launch each kernel variant that the model can need on `cards`.

    The logits of a whole prompt are computed only while they fit in `logit_bytes`.
    """
    network, capacities = network.shortened(), [plan.first_capacity]
    # On AMD a tensor past 2 GiB has its own variant, so the largest cache is tried too.
    largest = max(plan.outline.new_cache(Room(plan.slots, plan.context)).sizes(), default=0)
    if largest >= 2**31 and plan.context > plan.first_capacity and any(props.backend == "hip" for props in cards):
        capacities.append(plan.context)
    for capacity in capacities:
        rounds = Rounds(Runner(network, replace(plan, first_capacity=capacity)))
        rounds.runner.largest_micro_batch = rounds.runner.micro_batch  # so that a split model's are not cut finer
        longest = min(rounds.runner.micro_batch, capacity)
        _read(rounds, min(PADDED_LENGTHS[-1], longest))
        _decode(rounds, min(MAX_STEP_TOKENS, capacity))
        for action in _graph_passes(rounds):
            action()
        for length in sorted({min(length, longest) for length in (*PADDED_LENGTHS, *TOKEN_BUCKETS)}):
            if length > PADDED_LENGTHS[-1]:
                _read(rounds, length)
            if 4 * length * network.vocabulary <= logit_bytes:
                list(rounds.runner.all_logits(rounds.positions.new_zeros(length)))
        del rounds  # the two caches may not fit together


def model_launches(plan: Plan, props: DeviceProps) -> list[Launch]:
    """One launch of each compiled variant that the model can need on `props`, found by passes on the meta device."""
    with recording(props) as launches:
        run_every_variant(plan.outline, plan, [props])
    return distinct(launches, props)


def load_kernels(plan: Plan, progress: bool) -> dict[DeviceProps, list[Launch]]:
    """Compile on every core, and load the code onto each GPU. Returns the variants."""
    cards = {device: device_props(device) for device in plan.devices if device.type == "cuda"}
    launches = {props: model_launches(plan, props) for props in set(cards.values())}
    for device, props in cards.items():
        with torch.cuda.device(device):
            load_ahead(launches[props], props, progress)
    return launches


def _load_vendor_kernels(runner: Runner) -> None:
    """cuBLAS picks one of a hundred kernels by a product's exact size, and takes 3 ms to load each at its first use."""
    network, longest = runner.network, min(runner.micro_batch, runner.plan.context)
    layers = [*network.layers, *(network.head.layers if network.head else ())]
    matrices = {(w.device, *w.shape) for w in weights_of([layer.block for layer in layers]) if len(w.shape) == 2}
    lengths = sorted({min(length, longest) for length in VENDOR_LENGTHS}, reverse=True)
    for device, rows, columns in matrices:
        if prefers_vendor_gemm(device_props(device), lengths[0], rows * columns):
            x, w = (torch.empty((count, columns), dtype=torch.bfloat16, device=device) for count in (lengths[0], rows))
            for length in lengths:
                torch.mm(x[:length], w.T)
            del x, w
            torch.cuda.empty_cache()  # the next shape may not fit these blocks


def prepare_graphs(rounds: Rounds, bar: Callable[..., Iterable[Callable[[], object]]]) -> None:
    """Capture the graphs, and time each kind of round."""
    _load_vendor_kernels(rounds.runner)
    for graphs in rounds.runner.all_graphs():
        graphs.warming = True
    for action in bar(list(_graph_passes(rounds)), "Capturing graphs"):
        action()
    for graphs in rounds.runner.all_graphs():
        graphs.warming = False
    for batch, drafts in 2 * _round_shapes(rounds):
        report = Report(rounds.runner.plan.device, batch, drafts)
        rounds.pacer.note_time(batch, drafts, report.send(rounds.run(batch, drafts, Drafter())).read()[1])
    rounds.runner.clear()
