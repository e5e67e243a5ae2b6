"""NVIDIA's intrinsics. On an AMD GPU every test here is False and every function that a kernel calls is empty."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq, is_cuda

from tritonkern.runtime.lang.common import INTERPRETED


@triton.constexpr_function
def has_ptx() -> bool:
    return not INTERPRETED and is_cuda()


@triton.constexpr_function
def has_pdl() -> bool:
    """Programmatic dependent launch (PDL): a kernel may start before the previous one has ended."""
    return not INTERPRETED and cuda_capability_geq(9, 0)


@triton.constexpr_function
def has_spare_registers() -> bool:
    """Whether a matmul can hold its epilogue's inputs in registers through the main loop."""
    return not INTERPRETED and cuda_capability_geq(9, 0)


@triton.constexpr_function
def has_wgmma() -> bool:
    return not INTERPRETED and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0)


@triton.jit
def pdl_launch_dependents() -> None:
    """Let the next kernel start. Its programs take the first free SMs, so a long kernel calls this near its end."""
    if has_pdl():
        gdc_launch_dependents()


@triton.jit
def pdl_wait(LAUNCH_DEPENDENTS: tl.constexpr = True) -> None:
    """Wait until the previous kernel's writes are visible. Every kernel calls this before its first load."""
    if has_pdl():
        gdc_wait()
    if LAUNCH_DEPENDENTS:
        pdl_launch_dependents()


@triton.jit
def prefetch_floats(first: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> None:
    """Before `pdl_wait`: prefetch COUNT float32 into L2, from which a matmul's weights will have evicted them."""
    if has_pdl():
        lines = first + tl.minimum(tl.arange(0, (PADDED + 15) // 16) * 16, COUNT - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", (lines,), tl.int32, False, 1)


@triton.jit
def wgmma_wait() -> None:
    """Follows a `dot` in a loop. Triton 3.6 lets the next iteration overwrite registers that wgmma has yet to read.

    See https://github.com/triton-lang/triton/issues/9433.
    """
    if has_wgmma():
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;", "=r", (), tl.int32, False, 1)


@triton.jit
def drop_pipeline_buffer(operands: tl.tuple) -> None:
    """A fake register read of wgmma operands, for which Triton's pipeliner keeps one shared-memory buffer fewer.

    The read is dropped from the machine code. Every dot of the operands must have ended by the end of the loop's body.
    """
    if not INTERPRETED:
        for index in tl.static_range(len(operands)):
            bits = operands[index].to(tl.int16, bitcast=True)
            tl.inline_asm_elementwise("", "=r,r", [bits], tl.int16, is_pure=False, pack=2)
