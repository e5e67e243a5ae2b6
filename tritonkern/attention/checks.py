"""The check of a paged KV cache, which `attention` and `rope_and_store` share. ref/attention.py gives its layout."""

import torch
from torch import Tensor

from tritonkern.recurrent.sequences import check_sequences, count_sequences
from tritonkern.ref.attention import Q8_0_BLOCK, VALUE_TOKENS, KVPages, PagedBatch
from tritonkern.runtime.checks import FLOATS, INDICES, check_choice, check_tensor
from tritonkern.runtime.launch import ceil_div, ceil_pow2
from tritonkern.runtime.registry import runs_kernels


def check_cache(q: Tensor, cache: KVPages, batch: PagedBatch) -> torch.dtype:
    """Returns the float dtype that the cache is read in."""
    keys, values, scales = cache
    check_tensor("q", q, ("batch", "n", "heads", "head_dim"))
    check_tensor("keys", keys, ("pages", "kv_heads", "page_size", q.shape[3]), (*FLOATS, torch.int8), q.device)
    pages, kv_heads, page_size, head_dim = keys.shape
    if not pages or page_size != max(ceil_pow2(page_size), VALUE_TOKENS):
        raise ValueError(f"keys has {pages} pages of {page_size}; expected some, of a power of two from {VALUE_TOKENS}")
    if values is not None:
        check_choice("values' last size", cache.value_tokens, (1, VALUE_TOKENS))
        shape = pages, kv_heads, page_size // cache.value_tokens, head_dim, cache.value_tokens
        check_tensor("values", values, shape, (keys.dtype,), q.device)
    if (scales is None) == (keys.dtype == torch.int8):
        raise TypeError(f"keys has dtype {keys.dtype}; expected int8 with scales, or floats without them")
    if scales is not None:
        shape = pages, kv_heads, page_size, 2, ceil_div(head_dim, Q8_0_BLOCK)
        check_tensor("scales", scales, shape, (torch.bfloat16,) if runs_kernels(q.device) else FLOATS, q.device)
    check_sequences(q, batch.cu_seqlens, None, ())
    check_tensor("tables", batch.tables, ("slots", "pages"), (torch.int32,), q.device)
    for name in ("slots", "starts"):
        check_tensor(name, getattr(batch, name), (count_sequences(q, batch.cu_seqlens),), INDICES, q.device)
    if not kv_heads or q.shape[2] % kv_heads:
        raise ValueError(f"q has {q.shape[2]} heads; expected a multiple of the cache's {kv_heads}")
    for name, tensor in zip(cache._fields + batch._fields, cache + batch, strict=True):
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {list(tensor.stride())}; expected a contiguous tensor")
    return (keys if scales is None else scales).dtype
