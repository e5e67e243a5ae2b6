"""The MoE ops: grouped GEMMs over a stack of experts, each token using the `top_k` experts that it names."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.mmq.checks import check_matmul
from tritonkern.mmq.epilogue import Epilogue
from tritonkern.mmq.kernel import launch_matmul
from tritonkern.mmq.prologue import PreparedInput, Rows, prepare
from tritonkern.mmq.routing import MAX_EXPERTS, Routes, route
from tritonkern.mmq.schedule import stream_k_setting
from tritonkern.mmq.tiles import DECODE_TOKENS, Gemm, choose, compute_dtype_of, skips_sorting
from tritonkern.quant import dequantize
from tritonkern.quant.weight import QuantWeight, check_weight
from tritonkern.ref import matmul as ref
from tritonkern.ref.activations import ACTIVATIONS
from tritonkern.ref.precision import widen
from tritonkern.runtime.checks import INDICES, check_choice, check_tensor
from tritonkern.runtime.lang.common import downcast
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, launch, props_of
from tritonkern.runtime.registry import register, runs_kernels


class _RoutedBatch:
    """One batch's routing, which any number of GEMMs with its experts can share."""

    def __init__(self, ids: Tensor, experts: int, stream_k: bool | None, compute_dtype: str = "f16") -> None:
        self.props, self.ids, self.assignments, self.stream_k = (
            props_of(ids),
            ids,
            ids.numel(),
            stream_k_setting(stream_k),
        )
        self.experts, self.compute_dtype = experts, compute_dtype
        self.routes: dict[int, Routes] = {}

    def gemm(
        self,
        x: PreparedInput,
        data: Tensor,
        ggml_type: int,
        n: int,
        dtype: torch.dtype,
        epilogue: Epilogue = Epilogue(),  # noqa: B008
    ) -> Tensor:
        gemm = Gemm(len(self.ids), self.ids.shape[1], self.experts, n, x.values.shape[1], self.compute_dtype)
        tile, split = choose(self.props, gemm, self.stream_k, ggml_type)
        out = data.new_empty((self.assignments, n), dtype=dtype)
        block_m = 1 if skips_sorting(self.props, gemm) else tile.block_m  # a tuned tile's is larger than 1
        if block_m not in self.routes:
            self.routes[block_m] = route(self.props, self.ids, self.experts, block_m)
        launch_matmul(self.props, x, data, ggml_type, out, tile, split, self.routes[block_m], epilogue)
        return out


def _check_ids(expert_ids: Tensor, x: Tensor, w: QuantWeight) -> None:
    check_tensor("expert_ids", expert_ids, (*x.shape[:-1], "top_k")[:2], INDICES, w.device)
    if w.shape[0] > MAX_EXPERTS:
        raise ValueError(f"the weight has {w.shape[0]} experts; at most {MAX_EXPERTS} are supported")


def _launch_matmul(
    x: Tensor, ids: Tensor, data: Tensor, ggml_type: int, n: int, stream_k: bool | None, activations: str | None
) -> Tensor:
    routed = _RoutedBatch(ids, len(data), stream_k, compute_dtype_of(activations, n))
    inputs = prepare(Rows(x.flatten(0, -2), None), routed.props, routed.compute_dtype)
    return routed.gemm(inputs, data, ggml_type, n, x.dtype).view(*ids.shape, n)


_moe_matmul = register(
    "moe_matmul",
    _launch_matmul,
    lambda x, ids, data, ggml_type, n, stream_k, activations: ref.moe_matmul(x, (data, ggml_type), ids, activations),
    lambda x, ids, data, ggml_type, n, *_: x.new_empty((*ids.shape, n)),
)


def moe_matmul(
    x: Tensor, w: QuantWeight, expert_ids: Tensor, stream_k: bool | None = None, activations: str | None = None
) -> Tensor:
    """x [T, K] or [T, top_k, K], expert_ids [T, top_k] -> [T, top_k, N]. An id of no expert, like -1, gives zeros."""
    check_weight("w", w, 3)
    check_tensor("x", x)
    check_matmul(x, w, stream_k, activations, None)
    if x.dim() not in (2, 3):
        raise ValueError(f"x has shape {list(x.shape)}; expected [T, K] or [T, top_k, K]")
    _check_ids(expert_ids, x, w)
    return _moe_matmul(x, expert_ids, w.data, int(w.ggml_type), w.shape[1], stream_k, activations)


