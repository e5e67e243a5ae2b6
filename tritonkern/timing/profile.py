"""Each kernel's share of the time."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from tritonkern.runtime.capture import wait_for
from tritonkern.runtime.internals import watching_ops


class Share(NamedTuple):
    name: str
    calls: int
    seconds: float
    share: float


def _op_seconds(action: Callable[[], object]) -> dict[str, list[float]]:
    """Times each outermost op. A reference makes millions of small calls, too many for torch's profiler."""
    times: dict[str, list[float]] = {}

    def timed(name: str, arguments: Any, run: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        result = run()
        times.setdefault(name, []).append(time.perf_counter() - began)
        return result

    with watching_ops(timed):
        action()
    return times


def _exclusive_seconds(spans: Iterable[tuple[float, float, str]]) -> dict[str, list[float]]:
    """From (start, end, name) in microseconds. Under PDL kernels overlap, so each is timed from the last one's end."""
    times: dict[str, list[float]] = {}
    busy_until = -math.inf
    for start, end, name in sorted(spans):
        times.setdefault(name, []).append(max(end - max(start, busy_until), 0) / 1e6)
        busy_until = max(busy_until, end)
    return times


def kernel_shares(action: Callable[[], object], device: torch.device) -> list[Share]:
    """Run `action` once, and list the kernels that ran (on the CPU, the ops), the longest in total first."""
    if device.type == "cuda":
        wait_for(device)
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
            action()
            wait_for(device)
        kernels = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
        times: dict[str, list[float]] = {}
        for gpu in {event.device_index for event in kernels}:
            spans = (
                (each.time_range.start, each.time_range.end, each.name) for each in kernels if each.device_index == gpu
            )
            for name, seconds in _exclusive_seconds(spans).items():
                times.setdefault(name, []).extend(seconds)
    else:
        times = _op_seconds(action)
    total = sum(map(sum, times.values()))
    shares = [Share(name, len(each), sum(each), sum(each) / total) for name, each in times.items()]
    return sorted(shares, key=lambda share: -share.seconds)
