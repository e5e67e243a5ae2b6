"""What kernels do differently on AMD GPUs. On any other GPU, `pinned` and `chained` return their argument."""

import triton
import triton.language as tl
from triton.language.target_info import is_hip


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """An optimization barrier for integers: neither Triton nor LLVM moves or repeats a computation across it."""
    if is_hip():
        x = tl.inline_asm_elementwise("", "=v,0", [x], x.dtype, is_pure=False, pack=1)
    return x


@triton.jit
def chained(x: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """x, with a false dependency on the result `earlier` of the same shape. The select folds away in LLVM.

    Triton's AMD backend gives each wave whole rows only in chained dots, where one feeds the next. In other dots it
    splits the columns too, and an accumulator that becomes an operand would pass through LDS.
    """
    if is_hip():
        x = tl.where(tl.arange(0, x.shape[1])[None, :] >= 0, x, earlier)
    return x


@triton.jit
def to_bf16_ties_away(x: tl.tensor) -> tl.tensor:
    """float32 to the nearest bf16. These GPUs convert in software: ties away take one instruction, and to even four."""
    return ((x.to(tl.uint32, bitcast=True) + 0x8000) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.constexpr_function
def is_rdna() -> bool:
    return is_hip() and tl.target_info.current_target().warp_size == 32
