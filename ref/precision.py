"""The precision that references compute in."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """float64 stays; every other type becomes float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
