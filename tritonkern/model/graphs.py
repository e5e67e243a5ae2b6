"""Captured graphs, so that a decode step costs the host one launch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """Calls a function of GPU tensors through one graph for each set of shapes.

    The first call with new shapes runs the function itself, which loads its kernels, and then captures it; capturing
    runs nothing, so no state changes twice. A result lasts until the next call.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._captured: dict[tuple[torch.Size, ...], _Captured] = {}

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        with torch.cuda.device(self.device):
            if captured := self._captured.get(shapes):
                for fixed, tensor in zip(captured.inputs, inputs, strict=True):
                    fixed.copy_(tensor)
                captured.graph.replay()
                return captured.output
            result = function(*inputs)
            self._captured[shapes] = self._capture(function, [tensor.clone() for tensor in inputs])
            return result

    def _capture(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> _Captured:
        # Graphs never run at the same time, so they share their scratch memory.
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
            output = function(*inputs)
        return _Captured(graph, inputs, output)

    def clear(self) -> None:
        """Drop every graph. A graph holds addresses, so this comes before any tensor that it reads is replaced."""
        torch.cuda.synchronize(self.device)
        self._captured.clear()
