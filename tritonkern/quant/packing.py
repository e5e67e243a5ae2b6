"""Move a weight's bits between GGUF blocks and panels (see layout.py). Nothing is lost either way."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tritonkern.quant.layout import (
    CHUNK,
    COUNTING,
    EXPONENT_WORDS,
    PANEL,
    PARTNERS,
    Plane,
    layout_of,
    plane_offsets,
    planes_of,
    row_words,
    stored_width,
)
from tritonkern.ref.formats import Format, format_of
from tritonkern.ref.quant import FLOAT_KINDS, dequantize, group_factors, lookup_table, read_field, write_fields
from tritonkern.runtime.launch import ceil_div

WEIGHTS_AT_ONCE = 1 << 26
WHOLE_BYTES = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


@cache
def _code_order(width: int, device: torch.device) -> Tensor:
    """Which weight of a chunk is at each position in the chunk's words."""
    weights = torch.arange(CHUNK, device=device)
    if width == 8:
        return weights.view(2, 2, 4, 2).permute(0, 2, 3, 1).flatten()
    return weights.view(4, width, 4 // width, 2).permute(1, 3, 0, 2).flatten()


def _reorder(values: Tensor, order: Tensor) -> Tensor:
    chunks = values.reshape(-1, CHUNK)
    return chunks.gather(1, order.expand_as(chunks)).view(len(values), -1)


def _holds_codes(plane: Plane) -> bool:
    return plane.span == 1 and plane.width <= 8


def _to_plane(values: Tensor, plane: Plane, columns: int) -> Tensor:
    """[rows, elements] -> int32 [panels, words], from the lowest `plane.width` bits of each element."""
    values = values.to(WHOLE_BYTES[max(plane.width, 8)])
    values = pad(values, (0, row_words(plane, columns) * 32 // plane.width - values.shape[1]))
    if _holds_codes(plane):
        values = _reorder(values, _code_order(plane.width, values.device))
    if plane.width < 8:
        values = values & ((1 << plane.width) - 1)
        for level in range(plane.width.bit_length() - 1, 3):
            values = values[:, 0::2] | values[:, 1::2] << (1 << level)
    words = values.contiguous().view(torch.int32)
    return words.view(len(words) // PANEL, PANEL, -1, plane.chunk_words).transpose(1, 2).flatten(1)


def _from_plane(words: Tensor, plane: Plane, columns: int) -> Tensor:
    """The inverse of `_to_plane`, as int32."""
    rows = words.view(len(words), -1, PANEL, plane.chunk_words).transpose(1, 2).reshape(len(words) * PANEL, -1)
    if plane.width < 32:
        shifts = torch.arange(0, 32, plane.width, dtype=torch.int32, device=words.device)
        rows = ((rows[..., None] >> shifts) & ((1 << plane.width) - 1)).flatten(1)
    if _holds_codes(plane):
        rows = _reorder(rows, _code_order(plane.width, words.device).argsort())
    return rows[:, : columns // plane.span]


def _exponents(blocks: Tensor, fields: dict[str, Tensor], form: Format) -> Tensor:
    """For each row, e such that its finite weights over 2^e are at most 2^15, and so fit fp16 with room below."""
    if form.kind in FLOAT_KINDS:
        bounds = dequantize(blocks, form.type).abs()
    else:
        largest = 1 << form.fields["codes"].width if form.kind == "integer" else 128
        bounds = group_factors(fields, form, "scale").abs() * largest
        if "minimum" in fields:
            bounds += group_factors(fields, form, "minimum").abs()
    exponents = torch.frexp(bounds.nan_to_num(0, 0).amax(1)).exponent - 15
    return exponents.clamp(-126, 126).to(torch.int16)


def _pack_rows(blocks: Tensor, form: Format, columns: int) -> Tensor:
    fields = {name: read_field(blocks, form, name) for name in form.fields}
    planes = []
    for name in ("codes", "scale", "subscale", "signs", "nudge"):
        values = fields.get(name, blocks)
        if PARTNERS.get(name) in fields:
            values = values.int() | fields[PARTNERS[name]].int() << stored_width(form, name)
        for plane in planes_of(getattr(layout_of(form.type), name)):
            planes.append(_to_plane(values, plane, columns))
            values = values >> plane.width if plane.higher else values
    exponents = _exponents(blocks, fields, form).view(-1, PANEL).view(torch.int32)
    return torch.cat([*planes, exponents], 1)


def _unpack_rows(panels: Tensor, form: Format, columns: int) -> Tensor:
    layout = layout_of(form.type)
    offsets, fields = plane_offsets(layout, columns), {}
    for name in form.fields.keys() - PARTNERS.values():
        values = torch.zeros((), dtype=torch.int32, device=panels.device)
        for plane in reversed(planes_of(getattr(layout, name))):
            words = panels[:, offsets[plane.index] : offsets[plane.index + 1]]
            values = values << plane.width % 32 | _from_plane(words, plane, columns)
        fields[name] = values
        if PARTNERS.get(name) in form.fields:
            fields[PARTNERS[name]] = values >> stored_width(form, name)
    return write_fields(fields, form)


def _panels_at_once(columns: int, weights: int) -> int:
    return max(weights // (PANEL * columns), 1)


def panel_words(form: Format, columns: int) -> int:
    return plane_offsets(layout_of(form.type), columns)[-1] + EXPONENT_WORDS


@cache
def _weights_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def empty_panels(shape: Sequence[int], form: Format, device: torch.device) -> Tensor:
    """For a weight [..., rows, columns].

    torch keeps each stream's memory apart, so on a GPU they are allocated on a stream that runs nothing. Otherwise they
    would settle in the blocks that repacking has freed, and what is left of those could never be given back.
    """
    size = *shape[:-2], ceil_div(shape[-2], PANEL), panel_words(form, shape[-1])
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.int32, device=device)
    user = torch.cuda.current_stream(device)
    with torch.cuda.stream(owner := _weights_stream(user.device)):
        panels = torch.empty(size, dtype=torch.int32, device=user.device)
    user.wait_stream(owner)  # torch hands out the same few streams again, so it may be someone else's too
    panels.record_stream(user)
    return panels


def pack(
    blocks: Tensor, form: Format, device: torch.device, out: Tensor | None = None, at_once: int = WEIGHTS_AT_ONCE
) -> Tensor:
    """uint8 [..., rows, row bytes] -> int32 [..., panels, words] on `device`, about `at_once` weights at a time."""
    *experts, rows, row_bytes = blocks.shape
    columns = row_bytes // form.block_bytes * form.block_weights
    packed = empty_panels((*experts, rows, columns), form, device) if out is None else out
    constants(form.type, packed.device)  # uploaded now, because a captured graph cannot do it
    if packed.is_meta:
        return packed
    if rows % PANEL:
        blocks = pad(blocks, (0, 0, 0, -rows % PANEL))
    step = _panels_at_once(columns, at_once)
    for source, target in zip(
        blocks.flatten(0, -2).split(step * PANEL), packed.flatten(0, -2).split(step), strict=True
    ):
        target.copy_(_pack_rows(source.to(device), form, columns))
    return packed


def unpack(packed: Tensor, form: Format, rows: int, columns: int, at_once: int = WEIGHTS_AT_ONCE) -> Tensor:
    blocks = [
        _unpack_rows(panels, form, columns) for panels in packed.flatten(0, -2).split(_panels_at_once(columns, at_once))
    ]
    return torch.cat(blocks).unflatten(0, (*packed.shape[:-2], -1))[..., :rows, :].contiguous()


@cache
def constants(ggml_type: int, device: torch.device) -> Tensor:
    """int32: 0 to COUNTING - 1. A grid format adds four words that start with its table's address, and the table.

    A word of the table holds bytes 0, 2, 1, 3 of four.
    """
    form, words = format_of(ggml_type), torch.arange(COUNTING, dtype=torch.int32, device="cpu")
    if form.kind == "grid":
        values = 8 * lookup_table(form) + 8 if "nudge" in form.fields else lookup_table(form)
        table = values.to(torch.uint8).view(-1, 2, 2).transpose(1, 2).flatten().view(torch.int32)
        words = torch.cat([words, words[:4], table]).to(device)
        words.view(torch.int64)[COUNTING // 2].fill_(words[COUNTING + 4 :].data_ptr())
    return words.to(device)


class PackedWeight(NamedTuple):
    """A weight as a kernel argument, for reading.py."""

    panels: Tensor
    constants: Tensor
    plane_offsets: tuple[int, ...]


def kernel_operand(data: Tensor, ggml_type: int, columns: int) -> PackedWeight:
    """For the interpreter, which gets a CPU weight's GGUF blocks, they are packed here."""
    panels = pack(data, format_of(ggml_type), data.device) if data.dtype == torch.uint8 else data
    return PackedWeight(panels, constants(ggml_type, data.device), plane_offsets(layout_of(ggml_type), columns))
