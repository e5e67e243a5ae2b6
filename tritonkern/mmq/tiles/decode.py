"""Tiles for up to DECODE_TOKENS tokens. All those for one matrix add up its columns in the same order."""

from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles.prefill import other_path_tile
from tritonkern.mmq.tiles.records import DECODE_TOKENS, Product, Tile
from tritonkern.quant.layout import PANEL, SHARES, Layout, plane_offsets
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div, ceil_pow2

STRAND = 128  # a warp's slice of K is whole steps of this
# What memory delivers while the kernel before a decode matmul runs. More would delay that kernel's own loads.
PREFETCHED_BYTES = 7 << 19
ONE_TOKEN_RESIDENTS = 7  # of four warps on a Hopper compute unit, as their registers allow


def _decode_rows(props: DeviceProps, product: Product, tokens: int, slices: int, kind: str) -> int:
    """Few rows fill the card more evenly; more rows share the cost of reading the tokens."""
    slots = product.bucket.tokens * product.top
    token_tiles = max(ceil_div(slots, tokens), min(slots, product.experts))
    per_unit = token_tiles * product.rows / props.num_cus
    if props.family != "hopper":  # of these, only CDNA has the registers and shared memory for more
        return 32 if per_unit >= 64 and kind not in ("float", "grid") and props.family != "rdna" else 16
    if kind == "grid":
        return 32 if tokens > 1 and per_unit >= 32 else 16
    if per_unit <= (8 if tokens == 1 or slots <= 4 else 4) and tokens <= 8:
        return 8
    if kind == "float" or tokens == 1:
        return 16
    if product.experts and slices == 4 and tokens < 32 and per_unit >= 192:
        return 64
    return 32 if per_unit >= (64 if product.experts else 40 if token_tiles > 1 else 496) else 16


def _is_plain(layout: Layout) -> bool:
    """Floats and grids have other orders of columns, and need more shared memory."""
    return layout.kind not in ("float", "grid")


def dense_strands(props: DeviceProps, product: Product) -> int:
    return (
        8 if props.family == "hopper" and product.rows <= 3 * PANEL * props.num_cus and product.columns >= 4096 else 4
    )


def _strands(props: DeviceProps, product: Product, stream_k: bool | None, layout: Layout) -> int:
    """How many sums take the columns in turns of STRAND. It does not depend on the tokens, so neither do the bits."""
    if stream_k:
        return 8
    if not product.experts:
        return dense_strands(props, product)
    if props.family != "hopper" or product.rows < 1024 or product.columns > (3072 if _is_plain(layout) else 768):
        return 4
    # Many short rows fill the card as they are.
    return 1 if _is_plain(layout) and product.rows >= 2048 and product.columns <= 1024 else 2


def _halving_pays(props: DeviceProps, product: Product) -> bool:
    """Whether two programs for each panel fill the card so much more evenly as to pay for adding their parts."""
    panels = ceil_div(product.rows, PANEL)
    saved = ceil_div(panels, props.num_cus) - ceil_div(2 * panels, props.num_cus) / 2
    return panels > props.num_cus and saved * product.columns >= 2500


def goes_singly(props: DeviceProps, product: Product) -> bool:
    """Whether each slot has a tile of its own. Few small experts are read again from the cache sooner than sorted."""
    if props.family != "hopper" or product.tokens > DECODE_TOKENS or product.path != "f16":
        return False
    weights = ceil_pow2(product.tokens) * product.top * product.rows * product.columns
    return product.tokens == 1 or (product.experts > 0 and weights <= 1 << 27)


def _share_of(nbytes: int, product: Product, layout: Layout) -> int:
    """So many bytes of the matrix, in SHARES."""
    words = ceil_div(product.rows, PANEL) * plane_offsets(layout, product.columns)[-1]
    return min(ceil_div(SHARES * nbytes, 4 * words), SHARES)


