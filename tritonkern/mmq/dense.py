"""The dense matmul op: x @ W.T for a quantized W."""

from typing import Any

import torch
from torch import Tensor

from tritonkern.mmq.checks import check_matmul
from tritonkern.mmq.kernel import launch_matmul
from tritonkern.mmq.prologue import Rows, prepare
from tritonkern.mmq.schedule import stream_k_setting
from tritonkern.mmq.tiles import Gemm, choose, compute_dtype_of, prefers_vendor_gemm
from tritonkern.quant.expand import expand
from tritonkern.quant.weight import QuantWeight, check_weight
from tritonkern.ref import matmul as ref
from tritonkern.ref.precision import widen
from tritonkern.runtime.launch import props_of
from tritonkern.runtime.registry import register


def _allocate(
    x: Tensor, scales: Tensor | None, data: Tensor, ggml_type: int, n: int, dtype: torch.dtype, *_: Any
) -> Tensor:
    return x.new_empty(*x.shape[:-1], n, dtype=dtype)


def _launch(
    x: Tensor,
    scales: Tensor | None,
    data: Tensor,
    ggml_type: int,
    n: int,
    dtype: torch.dtype,
    stream_k: bool | None,
    activations: str | None,
) -> Tensor:
    props, k, stream_k = props_of(x), x.shape[-1], stream_k_setting(stream_k)
    # Scaled rows are rounded already, so computing in float32 would gain nothing.
    compute_dtype = compute_dtype_of(activations, n) if scales is None else activations or "f16"
    gemm = Gemm(x.numel() // k, 1, 0, n, k, compute_dtype)
    plain = x.dtype == dtype == torch.bfloat16 and stream_k is None and compute_dtype == "f16"
    if plain and prefers_vendor_gemm(props, gemm.tokens, n * k):
        return x.contiguous() @ expand(data, None, ggml_type, n, k, dtype).T
    out = _allocate(x, scales, data, ggml_type, n, dtype)
    inputs = Rows(x if x.dim() == 2 else x.reshape(-1, k), scales)
    tile, split = choose(props, gemm, stream_k, ggml_type)
    launch_matmul(props, prepare(inputs, props, compute_dtype), data, ggml_type, out, tile, split)
    return out


def _reference(
    x: Tensor,
    scales: Tensor | None,
    data: Tensor,
    ggml_type: int,
    n: int,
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

    `stream_k` forces stream-K on or off. `activations="q8_1"` multiplies in 8-bit integers.
    """
    check_weight("w", w, 2)
    values, scales, dtype = check_matmul(x, w, stream_k, activations, out_dtype)
    return _matmul(values, scales, w.data, int(w.ggml_type), w.shape[0], dtype, stream_k, activations)
