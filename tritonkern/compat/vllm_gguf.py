"""The ops of vLLM's GGUF plugin.

W is what `prepare` returns, a `QuantWeight`, or raw blocks, which are then repacked on every call. `quant_type` is the
ggml type number, and `row` the number of output features. Activations keep 16 bits, whatever the names say.
"""

import warnings
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.matmul import matmul, moe_matmul
from tritonkern.quant import QuantWeight, dequantize
from tritonkern.ref.compat import unsort_experts
from tritonkern.ref.formats import format_of
from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.launch import card_of, ceil_div, launch
from tritonkern.runtime.primitives import await_inputs
from tritonkern.runtime.registry import register

# Our kernel sorts tokens itself, so the caller's blocks only need to be small.
MOE_BLOCK = 4

_prepared: WeakKeyDictionary[torch.UntypedStorage, tuple[torch.Size, QuantWeight]] = WeakKeyDictionary()


@triton.jit(do_not_specialize=["slots", "places"])
def unsort_kernel(
    ids: tl.tensor, order: tl.tensor, experts: tl.tensor, used: tl.tensor, slots: int, places: int,
    RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    filled = place < tl.minimum(tl.load(used), places)
    slot = tl.load(order + place, filled, -1)
    tl.store(ids + slot, tl.load(experts + place // RUN, filled), (slot >= 0) & (slot < slots))


def _launch_unsort(ids: Tensor, order: Tensor, experts: Tensor, used: Tensor, run: int) -> None:
    places, block = min(order.shape[0], experts.shape[0] * run), 512
    arguments = ids, order.contiguous(), experts.contiguous(), used, ids.numel(), places
    launch(unsort_kernel, card_of(ids), (ceil_div(places, block),), *arguments, RUN=run, BLOCK=block)


_unsort = register("unsort_experts", _launch_unsort, unsort_experts, lambda *_: None, ("ids",))


def prepare(W: Tensor, quant_type: int) -> Tensor:
    """Repack uint8 [rows, row bytes] or [experts, rows, row bytes] once, and return a stand-in to pass as W.

    The plugin passes weights through custom ops and reads their shapes, so the stand-in is a tensor of W's shape. It
    takes no memory, and keeps the repacked weight alive. It is int32, so that a copy or a slice of it is refused.
    """
    weight = QuantWeight.from_blocks(W, quant_type)
    stand_in = torch.zeros((), dtype=torch.int32, device=weight.device).expand(W.shape)
    _prepared[stand_in.untyped_storage()] = stand_in.shape, weight
    return stand_in


def _weight(W: Tensor | QuantWeight, quant_type: int, row: int | None = None) -> QuantWeight:
    if isinstance(W, QuantWeight):
        weight = W
    elif isinstance(W, Tensor) and W.dtype == torch.int32:
        known = _prepared.get(W.untyped_storage())
        if known is None or known[0] != W.shape:
            raise ValueError("W is a copy or a slice of a prepared weight: slice and move the blocks, then prepare")
        weight = known[1]
    else:
        weight = QuantWeight.from_blocks(W, quant_type)
        if row is not None and weight.device.type != "cpu":
            warnings.warn("W is repacked on every call: pass the result of prepare(W, quant_type)", stacklevel=3)
    if weight.ggml_type != quant_type:
        raise ValueError(f"quant_type is {quant_type}, but W is {weight.ggml_type.name} ({int(weight.ggml_type)})")
    if row is not None and row != weight.shape[-2]:
        raise ValueError(f"row is {row}; expected {weight.shape[-2]}, the rows of W")
    return weight


def ggml_dequantize(W: Tensor | QuantWeight, quant_type: int, m: int, n: int, dtype: torch.dtype | None) -> Tensor:
    """All m * n weights in order, as [m, n]. The default dtype is float16."""
    if isinstance(W, Tensor) and W.numel() == m * n == 0:
        return W.new_empty((m, n), dtype=dtype or torch.float16)
    weights = dequantize(_weight(W, quant_type), dtype or torch.float16)
    if weights.numel() != m * n:
        raise ValueError(f"m and n are {m} and {n}; expected a product of {weights.numel()}, the weights in W")
    return weights.view(m, n)


def ggml_mul_mat_a8(W: Tensor | QuantWeight, X: Tensor, quant_type: int, row: int) -> Tensor:
    """X [tokens, K] -> [tokens, row]."""
    return matmul(X, _weight(W, quant_type, row))


ggml_mul_mat_vec_a8 = ggml_mul_mat_a8


def ggml_moe_a8_vec(
    X: Tensor, W: Tensor | QuantWeight, topk_ids: Tensor, top_k: int, quant_type: int, row: int, tokens: int
) -> Tensor:
    """X [tokens, K], and tokens * top_k expert ids in any shape -> [tokens * top_k, row]."""
    check_tensor("X", X, (tokens, "K"))
    check_tensor("topk_ids", topk_ids, dtypes=INDICES)
    if topk_ids.numel() != tokens * top_k:
        raise ValueError(f"topk_ids has shape {list(topk_ids.shape)}; expected {tokens} * {top_k} ids")
    return moe_matmul(X, _weight(W, quant_type, row), topk_ids.reshape(tokens, top_k)).view(tokens * top_k, row)


def ggml_moe_a8(
    X: Tensor,
    W: Tensor | QuantWeight,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    quant_type: int,
    row: int,
    top_k: int,
    tokens: int,
) -> Tensor:
    """The same product, from the routing that vLLM's `moe_align_block_size` makes for `ggml_moe_get_block_size`."""
    check_tensor("X", X, (tokens, "K"))
    check_tensor("sorted_token_ids", sorted_token_ids, ("places",), INDICES, X.device)
    check_tensor("expert_ids", expert_ids, ("blocks",), INDICES, X.device)
    check_tensor("num_tokens_post_padded", num_tokens_post_padded, (1,), INDICES, X.device)
    if abs(expert_ids.numel() * MOE_BLOCK - sorted_token_ids.numel()) >= MOE_BLOCK:
        raise ValueError(f"expert_ids has {len(expert_ids)} entries; expected one for every {MOE_BLOCK} sorted ids")
    ids = expert_ids.new_full((tokens, top_k), -1)
    _unsort(ids, sorted_token_ids, expert_ids, num_tokens_post_padded, MOE_BLOCK)
    return moe_matmul(X, _weight(W, quant_type, row), ids).view(tokens * top_k, row)


def ggml_moe_get_block_size(quant_type: int) -> int:
    format_of(quant_type)
    return MOE_BLOCK
