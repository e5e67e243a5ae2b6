"""The GEMM's prologue: x [M, K] in the form that the main loop reads, fp16 or int8 with scales that rule out overflow.

Each row is divided by a power of two, which the epilogue multiplies back. A model's norms and activations write that
form themselves, through `store_row`. Any other x costs one of the kernels here, with a program for each row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.mmq.integer import MEANS, MEANS_K, Q8Blocks, store_q8
from tritonkern.mmq.tiles import VENDOR_TOKENS, prefers_vendor_gemm
from tritonkern.quant.layout import CHUNK
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.internals import constant_result
from tritonkern.runtime.lang.common import downcast, exponent_of, power_of_two
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_at
from tritonkern.runtime.registry import runs_kernels

MAX_WIDTH = 1 << 17
SEGMENT_COLUMNS = 1 << 13
NORM_EXPONENT = tl.constexpr(15)
MAX_NORM = tl.constexpr(2.0**NORM_EXPONENT.value)


class Rows(NamedTuple):
    """A matrix [T, K] that is `values * scales[:, None]`, or just `values` when there are no scales.

    Scaled values are fp16, and each row's L2 norm is below 2^15. Bounding the norm, and not only the largest value,
    also bounds every product with the row.
    """

    values: Tensor
    scales: Tensor | None

    def floats(self) -> Tensor:
        return self.values if self.scales is None else self.values * self.scales[:, None]


@constant_result  # torch.compile cannot trace the look-up of a device
def _uses_vendor_gemm(device: torch.device) -> bool:
    return prefers_vendor_gemm(props_at(device), VENDOR_TOKENS)


def empty_rows(like: Tensor, tokens: int, width: int) -> Rows:
    """The result of a kernel that feeds a matmul on `like`'s device. The kernel fills it with `store_row`."""
    if not runs_kernels(like.device):
        return Rows(like.new_empty((tokens, width), dtype=torch.float32), None)
    if tokens >= VENDOR_TOKENS and _uses_vendor_gemm(like.device):
        return Rows(like.new_empty((tokens, width), dtype=torch.bfloat16), None)
    return Rows(like.new_empty((tokens, width), dtype=torch.float16), like.new_empty(tokens, dtype=torch.float32))


@triton.jit
def _normalise(x: tl.tensor, BOUNDED: tl.constexpr = True) -> tuple[tl.tensor, tl.tensor]:
    """x over a power of two that brings its norm, or if not BOUNDED its largest value, near 2^15; and that power."""
    max_exp = tl.minimum(tl.maximum(exponent_of(tl.max(tl.abs(x))), -110), 126)
    x *= power_of_two(-max_exp)  # so that squares neither overflow nor vanish
    norm_exp = tl.full((), 2, tl.int32)  # the largest value is now below 2^2
    if BOUNDED:
        norm_exp = tl.minimum(tl.maximum(exponent_of(tl.sum(x * x)) // 2 + 1, 1), NORM_EXPONENT)
    return x * power_of_two(-norm_exp + NORM_EXPONENT), power_of_two(max_exp + norm_exp - NORM_EXPONENT)


@triton.jit
def store_row(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    width: int,
    columns: tl.tensor,
    x: tl.tensor,
    BOUNDED: tl.constexpr = True,
) -> None:
    """Write the float32 `x`, which holds all `columns` of one row. Columns from `width` on are ignored."""
    if scales is not None:
        x, scale = _normalise(tl.where(columns < width, x, 0.0), BOUNDED)
        tl.store(scales + row, scale)
    tl.store(values + row.to(tl.int64) * width + columns, downcast(x, values.dtype.element_ty), columns < width)


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, width: int) -> tl.tensor:
    return tl.load(row + columns, columns < width, other=0.0).to(tl.float32)


@triton.jit
def scale_rows(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, width: int, BLOCK: tl.constexpr, BOUNDED: tl.constexpr
) -> None:
    pdl_wait()
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    store_row(values, scales, row, width, columns, _read(x + row.to(tl.int64) * width, columns, width), BOUNDED)


@triton.jit
def quantize_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tuple,
    width: int,
    BLOCK: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """A row of several SEGMENTS of BLOCK columns is read twice: for its scale, and then to be quantized."""
    pdl_wait()
    row, rows, columns = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64), tl.arange(0, BLOCK)
    x += row * width
    largest = _read(x, columns, width)
    for segment in tl.static_range(1, SEGMENTS):
        largest = tl.maximum(tl.abs(largest), tl.abs(_read(x, segment * BLOCK + columns, width)), tl.PropagateNan.ALL)
    inputs, scale = _normalise(largest, False)
    tl.store(scales + row, scale + 0 * tl.sum(inputs))  # int8 has no NaN, so the row's scale carries it
    for segment in tl.static_range(SEGMENTS):
        if SEGMENTS > 1:
            inputs = _read(x, segment * BLOCK + columns, width) * power_of_two(-exponent_of(scale))
        store_q8(codes, blocks, row, rows, width, segment * BLOCK, inputs)


class PreparedInput(NamedTuple):
    """What the main loop reads: fp16 or fp32 `values`, or int8 ones with their `blocks`. Rows may have `scales`."""

    values: Tensor
    scales: Tensor | None
    blocks: Q8Blocks | None


def _aligned(values: Tensor) -> Tensor:
    """Packed, from an address that allows the widest loads. Any other would compile a slow variant."""
    return values.contiguous() if values.data_ptr() % 16 == 0 else values.clone(memory_format=torch.contiguous_format)


def prepare(x: Rows, props: DeviceProps, compute_dtype: str, bounded: bool = False) -> PreparedInput:
    """Convert x if the main loop cannot read it as it is. With `bounded`, the result is scaled as `Rows` are."""
    if compute_dtype == "f32":
        return PreparedInput(_aligned(x.floats().float()), None, None)
    if compute_dtype == "f16" and x.values.dtype == torch.float16:
        # CDNA matrix units may flush fp16 subnormals, so there even fp16 rows are scaled.
        if x.scales is not None or not (bounded or props.family == "cdna"):
            return PreparedInput(_aligned(x.values), x.scales, None)
    values = _aligned(x.floats())
    tokens, width = values.shape
    block = max(ceil_pow2(width), CHUNK if compute_dtype == "f16" else MEANS_K.value)
    # A row this wide fills a CU's registers. Reading it twice pays where that skips enough padding.
    if compute_dtype == "q8_1" and block > 2 * SEGMENT_COLUMNS and 4 * width <= 3 * block:
        block = SEGMENT_COLUMNS
    out = values.new_empty(tokens, width, dtype=torch.float16 if compute_dtype == "f16" else torch.int8)
    scales = values.new_empty(tokens, dtype=torch.float32)
    shape = {"BLOCK": block, "num_warps": min(max(block // (16 * props.warp_size), 1), 16)}
    if compute_dtype == "f16":
        launch(scale_rows, props, (tokens,), values, out, scales, width, BOUNDED=bounded, **shape)
        return PreparedInput(out, scales, None)
    means = values.new_empty(ceil_div(width, MEANS_K.value), tokens, MEANS.value, dtype=torch.float16)
    blocks = Q8Blocks(scales.new_empty(width // CHUNK, tokens), means)
    launch(
        quantize_rows, props, (tokens,), values, out, scales, blocks, width, SEGMENTS=ceil_div(width, block), **shape
    )
    return PreparedInput(out, scales, blocks)
