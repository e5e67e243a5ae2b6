"""Triton kernels that run GGUF hybrid models on AMD GPUs.

Each name is imported at its first use, so a user of one kernel loads no other, and no tokenizer or model.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tritonkern.compat.transformers import patch_transformers
    from tritonkern.delta import delta_scan, delta_step
    from tritonkern.layers.conv import causal_conv1d, causal_conv1d_step
    from tritonkern.mmq import Experts, matmul, moe_block, moe_matmul
    from tritonkern.model.loading import load
    from tritonkern.model.model import Conversation, Model
    from tritonkern.model.results import Generation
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

_NAMES_BY_MODULE = {
    "compat.transformers": ("patch_transformers",),
    "delta": ("delta_scan", "delta_step"),
    "layers.conv": ("causal_conv1d", "causal_conv1d_step"),
    "mmq": ("Experts", "matmul", "moe_block", "moe_matmul"),
    "model.loading": ("load",),
    "model.model": ("Conversation", "Model"),
    "model.results": ("Generation",),
    "modules": (
        "QuantEmbedding",
        "QuantExperts",
        "QuantLinear",
        "load_quantized",
        "quantize",
        "quantize_",
        "save_quantized",
    ),
    "quant": ("QuantWeight", "dequantize", "embed"),
    "sampling": ("verify_drafts",),
    "ssd": ("ssd_scan", "ssd_step"),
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
    module = next(module for module, names in _NAMES_BY_MODULE.items() if name in names)
    globals()[name] = getattr(import_module(f"tritonkern.{module}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
