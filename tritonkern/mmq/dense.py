"""x @ W.T for a quantized W."""

from typing import Any

import torch
from torch import Tensor

from tritonkern.mmq.checks import check_product
from tritonkern.mmq.kernel import multiply
from tritonkern.mmq.prologue import Rows, prepare
from tritonkern.mmq.schedule import stream_k_setting
from tritonkern.mmq.tiles import Product, choose, path_of, prefers_vendor_gemm
from tritonkern.quant.expand import expand
from tritonkern.quant.weight import QuantWeight, check_weight
from tritonkern.ref import matmul as ref
from tritonkern.ref.precision import widen
from tritonkern.runtime.launch import props_of
from tritonkern.runtime.registry import register


def _allocate(
    x: Tensor, scales: Tensor | None, data: Tensor, ggml_type: int, rows: int, dtype: torch.dtype, *_: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows, dtype=dtype)


def _launch(
    x: Tensor,
    scales: Tensor | None,
    data: Tensor,
    ggml_type: int,
    rows: int,
    dtype: torch.dtype,
    stream_k: bool | None,
    activations: str | None,
) -> Tensor:
    props, columns, stream_k = props_of(x), x.shape[-1], stream_k_setting(stream_k)
    # Scaled rows are rounded already, so the float32 path would gain nothing.
    path = path_of(activations, rows) if scales is None else activations or "f16"
    product = Product(x.numel() // columns, 1, 0, rows, columns, path)
    plain = x.dtype == dtype == torch.bfloat16 and stream_k is None and path == "f16"
    if plain and prefers_vendor_gemm(props, product.tokens, rows * columns):
        return x.contiguous() @ expand(data, None, ggml_type, rows, columns, dtype).T
    out = _allocate(x, scales, data, ggml_type, rows, dtype)
    inputs = Rows(x if x.dim() == 2 else x.reshape(-1, columns), scales)
    tile, split = choose(props, product, stream_k, ggml_type)
    multiply(props, prepare(inputs, props, path), data, ggml_type, out, tile, split)
    return out


def _reference(
    x: Tensor,
    scales: Tensor | None,
    data: Tensor,
    ggml_type: int,
    rows: int,
    dtype: torch.dtype,
    stream_k: bool | None,
    activations: str | None,
) -> Tensor:
    return ref.matmul(widen(Rows(x, scales).floats()), (data, ggml_type), activations).to(dtype)


_matmul = register("matmul", _launch, _reference, _allocate)


def matmul(
    x: Tensor | Rows,
    w: QuantWeight,
    stream_k: bool | None = None,
    activations: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """[..., K] -> [..., N], in x's dtype unless `out_dtype` is given.

    `stream_k` forces sharing K between programs on or off. `activations="q8_1"` multiplies in 8-bit integers.
    """
    check_weight("w", w, 2)
    values, scales, dtype = check_product(x, w, stream_k, activations, out_dtype)
    return _matmul(values, scales, w.data, int(w.ggml_type), w.shape[0], dtype, stream_k, activations)
