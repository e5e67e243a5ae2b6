"""Matmuls with GGUF weights: dense, per expert, and the whole MoE block."""

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tritonkern.ref.activations import activate
from tritonkern.ref.precision import widen
from tritonkern.ref.quant import dequantize

Blocks = tuple[Tensor, Type | int | str]
"""A weight as GGUF stores it: uint8 [..., N, row bytes], and its type."""

BYTES_AT_ONCE = 1 << 20


def round_to_q8_1(x: Tensor) -> Tensor:
    """Round each block of 32 to a multiple of its largest magnitude over 127, but keep the sum of each half.

    A weight's minimum multiplies that sum, which is stored beside the rounded values.
    """
    blocks = x.unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    errors = (torch.where(step == 0, 0, (blocks / step).round() * step) - blocks).unflatten(-1, (2, 16))
    return x + (errors - errors.mean(-1, keepdim=True)).flatten(-3)


def matmul(x: Tensor, w: Blocks, activations: str | None = None) -> Tensor:
    """[..., K] -> [..., N]. The weight is expanded a slice at a time."""
    (blocks, ggml_type), wide = w, widen(x)
    if activations == "q8_1":
        wide = round_to_q8_1(wide)
    slices = blocks.split(max(BYTES_AT_ONCE // blocks.shape[-1], 1))
    return torch.cat([wide @ dequantize(rows, ggml_type, wide.dtype).T for rows in slices], -1).to(x.dtype)


def moe_matmul(x: Tensor, w: Blocks, expert_ids: Tensor, activations: str | None = None) -> Tensor:
    """x [T, K] or [T, top_k, K], ids [T, top_k] -> [T, top_k, N]. An id that names no expert gives zeros."""
    blocks, ggml_type = w
    inputs = (x[:, None] if x.dim() == 2 else x).expand(*expert_ids.shape, -1)
    out = x.new_zeros((*expert_ids.shape, blocks.shape[1]))
    for expert in expert_ids.unique().tolist():
        if 0 <= expert < len(blocks):
            chosen = expert_ids == expert
            out[chosen] = matmul(inputs[chosen], (blocks[expert], ggml_type), activations)
    return out


def moe_block(
    x: Tensor, up: Blocks, down: Blocks, gate: Blocks | None, activation: str, expert_ids: Tensor, weights: Tensor
) -> Tensor:
    """The sum over a token's experts of weight * down(activation(up x)), or of down(activation(gate x) * up x)."""
    wide = widen(x)
    hidden = moe_matmul(wide, up, expert_ids)
    if gate is None:
        hidden = activate(hidden, activation)
    else:
        hidden = hidden * activate(moe_matmul(wide, gate, expert_ids), activation)
    return (moe_matmul(hidden, down, expert_ids) * weights[..., None]).sum(1).to(x.dtype)
