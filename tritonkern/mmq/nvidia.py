"""What the main loop does only on NVIDIA. On AMD these functions are not called, or return their argument."""

import triton
import triton.language as tl

from tritonkern.runtime.lang.common import dot
from tritonkern.runtime.lang.nvidia import has_ptx, has_wgmma, wgmma_wait


@triton.jit
def guarded_wgmma(w: tl.tensor, x: tl.tensor, acc: tl.tensor, ALONE_ON_CU: tl.constexpr) -> tl.tensor:
    """`dot`, with the wait that keeps the next step from overwriting registers that wgmma has yet to read.

    A program can wait right after its dot while others keep the tensor cores busy. One that is alone on its SM waits in
    the next step instead, and then copies its weights into the operand registers. The copy is a prmt because ptxas
    would remove a mov.
    """
    if ALONE_ON_CU:
        WAIT_AND_COPY: tl.constexpr = "wgmma.wait_group.sync.aligned 0; prmt.b32 $0, $1, 0, 0x3210;"
        w = tl.inline_asm_elementwise(WAIT_AND_COPY, "=r,r", (w,), tl.float16, True, 2)
    acc = dot(w, x, acc)
    if not ALONE_ON_CU:
        wgmma_wait()
    return acc


@triton.jit
def with_k_width_4(factor: tl.tensor) -> tl.tensor:
    """A no-op on positive factors that makes Triton choose kWidth=4 for an operand that is scaled by them.

    Triton does so if it finds such a join behind the operand, and else takes 2. kWidth fixes the order in which mma
    sums over K, so batch invariance needs the same one in every tile.
    """
    if has_ptx():
        factor, _ = tl.split(tl.abs(tl.join(factor, factor)))
    return factor


@triton.jit
def mma_k_order(values: tl.tensor, BY_LANE: tl.constexpr) -> tl.tensor:
    """Permute the K of a sliced-K operand [rows, BLOCK_K] for mma at kWidth=4. The caller flattens the result."""
    ROWS: tl.constexpr = values.shape[0]
    BLOCK_K: tl.constexpr = values.shape[1]
    if BY_LANE:  # each of a row's four lanes gets a whole chunk of 32 weights
        values = values.reshape(ROWS, BLOCK_K // 128, 4, 4, 2, 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
    else:  # undo Triton's own reordering: ldmatrix then reads both operands as stored, and mma sums as wgmma does
        values = values.reshape(ROWS, BLOCK_K // 32, 2, 8, 2).permute(0, 1, 3, 2, 4)
    return values


@triton.jit
def pair_registers(x: tl.tensor, BY_LANE: tl.constexpr) -> tl.tensor:
    """A no-op on x [BLOCK_K, BLOCK_M] that puts a single token in the adjacent registers that mma needs.

    More tokens would lose their shared-memory swizzle by it.
    """
    if has_ptx() and x.shape[1] == 1 and not BY_LANE:
        first, second = tl.split(x.reshape(x.shape[0] // 16, 2, 8).permute(0, 2, 1))
        x = tl.join(first, second).permute(0, 2, 1).reshape(x.shape)
    return x


@triton.jit
def before_next_wgmma(value: tl.tensor) -> tl.tensor:
    """Compute `value` here. wgmma accumulates in place, so a later read of the old accumulator would need a copy."""
    if has_wgmma():
        value = tl.inline_asm_elementwise("", "=r,0", (value,), tl.float32, False, 1)
    return value
