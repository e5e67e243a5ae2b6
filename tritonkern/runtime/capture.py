"""The one place where HIP and CUDA graphs are captured."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

# Waiting for a whole GPU, or freeing its memory, is an error while any thread captures. So all three take turns.
_turn = threading.RLock()


def release_cached_memory() -> None:
    with _turn:
        torch.cuda.empty_cache()


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        with _turn:
            torch.cuda.synchronize(device)


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def capturing(
    stream: torch.cuda.Stream | None = None, pool_of: torch.cuda.CUDAGraph | None = None, *, tidy: bool = True
) -> Iterator[torch.cuda.CUDAGraph]:
    """Capture the block's work in a HIP or CUDA graph, which allocates from the memory pool of the graph `pool_of`.

    `tidy` first waits for the device and releases torch's cached memory, which cannot be done during a capture.
    Python's collector is paused: destroying a graph, such as a dropped model's, ruins a capture that is under way.
    """
    with _turn:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        if tidy:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        gc.disable()
        try:
            with torch.cuda.stream(stream or _side_stream(torch.cuda.current_device())):
                graph.capture_begin(pool_of.pool() if pool_of else None, capture_error_mode="thread_local")
                try:
                    yield graph
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
