"""Reading and writing runs of cells at any places of an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _items(cells: Array, size: int) -> Array:
    """A view whose element i is the `size` cells from cell i on."""
    width = size * cells.itemsize
    kind = {1: "u1", 2: "u2", 4: "u4", 8: "u8"}.get(width, f"V{width}")
    return np.ndarray((max(len(cells) - size + 1, 0),), kind, cells, strides=(cells.itemsize,))


def gather(cells: Array, places: Array, size: int) -> Array:
    return _items(cells, size)[places].view(cells.dtype).reshape(-1, size)


def scatter(cells: Array, places: Array, rows: Array) -> None:
    items = _items(cells, rows.shape[1])
    items[places] = np.ascontiguousarray(rows).view(items.dtype).ravel()
