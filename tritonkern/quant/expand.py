"""Dequantize a weight [N, K] to memory: all of it (`dequantize`), or the rows that token ids name (`embed`).

Each program writes one tile of BLOCK_N rows by BLOCK_K columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.quant.dequant import dequantize_f32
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

TILE, HOPPER_TILE = (32, 128), (16, 256)  # BLOCK_N and BLOCK_K; the wider one lets a lane look up a whole chunk


@triton.jit(do_not_specialize=["count"])
def expand_rows(
    weight: tl.tuple,
    ids: tl.tensor,
    out: tl.tensor,
    count: int,
    rows: int,
    columns: int,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """out[i] = row ids[i] for i < count, or with no ids, out[expert] = each expert's whole [rows, columns]."""
    pdl_wait()
    tiles_k, tiles_n = tl.cdiv(columns, BLOCK_K), tl.cdiv(count, BLOCK_N)
    k0, block = tl.program_id(0) % tiles_k * BLOCK_K, tl.program_id(0) // tiles_k
    expert, first, panels = block // tiles_n, block % tiles_n * BLOCK_N, tl.cdiv(rows, PANEL)
    offs_n = first + tl.arange(0, BLOCK_N)
    if ids is None:
        panel = tl.minimum(tl.arange(0, BLOCK_N // PANEL), panels - 1 - first // PANEL)
        cursor = open_rows(weight, expert * panels + first // PANEL, panel, tl.zeros_like(panel), columns, PANEL)
        values = dequantize_f32(cursor, k0, LAYOUT, BLOCK_K, False)
    else:
        row = tl.load(ids + offs_n, offs_n < count, other=0).to(tl.int64)
        inside = (row >= 0) & (row < rows)
        row = tl.where(inside, row, 0)
        cursor = open_rows(weight, expert, row // PANEL, row % PANEL, columns, 1)
        values = tl.where(inside[:, None], dequantize_f32(cursor, k0, LAYOUT, BLOCK_K, False), 0.0)
    offs_k = k0 + tl.arange(0, BLOCK_K)
    target = out + (expert.to(tl.int64) * count + offs_n)[:, None] * columns + offs_k[None, :]
    tl.store(target, downcast(values, out.dtype.element_ty), (offs_n < count)[:, None] & (offs_k < columns)[None, :])


def _allocate(data: Tensor, ids: Tensor | None, ggml_type: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty((*data.shape[:-2], rows, columns) if ids is None else (*ids.shape, columns), dtype=dtype)


def expand(data: Tensor, ids: Tensor | None, ggml_type: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    out = _allocate(data, ids, ggml_type, rows, columns, dtype)
    count, experts = rows if ids is None else ids.numel(), len(data) if data.dim() == 3 else 1
    block_n, block_k = HOPPER_TILE if (props := props_of(data)).family == "hopper" else TILE
    grid = (experts * ceil_div(count, block_n) * ceil_div(columns, block_k),)
    weight, ids = kernel_operand(data, ggml_type, columns), None if ids is None else ids.contiguous()
    tile = {"LAYOUT": layout_of(ggml_type), "BLOCK_N": block_n, "BLOCK_K": block_k}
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
