"""How the row kernels, whose programs each take one token, receive their arguments."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritonkern.runtime.registry import Launcher, register


def register_row_writer(name: str, launcher: Launcher, reference: Callable[..., Tensor], *mutates: str) -> Launcher:
    """Register an op whose first two arguments are the Rows that it fills. The reference takes the others."""

    def fill(values: Tensor, scales: None, *args: Any) -> None:
        values.copy_(reference(*args))

    return register(name, launcher, fill, lambda *_: None, ("values", "scales", *mutates))


def packed_rows(x: Tensor) -> Tensor:
    """[T, width] with adjacent columns. A slice of a wider tensor is not copied."""
    return x if x.stride(1) == 1 else x.contiguous()


def token_major(x: Tensor) -> Tensor:
    """[batch, n, heads, head_dim] as packed rows [batch * n, heads * head_dim]."""
    return packed_rows(x.flatten(2).flatten(0, 1))
