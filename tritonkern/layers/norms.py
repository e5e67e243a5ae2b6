"""RMS norms, fused with the residual add or the gate that comes before them.

    rms_norm(x) = x / sqrt(mean(x^2) + eps) * weight

One program takes one token's row. It writes the row as the next matmul's input: `values` and `scales`.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.layers.arguments import packed_rows, register_row_writer
from tritonkern.layers.tiles import row_warps
from tritonkern.mmq.prologue import Rows, empty_rows, store_row
from tritonkern.ref import norms as reference
from tritonkern.runtime.checks import check_tensor
from tritonkern.runtime.lang.common import activate, fma
from tritonkern.runtime.lang.nvidia import pdl_wait, prefetch_floats
from tritonkern.runtime.launch import ceil_pow2, launch, props_of


@triton.jit
def inverse_rms(x: tl.tensor, SIZE: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    """1 / sqrt(mean(x^2) + eps) along the last axis, whose padding is 0."""
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) * (1 / SIZE) + eps)


@triton.jit
def add_rms_norm_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    weight: tl.tensor,
    branch_scale: float,
    eps: float,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row == 0:
        prefetch_floats(weight, HIDDEN_SIZE, BLOCK)
    prefetch_floats(residual + row * HIDDEN_SIZE, HIDDEN_SIZE, BLOCK)
    pdl_wait()
    columns = tl.arange(0, BLOCK)
    mask = columns < HIDDEN_SIZE
    gain = tl.load(weight + columns, mask, 0.0)
    x = tl.load(residual + row * HIDDEN_SIZE + columns, mask, 0.0)
    if first is not None:
        branch = tl.load(first + row * HIDDEN_SIZE + columns, mask, 0.0).to(tl.float32)
        if second is not None:
            branch += tl.load(second + row * HIDDEN_SIZE + columns, mask, 0.0).to(tl.float32)
        x = fma(branch, branch_scale, x)
        tl.store(residual + row * HIDDEN_SIZE + columns, x, mask)
    store_row(values, scales, row, HIDDEN_SIZE, columns, x * inverse_rms(x, HIDDEN_SIZE, eps) * gain)


def _launch_add_rms_norm(
    values: Tensor,
    scales: Tensor | None,
    residual: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    branch_scale: float,
    weight: Tensor,
    eps: float,
) -> None:
    tokens, hidden_size = residual.shape
    props, block = props_of(residual), ceil_pow2(hidden_size)
    launch(
        add_rms_norm_kernel, props, (tokens,), values, scales, residual, first, second, weight, branch_scale, eps,
        HIDDEN_SIZE=hidden_size, BLOCK=block, num_warps=row_warps(props, hidden_size),
    )  # fmt: skip


_add_rms_norm = register_row_writer("add_rms_norm", _launch_add_rms_norm, reference.add_rms_norm, "residual")


def add_rms_norm(
    residual: Tensor, branches: Sequence[Tensor], weight: Tensor, eps: float, branch_scale: float = 1.0
) -> Rows:
    """Add up to two branches, times `branch_scale`, to the float32 `residual` [T, D] in place. Return its RMS norm."""
    check_tensor("residual", residual, ("tokens", "hidden_size"), (torch.float32,))
    check_tensor("weight", weight, residual.shape[1:], (torch.float32,), residual.device)
    if not residual.is_contiguous():
        raise ValueError(f"residual has strides {list(residual.stride())}; expected a contiguous tensor")
    if len(branches) > 2:
        raise ValueError(f"there are {len(branches)} branches; expected at most 2")
    for branch in branches:
        check_tensor("branch", branch, residual.shape, device=residual.device)
    first, second, *_ = *(branch.contiguous() for branch in branches), None, None
    rows = empty_rows(residual, *residual.shape)
    _add_rms_norm(*rows, residual, first, second, branch_scale, weight.contiguous(), eps)
    return rows


@triton.jit
def gated_group_norm_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    x_stride: int,
    gate_stride: int,
    eps: float,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row == 0:
        prefetch_floats(weight, GROUPS * SIZE, PADDED_GROUPS * PADDED_SIZE)
    pdl_wait()
    within = tl.arange(0, PADDED_SIZE)[None, :]
    # Padding columns are moved past the end of the row, by an offset that keeps the others' loads vectorized.
    columns = tl.arange(0, PADDED_GROUPS)[:, None] * SIZE + within + tl.where(within < SIZE, 0, GROUPS * SIZE)
    mask = columns < GROUPS * SIZE
    gain = tl.load(weight + columns, mask, 0.0)
    gated = tl.load(x + row * x_stride + columns, mask, 0.0).to(tl.float32)
    silu_gate = activate(tl.load(gate + row * gate_stride + columns, mask, 0.0).to(tl.float32), "silu")
    if GATE_FIRST:
        gated *= silu_gate
    else:
        gain *= silu_gate
    store_row(values, scales, row, GROUPS * SIZE, columns, gated * inverse_rms(gated, SIZE, eps) * gain)


def _launch_gated_group_norm(
    values: Tensor, scales: Tensor | None, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gate_first: bool
) -> None:
    groups, size = weight.shape
    props, x, gate = props_of(x), packed_rows(x), packed_rows(gate)
    launch(
        gated_group_norm_kernel, props, (len(x),), values, scales, x, gate, weight, x.stride(0), gate.stride(0), eps,
        GROUPS=groups, SIZE=size, PADDED_GROUPS=ceil_pow2(groups), PADDED_SIZE=ceil_pow2(size),
        GATE_FIRST=gate_first, num_warps=row_warps(props, groups * ceil_pow2(size)),
    )  # fmt: skip


gated_norm_op = register_row_writer("gated_group_norm", _launch_gated_group_norm, reference.gated_group_norm)


def gated_group_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, gate_first: bool = True) -> Rows:
    """x * silu(gate), both [T, groups * size], and a norm of each group. weight is [groups, size].

    Mamba-2 applies the gate first, and the delta rule the norm.
    """
    check_tensor("weight", weight, ("groups", "size"), (torch.float32,))
    check_tensor("x", x, ("tokens", weight.numel()), device=weight.device)
    check_tensor("gate", gate, x.shape, device=weight.device)
    rows = empty_rows(x, *x.shape)
    gated_norm_op(*rows, x, gate, weight.contiguous(), eps, gate_first)
    return rows
