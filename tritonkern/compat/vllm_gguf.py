"""The ops of vLLM's GGUF plugin.

W is what `prepare` returns, a `QuantWeight`, or raw blocks, which are then repacked on every call. `quant_type` is the
ggml type number, and `row` the number of output features. Activations keep 16 bits, whatever the names say.
"""

import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from tritonkern.mmq import matmul, moe_matmul
from tritonkern.quant import QuantWeight, dequantize
from tritonkern.ref.compat import unsort_experts
from tritonkern.ref.formats import format_of
from tritonkern.runtime.checks import INDICES, check_tensor
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, launch, props_of
from tritonkern.runtime.registry import register

# Our kernel sorts tokens itself, so the caller's blocks only need to be small.
MOE_BLOCK = 4

# The plugin multiplies by these itself.
FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)

# For a stand-in's storage: its shape, and its weight. A fused layer of mixed types has a weight for each shard.
_prepared: WeakKeyDictionary[torch.UntypedStorage, tuple[torch.Size, Sequence[QuantWeight]]] = WeakKeyDictionary()


@triton.jit(do_not_specialize=["num_pairs", "num_sorted"])
def unsort_kernel(
    ids: tl.tensor, order: tl.tensor, experts: tl.tensor, used: tl.tensor, num_pairs: int, num_sorted: int,
    RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Undoes vLLM's sort by expert: ids[order[i]] = experts[i // RUN] for i < used, BLOCK values of i to a program.

    `ids` [tokens * top_k] gets each (token, expert) pair's expert. Entries of `order` outside it are padding.
    """
    pdl_wait()
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < tl.minimum(tl.load(used), num_sorted)
    pair = tl.load(order + offsets, mask, -1)
    tl.store(ids + pair, tl.load(experts + offsets // RUN, mask), (pair >= 0) & (pair < num_pairs))


def _launch_unsort(ids: Tensor, order: Tensor, experts: Tensor, used: Tensor, run: int) -> None:
    num_sorted, block = min(order.shape[0], experts.shape[0] * run), 512
    arguments = ids, order.contiguous(), experts.contiguous(), used, ids.numel(), num_sorted
    launch(unsort_kernel, props_of(ids), (ceil_div(num_sorted, block),), *arguments, RUN=run, BLOCK=block)


_unsort = register("unsort_experts", _launch_unsort, unsort_experts, lambda *_: None, ("ids",))


def _stand_in(W: Tensor, shape: Sequence[int], weights: Sequence[QuantWeight]) -> nn.Parameter:
    stand_in = nn.Parameter(torch.zeros((), dtype=torch.int32, device=weights[0].device).expand(shape), False)
    vars(stand_in).update(vars(W), data_container=[])  # the plugin's attributes, less its list of raw shards
    _prepared[stand_in.untyped_storage()] = stand_in.shape, weights
    return stand_in


def prepare(W: Tensor, quant_type: int) -> nn.Parameter:
    """Repack uint8 [rows, row bytes] or [experts, rows, row bytes] once, and return a stand-in to pass as W.

    The plugin passes weights through custom ops and reads their shapes, so the stand-in is a parameter with W's shape
    and attributes. It takes no memory, and keeps the repacked weight alive. It is int32, so that a copy or a slice of
    it is refused.
    """
    return _stand_in(W, W.shape, [QuantWeight.from_blocks(W.data, quant_type)])


def prepare_layer(layer: nn.Module) -> None:
    """Prepare the weights of one of the plugin's linear or MoE layers, after its `process_weights_after_loading`."""
    for name in ("qweight", "w13_qweight", "w2_qweight"):
        W: Any = getattr(layer, name, None)
        if W is None or W.dtype == torch.int32:
            continue
        types = getattr(layer, f"{name}_type")
        shards = {key: types.shard_weight_type.get(key, types.weight_type) for key in getattr(W, "shard_id", ())}
        first, *others = list(dict.fromkeys(shards.values())) or [types.weight_type]
        if first in FLOAT_TYPES:
            continue
        if not others:
            setattr(layer, name, prepare(W, first))
            continue
        # The plugin would copy each shard's rows at every call, so it is shown one weight of the first shard's type.
        spans = sorted((*W.shard_offset_map[key], quant_type) for key, quant_type in shards.items())
        weights = [QuantWeight.from_blocks(W.data[start:end, :size], each) for start, end, size, each in spans]
        stand_in = _stand_in(W, (len(W), spans[0][2]), weights)
        vars(stand_in)["shard_id"], types.weight_type = [], spans[0][3]
        setattr(layer, name, stand_in)


def _weights(W: Tensor | QuantWeight, quant_type: int, row: int | None = None) -> Sequence[QuantWeight]:
    """W's shards, in the order of their rows. Only `prepare_layer` makes more than one."""
    weights: Sequence[QuantWeight]
    if isinstance(W, QuantWeight):
        weights = [W]
    elif isinstance(W, Tensor) and W.dtype == torch.int32:
        known = _prepared.get(W.untyped_storage())
        if known is None or known[0] != W.shape:
            raise ValueError(
                "W is a copy or a slice of a prepared weight: slice and move the blocks, then prepare; "
                "a fused layer of mixed types needs prepare_layer"
            )
        weights = known[1]
    else:
        weights = [QuantWeight.from_blocks(W, quant_type)]
        if row is not None and weights[0].device.type != "cpu":
            warnings.warn("W is repacked on every call: pass the result of prepare(W, quant_type)", stacklevel=3)
    if (found := weights[0].ggml_type) != quant_type:
        raise ValueError(f"quant_type is {quant_type}, but W is {found.name} ({int(found)})")
    if row is not None and row != (rows := sum(weight.shape[-2] for weight in weights)):
        raise ValueError(f"row is {row}; expected {rows}, the rows of W")
    return weights


def _joined(shards: list[Tensor], dim: int) -> Tensor:
    return torch.cat(shards, dim) if shards[1:] else shards[0]


def ggml_dequantize(W: Tensor | QuantWeight, quant_type: int, m: int, n: int, dtype: torch.dtype | None) -> Tensor:
    """All m * n weights in order, as [m, n]. The default dtype is float16."""
    if isinstance(W, Tensor) and W.numel() == m * n == 0:
        return W.new_empty((m, n), dtype=dtype or torch.float16)
    weights = _joined([dequantize(weight, dtype or torch.float16) for weight in _weights(W, quant_type)], 0)
    if weights.numel() != m * n:
        raise ValueError(f"m and n are {m} and {n}; expected a product of {weights.numel()}, the weights in W")
    return weights.view(m, n)


def ggml_mul_mat_a8(W: Tensor | QuantWeight, X: Tensor, quant_type: int, row: int) -> Tensor:
    """X [tokens, K] -> [tokens, row]."""
    return _joined([matmul(X, weight) for weight in _weights(W, quant_type, row)], -1)


ggml_mul_mat_vec_a8 = ggml_mul_mat_a8


def ggml_moe_a8_vec(
    X: Tensor, W: Tensor | QuantWeight, topk_ids: Tensor, top_k: int, quant_type: int, row: int, tokens: int
) -> Tensor:
    """X [tokens, K], and tokens * top_k expert ids in any shape -> [tokens * top_k, row]."""
    check_tensor("X", X, (tokens, "K"))
    check_tensor("topk_ids", topk_ids, dtypes=INDICES)
    if topk_ids.numel() != tokens * top_k:
        raise ValueError(f"topk_ids has shape {list(topk_ids.shape)}; expected {tokens} * {top_k} ids")
    return moe_matmul(X, _weights(W, quant_type, row)[0], topk_ids.reshape(tokens, top_k)).view(tokens * top_k, row)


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
    """The same matmul, from the routing that vLLM's `moe_align_block_size` makes for `ggml_moe_get_block_size`."""
    check_tensor("X", X, (tokens, "K"))
    check_tensor("sorted_token_ids", sorted_token_ids, ("padded_pairs",), INDICES, X.device)
    check_tensor("expert_ids", expert_ids, ("blocks",), INDICES, X.device)
    check_tensor("num_tokens_post_padded", num_tokens_post_padded, (1,), INDICES, X.device)
    if abs(expert_ids.numel() * MOE_BLOCK - sorted_token_ids.numel()) >= MOE_BLOCK:
        raise ValueError(f"expert_ids has {len(expert_ids)} entries; expected one for every {MOE_BLOCK} sorted ids")
    ids = expert_ids.new_full((tokens, top_k), -1)
    _unsort(ids, sorted_token_ids, expert_ids, num_tokens_post_padded, MOE_BLOCK)
    return moe_matmul(X, _weights(W, quant_type, row)[0], ids).view(tokens * top_k, row)


def ggml_moe_get_block_size(quant_type: int) -> int:
    format_of(quant_type)
    return MOE_BLOCK


def moe_sum(input: Tensor, output: Tensor) -> None:
    """Sum input [tokens, top_k, N] over its experts, into output [tokens, N]."""
    check_tensor("input", input, ("tokens", "top_k", "N"))
    check_tensor("output", output, (input.shape[0], input.shape[2]), (input.dtype,), input.device)
    torch.sum(input, 1, out=output)
