"""GGUF weights on the device: their packed layout, and how kernels dequantize it."""

from tritonkern.quant.expand import dequantize, embed
from tritonkern.quant.weight import QuantWeight

__all__ = ["QuantWeight", "dequantize", "embed"]
