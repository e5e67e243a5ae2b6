"""Tiles for Hopper, measured on an H100, and when cuBLAS is faster than any."""

from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles.common import (
    F32_TILE,
    SLICE_K,
    count_tiles,
    decode_block_m,
    decode_rows_per_cu,
    fitting_tile,
    is_plain,
    may_choose_stream_k,
    prefill_split,
    stream_k_saving,
    unsliced_decode,
)
from tritonkern.mmq.tiles.records import DECODE_TOKENS, Gemm, Tile
from tritonkern.quant.layout import CHUNK, PANEL, PREFETCH_STEPS, Layout, plane_offsets
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div, ceil_pow2

# From this many tokens, cuBLAS wins for any matrix whose dequantized copy has at most so many weights.
VENDOR_TOKENS, MAX_EXPANDED = 1024, 1 << 28
# What memory delivers while the kernel before a decode matmul runs. More would delay that kernel's own loads.
PREFETCHED_BYTES = 7 << 19
ONE_TOKEN_OCCUPANCY = 7  # programs of four warps on an SM, as their registers allow

_PREFILL = (
    Tile(32, 128, 64, num_warps=4, num_stages=4, occupancy=3),
    Tile(64, 128, 64, num_warps=4, num_stages=4, occupancy=2),
    Tile(128, 128, 64, num_warps=4, num_stages=3, occupancy=2),
    Tile(256, 128, 64, num_warps=8, num_stages=3, occupancy=1),
)
_INT8_TILE = Tile(128, 64, 128, num_warps=4, num_stages=3, occupancy=2)


def prefers_vendor_gemm(props: DeviceProps, tokens: int, weights: int = MAX_EXPANDED) -> bool:
    """Whether it is faster to dequantize a matrix of so many `weights` to bf16, and call cuBLAS. Never on AMD."""
    if not props.uses_vendor_gemm or tokens <= DECODE_TOKENS:
        return False
    return weights <= (MAX_EXPANDED if tokens >= VENDOR_TOKENS else ceil_pow2(tokens) << 15)


def skips_sorting(props: DeviceProps, gemm: Gemm) -> bool:
    """Whether BLOCK_M is 1. A few small experts are read again from L2 sooner than tokens are sorted. Never on AMD."""
    if props.family != "hopper" or gemm.tokens > DECODE_TOKENS or gemm.compute_dtype != "f16":
        return False
    weights = ceil_pow2(gemm.tokens) * gemm.top_k * gemm.n * gemm.k
    return gemm.tokens == 1 or (gemm.experts > 0 and weights <= 1 << 27)


def has_eight_sums(props: DeviceProps, gemm: Gemm) -> bool:
    """Whether a dense GEMM has so few and so long rows that decoding takes eight partial sums. Never on AMD."""
    return props.family == "hopper" and not gemm.experts and gemm.n <= 3 * PANEL * props.num_cus and gemm.k >= 4096


def _partial_sums(props: DeviceProps, gemm: Gemm, stream_k: bool | None, layout: Layout) -> int:
    """The sliced-K factor times the split-K factor. It is independent of M, for batch invariance."""
    if stream_k or has_eight_sums(props, gemm):
        return 8
    if not gemm.experts or gemm.n < 1024 or gemm.k > (3072 if is_plain(layout) else 768):
        return 4
    # Many short rows fill the GPU as they are.
    return 1 if is_plain(layout) and gemm.n >= 2048 and gemm.k <= 1024 else 2


def _decode_block_n(props: DeviceProps, gemm: Gemm, block_m: int, sliced_k: int, kind: str) -> int:
    m, rows_per_sm = gemm.bucket.tokens * gemm.top_k, decode_rows_per_cu(props, gemm, block_m)
    if kind == "grid":
        return 32 if block_m > 1 and rows_per_sm >= 32 else 16
    if rows_per_sm <= (8 if block_m == 1 or m <= 4 else 4) and block_m <= 8:
        return 8
    if kind == "float" or block_m == 1:
        return 16
    if gemm.experts and sliced_k == 4 and block_m < 32 and rows_per_sm >= 192:
        return 64
    return 32 if rows_per_sm >= (64 if gemm.experts else 40 if m > block_m else 496) else 16


def _split_k_2_pays(props: DeviceProps, gemm: Gemm) -> bool:
    """Whether two programs for each panel fill the SMs so much more evenly as to pay for the reduction."""
    panels = ceil_div(gemm.n, PANEL)
    saved = ceil_div(panels, props.num_cus) - ceil_div(2 * panels, props.num_cus) / 2
    return panels > props.num_cus and saved * gemm.k >= 2500


def _prefetch(props: DeviceProps, gemm: Gemm, layout: Layout, nbytes: int) -> int:
    """`nbytes` as a fraction of the weight, in PREFETCH_STEPS. Only dependent launch leaves time to prefetch."""
    words = ceil_div(gemm.n, PANEL) * plane_offsets(layout, gemm.k)[-1]
    return min(ceil_div(PREFETCH_STEPS * nbytes, 4 * words), PREFETCH_STEPS) if props.uses_pdl else 0


