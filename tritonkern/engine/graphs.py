"""Captured graphs, so that a pass costs the host one launch."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonkern.engine.plan import Plan
from tritonkern.runtime.capture import capturing


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any


class Graphs:
    """Calls functions of GPU tensors through one graph for each key and set of shapes.

    The first call runs the function itself, which loads its kernels, and then captures it; capturing runs nothing, so
    no state changes twice. Graphs share their scratch memory, so a result lasts only until the next call of any.

    While `warming`, the kernels are loaded already. A key whose first item was seen before is then captured at once and
    replayed, which takes the host one pass and no wait. Unless `enabled`, functions are just called.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.captures, self.warming, self.enabled = device, 0, False, True
        # Memory is reused only on the stream that freed it, so every capture has the same one.
        self._stream = torch.cuda.Stream(device)
        self._captured: dict[tuple[Hashable, ...], _Captured] = {}

    def __call__(self, key: tuple[Hashable, ...], function: Callable[..., Any], *inputs: Tensor) -> Any:
        if not self.enabled:
            return function(*inputs)
        key = *key, *(tensor.shape for tensor in inputs)
        with torch.cuda.device(self.device):
            if captured := self._captured.get(key):
                for fixed, tensor in zip(captured.inputs, inputs, strict=True):
                    fixed.copy_(tensor)
                captured.graph.replay()
                return captured.output
            copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            if self.warming and any(seen[0] == key[0] for seen in self._captured):
                captured = self._captured[key] = self._capture(function, copies, tidy=False)
                captured.graph.replay()
                return captured.output
            result = function(*copies)
            self._captured[key] = self._capture(function, copies, tidy=True)
            return result

    def _capture(self, function: Callable[..., Any], inputs: list[Tensor], tidy: bool) -> _Captured:
        earlier = next((captured.graph for captured in self._captured.values()), None)
        with capturing(self._stream, earlier, tidy=tidy) as graph:
            output = function(*inputs)
        self.captures += 1
        return _Captured(graph, inputs, output)


def graphs_on(device: torch.device, plan: Plan) -> Graphs | None:
    return Graphs(device) if device.type == "cuda" and plan.graphs else None
