"""The GEMM's epilogue: out[m, n] = activation(acc[n, m] * x_scales[m]) * gates[m, n] / out_scales[m].

A plain matmul has only the first scale. The rest lets an MoE block's up projection write the down projection's input.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.mmq.indexing import out_rows_at
from tritonkern.mmq.prologue import MAX_NORM
from tritonkern.runtime.lang.amd import pinned
from tritonkern.runtime.lang.common import activate, downcast
from tritonkern.runtime.lang.nvidia import has_spare_registers


class Epilogue(NamedTuple):
    """What to fuse into a GEMM. With `weight_bounds`, the output is fp16 with `out_scales`, as prologue.py's `Rows`.

    No tile sees a whole output row, so its scale comes from a bound: |w . x| <= |w| |x|, and |activation(v)| is at most
    |v| or v^2. An output is thus at most weight_bounds[expert] * |x|^degree.
    """

    activation: str | None = None
    degree: int = 0
    gates: Tensor | None = None
    weight_bounds: Tensor | None = None
    out_scales: Tensor | None = None


class Output(NamedTuple):
    """The epilogue's pointers, as a kernel argument. All but `out` may be None."""

    out: Any  # [M, N]
    x_scales: Any  # one for each row of x
    gates: Any  # [M, N]
    weight_bounds: Any  # [experts]
    out_scales: Any  # [M]


@triton.jit
def load_x_scales(output: tl.tuple, x_rows: tl.tensor) -> tl.tensor:
    return tl.full(x_rows.shape, 1, tl.float32) if output.x_scales is None else tl.load(output.x_scales + x_rows)


@triton.jit
def store_tile(
    acc: tl.tensor,
    x_scales: tl.tensor,
    output: tl.tuple,
    tile: tl.tuple,
    problem: tl.tuple,
    routes: tl.tuple,
    ACTIVATION: tl.constexpr,
    DEGREE: tl.constexpr,
) -> None:
    """Run the epilogue on a `TileView`'s acc, straight after the main loop.

    AMD has no registers to hold the epilogue's inputs through that loop. There `x_scales` is None, and the output rows
    are found again, behind a barrier that keeps LLVM from computing the store's addresses before the last step.
    """
    offs_n, out_rows = tile.pid_n * acc.shape[0] + tl.arange(0, acc.shape[0]), tile.out_rows
    if not has_spare_registers():
        out_rows = out_rows_at(routes, pinned(tile.begin + tl.arange(0, acc.shape[1])), tile.end)
    epilogue(
        acc, x_scales, output, tile.expert, offs_n, out_rows, tile.mask_m, problem.N, problem.fanout, ACTIVATION, DEGREE
    )


@triton.jit
def epilogue(
    acc: tl.tensor,
    x_scales: tl.tensor,
    output: tl.tuple,
    expert: tl.tensor,
    offs_n: tl.tensor,
    out_rows: tl.tensor,
    mask_m: tl.tensor,
    N: int,
    fanout: tl.tensor,
    ACTIVATION: tl.constexpr,
    DEGREE: tl.constexpr,
) -> None:
    """Scale, activate and store acc [offs_n, out_rows]. An `expert` of -1 stores zeros. `x_scales` may be None."""
    offsets = (out_rows.to(tl.int64) * N)[None, :] + offs_n[:, None]
    mask = mask_m[None, :] & (offs_n < N)[:, None]
    if x_scales is None:
        x_scales = load_x_scales(output, out_rows // fanout)
    acc = activate(acc * x_scales[None, :], ACTIVATION)
    if output.weight_bounds is not None:
        out_scales = tl.load(output.weight_bounds + tl.maximum(expert, 0)) / MAX_NORM
        for _ in tl.static_range(DEGREE):
            out_scales *= x_scales * MAX_NORM  # a bound on |x|
        out_scales = tl.maximum(out_scales, 1e-37)
        acc *= (1 / out_scales)[None, :]
        tl.store(output.out_scales + out_rows, out_scales, mask_m)
    if output.gates is not None:
        acc *= tl.load(output.gates + offsets, mask, other=0.0).to(tl.float32)
    out = output.out
    if has_spare_registers():  # a branch costs registers, but saves a select of three instructions for each value
        tl.store(out + offsets, downcast(acc, out.dtype.element_ty), mask & (expert >= 0))
        if expert < 0:
            tl.store(out + offsets, 0.0, mask)
    else:
        tl.store(out + offsets, downcast(tl.where(expert < 0, 0.0, acc), out.dtype.element_ty), mask)
