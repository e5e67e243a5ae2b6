"""Tiles for more than DECODE_TOKENS tokens, and when the vendor's GEMM is faster than any."""

from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles.records import DECODE_TOKENS, Product, Tile
from tritonkern.quant.layout import CHUNK, Layout
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div, ceil_pow2

# From this many tokens, the vendor's GEMM wins on Hopper for any matrix whose scratch copy has at most so many weights.
VENDOR_TOKENS, MAX_EXPANDED = 1024, 1 << 28

_CDNA = (Tile(32, 128, 64, 4, 2, 3, 0, 1), Tile(64, 128, 64, 4, 2, 2, 0, 1), Tile(128, 128, 64, 4, 2, 2, 0, 1))
_RDNA = (Tile(32, 128, 32, 4, 2, 4, 0, 1), Tile(64, 128, 32, 4, 2, 4, 0, 1), Tile(128, 128, 32, 8, 2, 2, 0, 1))
_PREFILL = {
    "hopper": (
        Tile(32, 128, 64, 4, 4, 3),
        Tile(64, 128, 64, 4, 4, 2),
        Tile(128, 128, 64, 4, 3, 2),
        Tile(256, 128, 64, 8, 3, 1),
    ),
    "cdna": (*_CDNA, Tile(256, 128, 32, 8, 2, 1, 0, 1)),
    "rdna": _RDNA,
    "other": _CDNA,
}


def prefers_vendor_gemm(props: DeviceProps, tokens: int, weights: int = MAX_EXPANDED) -> bool:
    """Whether it is faster to expand a matrix of so many `weights` to bf16, and call the vendor's GEMM."""
    if not props.uses_vendor_gemm or tokens <= DECODE_TOKENS:
        return False
    return weights <= (MAX_EXPANDED if tokens >= VENDOR_TOKENS else ceil_pow2(tokens) << 15)


def other_path_tile(props: DeviceProps, path: str) -> Tile:
    """For "f32" and "q8_1"."""
    if path == "f32":
        return Tile(16, 16, 32, 2, 2, 4)
    return Tile(128, 64, 128, 4, 3, 2) if props.family == "hopper" else Tile(32, 64, 32, 4, 2, 2)


def _prefill_tile(props: DeviceProps, product: Product) -> Tile:
    if product.path != "f16":
        return other_path_tile(props, product.path)
    if props.family == "hopper" and not product.experts:
        weights = product.rows * product.columns
        if product.bucket.tokens * weights <= 1 << 30:
            return Tile(64, 64, 64, 4, 5, 3)
        if product.tokens <= 128:
            return Tile(128, 128, 64, 8, 4, 1) if weights < 1 << 25 else Tile(128, 128, 64, 4, 4, 2)
    # Experts get more or fewer slots than their mean, by about its square root.
    usual = product.per_expert + (1.5 * product.per_expert**0.5 if product.experts else 0)
    tiles = _PREFILL[props.family]
    # Past one tile, an expert leaves half a tile empty on average, which outweighs what the largest gains until here.
    several = tiles[-2] if product.experts and product.per_expert < 1.5 * tiles[-1].tokens else tiles[-1]
    return next((tile for tile in tiles if usual <= tile.tokens), several if tiles[-1].tokens > 128 else tiles[-1])


def prefill_choice(props: DeviceProps, product: Product, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    tile = _prefill_tile(props, product)
    needs_registers = props.backend == "hip" and layout.kind == "float"
    if props.family == "rdna":
        stream_k = bool(stream_k)  # so few compute units leave little to gain
        needs_registers |= stream_k or layout.kind == "grid" or layout.codes.width < 4
    if needs_registers:
        tile = tile._replace(rows=min(tile.rows, 64))
    programs = props.num_cus * tile.resident
    if stream_k is not None or product.experts or product.rows > 8 * programs * tile.rows:
        return tile, Split(programs=programs if stream_k else 0)
    # Sharing saves the idle part of the last wave, and costs about 4% and the partial sums. A program for each tile
    # shares nothing, and needs no second variant of the kernel.
    tiles = ceil_div(product.tokens, tile.tokens) * ceil_div(product.rows, tile.rows)
    waves = ceil_div(tiles, programs)
    saved_columns = (waves - 1.04 * tiles / programs) * product.columns
    if product.path == "q8_1" and props.family == "hopper":  # a step takes longer, and sharing is short of registers
        if saved_columns < 700 or tiles > 0.68 * waves * programs:
            return tile, Split()
        return tile._replace(depth=64, stages=6) if layout.group < CHUNK else tile, Split(programs=programs)
    return tile, Split(programs=programs if saved_columns > 1400 else tiles)
