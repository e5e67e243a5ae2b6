"""How the small kernels take their arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonkern.ref.attention import SCALE_SPAN
from tritonkern.runtime.checks import FLOATS, INDICES, check_tensor
from tritonkern.runtime.launch import ceil_div
from tritonkern.runtime.registry import Launcher, register, runs_kernels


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


def check_cache(
    q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, starts: Tensor, scales: Tensor | None
) -> torch.dtype:
    """Returns the cache's type of float."""
    check_tensor("q", q, ("batch", "n", "heads", "head_dim"))
    check_tensor("keys", keys, ("slots", "kv_heads", "capacity", q.shape[3]), (*FLOATS, torch.int8), q.device)
    check_tensor("values", values, keys.shape, (keys.dtype,), q.device)
    if (scales is None) == (keys.dtype == torch.int8):
        raise TypeError(f"keys has dtype {keys.dtype}; expected int8 with scales, or floats without them")
    if scales is not None:
        shape = *keys.shape[:3], 2, ceil_div(keys.shape[3], SCALE_SPAN)
        check_tensor("scales", scales, shape, (torch.bfloat16,) if runs_kernels(q.device) else FLOATS, q.device)
    check_tensor("slots", slots, q.shape[:1], INDICES, q.device)
    check_tensor("starts", starts, q.shape[:1], INDICES, q.device)
    if not keys.shape[1] or q.shape[2] % keys.shape[1]:
        raise ValueError(f"q has {q.shape[2]} heads; expected a multiple of the cache's {keys.shape[1]}")
    for name, tensor in (("keys", keys), ("values", values), ("slots", slots), ("starts", starts), ("scales", scales)):
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {list(tensor.stride())}; expected a contiguous tensor")
    return (keys if scales is None else scales).dtype
