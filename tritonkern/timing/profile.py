"""Each kernel's share of the time."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from tritonkern.timing.clocks import wait_for


class Share(NamedTuple):
    name: str
    calls: int
    seconds: float
    share: float


class _OpClock(TorchDispatchMode):
    """Times each outermost op. A reference makes millions of small calls, too many for torch's profiler."""

    def __init__(self) -> None:
        super().__init__()
        self.times: dict[str, list[float]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began = time.perf_counter()
        result = op(*args, **(kwargs or {}))
        self.times.setdefault(op.name(), []).append(time.perf_counter() - began)
        return result


def _exclusive_seconds(spans: Iterable[tuple[float, float, str]]) -> dict[str, list[float]]:
    """From (start, end, name) in microseconds. A kernel that starts early waits, so its time runs from the last end."""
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
        with _OpClock() as clock:
            action()
        times = clock.times
    total = sum(map(sum, times.values()))
    shares = [Share(name, len(each), sum(each), sum(each) / total) for name, each in times.items()]
    return sorted(shares, key=lambda share: -share.seconds)
