"""The argument checks that dense and MoE matmuls share."""

import torch
from torch import Tensor

from tritonkern.mmq.prologue import MAX_WIDTH, Rows
from tritonkern.quant.weight import QuantWeight
from tritonkern.ref.formats import FORMATS
from tritonkern.runtime.checks import FLOATS, check_choice, check_tensor


def check_matmul(
    x: Tensor | Rows, w: QuantWeight, stream_k: bool | None, activations: str | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """x's values and scales, and the dtype of the result. Scaled rows stand for float32."""
    values, scales = x if isinstance(x, Rows) else (x, None)
    check_tensor("x", values, device=w.device)
    columns = w.shape[-1]
    if values.dim() == 0 or values.shape[-1] != columns:
        raise ValueError(f"x has shape {list(values.shape)}; expected [..., {columns}] for weights of {list(w.shape)}")
    if columns > MAX_WIDTH:
        raise ValueError(f"the weight has {columns} columns; at most {MAX_WIDTH} are supported")
    if scales is not None:
        check_tensor("x.values", values, ("T", columns), (torch.float16,))
        check_tensor("x.scales", scales, (len(values),), (torch.float32,), w.device)
    check_choice("stream_k", stream_k, (None, True, False))
    check_choice("activations", activations, (None, "q8_1"))
    check_choice("out_dtype", out_dtype, (None, *FLOATS))
    if activations and FORMATS[w.ggml_type].block_weights == 1:
        raise ValueError(f"activations={activations!r} needs quantized weights, not {w.ggml_type.name}")
    return values, scales, out_dtype or (values.dtype if scales is None else torch.float32)
