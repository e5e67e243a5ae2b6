"""The activation between a feed-forward block's two matmuls, and the gate after attention.

One program takes one token's row of N values. It writes the row as the next matmul's input: `values` and `scales`.
"""

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.layers.arguments import packed_rows, register_row_writer
from tritonkern.layers.tiles import row_warps
from tritonkern.mmq.prologue import Rows, empty_rows, store_row
from tritonkern.ref import activations as reference
from tritonkern.runtime.checks import check_choice, check_tensor
from tritonkern.runtime.lang.common import activate, sigmoid
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_pow2, launch, props_of


@triton.jit(do_not_specialize=["row_gate", "row_gate_stride"])
def ffn_activation_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    up: tl.tensor,
    gate: tl.tensor,
    row_gate: tl.tensor,
    up_stride: int,
    gate_stride: int,
    row_gate_stride: int,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_N)
    x = tl.load(up + row * up_stride + columns, columns < N, 0.0).to(tl.float32)
    if gate is None:
        x = activate(x, ACTIVATION)
    else:
        gate_input = tl.load(gate + row * gate_stride + columns, columns < N, 0.0).to(tl.float32)
        x *= sigmoid(gate_input) if ACTIVATION == "sigmoid" else activate(gate_input, ACTIVATION)
    if row_gate is not None:
        x *= sigmoid(tl.load(row_gate + row * row_gate_stride).to(tl.float32))
    store_row(values, scales, row, N, columns, x)


def _launch(
    values: Tensor, scales: Tensor | None, up: Tensor, gate: Tensor | None, activation: str, row_gate: Tensor | None
) -> None:
    tokens, size = up.shape
    props, block_n = props_of(up), ceil_pow2(size)
    inputs = packed_rows(up), None if gate is None else packed_rows(gate), row_gate
    launch(
        ffn_activation_kernel, props, (tokens,), values, scales, *inputs,
        *(0 if each is None else each.stride(0) for each in inputs),
        N=size, BLOCK_N=block_n, ACTIVATION=activation, num_warps=row_warps(props, size),
    )  # fmt: skip


_op = register_row_writer("ffn_activation", _launch, reference.ffn_activation)


def ffn_activation(up: Tensor, gate: Tensor | None, activation: str, row_gate: Tensor | None = None) -> Rows:
    """activation(gate) * up, or activation(up) with no gate, times sigmoid(row_gate [T, 1]). The others are [T, F].

    `activation` is "silu" or "relu2", or with a gate also "sigmoid".
    """
    check_tensor("up", up, ("tokens", "F"))
    check_choice("activation", activation, (*reference.ACTIVATIONS, *(() if gate is None else ("sigmoid",))))
    if gate is not None:
        check_tensor("gate", gate, up.shape, device=up.device)
    if row_gate is not None:
        check_tensor("row_gate", row_gate, (len(up), 1), device=up.device)
    rows = empty_rows(up, *up.shape)
    _op(*rows, up, gate, activation, row_gate)
    return rows
