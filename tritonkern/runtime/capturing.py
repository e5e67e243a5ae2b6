"""The one place where graphs are captured."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def capturing(
    stream: torch.cuda.Stream | None = None, beside: torch.cuda.CUDAGraph | None = None
) -> Iterator[torch.cuda.CUDAGraph]:
    """Capture the block's work. The graph shares its scratch memory with the graph `beside`.

    Python's collector is paused: destroying a graph, such as a dropped model's, ruins a capture that is under way.
    """
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, beside.pool() if beside else None, stream, capture_error_mode="thread_local"):
            yield graph
    finally:
        if collecting:
            gc.enable()
