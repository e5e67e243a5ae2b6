"""Where each GGUF block format keeps its bits. Every format is an instance of one formula:

    weight = scale * unit * subscale * value(codes) - minimum * subminimum

A field that a format lacks counts as 1, except `minimum`, which counts as 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor


class Bits(NamedTuple):
    """`width` bits of each element of a field. `at` maps the element's number to its bit address in the block."""

    width: int
    at: Callable[[Tensor], Tensor]


class Field:
    """An unsigned integer for every `span` weights, assembled from `parts`, lowest bits first.

    It stands for that integer minus `zero`. A `signed` field is stored in two's complement, and read with its top bit
    flipped, so that the same rule holds.
    """

    def __init__(self, span: int, *parts: Bits, zero: float = 0, signed: bool = False) -> None:
        self.span, self.parts = span, parts
        self.width = sum(part.width for part in parts)
        self.flip = 1 << (self.width - 1) if signed else 0
        self.zero = zero or self.flip


@dataclass(frozen=True, eq=False)
class Format:
    """`kind` says what value(codes) is:

    - "integer": the code itself;
    - "table", "e2m1": an entry of gguf's table of 16 values;
    - "grid": a row of gguf's grid, one value for each weight of the code's span. Bit i of `signs` negates value i
      (where there are 7 bits, the eighth makes their parity even), and `nudge` picks between adding +1/8 and -1/8;
    - "f32", "f16", "bf16": the float that has these bits.

    `scale` and `minimum` are fp16, except that an 8-bit scale is a power of two, 2^(scale - 128).
    """

    type: Type
    kind: str
    fields: dict[str, Field]
    unit: float = 1

    @property
    def block_weights(self) -> int:
        return GGML_QUANT_SIZES[self.type][0]

    @property
    def block_bytes(self) -> int:
        return GGML_QUANT_SIZES[self.type][1]


