"""The check of a KV cache, which `attention` and `rope_and_store` share. ref/attention.py gives its layout."""

import torch
from torch import Tensor

from tritonkern.ref.attention import Q8_0_BLOCK
from tritonkern.runtime.checks import FLOATS, INDICES, check_tensor
from tritonkern.runtime.launch import ceil_div
from tritonkern.runtime.registry import runs_kernels


def check_cache(
    q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, starts: Tensor, scales: Tensor | None
) -> torch.dtype:
    """Returns the float dtype that the cache is read in."""
    check_tensor("q", q, ("batch", "n", "heads", "head_dim"))
    check_tensor("keys", keys, ("slots", "kv_heads", "capacity", q.shape[3]), (*FLOATS, torch.int8), q.device)
    check_tensor("values", values, keys.shape, (keys.dtype,), q.device)
    if (scales is None) == (keys.dtype == torch.int8):
        raise TypeError(f"keys has dtype {keys.dtype}; expected int8 with scales, or floats without them")
    if scales is not None:
        shape = *keys.shape[:3], 2, ceil_div(keys.shape[3], Q8_0_BLOCK)
        check_tensor("scales", scales, shape, (torch.bfloat16,) if runs_kernels(q.device) else FLOATS, q.device)
    check_tensor("slots", slots, q.shape[:1], INDICES, q.device)
    check_tensor("starts", starts, q.shape[:1], INDICES, q.device)
    if not keys.shape[1] or q.shape[2] % keys.shape[1]:
        raise ValueError(f"q has {q.shape[2]} heads; expected a multiple of the cache's {keys.shape[1]}")
    for name, tensor in (("keys", keys), ("values", values), ("slots", slots), ("starts", starts), ("scales", scales)):
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {list(tensor.stride())}; expected a contiguous tensor")
    return (keys if scales is None else scales).dtype