def _longest_rows(w: QuantWeight) -> Tensor:
    """The largest L2 norm among each expert's rows, dequantizing about 2^26 weights at a time."""
    stacks = w.data.split(max((1 << 26) // (w.shape[1] * w.shape[2]), 1))
    experts = (QuantWeight(stack, w.ggml_type, (len(stack), *w.shape[1:])) for stack in stacks)
    return torch.cat([torch.linalg.vector_norm(dequantize(some), dim=2).amax(1) for some in experts])


class Experts:
    """The weights of an MoE block: down(activation(up x)), or with a gate, down(activation(gate x) * up x)."""

    def __init__(
        self, up: QuantWeight, down: QuantWeight, gate: QuantWeight | None = None, activation: str = "silu"
    ) -> None:
        check_choice("activation", activation, ACTIVATIONS)
        for name, w in ("up", up), ("down", down), ("gate", gate or up):
            check_weight(name, w, 3)
            expected = (up.shape[0], down.shape[1], up.shape[1]) if name == "down" else up.shape
            if w.shape != expected or w.device != up.device:
                raise ValueError(f"{name} is {w}; expected shape {list(expected)} on {up.device}, to go with up")
        self.up, self.down, self.gate, self.activation = up, down, gate, activation
        self.weight_bounds = None  # see `Epilogue`
        if runs_kernels(up.device):
            self.weight_bounds = _longest_rows(gate or up) ** _degree(activation) * (_longest_rows(up) if gate else 1)


def _degree(activation: str) -> int:
    """The power of |v| that bounds |activation(v)|."""
    return 2 if activation == "relu2" else 1


@triton.jit
def weighted_sum(
    expert_outs: tl.tensor, weights: tl.tensor, out: tl.tensor, width: int, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """out[t] = the sum over k of weights[t, k] * expert_outs[t, k]. A program takes BLOCK columns of one token."""
    pdl_wait()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        expert_out = tl.load(expert_outs + (token * TOP_K + choice) * width + column, column < width)
        acc = tl.fma(expert_out.to(tl.float32), tl.load(weights + token * TOP_K + choice).to(tl.float32), acc)
    tl.store(out + token * width + column, downcast(acc, out.dtype.element_ty), column < width)


def _launch_block(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    data: list[Tensor],
    types: list[int],
    weight_bounds: Tensor | None,
    inner: int,
    width: int,
    dtype: torch.dtype,
    activation: str,
    stream_k: bool | None,
) -> Tensor:
    """`data` and `types` are those of up, down and perhaps gate."""
    routed = _RoutedBatch(ids, len(data[0]), stream_k)
    inputs = prepare(Rows(x, scales), routed.props, routed.compute_dtype, bounded=True)
    inner_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    gates = routed.gemm(inputs, data[2], types[2], inner, inner_dtype, Epilogue(activation)) if len(data) == 3 else None
    degree = _degree(activation) + (gates is not None)
    hidden_scales = x.new_empty(routed.assignments, dtype=torch.float32)
    epilogue = Epilogue(activation if gates is None else None, degree, gates, weight_bounds, hidden_scales)
    values = routed.gemm(inputs, data[0], types[0], inner, torch.float16, epilogue)
    expert_outs = routed.gemm(PreparedInput(values, hidden_scales, None), data[1], types[1], width, inner_dtype)
    # Few tokens wait on latency, so a thread takes one column, and has registers to load many choices at once.
    block = (2 if len(x) <= DECODE_TOKENS else 8) * routed.props.warp_size
    out = x.new_empty((len(x), width), dtype=dtype)
    grid, shape = (len(x), ceil_div(width, block)), {"TOP_K": ids.shape[1], "BLOCK": block, "num_warps": 2}
    launch(weighted_sum, routed.props, grid, expert_outs, weights.contiguous(), out, width, **shape)
    return out


def _reference_block(
    x: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor, data: list[Tensor], types: list[int], *rest: Any
) -> Tensor:
    *_, dtype, activation, _ = rest
    up, down, *gate = zip(data, types, strict=True)
    inputs = widen(Rows(x, scales).floats())
    return ref.moe_block(inputs, up, down, gate[0] if gate else None, activation, ids, weights).to(dtype)


def _fake_block(x: Tensor, *rest: Any) -> Tensor:
    *_, width, dtype, _, _ = rest
    return x.new_empty((x.shape[0], width), dtype=dtype)


_moe_block = register("moe_block", _launch_block, _reference_block, _fake_block)


def moe_block(
    x: Tensor | Rows,
    experts: Experts,
    expert_ids: Tensor,
    weights: Tensor,
    out_dtype: torch.dtype | None = None,
    stream_k: bool | None = None,
) -> Tensor:
    """x [T, K], expert_ids and weights [T, top_k] -> [T, N]: the weighted sum of each token's experts."""
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be an Experts, not {type(experts).__name__}")
    up, down = experts.up, experts.down
    values, scales, dtype = check_matmul(x, up, stream_k, None, out_dtype)
    check_tensor("x", values, ("T", up.shape[2]))
    _check_ids(expert_ids, values, up)
    check_tensor("weights", weights, expert_ids.shape, device=up.device)
    stacks = [w for w in (up, down, experts.gate) if w]
    stored = [w.data for w in stacks], [int(w.ggml_type) for w in stacks], experts.weight_bounds
    sizes = up.shape[1], down.shape[1], dtype
    return _moe_block(values, scales, expert_ids, weights, *stored, *sizes, experts.activation, stream_k)
