"""NVIDIA's intrinsics.

On an AMD GPU every predicate here is False. Functions marked "PTX only" or "Hopper only" are called behind one of
them, and the others compile to nothing.
"""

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
def skips_needless_divisions() -> bool:
    """Whether a matmul avoids index divisions whose result it knows. They would delay a short kernel's first load.

    AMD's loops come out shorter with them.
    """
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


@triton.jit
def prefetch_bytes(first: tl.tensor, count: tl.tensor) -> None:
    """Hopper only. The program's first thread prefetches `count` bytes, a multiple of 16, into L2."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;}",
        "=&r,l,r", (first, count), tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def lop3(a: tl.tensor, B: tl.constexpr, c: tl.tensor, TRUTH_TABLE: tl.constexpr) -> tl.tensor:
    """PTX only. Any bitwise function of three int32 in one instruction. TRUTH_TABLE is text, such as "0xEA"."""
    CODE: tl.constexpr = "lop3.b32 $0, $1, $2, $3, " + TRUTH_TABLE + ";"
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", (a, tl.full(a.shape, B, tl.int32), c), tl.int32, True, 1)


@triton.jit
def prmt(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """PTX only. Byte i of the result is the one of eight that nibble i of `selector` names, or from 8 on, its sign."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (low, high, selector), tl.int32, True, 1)


@triton.jit
def fma_f16x2(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """PTX only. a * b + c, two fp16 values to an instruction."""
    return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", (a, b, c), tl.float16, True, 2)


@triton.jit
def load_read_only(address: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """PTX only. A load of 4 or 8 bytes from int64 addresses that, unlike `tl.load`, imposes no layout."""
    if SIZE == 8:
        WIDE: tl.constexpr = "ld.global.nc.L1::evict_last.b64 $0, [$1];"
        result = tl.inline_asm_elementwise(WIDE, "=l,l", (address,), tl.int64, True, 1)
    else:
        NARROW: tl.constexpr = "ld.global.nc.L1::evict_last.b32 $0, [$1];"
        result = tl.inline_asm_elementwise(NARROW, "=r,l", (address,), tl.int32, True, 1)
    return result
