"""PyTorch modules with quantized weights, and how to make, save and load them."""

from tritonkern.modules.layers import QuantEmbedding, QuantExperts, QuantLinear
from tritonkern.modules.quantizer import quantize
from tritonkern.modules.saving import load_quantized, save_quantized
from tritonkern.modules.swapping import quantize_

__all__ = ["QuantEmbedding", "QuantExperts", "QuantLinear", "load_quantized", "quantize", "quantize_", "save_quantized"]
