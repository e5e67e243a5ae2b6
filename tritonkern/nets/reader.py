"""Reads the tensors that an architecture asks for, checking each against the shape that it expects."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.files.model_file import ModelFile, TensorInfo
from tritonkern.nets.hparams import Hparams
from tritonkern.quant import QuantWeight
from tritonkern.quant.layout import PANEL
from tritonkern.quant.packing import empty_panels, pack
from tritonkern.ref.formats import format_of
from tritonkern.ref.quant import dequantize
from tritonkern.runtime.errors import ModelFileError, UnsupportedError

# A larger matrix is read and repacked about this much at a time, so that it is never on a GPU twice.
REPACK_BYTES = 256 << 20


class Placement(NamedTuple):
    """The device of the blocks from `first_block` up to the next placement's, and their activations' type."""

    first_block: int
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class Reader:
    """On the meta device it reads no data, so building a decoder there checks the whole file.

    `dtype` is that of the activations. `used` collects the names that were read, for every block's reader.
    In a split model the blocks go to their `placements`, of which the last is on `device`. The embedding goes to the
    first, and with `copies_embedding` to the last too.
    """

    file: ModelFile
    device: torch.device
    dtype: torch.dtype
    on_read: Callable[[int], object] = lambda nbytes: None
    used: set[str] = field(default_factory=set)
    layer: int | None = None
    kv_cache: str | None = None
    placements: tuple[Placement, ...] = ()
    copies_embedding: bool = False

    @property
    def hparams(self) -> Hparams:
        return Hparams(self.file.metadata, self.file.architecture, self.layer)

    def block(self, layer: int | None) -> "Reader":
        """A reader whose names and per-layer keys are those of one block, or with None of the whole model."""
        placements = [
            placement for placement in self.placements if layer is not None and placement.first_block <= layer
        ]
        where = placements[-1] if placements else self
        return replace(self, layer=layer, device=where.device, dtype=where.dtype)

    def full_name(self, name: str) -> str:
        return name if self.layer is None else f"blk.{self.layer}.{name}"

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.file.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has(name):
            raise ModelFileError(f"{self.file.name} has no tensor {self.full_name(name)}")
        return tuple(self.file.tensors[self.full_name(name)].shape)

    def _entry(self, name: str, *shape: int) -> TensorInfo:
        """Check a tensor, and count it as used. Axes of size 1 do not count."""
        found, name = self.shape(name), self.full_name(name)
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise ModelFileError(f"tensor {name} has shape {list(found)}; the model's keys call for {list(shape)}")
        entry = self.file.tensors[name]
        try:
            format_of(entry.ggml_type)
        except ValueError as error:
            raise UnsupportedError(f"tensor {name}: {error}") from None
        self.used.add(name)
        return entry

    def stored(self, name: str, *shape: int) -> tuple[Tensor, int]:
        """The tensor's uint8 blocks, [*shape[:-1], row bytes], and their type."""
        entry = self._entry(name, *shape)
        blocks = self.file.read(entry.name, self.device)
        self.on_read(entry.nbytes)
        return blocks.view(*shape[:-1], -1), entry.ggml_type

    def floats(self, name: str, *shape: int) -> Tensor:
        return dequantize(*self.stored(name, *shape))

    def optional_floats(self, name: str, *shape: int) -> Tensor | None:
        return self.floats(name, *shape) if self.has(name) else None

    def matrix(self, name: str, *shape: int) -> QuantWeight:
        entry = self._entry(f"{name}.weight", *shape)
        if self.device.type == "cuda" and entry.nbytes > REPACK_BYTES and entry.shape == shape:
            return self.repacked_in_chunks(entry)
        return QuantWeight.from_blocks(*self.stored(f"{name}.weight", *shape), self.device)

    def repacked_in_chunks(self, entry: TensorInfo) -> QuantWeight:
        """A chunk is whole experts, or whole panels of rows."""
        form, unit = format_of(entry.ggml_type), PANEL if len(entry.shape) == 2 else 1
        panels = empty_panels(entry.shape, form, self.device)
        count = max(REPACK_BYTES * len(panels) // entry.nbytes, 1)
        chunks = self.file.read_in_chunks(entry.name, self.device, count * unit)
        for target in panels.split(count):
            pack(next(chunks), form, self.device, target)
        self.on_read(entry.nbytes)
        return QuantWeight(panels, form.type, entry.shape)
