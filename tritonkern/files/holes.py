"""Finds the stretches of zeros that an unfinished download leaves in a preallocated file.

A model's own zeros are whole rows or tensors: biases, an embedding's padding, a pruned expert, a layer that a merge
turned off. A download's holes take no notice of rows. So a long run of zeros is a hole if it cuts through a dense row,
covers a norm's weights, or has both ends at round positions in the file.
"""

import os
from bisect import bisect_right
from pathlib import Path

import numpy as np

from tritonkern.files.header import TensorInfo
from tritonkern.runtime.display import one_line
from tritonkern.runtime.errors import ModelFileError

LEAST_HOLE_BYTES = 4096
# Data is probed at one word in each window. A hole holds at least three whole windows.
WINDOW_BYTES = LEAST_HOLE_BYTES // 4
# So many bytes at either end of a run may be weights that happen to be zero.
SLACK_BYTES = 8
# So many bytes with no zero word in them are dense weights.
DENSE_BYTES = 64
# Downloaders cut a file at multiples of this.
ROUND_BYTES = 64 << 10


class HoleFinder:
    """For one file. `tensors` pairs each tensor with its position there."""

    def __init__(self, path: Path, tensors: list[tuple[TensorInfo, int]]) -> None:
        self._path, self._tensors = path, sorted(tensors, key=lambda tensor: tensor[1])
        self._end = max((at + info.nbytes for info, at in tensors), default=0)
        self._last_honest = range(0)

    def check_end(self) -> None:
        """Most unfinished downloads lack their end, which can be seen before any weight is read."""
        if self._tensors:
            with self._path.open("rb") as file:
                self._check_run(file.fileno(), self._end - 1)

    def check(self, descriptor: int, position: int, data: np.ndarray) -> None:
        """`data`, uint8 [bytes], was just read from `position`. The file is read again only around long zero runs."""
        windows = data[: len(data) - len(data) % WINDOW_BYTES].view(np.uint64).reshape(-1, WINDOW_BYTES // 8)
        suspects = [edge for edge in (0, max(len(data) - SLACK_BYTES, 0)) if not data[edge : edge + SLACK_BYTES].any()]
        if len(zero := np.flatnonzero(windows[:, 0] == 0)):
            zero = zero[~windows[zero].any(1)]
            triples = zero[:-2][zero[2:] - zero[:-2] == 2]
            suspects += (triples[np.diff(triples, prepend=-2) > 1] * WINDOW_BYTES).tolist()
        for suspect in suspects:
            self._check_run(descriptor, position + suspect)

    def _check_run(self, descriptor: int, inside: int) -> None:
        if inside in self._last_honest:
            return
        start, stop = (_end_of_zeros(descriptor, inside, limit) for limit in (self._tensors[0][1], self._end))
        if stop - start < LEAST_HOLE_BYTES:
            return
        first, last = (bisect_right(self._tensors, at, key=lambda tensor: tensor[1]) - 1 for at in (start, stop - 1))
        touched = [(info, at) for info, at in self._tensors[first : last + 1] if at + info.nbytes > start]
        if touched and (
            _cuts_row(descriptor, *self._tensors[first], start, -1)
            or _cuts_row(descriptor, *self._tensors[last], stop, 1)
            or any(_is_norm(info) and start <= at <= stop - info.nbytes for info, at in touched)
            or (-start % ROUND_BYTES <= SLACK_BYTES and stop % ROUND_BYTES <= SLACK_BYTES)
        ):
            raise ModelFileError(
                f"{one_line(self._path)} is incomplete: from tensor {touched[0][0].name[:80]!r} on, {stop - start:,} "
                "bytes are zeros, as an unfinished download leaves them; finish the download or fetch the file again"
            )
        self._last_honest = range(start, stop)


def _is_norm(info: TensorInfo) -> bool:
    """Those of the language model. Towers and `mtp.*` have norms that are centred on zero."""
    return info.name.startswith(("blk.", "output_norm.")) and info.name.endswith("norm.weight")


def _end_of_zeros(descriptor: int, position: int, limit: int) -> int:
    """Where the zeros that reach from `position` towards `limit` end. `limit` may be on either side."""
    size = LEAST_HOLE_BYTES
    while position != limit:
        step = max(-size, min(size, limit - position))
        data = os.pread(descriptor, abs(step), min(position, position + step))
        if data != bytes(len(data)):
            zeros = len(data) - len(data.lstrip(b"\0") if step > 0 else data.rstrip(b"\0"))
            return position + (zeros if step > 0 else -zeros)
        position, size = position + step, min(2 * size, 1 << 20)
    return limit


def _cuts_row(descriptor: int, info: TensorInfo, at: int, edge: int, out_proj: int) -> bool:
    """Whether zeros end at `edge` inside a row of dense weights, which lie after it if `out_proj` is 1, else before."""
    row = info.byte_shape[-1]
    dense = edge if out_proj > 0 else edge - DENSE_BYTES
    if (edge - at) * out_proj % row <= SLACK_BYTES or not at <= dense <= at + info.nbytes - DENSE_BYTES:
        return False
    # In a matrix with padded columns, the next row has the same zeros.
    columns = edge + out_proj * row - (SLACK_BYTES if out_proj > 0 else 0)
    padded = at <= columns <= at + info.nbytes - SLACK_BYTES and not any(os.pread(descriptor, SLACK_BYTES, columns))
    return not padded and bytes(4) not in os.pread(descriptor, DENSE_BYTES, dense)
