"""Matrix products with quantized weights: dense, per expert, and the MoE block, all through one main loop."""

from tritonkern.mmq.dense import matmul
from tritonkern.mmq.moe import Experts, moe_block, moe_matmul

__all__ = ["Experts", "matmul", "moe_block", "moe_matmul"]
