"""Triton kernels that run GGUF hybrid models on AMD GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

try:
    import_module("tritonkern.runtime")
except ImportError:
    pass  # Triton is absent or old. The first use of a name says so, which lets the command do it in one line.
else:
    # Importing these registers torch.ops.tritonkern, which an exported program needs before any name is used.
    from tritonkern.compat.transformers import patch_transformers
    from tritonkern.delta import delta_scan, delta_step
    from tritonkern.layers.conv import causal_conv1d, causal_conv1d_step
    from tritonkern.mmq import Experts, matmul, moe_block, moe_matmul
    from tritonkern.modules import (
        QuantEmbedding,
        QuantExperts,
        QuantLinear,
        load_quantized,
        quantize,
        quantize_,
        save_quantized,
    )
    from tritonkern.quant import QuantWeight, dequantize, embed
    from tritonkern.sampling import verify_drafts
    from tritonkern.ssd import ssd_scan, ssd_step

if TYPE_CHECKING:
    from tritonkern.engine.generation import Generation
    from tritonkern.model.loading import load
    from tritonkern.model.model import Conversation, Model

# These load at their first use, so a user of the kernels imports no tokenizer and no model.
_LAZY = {
    "Conversation": "model.model",
    "Generation": "engine.generation",
    "Model": "model.model",
    "load": "model.loading",
}

__all__ = [
    "Conversation",
    "Experts",
    "Generation",
    "Model",
    "QuantEmbedding",
    "QuantExperts",
    "QuantLinear",
    "QuantWeight",
    "causal_conv1d",
    "causal_conv1d_step",
    "delta_scan",
    "delta_step",
    "dequantize",
    "embed",
    "load",
    "load_quantized",
    "matmul",
    "moe_block",
    "moe_matmul",
    "patch_transformers",
    "quantize",
    "quantize_",
    "save_quantized",
    "ssd_scan",
    "ssd_step",
    "verify_drafts",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("tritonkern.runtime")  # raises if Triton is absent or old
    return getattr(import_module(f"tritonkern.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
