"""The header of one GGUF file. No count or offset in it is used before it is checked against the file's size."""

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tritonkern.runtime.errors import ModelFileError, UnsupportedError

# A vocabulary of 248,320 tokens takes 11 MiB. These keep a damaged count in a large file from costing minutes.
MAX_HEADER_BYTES = 128 << 20
MAX_COUNT = 1 << 22
MAX_DIMENSIONS = 4

STRUCT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
# Types that llama.cpp has retired, or that some releases of the gguf package do not know yet.
OTHER_TYPES = {
    **{4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"},
    **{36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"},
}


class TensorInfo(NamedTuple):
    """`shape` counts weights, in torch order: the last dimension is the contiguous, quantized one."""

    name: str
    ggml_type: GGMLQuantizationType
    shape: tuple[int, ...]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        block, block_bytes = GGML_QUANT_SIZES[self.ggml_type]
        return (*self.shape[:-1], self.shape[-1] // block * block_bytes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.byte_shape)


class Header(NamedTuple):
    """`tensors` pairs each tensor with the position of its first byte in the file."""

    metadata: dict[str, Any]
    tensors: list[tuple[TensorInfo, int]]


def read_header(path: Path) -> Header:
    """Bytes of a string that are not UTF-8 become surrogates, which `encode(errors="surrogateescape")` undoes."""
    if path.is_dir():
        found = sorted(file.name for file in path.glob("*.gguf"))
        raise ModelFileError(f"{path} is a directory, not a GGUF file" + (f": it holds {found[0]}" if found else ""))
    if path.exists() and not path.is_file():
        raise ModelFileError(f"{path} is a pipe or a device, not a GGUF file")
    try:
        with path.open("rb") as file:
            if (start := file.read(256))[:4] != b"GGUF":
                raise ModelFileError(f"{path} is not a GGUF file: {_identify(start)}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}") from error


def _identify(start: bytes) -> str:
    """What a file is, from its first bytes."""
    if not start:
        return "it is empty"
    if not any(start):
        return "it starts with zeros, so it is probably an incomplete download"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull` to fetch the model"
    if any(tag in start.lower() for tag in (b"<!doctype html", b"<html", b"<?xml")):
        return "it is an HTML or XML page saved in place of the model; download the raw file"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "it is in the old GGML format; convert the model again"
    if start[8:10] == b'{"':
        return "it is a safetensors file; convert it with llama.cpp's convert_hf_to_gguf.py"
    return f"it starts with {start[:32]!r}"


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.position = path, data, len(b"GGUF")
        self.end = min(len(data), MAX_HEADER_BYTES)

    def header(self) -> Header:
        version = self.number("I")
        if version and not version & 0xFFFF:
            raise UnsupportedError(f"{self.path} is big-endian; convert it with gguf-convert-endian")
        if version not in (2, 3):
            raise UnsupportedError(f"{self.path} has GGUF version {version}; versions 2 and 3 are supported")
        tensor_count, key_count = self.count("tensors", 24), self.count("keys", 13)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self.string()) in metadata:
                raise self.damaged(f"key {key[:80]!r} occurs twice")
            metadata[key] = self.value(key)
        tensors = [self.tensor() for _ in range(tensor_count)]
        return Header(metadata, self.place(tensors, metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)))

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if is_array := kind == GGUFValueType.ARRAY:
            kind = self.number("I")
        count = self.count(f"items in {key[:80]!r}", 1) if is_array else 1
        if kind == GGUFValueType.STRING:
            items = self.strings(count)
        elif kind in STRUCT_CODES:
            items = self.numbers(STRUCT_CODES[kind], count)
        else:
            raise self.damaged(f"key {key[:80]!r} has the invalid value type {kind}")
        return items if is_array else items[0]

    def tensor(self) -> tuple[TensorInfo, int]:
        name, dimensions = self.string(), self.number("I")
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise self.damaged(f"tensor {name[:80]!r} has {dimensions} dimensions")
        shape, kind = tuple(reversed(self.numbers("Q", dimensions))), self.number("I")
        if 0 in shape:
            raise self.damaged(f"tensor {name[:80]!r} has the empty shape {list(shape)}")
        if kind not in GGML_QUANT_SIZES:
            label = OTHER_TYPES.get(kind, f"number {kind}")
            raise UnsupportedError(f"{self.path}: tensor {name[:80]!r} has the unsupported quant type {label}")
        info = TensorInfo(name, GGMLQuantizationType(kind), shape)
        if shape[-1] % GGML_QUANT_SIZES[info.ggml_type][0]:
            raise self.damaged(f"tensor {name[:80]!r} has rows of {shape[-1]}, not whole {info.ggml_type.name} blocks")
        return info, self.number("Q")

    def place(self, tensors: list[tuple[TensorInfo, int]], alignment: object) -> list[tuple[TensorInfo, int]]:
        """Turns offsets from the start of the data, which follows the header, into positions in the file."""
        if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
            raise self.damaged(f"general.alignment is {alignment!r:.80}, not a power of two")
        start = self.position + -self.position % alignment
        needed = max((start + offset + info.nbytes for info, offset in tensors), default=0)
        if needed > len(self.data):
            raise self.truncated(f"its tensors end at byte {needed:,}")
        for info, offset in tensors:
            if offset % alignment:
                raise self.damaged(f"tensor {info.name[:80]!r} is not aligned to {alignment} bytes")
        for (first, first_at), (second, second_at) in pairwise(sorted(tensors, key=lambda tensor: tensor[1])):
            if first_at + first.nbytes > second_at:
                raise self.damaged(f"tensors {first.name[:80]!r} and {second.name[:80]!r} overlap")
        return [(info, start + offset) for info, offset in tensors]

    def count(self, what: str, least_bytes_each: int) -> int:
        count = self.number("Q")
        if self.position + count * least_bytes_each > len(self.data):
            raise self.truncated(f"its header lists {count:,} {what}")
        if count > MAX_COUNT:
            raise self.damaged(f"its header lists {count:,} {what}; the limit is {MAX_COUNT:,}")
        return count

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        return list(layout.unpack(self.take(layout.size)))

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        take = self.take
        return [take(int.from_bytes(take(8), "little")).decode(errors="surrogateescape") for _ in range(count)]

    def take(self, size: int) -> bytes:
        start = self.position
        self.position = stop = start + size
        if stop <= self.end:
            return self.data[start:stop]
        if stop > len(self.data):
            raise self.truncated(f"its header runs past byte {stop:,}")
        raise self.damaged(f"its header passes the limit of {MAX_HEADER_BYTES >> 20} MiB")

    def damaged(self, cause: str) -> ModelFileError:
        in_hole = self.data[self.position : self.position + 4096] == bytes(4096)
        return ModelFileError(f"{self.path} is {'incomplete or ' * in_hole}damaged: {cause}")

    def truncated(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path} is truncated or damaged: it has {len(self.data):,} bytes, but {cause}")
