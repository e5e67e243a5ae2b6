"""Small copies between the host and a device, queued on its current stream, for which the host does not wait."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def copy_from_host(target: Tensor, values: Any) -> Tensor:
    """`values` is an array or a nested list of `target`'s shape. torch keeps the pinned copy until it has been read."""
    staged = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
    staged.numpy()[...] = values
    return target.copy_(staged, non_blocking=True)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    return copy_from_host(torch.empty(values.shape, dtype=torch.int64, device=device), values)


class Readback:
    """Results on their way to the host. Making it marks the start of the work that gives them, and `send` its end."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._began = self._now()

    def _now(self) -> Any:
        """An event on a GPU, and the time on the CPU."""
        if self.device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def send(self, *tensors: Tensor) -> "Readback":
        self._tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._ended = self._now()
        return self

    def read(self) -> tuple[list[Any], float]:
        """Wait for the work. Returns each tensor as a list, and the seconds that the device took."""
        if self.device.type != "cuda":
            seconds = self._ended - self._began
        else:
            self._ended.synchronize()
            seconds = self._began.elapsed_time(self._ended) / 1e3
        return [tensor.tolist() for tensor in self._tensors], seconds


@contextmanager
def on_default_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    """A model's tensors outlive a call, so all its work goes to one stream a GPU, and outside any inference mode."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for device in devices:
            if device.type == "cuda" and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(device)))
        yield