def _with_prefetching(props: DeviceProps, product: Product, layout: Layout, tile: Tile) -> Tile:
    """How far a dense tile reads ahead on Hopper. A last wave of few programs needs more of each one in flight."""
    per_unit = ceil_div(ceil_div(product.rows, PANEL), props.num_cus)
    spills_over = per_unit > ONE_TOKEN_RESIDENTS
    prefetched = PREFETCHED_BYTES * (3 if spills_over and product.columns >= 4096 else 1)
    tile = tile._replace(ahead=_share_of(prefetched, product, layout))
    if tile.tokens == 1 and per_unit == ONE_TOKEN_RESIDENTS + 1 and layout.kind == "integer":
        return tile._replace(registers=64)  # they then make one wave
    if not _is_plain(layout) or product.columns < 4096:
        return tile
    if spills_over:
        deeper = tile.tokens == 1
    else:  # with 8 tokens, another stage leaves shared memory for fewer programs
        deeper = tile.tokens == 8 and (per_unit < 3 or product.columns >= 8192)
    if deeper and tile.slices == 8 and 0 <= props.num_cus - product.rows // PANEL < tile.tokens:
        return tile._replace(stages=6)  # else two would start on one unit while the kernel before holds a few others
    return tile._replace(stages=tile.stages + deeper)


def _in_parts(props: DeviceProps, product: Product, layout: Layout, strands: int) -> tuple[Tile, Split]:
    """The wgmma tile. A program takes several strands where that saves a wave, or the traffic of many partial sums."""
    tile = Tile(product.bucket.tokens, 64, STRAND, 4, 3, resident=3)
    tile = tile._replace(ahead=min(_share_of(PREFETCHED_BYTES, product, layout), SHARES // 4))
    tiles, wave = ceil_div(product.rows, tile.rows), tile.resident * props.num_cus
    in_turn = 4 if tiles >= wave else 2 if tile.tokens > 32 and wave < tiles * strands <= 2 * wave else 1
    if in_turn > 1 and product.columns >= strands * STRAND:
        tile = tile._replace(strands=in_turn, registers=168 if in_turn == 2 else 0)
    parts = strands // tile.strands
    # Registers leave room for only two programs of four strands. Of few programs, no unit should get three.
    if tile.tokens > 32 and (tile.strands == 4 or tiles * parts <= 2 * props.num_cus):
        tile = tile._replace(stages=4)
    return tile, Split(parts=parts if parts > 1 else 0)


def decode_choice(props: DeviceProps, product: Product, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    """Each strand is a warp's slice of a step, or a part with a program of its own. Both add up in the same order."""
    hopper, wanted = props.family == "hopper", product.bucket.per_expert
    if product.path != "f16":
        most, parts = (DECODE_TOKENS, 4) if hopper and product.path == "q8_1" else (16, 8)
        tile = other_path_tile(props, product.path)._replace(tokens=min(max(ceil_pow2(wanted), 16), most))
        return tile, Split(parts=parts) if stream_k or (stream_k is None and not product.experts) else Split()
    strands = _strands(props, product, stream_k, layout)
    may_share = hopper and not product.experts and stream_k is not False
    # wgmma shares the tokens among four warps, and gives the bits that mma does for columns in their own order.
    large = product.rows * product.columns >= 6e6 or (product.rows >= 1024 and product.columns > 2048)
    if may_share and wanted > 16 and large and _is_plain(layout):
        return _in_parts(props, product, layout, strands)
    parts = 2 if stream_k or (may_share and strands == 8 and _halving_pays(props, product)) else 1
    slices = strands // parts
    fewest, most, stages = {"hopper": (8, 32, 3), "rdna": (16, 16, 1)}.get(props.family, (16, 32, 2))
    tokens = 1 if goes_singly(props, product) else min(max(ceil_pow2(wanted), fewest), most, 128 // slices)
    rows = _decode_rows(props, product, tokens, slices, layout.kind)
    tile = Tile(tokens, rows, slices * STRAND, slices, stages, resident=4, slices=slices)
    if hopper and not product.experts:
        tile = _with_prefetching(props, product, layout, tile)
    has_tail = product.columns % tile.depth != 0
    if props.family == "rdna" and (
        layout.kind == "grid" or (layout.kind == "float" and (product.experts or has_tail))
    ):  # slices spill
        tile = Tile(tokens, 64, 128, 4, 1, resident=4, run=1)
    return tile, Split(parts=parts if parts > 1 else 0)