def _striped(byte: int, width: int, stripe: int = 1) -> Bits:
    """From `byte` on, elements fill the lowest bits of `stripe` bytes, then the next bits of the same bytes."""
    layers = 8 // width
    return Bits(
        width, lambda i: (byte + i // (stripe * layers) * stripe + i % stripe) * 8 + i // stripe % layers * width
    )


def _runs(bit: int, width: int, stride: int, run: int = 1) -> Bits:
    """From `bit` on, `run` adjacent elements every `stride` bits."""
    return Bits(width, lambda i: bit + i // run * stride + i % run * width)


def _half(byte: int, span: int) -> Field:
    return Field(span, _runs(byte * 8, 16, 0))


def _six_bit_scales(byte: int, high_nibble: int) -> Field:
    """Q4_K's and Q5_K's. The first four are whole; the others take a nibble and the top bits of the first four."""
    low = Bits(4, lambda i: torch.where(i < 4, (byte + i) * 8, (8 + i) * 8 + high_nibble * 4))
    high = Bits(2, lambda i: torch.where(i < 4, (byte + i) * 8 + 4, (byte + i - 4) * 8 + 6))
    return Field(32, low, high)


def _format(ggml_type: Type, kind: str = "integer", unit: float = 1, **fields: Field) -> tuple[Type, Format]:
    return ggml_type, Format(ggml_type, kind, fields, unit)


_K_SCALES = {
    "scale": _half(0, 256),
    "minimum": _half(2, 256),
    "subscale": _six_bit_scales(4, 0),
    "subminimum": _six_bit_scales(8, 1),
}
# These formats add their minimum, which is to subtract it with its sign bit flipped.
_ADDED = Field(32, _runs(16, 16, 0), signed=True)

# fmt: off
FORMATS = dict([
    _format(Type.F32, "f32", codes=Field(1, _runs(0, 32, 0))),
    _format(Type.F16, "f16", codes=Field(1, _runs(0, 16, 0))),
    _format(Type.BF16, "bf16", codes=Field(1, _runs(0, 16, 0))),
    _format(Type.Q4_0, scale=_half(0, 32), codes=Field(1, _striped(2, 4, 16), zero=8)),
    _format(Type.Q4_1, scale=_half(0, 32), minimum=_ADDED, codes=Field(1, _striped(4, 4, 16))),
    _format(Type.Q5_0, scale=_half(0, 32), codes=Field(1, _striped(6, 4, 16), _striped(2, 1), zero=16)),
    _format(Type.Q5_1, scale=_half(0, 32), minimum=_ADDED, codes=Field(1, _striped(8, 4, 16), _striped(4, 1))),
    _format(Type.Q8_0, scale=_half(0, 32), codes=Field(1, _striped(2, 8), signed=True)),
    _format(Type.Q2_K, scale=_half(80, 256), minimum=_half(82, 256), codes=Field(1, _striped(16, 2, 32)),
            subscale=Field(16, _runs(0, 4, 8)), subminimum=Field(16, _runs(4, 4, 8))),
    _format(Type.Q3_K, scale=_half(108, 256), codes=Field(1, _striped(32, 2, 32), _striped(0, 1, 32), zero=4),
            subscale=Field(16, _striped(96, 4, 8), _striped(104, 2, 4), zero=32)),
    _format(Type.Q4_K, "integer", 1, codes=Field(1, _striped(16, 4, 32)), **_K_SCALES),
    _format(Type.Q5_K, "integer", 1, codes=Field(1, _striped(48, 4, 32), _striped(16, 1, 32)), **_K_SCALES),
    _format(Type.Q6_K, scale=_half(208, 256), codes=Field(1, _striped(0, 4, 64), _striped(128, 2, 32), zero=32),
            subscale=Field(16, _striped(192, 8), signed=True)),
    _format(Type.IQ4_NL, "table", scale=_half(0, 32), codes=Field(1, _striped(2, 4, 16))),
    _format(Type.IQ4_XS, "table", scale=_half(0, 256), codes=Field(1, _striped(8, 4, 16)),
            subscale=Field(32, _striped(4, 4), _striped(2, 2), zero=32)),
    _format(Type.MXFP4, "e2m1", scale=Field(32, _striped(0, 8)), codes=Field(1, _striped(1, 4, 16))),
    _format(Type.IQ3_S, "grid", 2, scale=_half(0, 256), codes=Field(4, _striped(2, 8), _striped(66, 1)),
            signs=Field(8, _striped(74, 8)), subscale=Field(32, _striped(106, 4), zero=-0.5)),
    _format(Type.IQ3_XXS, "grid", 0.5, scale=_half(0, 256), codes=Field(4, _striped(2, 8)),
            signs=Field(8, _runs(528, 7, 32, 4)), subscale=Field(32, _runs(556, 4, 32), zero=-0.5)),
    _format(Type.IQ2_XXS, "grid", 0.25, scale=_half(0, 256), codes=Field(8, _runs(16, 8, 64, 4)),
            signs=Field(8, _runs(48, 7, 64, 4)), subscale=Field(32, _runs(76, 4, 64), zero=-0.5)),
    _format(Type.IQ2_XS, "grid", 0.25, scale=_half(0, 256), codes=Field(8, _runs(16, 9, 16)),
            signs=Field(8, _runs(25, 7, 16)), subscale=Field(16, _striped(66, 4), zero=-0.5)),
    _format(Type.IQ2_S, "grid", 0.25, scale=_half(0, 256), codes=Field(8, _striped(2, 8), _striped(66, 2)),
            signs=Field(8, _striped(34, 8)), subscale=Field(16, _striped(74, 4), zero=-0.5)),
    _format(Type.IQ1_S, "grid", 2, scale=_half(0, 256), codes=Field(8, _striped(2, 8), _runs(272, 3, 16, 4)),
            nudge=Field(32, _runs(287, 1, 16)), subscale=Field(32, _runs(284, 3, 16), zero=-0.5)),
    _format(Type.IQ1_M, "grid", 2, scale=Field(256, *(_runs(396 + 16 * i, 4, 0) for i in range(4))),
            codes=Field(8, _striped(0, 8), _runs(256, 3, 4)), nudge=Field(8, _runs(259, 1, 4)),
            subscale=Field(16, _runs(384, 3, 16, 4), zero=-0.5)),
])
# fmt: on


def format_of(ggml_type: Type | int | str) -> Format:
    """The record for a gguf type, its number or its name."""
    known = {key: member for member in Type for key in (member.name, member.value)}
    member = known.get(ggml_type)
    if member not in FORMATS:
        name = ggml_type if member is None else member.name
        raise ValueError(f"quant type {name} is not supported; these are: {', '.join(t.name for t in FORMATS)}")
    return FORMATS[member]
