"""The int8 compute dtype (`activations="q8_1"`): quantizing x, and the main loop's step with it.

In each chunk of 32 along K, x = x_scale * x_code, and a weight is scale * code + offset. The codes meet in the integer
matrix instruction, and each chunk's sum is scaled in float32. That rescaling is most of the loop's instructions. The
offsets multiply the means of the unrounded x, in a small fp16 dot of their own.

x's codes are stored as int8 [chunk, row, 32].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonkern.mmq.nvidia import before_next_wgmma
from tritonkern.quant.byte_codes import byte_codes, byte_unit, word_order
from tritonkern.quant.dequant import group_scales, repeat
from tritonkern.quant.reading import CHUNK
from tritonkern.runtime.lang.common import dot, fma
from tritonkern.runtime.lang.nvidia import has_ptx, has_wgmma, wgmma_wait

# The float32 MAGIC + n has the integer n in its low mantissa bits, so adding or subtracting it converts n.
MAGIC = tl.constexpr(1.5 * 2**23)
# A mean covers the smallest group of weights that share an offset. One fp16 dot takes MEANS of them, or MEANS_K of K.
GROUP, MEANS = tl.constexpr(16), tl.constexpr(16)
MEANS_K = tl.constexpr(GROUP.value * MEANS.value)


class Q8Blocks(NamedTuple):
    """What goes with x's int8 codes."""

    scales: Any  # float32 [chunk, row]
    means: Any  # fp16 [K / MEANS_K, row, MEANS]


