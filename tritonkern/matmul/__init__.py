"""Matrix products with quantized weights: dense, per expert, and the MoE block, all through one main loop."""

from tritonkern.matmul.dense import matmul
from tritonkern.matmul.moe import Experts, moe_block, moe_matmul

__all__ = ["Experts", "matmul", "moe_block", "moe_matmul"]
