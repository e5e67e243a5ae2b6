"""Activation functions, by the names that ops take."""

import torch
from torch import Tensor

ACTIVATIONS = ("silu", "relu2")


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation == "silu":
        return torch.nn.functional.silu(x)
    return x.relu().square() if activation == "relu2" else x
