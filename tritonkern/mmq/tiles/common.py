"""The tile rules that amd.py and nvidia.py share.

Decoding is batch-invariant because every tile for one weight sums over K in the same order. K is dealt in runs of
SLICE_K to a fixed number of partial sums, which are added pairwise. Whether a warp (sliced-K) or a program (split-K)
computes a partial sum does not change its bits, so BLOCK_M and BLOCK_N are free to follow the batch.
"""

from collections.abc import Sequence

from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles.records import Gemm, Tile
from tritonkern.quant.layout import Layout
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div, ceil_pow2

SLICE_K = 128
F32_TILE = Tile(16, 16, 32, num_warps=2, num_stages=2, occupancy=4)


def is_plain(layout: Layout) -> bool:
    """Float and grid (lookup-table) formats take K in other orders, and need more LDS."""
    return layout.kind not in ("float", "grid")


def decode_block_m(gemm: Gemm, least: int, most: int) -> int:
    return min(max(ceil_pow2(gemm.bucket.m_per_expert), least), most)


def decode_rows_per_cu(props: DeviceProps, gemm: Gemm, block_m: int) -> float:
    """The weight rows that a CU reads. A small BLOCK_N spreads them more evenly; a large one loads x less often."""
    m = gemm.bucket.tokens * gemm.top_k
    return max(ceil_div(m, block_m), min(m, gemm.experts)) * gemm.n / props.num_cus


def unsliced_decode(
    gemm: Gemm, stream_k: bool | None, tile: Tile, max_block_m: int, split_k: int
) -> tuple[Tile, Split]:
    """Decoding in float32 or int8, which have no sliced-K. By default a dense GEMM fills the GPU by split-K.

    Stream-K is not batch-invariant, so in decoding the `stream_k` switch turns split-K on or off.
    """
    splits = not gemm.experts if stream_k is None else stream_k
    return tile._replace(block_m=decode_block_m(gemm, 16, max_block_m)), Split(split_k=split_k if splits else 0)


def fitting_tile(gemm: Gemm, tiles: Sequence[Tile]) -> Tile:
    """The first of `tiles` whose BLOCK_M holds all of an expert's tokens, or else the best for several tiles."""
    # An expert gets more or fewer tokens than the mean, by about its square root.
    mean, largest = gemm.m_per_expert, tiles[-1]
    usual = mean + (1.5 * mean**0.5 if gemm.experts else 0)
    # Past one tile, an expert leaves half a tile empty on average. At first that outweighs what BLOCK_M = 256 gains.
    too_empty = gemm.experts and largest.block_m > 128 and mean < 1.5 * largest.block_m
    return next((tile for tile in tiles if usual <= tile.block_m), tiles[-2] if too_empty else largest)


def count_tiles(gemm: Gemm, tile: Tile) -> int:
    """Of a dense GEMM."""
    return ceil_div(gemm.tokens, tile.block_m) * ceil_div(gemm.n, tile.block_n)


def may_choose_stream_k(gemm: Gemm, tile: Tile, programs: int, stream_k: bool | None) -> bool:
    """Only the device knows an MoE's number of tiles, and after eight waves an idle last one matters little."""
    return stream_k is None and not gemm.experts and gemm.n <= 8 * programs * tile.block_n


def stream_k_saving(gemm: Gemm, tile: Tile, programs: int) -> float:
    """In columns of K for each program. Stream-K saves the idle part of the last wave, and costs about 4%."""
    tiles = count_tiles(gemm, tile)
    return (ceil_div(tiles, programs) - 1.04 * tiles / programs) * gemm.k


def prefill_split(props: DeviceProps, gemm: Gemm, tile: Tile, stream_k: bool | None) -> Split:
    programs = props.num_cus * tile.occupancy
    if not may_choose_stream_k(gemm, tile, programs, stream_k):
        return Split(stream_k_programs=programs if stream_k else 0)
    # The saving must pay for the partial sums. If it does not, stream-K with a program for each tile shares nothing,
    # and needs no second kernel to be compiled.
    return Split(
        stream_k_programs=programs if stream_k_saving(gemm, tile, programs) > 1400 else count_tiles(gemm, tile)
    )