def _with_loads_ahead(props: DeviceProps, gemm: Gemm, layout: Layout, tile: Tile) -> Tile:
    """A dense sliced-K tile's prefetch and stages. A last wave of few programs needs more loads in flight from each.

    An SM dequantizes 4-bit weights only a little faster than memory delivers them, so it cannot make up a slow start.
    """
    panels_per_sm = ceil_div(ceil_div(gemm.n, PANEL), props.num_cus)
    several_waves = panels_per_sm > ONE_TOKEN_OCCUPANCY
    nbytes = PREFETCHED_BYTES * (3 if several_waves and gemm.k >= 4096 else 1)
    tile = tile._replace(prefetch=_prefetch(props, gemm, layout, nbytes))
    if tile.block_m == 1 and panels_per_sm == ONE_TOKEN_OCCUPANCY + 1 and layout.kind == "integer":
        return tile._replace(max_registers=64)  # the programs then make one wave
    if not is_plain(layout) or gemm.k < 4096:
        return tile
    if several_waves:
        deeper = tile.block_m == 1
    else:  # with 8 tokens, another stage's shared memory lowers the occupancy
        deeper = tile.block_m == 8 and (panels_per_sm < 3 or gemm.k >= 8192)
    if deeper and tile.sliced_k == 8 and 0 <= props.num_cus - gemm.n // PANEL < tile.block_m:
        return tile._replace(num_stages=6)  # else two would start on one SM while the previous kernel holds others
    return tile._replace(num_stages=tile.num_stages + deeper)


def _wgmma_decode(props: DeviceProps, gemm: Gemm, layout: Layout, sums: int) -> tuple[Tile, Split]:
    """Split-K alone. A program computes several partial sums where that saves a wave, or the traffic of many."""
    prefetch = min(_prefetch(props, gemm, layout, PREFETCHED_BYTES), PREFETCH_STEPS // 4)
    tile = Tile(gemm.bucket.tokens, 64, SLICE_K, num_warps=4, num_stages=3, occupancy=3, prefetch=prefetch)
    tiles, wave = ceil_div(gemm.n, tile.block_n), tile.occupancy * props.num_cus
    serial = 4 if tiles >= wave else 2 if tile.block_m > 32 and wave < tiles * sums <= 2 * wave else 1
    if serial > 1 and gemm.k >= sums * SLICE_K:
        tile = tile._replace(serial_split_k=serial, max_registers=168 if serial == 2 else 0)
    split_k = sums // tile.serial_split_k
    # A fourth stage lowers the occupancy to 2. With four serial sums the registers do so anyway, and of few programs
    # no SM should get three.
    if tile.block_m > 32 and (tile.serial_split_k == 4 or tiles * split_k <= 2 * props.num_cus):
        tile = tile._replace(num_stages=4)
    return tile, Split(split_k=split_k if split_k > 1 else 0)


def decode_choice(props: DeviceProps, gemm: Gemm, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    if gemm.compute_dtype == "f32":
        return unsliced_decode(gemm, stream_k, F32_TILE, max_block_m=16, split_k=8)
    if gemm.compute_dtype == "q8_1":
        return unsliced_decode(gemm, stream_k, _INT8_TILE, max_block_m=DECODE_TOKENS, split_k=4)
    sums, may_split = _partial_sums(props, gemm, stream_k, layout), not gemm.experts and stream_k is not False
    # wgmma shares x between four warps, and gives the bits that mma does for K in its natural order.
    large = gemm.n * gemm.k >= 6e6 or (gemm.n >= 1024 and gemm.k > 2048)
    if may_split and gemm.bucket.m_per_expert > 16 and large and is_plain(layout):
        return _wgmma_decode(props, gemm, layout, sums)
    split_k = 2 if stream_k or (may_split and sums == 8 and _split_k_2_pays(props, gemm)) else 1
    sliced_k = sums // split_k
    block_m = 1 if skips_sorting(props, gemm) else decode_block_m(gemm, 8, min(32, 128 // sliced_k))
    block_n = _decode_block_n(props, gemm, block_m, sliced_k, layout.kind)
    tile = Tile(block_m, block_n, sliced_k * SLICE_K, num_warps=sliced_k, num_stages=3, occupancy=4, sliced_k=sliced_k)
    if not gemm.experts:
        tile = _with_loads_ahead(props, gemm, layout, tile)
    return tile, Split(split_k=split_k if split_k > 1 else 0)


def _f16_prefill_tile(gemm: Gemm) -> Tile:
    weights = gemm.n * gemm.k
    if not gemm.experts and gemm.bucket.tokens * weights <= 1 << 30:
        return Tile(64, 64, 64, num_warps=4, num_stages=5, occupancy=3)
    if not gemm.experts and gemm.tokens <= 128:
        num_warps, occupancy = (8, 1) if weights < 1 << 25 else (4, 2)
        return Tile(128, 128, 64, num_warps, num_stages=4, occupancy=occupancy)
    return fitting_tile(gemm, _PREFILL)


def _int8_prefill(props: DeviceProps, gemm: Gemm, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    """Stream-K has its own thresholds here: a step takes longer, and the stream-K kernel is short of registers."""
    tile, programs = _INT8_TILE, props.num_cus * _INT8_TILE.occupancy
    if not may_choose_stream_k(gemm, tile, programs, stream_k):
        return tile, prefill_split(props, gemm, tile, stream_k)
    tiles = count_tiles(gemm, tile)
    if stream_k_saving(gemm, tile, programs) < 700 or tiles > 0.68 * ceil_div(tiles, programs) * programs:
        return tile, Split()
    return tile._replace(block_k=64, num_stages=6) if layout.group < CHUNK else tile, Split(stream_k_programs=programs)


def prefill_choice(props: DeviceProps, gemm: Gemm, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    if gemm.compute_dtype == "q8_1":
        return _int8_prefill(props, gemm, stream_k, layout)
    tile = F32_TILE if gemm.compute_dtype == "f32" else _f16_prefill_tile(gemm)
    return tile, prefill_split(props, gemm, tile, stream_k)
