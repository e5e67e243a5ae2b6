"""GGUF blocks to fields, fields to blocks, and blocks to weights."""

from collections.abc import Iterator
from functools import cache

import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants
from torch import Tensor

from tritonkern.ref.formats import Field, Format, format_of

FLOAT_KINDS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
NUDGE = 1 / 8


@cache
def _pieces(form: Format, field: Field, device: torch.device) -> list[tuple[Tensor, Tensor, int, int]]:
    """Cut a field into pieces that never cross a byte: (byte, shift in it, width, position in the field)."""

    def cut() -> Iterator[tuple[Tensor, Tensor, int, int]]:
        position = 0
        for part in field.parts:
            bit, left = part.at(torch.arange(form.block_weights // field.span)), part.width
            while left:
                width = min(left, 8 - int((bit % 8).max()))
                yield (bit // 8).to(device), (bit % 8).to(device, torch.uint8), width, position
                bit, left, position = bit + width, left - width, position + width

    return list(cut())


def read_field(blocks: Tensor, form: Format, name: str) -> Tensor:
    """uint8 [..., row bytes] -> [..., weights / span]: uint8 if the field fits, else int32."""
    field, flat = form.fields[name], blocks.reshape(-1, form.block_bytes)
    dtype = torch.uint8 if field.width <= 8 else torch.int32
    values = flat.new_full((len(flat), form.block_weights // field.span), field.flip, dtype=dtype)
    for byte, shift, width, position in _pieces(form, field, blocks.device):
        values ^= ((flat.gather(1, byte.expand_as(values)) >> shift) & ((1 << width) - 1)).to(dtype) << position
    return values.view(*blocks.shape[:-1], blocks.shape[-1] // form.block_bytes * values.shape[1])


def write_fields(fields: dict[str, Tensor], form: Format) -> Tensor:
    """The inverse of reading every field."""
    *rows, codes = fields["codes"].shape
    count = codes * form.fields["codes"].span // form.block_weights
    blocks = fields["codes"].new_zeros((*rows, count, form.block_bytes), dtype=torch.uint8)
    for name, field in form.fields.items():
        values = fields[name].unflatten(-1, (count, -1)) ^ field.flip
        for byte, shift, width, position in _pieces(form, field, blocks.device):
            blocks.index_add_(-1, byte, ((values >> position) & ((1 << width) - 1)).to(torch.uint8) << shift)
    return blocks.flatten(-2)


def lookup_table(form: Format) -> Tensor:
    """gguf's table for the format: float32 [codes, weights a code stands for]."""
    definition = getattr(quants, "IQ4_NL" if form.kind == "table" else form.type.name)
    if form.kind != "grid":
        return torch.tensor(definition.kvalues, dtype=torch.float32)[:, None]
    definition.init_grid()
    return torch.tensor(definition.grid[0, 0])


def _times(values: Tensor, factors: Tensor) -> Tensor:
    """Multiply each run of adjacent values by its factor."""
    return (values.unflatten(-1, (factors.shape[-1], -1)) * factors[..., None]).flatten(-2)


def _values(fields: dict[str, Tensor], form: Format) -> Tensor:
    if form.kind == "integer":
        return fields["codes"].float() - form.fields["codes"].zero
    device = fields["codes"].device
    values = lookup_table(form).to(device)[fields["codes"].int()].flatten(-2)
    if "signs" in fields:
        negate = (fields["signs"][..., None] >> torch.arange(8, device=device)) & 1
        if form.fields["signs"].width == 7:
            negate[..., 7] = negate.sum(-1) & 1
        values = values * (1 - 2 * negate.flatten(-2))
    if "nudge" in fields:
        values = values + NUDGE * (1 - 2 * fields["nudge"].float()).repeat_interleave(form.fields["nudge"].span, -1)
    return values


def group_factors(fields: dict[str, Tensor], form: Format, name: str) -> Tensor:
    """The "scale" or the "minimum" of each group of weights, as float32."""
    bits, sub = fields[name], "sub" + name
    if form.fields[name].width == 8:
        return torch.exp2(bits.double() - 128).float()
    factor = bits.to(torch.int16).view(torch.float16).float() * (form.unit if name == "scale" else 1)
    return _times(fields[sub].float() - form.fields[sub].zero, factor) if sub in fields else factor


def dequantize(blocks: Tensor, ggml_type: Type | int | str, dtype: torch.dtype = torch.float32) -> Tensor:
    """uint8 [..., row bytes] -> [..., weights]. The arithmetic is in float32, which defines a GGUF weight."""
    form = format_of(ggml_type)
    if form.kind in FLOAT_KINDS:
        return blocks.clone(memory_format=torch.contiguous_format).view(FLOAT_KINDS[form.kind]).to(dtype)
    fields = {name: read_field(blocks, form, name) for name in form.fields}
    weights = _times(_values(fields, form), group_factors(fields, form, "scale"))
    if "minimum" in fields:
        minimum = group_factors(fields, form, "minimum")
        weights = (weights.unflatten(-1, (minimum.shape[-1], -1)) - minimum[..., None]).flatten(-2)
    return weights.to(dtype)


def embed(blocks: Tensor, ggml_type: Type | int | str, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Rows `ids` of the matrix. An id outside it gives zeros."""
    inside = (ids >= 0) & (ids < len(blocks))
    return torch.where(inside[..., None], dequantize(blocks[ids * inside], ggml_type, dtype), 0)
