"""Activation functions, by the names that ops take."""

import torch
from torch import Tensor

from tritonkern.ref.precision import widen

ACTIVATIONS = ("silu", "relu2")


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation == "silu":
        return torch.nn.functional.silu(x)
    return x.relu().square() if activation == "relu2" else x


def ffn_activation(up: Tensor, gate: Tensor | None, activation: str) -> Tensor:
    """activation(gate) * up, or activation(up) where there is no gate."""
    return activate(widen(up), activation) if gate is None else activate(widen(gate), activation) * widen(up)
