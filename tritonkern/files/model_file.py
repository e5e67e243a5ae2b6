"""A model's metadata and tensors, whether they come from one GGUF file, from several, or from none."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tritonkern.files.header import Header, TensorInfo, read_header
from tritonkern.files.holes import HoleFinder
from tritonkern.files.hub import PART_NAME, locate
from tritonkern.files.ollama import Stored, translate
from tritonkern.files.upload import Extent, Streamer
from tritonkern.runtime.display import one_line
from tritonkern.runtime.errors import ModelFileError, UnsupportedError

__all__ = ["ModelFile", "TensorInfo", "open_model"]


@dataclass(frozen=True, eq=False)
class ModelFile:
    """`metadata` has GGUF's full keys. `source` makes a tensor's bytes on a device, for `read`."""

    name: str
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, TensorInfo] = field(repr=False)
    source: Callable[[TensorInfo, torch.device], Tensor] = field(repr=False)

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]

    @property
    def paths(self) -> set[Path]:
        """The files that hold its tensors."""
        return self.source.paths if isinstance(self.source, _FileSource) else set()

    def read(self, name: str, device: torch.device | str) -> Tensor:
        """A fresh copy of the tensor's bytes, uint8 [*shape[:-1], row bytes]. On "meta", nothing is read."""
        if name not in self.tensors:
            raise ModelFileError(f"{self.name} has no tensor {name!r}")
        info, device = self.tensors[name], torch.device(device)
        if device.type == "meta":
            return torch.empty(info.byte_shape, dtype=torch.uint8, device=device)
        return self.source(info, device)

    def read_in_chunks(self, name: str, device: torch.device, count: int) -> Iterator[Tensor]:
        """What `read` gives, `count` entries of its first axis at a time. A file's are read only when reached."""
        if not isinstance(self.source, _FileSource):
            yield from self.read(name, device).split(count)
            return
        info = self.tensors[name]
        entries, *rest = info.shape
        for first in range(0, entries, count):
            piece = info._replace(shape=(min(count, entries - first), *rest))
            yield self.source(piece, device, first * (info.nbytes // entries))


def open_model(path: str | os.PathLike[str]) -> ModelFile:
    """Reads and checks the header of a GGUF file, or of every part when `path` is the first part of a split one.

    Keys and tensors have llama.cpp's names and layouts, whichever converter wrote the file.
    """
    try:
        return _open(locate(path))
    except (ModelFileError, UnsupportedError) as error:
        error.args = (one_line(error),)  # it may quote names from a folder, a header or the hub
        raise


def _open(first: Path) -> ModelFile:
    parts = _read_parts(first)
    metadata = parts[first].metadata
    if not isinstance(metadata.get("general.architecture"), str):
        raise ModelFileError(f"{first} is not a model: it has no general.architecture")
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise UnsupportedError(f"{first} has Hadamard-rotated weights (prism.hadamard.*), which are not supported")

    tensors: dict[str, TensorInfo] = {}
    extents: dict[str, Extent] = {}
    for part, header in parts.items():
        absolute, modified = part.absolute(), part.stat().st_mtime_ns
        holes = HoleFinder(absolute, header.tensors)
        holes.check_end()
        for info, offset in header.tensors:
            if info.name in tensors:
                raise ModelFileError(f"{part} is damaged: tensor {info.name[:80]!r} occurs twice")
            tensors[info.name], extents[info.name] = info, Extent(absolute, offset, modified, holes)
    if len(parts) > 1 and (listed := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelFileError(f"{first} lists {listed} tensors, but its {len(parts)} parts hold {len(tensors)}")
    metadata, stored = translate(metadata, tensors)
    tensors = {name: tensor.info(name) for name, tensor in stored.items()}
    return ModelFile(one_line(first.name), metadata, tensors, _FileSource(stored, extents))


def _read_parts(first: Path) -> dict[Path, Header]:
    parts = {first: read_header(first)}
    index, count = _split_position(first, parts[first])
    if count <= 1:
        return parts
    if not (named := PART_NAME.fullmatch(first.name)):
        expected = f"NAME-{index + 1:05}-of-{count:05}.gguf"
        raise ModelFileError(f"{first} is part {index + 1} of {count}; to find the others it must be named {expected}")

    def part_path(index: int) -> Path:
        return first.with_name(f"{named[1]}-{index + 1:05}-of-{count:05}.gguf")

    if index:
        raise ModelFileError(f"{first} is part {index + 1} of {count}; open the first part, {part_path(0).name}")
    for index in range(1, count):
        path = part_path(index)
        if not path.exists():
            raise ModelFileError(f"part {index + 1} of {count} is missing: {path}")
        parts[path] = read_header(path)
        if _split_position(path, parts[path]) != (index, count):
            raise ModelFileError(f"{path} is named as part {index + 1} of {count}, but its header says that it is not")
    return parts


def _split_position(path: Path, header: Header) -> tuple[int, int]:
    """Which part this is, from 0, and how many there are."""
    index, count = header.metadata.get("split.no", 0), header.metadata.get("split.count", 1)
    if not isinstance(index, int) or not isinstance(count, int):
        raise ModelFileError(f"{path} is damaged: split.no and split.count must be integers")
    return index, count


class _FileSource:
    """Makes its staging buffers at the first read, so that opening a file touches no GPU."""

    def __init__(self, stored: dict[str, Stored], extents: dict[str, Extent]) -> None:
        self._stored, self._extents = stored, extents
        self.paths = {extent.path for extent in extents.values()}
        self._streamers: dict[bool, Streamer] = {}

    def __call__(self, info: TensorInfo, device: torch.device, skipped_bytes: int = 0) -> Tensor:
        target = torch.empty(info.byte_shape, dtype=torch.uint8, device=device)
        if target.is_cuda not in self._streamers:
            self._streamers[target.is_cuda] = Streamer(pinned=target.is_cuda)
        (parts, convert), unfilled = self._stored[info.name], target.view(-1)
        first, skipped_bytes = divmod(skipped_bytes, parts[0].nbytes)
        for part in parts[first:]:
            extent, count = self._extents[part.name], part.nbytes - skipped_bytes
            self._streamers[target.is_cuda].fill(
                unfilled[:count], extent._replace(offset=extent.offset + skipped_bytes)
            )
            unfilled, skipped_bytes = unfilled[count:], 0
        return convert(target.view(torch.float32)).view(torch.uint8) if convert else target
