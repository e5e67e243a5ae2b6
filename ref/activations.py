"""Activation functions, by the names that ops take."""

import torch
from torch import Tensor

from tritonkern.ref.precision import widen

ACTIVATIONS = ("silu", "relu2")


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation == "silu":
        return torch.nn.functional.silu(x)
    if activation == "sigmoid":
        return x.sigmoid()
    return x.relu().square() if activation == "relu2" else x


def ffn_activation(up: Tensor, gate: Tensor | None, activation: str, row_gate: Tensor | None = None) -> Tensor:
    """activation(gate) * up, or activation(up) where there is no gate; then times sigmoid(row_gate [T, 1])."""
    x = activate(widen(up), activation) if gate is None else activate(widen(gate), activation) * widen(up)
    return x if row_gate is None else x * widen(row_gate).sigmoid()
