"""Reads the tensors that an architecture asks for, checking each against the shape that it expects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.files.model_file import ModelFile, TensorInfo
from tritonkern.mmq import matmul
from tritonkern.mmq.prologue import Rows
from tritonkern.mmq.tiles import DECODE_TOKENS
from tritonkern.nets.hparams import Settings
from tritonkern.quant import QuantWeight
from tritonkern.quant.layout import PANEL
from tritonkern.quant.packing import empty_panels, pack
from tritonkern.ref.formats import format_of
from tritonkern.ref.quant import dequantize
from tritonkern.runtime.errors import ModelFileError, UnsupportedError

Sizes = Mapping[str, list[int]]
# A larger matrix is read and repacked about this much at a time, so that it is never on a GPU twice.
PIECE_BYTES = 256 << 20


def passed_dtype(x: Tensor | Rows, dtype: torch.dtype) -> torch.dtype:
    """What an op on `x` writes. A few tokens cost nothing beside the weights, so they are never rounded to 16 bits."""
    return torch.float32 if len(x.values if isinstance(x, Rows) else x) <= DECODE_TOKENS else dtype


class Piece(NamedTuple):
    """One matmul of a projection. Its output is cut into `sizes` columns."""

    weight: QuantWeight
    bias: Tensor | None
    sizes: list[int]


class Projection(NamedTuple):
    """Matrices that read the same input. Those of one quant type are stacked, and cost one matmul.

    `order` gives each matrix's place among the pieces' outputs.
    """

    pieces: list[Piece]
    order: list[int]
    dtype: torch.dtype

    def __call__(self, x: Tensor | Rows) -> tuple[Tensor, ...]:
        """[T, K] -> one [T, N] for each matrix. They may be slices of a wider tensor."""
        outputs: list[Tensor] = []
        for weight, bias, sizes in self.pieces:
            y = matmul(x, weight, out_dtype=passed_dtype(x, self.dtype))
            outputs += (y if bias is None else y.add_(bias)).split_with_sizes(sizes, 1)
        return tuple(outputs[place] for place in self.order)


class Home(NamedTuple):
    """Where the blocks from `first_block` on are kept, up to the next home's."""

    first_block: int
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class Reader:
    """On the meta device it reads no data, so building a network there checks the whole file.

    `dtype` is what ops pass to each other. `used` collects the names that were read, for every block's reader.
    In a split model the blocks go to their `homes`, of which the last is on `device`. The embedding goes to the first,
    and with `copies_embedding` to the last too.
    """

    file: ModelFile
    device: torch.device
    dtype: torch.dtype
    on_read: Callable[[int], object] = lambda nbytes: None
    used: set[str] = field(default_factory=set)
    layer: int | None = None
    kv_cache: str | None = None
    homes: tuple[Home, ...] = ()
    copies_embedding: bool = False

    @property
    def settings(self) -> Settings:
        return Settings(self.file.metadata, self.file.architecture, self.layer)

    def block(self, layer: int | None) -> "Reader":
        """A reader whose names and per-layer keys are those of one block, or with None of the whole model."""
        homes = [home for home in self.homes if layer is not None and home.first_block <= layer]
        where = homes[-1] if homes else self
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
        if self.device.type == "cuda" and entry.nbytes > PIECE_BYTES and entry.shape == shape:
            return self.repacked_in_pieces(entry)
        return QuantWeight.from_blocks(*self.stored(f"{name}.weight", *shape), self.device)

    def repacked_in_pieces(self, entry: TensorInfo) -> QuantWeight:
        """A piece is whole experts, or whole panels of rows."""
        form, unit = format_of(entry.ggml_type), PANEL if len(entry.shape) == 2 else 1
        panels = empty_panels(entry.shape, form, self.device)
        count = max(PIECE_BYTES * len(panels) // entry.nbytes, 1)
        pieces = self.file.read_in_pieces(entry.name, self.device, count * unit)
        for target in panels.split(count):
            pack(next(pieces), form, self.device, target)
        self.on_read(entry.nbytes)
        return QuantWeight(panels, form.type, entry.shape)

    def projection(self, columns: int, rows: Mapping[str, int]) -> Projection:
        """The matrices named in `rows`, with their biases."""
        return self.stacked(columns, self.spelling(rows))

    def spelling(self, rows: Mapping[str, int], fused: str | None = None) -> dict[str, list[int]]:
        """The tensors that hold the matrices named in `rows`. A file may have them already stacked, as `fused`."""
        if fused and self.has(f"{fused}.weight"):
            return {fused: list(rows.values())}
        return {name: [count] for name, count in rows.items()}

    def stacked(
        self, columns: int, sizes: Sizes, arrange: Callable[[Tensor], Tensor] = lambda rows: rows
    ) -> Projection:
        """Each named tensor is a stack of matrices with these numbers of rows. `arrange` reorders the first one's."""
        groups: dict[tuple[int, bool], list[tuple[str, Tensor, Tensor | None]]] = {}
        for name in sizes:
            blocks, ggml_type = self.stored(f"{name}.weight", sum(sizes[name]), columns)
            bias = self.optional_floats(f"{name}.bias", sum(sizes[name]))
            if not groups:
                blocks, bias = arrange(blocks), None if bias is None else arrange(bias)
            groups.setdefault((ggml_type, bias is None), []).append((name, blocks, bias))
        pieces, outputs = [], []
        for (ggml_type, unbiased), members in groups.items():
            names, matrices, biases = map(list, zip(*members, strict=True))
            weight = QuantWeight.from_blocks(_stack(matrices), ggml_type, self.device)
            pieces.append(
                Piece(weight, None if unbiased else _stack(biases), [size for name in names for size in sizes[name]])
            )
            outputs += [(name, index) for name in names for index in range(len(sizes[name]))]
        order = [outputs.index((name, index)) for name in sizes for index in range(len(sizes[name]))]
        return Projection(pieces, order, self.dtype)


def _stack(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
