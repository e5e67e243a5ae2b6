"""Matmuls with quantized weights (MMQ): dense, per expert, and the whole MoE block. Start reading at kernel.py."""

from tritonkern.mmq.dense import matmul
from tritonkern.mmq.moe import Experts, moe_block, moe_matmul

__all__ = ["Experts", "matmul", "moe_block", "moe_matmul"]
