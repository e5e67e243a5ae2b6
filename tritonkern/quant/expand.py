"""Expand a weight to floats: all of it (`dequantize`), or the rows that token ids name (`embed`)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.quant.dequant import exact_weights
from tritonkern.quant.layout import layout_of
from tritonkern.quant.packing import kernel_operand
from tritonkern.quant.reading import PANEL, open_rows
from tritonkern.quant.weight import QuantWeight, check_weight
from tritonkern.ref import quant as ref
from tritonkern.runtime.checks import FLOATS, INDICES, check_choice, check_tensor
from tritonkern.runtime.lang.common import downcast
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, launch, props_of
from tritonkern.runtime.registry import register

TILE, HOPPER_TILE = (32, 128), (16, 256)  # rows and columns; the wider one lets a lane look up a whole chunk


@triton.jit(do_not_specialize=["count"])
def expand_rows(
    weight: tl.tuple,
    ids: tl.tensor,
    out: tl.tensor,
    count: int,
    rows: int,
    columns: int,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out[i] = row ids[i] for i < count, or with no ids, out[expert] = each expert's `rows` rows."""
    pdl_wait()
    steps, blocks = tl.cdiv(columns, WIDTH), tl.cdiv(count, ROWS)
    start, block = tl.program_id(0) % steps * WIDTH, tl.program_id(0) // steps
    expert, first, panels = block // blocks, block % blocks * ROWS, tl.cdiv(rows, PANEL)
    place = first + tl.arange(0, ROWS)
    if ids is None:
        panel = tl.minimum(tl.arange(0, ROWS // PANEL), panels - 1 - first // PANEL)
        at = open_rows(weight, expert * panels + first // PANEL, panel, tl.zeros_like(panel), columns, PANEL)
        values = exact_weights(at, start, LAYOUT, WIDTH, True)
    else:
        row = tl.load(ids + place, place < count, other=0).to(tl.int64)
        inside = (row >= 0) & (row < rows)
        row = tl.where(inside, row, 0)
        at = open_rows(weight, expert, row // PANEL, row % PANEL, columns, 1)
        values = tl.where(inside[:, None], exact_weights(at, start, LAYOUT, WIDTH, True), 0.0)
    column = start + tl.arange(0, WIDTH)
    target = out + (expert.to(tl.int64) * count + place)[:, None] * columns + column[None, :]
    tl.store(target, downcast(values, out.dtype.element_ty), (place < count)[:, None] & (column < columns)[None, :])


def _allocate(data: Tensor, ids: Tensor | None, ggml_type: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty((*data.shape[:-2], rows, columns) if ids is None else (*ids.shape, columns), dtype=dtype)


def expand(data: Tensor, ids: Tensor | None, ggml_type: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    out = _allocate(data, ids, ggml_type, rows, columns, dtype)
    count, experts = rows if ids is None else ids.numel(), len(data) if data.dim() == 3 else 1
    height, width = HOPPER_TILE if (props := props_of(data)).family == "hopper" else TILE
    grid = (experts * ceil_div(count, height) * ceil_div(columns, width),)
    weight, ids = kernel_operand(data, ggml_type, columns), None if ids is None else ids.contiguous()
    tile = {"LAYOUT": layout_of(ggml_type), "ROWS": height, "WIDTH": width}
    launch(expand_rows, props, grid, weight, ids, out, count, rows, columns, **tile)
    return out


def _reference(data: Tensor, ids: Tensor | None, ggml_type: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return ref.dequantize(data, ggml_type, dtype) if ids is None else ref.embed(data, ggml_type, ids, dtype)


_expand = register("expand", expand, _reference, _allocate)


def dequantize(w: QuantWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weight as floats, in its own shape. In float32 it equals `gguf.quants.dequantize`."""
    check_weight("w", w)
    check_choice("dtype", dtype, FLOATS)
    return _expand(w.data, None, int(w.ggml_type), w.shape[-2], w.shape[-1], dtype)


def embed(w: QuantWeight, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[...] -> [..., K]: the rows `ids` of w. An id outside it gives zeros."""
    check_weight("w", w, 2)
    check_tensor("ids", ids, dtypes=INDICES, device=w.device)
    check_choice("dtype", dtype, FLOATS)
    return _expand(w.data, ids, int(w.ggml_type), w.shape[0], w.shape[1], dtype)
