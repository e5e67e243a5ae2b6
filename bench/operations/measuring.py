"""What a case is, and how it and the hardware's ceilings are timed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from tritonkern.runtime.capture import capturing
from tritonkern.timing.clocks import seconds
from tritonkern.timing.statistics import summarise

REPETITIONS = 5


@dataclass
class OpBenchmark:
    """`run(i)` makes the i-th of `calls` calls, which between them read more weights than a cache holds.

    `error` checks a result against the reference. `nbytes` is the least that a call must move. A peer returns its
    seconds for a call.
    """

    op: str
    shape: str
    variant: str
    tokens: int
    run: Callable[[int], object]
    calls: int
    error: Callable[[], float]
    tolerance: float
    flops: int
    nbytes: int
    peers: dict[str, Callable[[], float]] = field(default_factory=dict)


def median_seconds(action: Callable[[], object], device: torch.device, warm_ups: int = 1) -> float:
    samples = [seconds(action, device) for _ in range(warm_ups + REPETITIONS)]
    return summarise(samples[warm_ups:]).median


def plain_seconds(run: Callable[[int], object], calls: int, device: torch.device) -> float:
    """A call's time from Python, launches included."""

    def every_call() -> None:
        for i in range(calls):
            run(i)

    return median_seconds(every_call, device) / calls


@cache
def _capturing(device: torch.device) -> tuple[torch.cuda.Stream, list[torch.cuda.CUDAGraph]]:
    """A stream to capture on, and the latest graph, whose memory pool the next one takes over."""
    return torch.cuda.Stream(device), []


def graph_seconds(run: Callable[[int], object], calls: int, device: torch.device) -> float:
    """A call's time in a captured graph. Like a peer's, it is wall time, with its share of one launch and one wait."""
    if device.type != "cuda":
        return plain_seconds(run, calls, device)
    stream, latest = _capturing(device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(0)
    with capturing(stream, *latest) as graph:
        for i in range(calls):
            run(i)
    latest[:] = [graph]
    return median_seconds(graph.replay, device) / calls


class Ceilings(NamedTuple):
    """What the device reaches in a large bf16 GEMM, and in a large copy (bytes read and written), a second."""

    flops: float
    nbytes: float


def measure_ceilings(device: torch.device) -> Ceilings:
    size, copied = (8192, 1 << 30) if device.type == "cuda" else (256, 1 << 24)
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)
    source, target = torch.randint(256, (2, copied), dtype=torch.uint8, device=device)
    gemm, copy = (
        plain_seconds(lambda _: a @ b.T, 4, device),
        plain_seconds(lambda _: target.copy_(source), 4, device),
    )
    return Ceilings(2 * size**3 / gemm, 2 * copied / copy)
