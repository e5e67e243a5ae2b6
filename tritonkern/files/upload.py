"""Copies byte ranges of files to a device, through a fixed amount of host memory."""

import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.files.holes import HoleFinder
from tritonkern.runtime.display import one_line
from tritonkern.runtime.errors import ModelFileError

# One thread copies out of the page cache more slowly than PCIe carries, so several read at once.
READERS = 8
CHUNK_BYTES = 4 << 20
# Half of the buffers are being filled while the other half are on their way to the device.
BUFFERS = 4 * READERS


class Extent(NamedTuple):
    """Where a tensor starts. `modified` is the file's time stamp when its header was read, in nanoseconds."""

    path: Path
    offset: int
    modified: int
    holes: HoleFinder


@dataclass
class _Buffer:
    data: Tensor
    copied: torch.cuda.Event | None = None


class Streamer:
    """A ring of staging buffers. Threads only read the file: every device call is made by the caller, on its stream."""

    def __init__(self, pinned: bool) -> None:
        memory = torch.empty(BUFFERS, CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._ring = deque(_Buffer(row) for row in memory)
        self._lock = threading.Lock()

    def fill(self, target: Tensor, extent: Extent) -> None:
        """Fills `target`, uint8 [bytes]. The last copies may still be queued on the current stream when it returns."""
        reading: deque[tuple[Future[None], _Buffer, Tensor]] = deque()
        with self._lock, ThreadPoolExecutor(READERS) as readers:
            for start in range(0, len(target), CHUNK_BYTES):
                piece, buffer = target[start : start + CHUNK_BYTES], self._next_buffer()
                reading.append((readers.submit(_read, extent, start, buffer.data[: len(piece)]), buffer, piece))
                if len(reading) == BUFFERS // 2:
                    _send(*reading.popleft())
            while reading:
                _send(*reading.popleft())

    def _next_buffer(self) -> _Buffer:
        self._ring.rotate()
        buffer = self._ring[0]
        if buffer.copied is not None:
            buffer.copied.synchronize()
        return buffer


def _read(extent: Extent, start: int, staging: Tensor) -> None:
    try:
        with extent.path.open("rb") as file:
            file.seek(extent.offset + start)
            count = file.readinto(staging.numpy().data)
            if count != len(staging) or os.fstat(file.fileno()).st_mtime_ns != extent.modified:
                raise ModelFileError(f"{one_line(extent.path)} changed while it was being loaded")
            extent.holes.check(file.fileno(), extent.offset + start, staging.numpy())
    except OSError as error:
        raise ModelFileError(f"cannot read {one_line(extent.path)}: {error.strerror}") from error


def _send(read: Future[None], buffer: _Buffer, piece: Tensor) -> None:
    read.result()
    piece.copy_(buffer.data[: len(piece)], non_blocking=piece.is_cuda)
    buffer.copied = torch.cuda.current_stream(piece.device).record_event() if piece.is_cuda else None
