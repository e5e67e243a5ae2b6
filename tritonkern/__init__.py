"""Triton kernels that run GGUF hybrid models on AMD GPUs."""

from tritonkern import runtime  # noqa: F401 (first, because it checks for Triton)
from tritonkern.compat.transformers import patch_transformers
from tritonkern.delta import delta_scan, delta_step
from tritonkern.layers.conv import causal_conv1d, causal_conv1d_step
from tritonkern.matmul import Experts, matmul, moe_block, moe_matmul
from tritonkern.model.generation import Generation
from tritonkern.model.loading import load
from tritonkern.model.model import Conversation, Model
from tritonkern.modules import (
    QuantEmbedding,
    QuantExperts,
    QuantLinear,
    load_quantized,
    quantize,
    quantize_,
    save_quantized,
)
from tritonkern.mtp import verify_drafts
from tritonkern.quant import QuantWeight, dequantize, embed
from tritonkern.ssd import ssd_scan, ssd_step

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