@triton.jit
def store_q8(
    x_codes: tl.tensor, x_blocks: tl.tuple, row: tl.tensor, x_height: tl.tensor, K: int, k0: int, x: tl.tensor
) -> None:
    """Quantize and write `x`, a multiple of MEANS_K values of one row from column k0. It holds zeros from K on."""
    chunk = k0 // CHUNK + tl.arange(0, x.shape[0] // CHUNK)
    group = k0 // GROUP + tl.arange(0, x.shape[0] // GROUP)
    means = tl.sum(x.reshape(x.shape[0] // GROUP, GROUP), 1) / GROUP
    x = x.reshape(x.shape[0] // CHUNK, CHUNK)
    scale = tl.max(tl.abs(x), 1) / 127
    x = fma(x, (1 / tl.maximum(scale, 1e-30))[:, None], MAGIC).to(tl.int32, bitcast=True)  # the code is its low byte
    index, mask = chunk * x_height + row, chunk * CHUNK < K
    tl.store(x_codes + index[:, None] * CHUNK + tl.arange(0, CHUNK), word_order(x.to(tl.int8)), mask[:, None])
    tl.store(x_blocks.scales + index, scale, mask)
    block = group // MEANS
    tl.store(x_blocks.means + (block * x_height + row) * MEANS + group % MEANS, means, block * MEANS_K < K)


@triton.jit
def _split_columns(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """[rows, n] -> a tuple of n / WIDTH tensors [rows, WIDTH]."""
    if values.shape[1] == WIDTH:
        result = (values,)
    else:
        first, second = tl.split(values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1))
        result = _split_columns(first, WIDTH) + _split_columns(second, WIDTH)
    return result


@triton.jit
def _cat_columns(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.join(first, second).permute(0, 2, 1).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def _magic_dot(biased: tl.tensor, codes: tl.tensor, x_codes: tl.tensor) -> tl.tensor:
    """biased + codes @ x_codes. Near MAGIC a float32's bits count in ones, so the int32 sum needs no conversion."""
    return tl.dot(codes, x_codes, biased.to(tl.int32, bitcast=True), out_dtype=tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _scaled_dot(codes: tl.tensor, scale: tl.tensor, x_codes: tl.tensor) -> tl.tensor:
    """One chunk's (scale * codes) @ x_codes. `scale` has a column for each of the chunk's one or two groups."""
    magic = tl.full((codes.shape[0], x_codes.shape[1]), MAGIC, tl.float32)
    if scale.shape[1] == 2:  # the instruction's K is 32, so each group is multiplied with the other one zeroed
        low, high = _split_columns(codes, GROUP)
        low_scale, high_scale = _split_columns(scale, 1)
        first = _magic_dot(magic, _cat_columns(low, tl.zeros_like(low)), x_codes)
        result = before_next_wgmma(fma(first, low_scale - high_scale, low_scale * -MAGIC))
        result = fma(_magic_dot(first, _cat_columns(tl.zeros_like(low), high), x_codes), high_scale, result)
    elif has_wgmma():  # it accumulates in place, and to fill in MAGIC takes longer than to convert
        result = tl.dot(codes, x_codes, out_dtype=tl.int32).to(tl.float32) * scale
    else:
        result = fma(_magic_dot(magic, codes, x_codes), scale, scale * -MAGIC)
    return result


@triton.jit
def _load_chunk_scales(
    scales: tl.tensor, first: tl.tensor, x_rows: tl.tensor, mask_m: tl.tensor, mask_k: tl.tensor
) -> tl.tensor:
    """scales[first + x_rows] as [1, BLOCK_M]."""
    # With pointers, AMD's compiler would add `first` to each token's offset and widen the sum, at every step.
    ptrs = (scales.to(tl.int64) + 4 * first + (4 * x_rows).to(tl.uint32)).to(scales.dtype)[None, :]
    BLOCK_M: tl.constexpr = x_rows.shape[0]
    if has_ptx() and BLOCK_M < 128:  # with fewer values than threads, each thread would fetch all that it uses
        result = _split_columns(tl.load(ptrs.broadcast_to(128 // BLOCK_M, BLOCK_M), mask_m & mask_k, 0.0).T, 1)[0].T
    else:
        result = tl.load(ptrs, mask_k, 0.0)
    return result


@triton.jit
def int8_step(
    acc: tl.tensor,
    tile: tl.tuple,
    k0: tl.tensor,
    row_factor: tl.tensor,
    x_codes: tl.tensor,
    x_blocks: tl.tuple,
    x_height: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """One step of the main loop for a `TileView`, without the weights' offsets."""
    x_rows = tile.x_rows.to(tl.int64)
    codes = _split_columns(byte_codes(tile.weights, k0, LAYOUT, BLOCK_K, EVEN_K), CHUNK)
    scale, _ = group_scales(tile.weights, k0, row_factor * byte_unit(LAYOUT), LAYOUT, BLOCK_K, EVEN_K)
    scales = _split_columns(scale, CHUNK // LAYOUT.group)
    for i in tl.static_range(BLOCK_K // CHUNK):
        first = (k0.to(tl.uint32) // CHUNK + i).to(tl.int64) * x_height
        mask_k = True if EVEN_K else k0 + i * CHUNK < tile.weights.K
        x_ptrs = x_codes + first * CHUNK + (x_rows * CHUNK + tl.arange(0, CHUNK)[:, None])
        chunk_sum = _scaled_dot(codes[i], scales[i], tl.load(x_ptrs, tile.load_mask & mask_k, 0))
        acc = tl.fma(chunk_sum, _load_chunk_scales(x_blocks.scales, first, x_rows, tile.load_mask, mask_k), acc)
    return acc


@triton.jit
def minimums_dot(
    tile: tl.tuple,
    row_factor: tl.tensor,
    x_blocks: tl.tuple,
    x_height: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The term that `int8_step` leaves out: offsets @ x's group sums.

    Programs that share a tile divide its blocks of MEANS_K as they do its steps, so each block is added once.
    """
    first = tl.where(stride > 1, first_step, tl.cdiv(first_step * BLOCK_K, MEANS_K))
    acc = tl.zeros((row_factor.shape[0], tile.x_rows.shape[0]), tl.float32)
    for block in tl.range(first, tl.cdiv(end_step * BLOCK_K, MEANS_K), stride, num_stages=3 if has_ptx() else 1):
        k0 = tl.cast(block * MEANS_K, tl.int32)
        scale, minimum = group_scales(tile.weights, k0, row_factor, LAYOUT, MEANS_K, False)
        offsets = repeat(tl.fma(scale, LAYOUT.centre, -minimum).to(tl.float16), MEANS)
        means = x_blocks.means + (block * x_height.to(tl.int64) + tile.x_rows) * MEANS + tl.arange(0, MEANS)[:, None]
        acc = dot(offsets, tl.load(means, tile.load_mask, 0.0), acc)
        wgmma_wait()
    return acc * GROUP
