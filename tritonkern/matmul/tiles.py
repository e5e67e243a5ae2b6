"""Choose a matmul's tile, and how K is split, from sizes that the host knows.

Hopper's choices are measured. AMD's come from its machine code: the largest tiles that spill no registers.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from tritonkern.matmul.stream_k import Split
from tritonkern.quant.layout import CHUNK, PANEL, SHARES, Layout, layout_of, plane_offsets
from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import ceil_div, ceil_pow2
from tritonkern.runtime.tuning import Tuned, read_tuning, tuning_key

DECODE_TOKENS = 64
# Token counts that between them reach every variant.
TOKEN_BUCKETS = tuple(1 << power for power in range(15))
# An output row of fewer values can be small by chance, and 16-bit products would then miss its relative error.
FEW_ROWS = 64
# From this many tokens, the vendor's GEMM wins on Hopper for any matrix whose scratch copy has at most so many weights.
VENDOR_TOKENS, MAX_EXPANDED = 1024, 1 << 28
STRAND = 128  # a warp's slice of K is whole steps of this
# What memory delivers while the kernel before a decode matmul runs. More would delay that kernel's own loads.
PREFETCHED_BYTES = 7 << 19
ONE_TOKEN_RESIDENTS = 7  # of four warps on a Hopper compute unit, as their registers allow


class Tile(NamedTuple):
    """`rows` of the weight by `tokens`, `depth` of K at a step. `resident` programs fit a compute unit at once.

    With `slices`, each warp takes its own slice of a step. `run` rows are read as one piece: a whole panel where
    weights are decoded in the matrix instruction's layout, and one row where they pass through LDS. On Hopper, the
    first `ahead` / SHARES of the columns are fetched while the previous kernel runs, and a thread can be held to so
    many `registers`. A program can also take several `strands` in turn.
    """

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    resident: int
    slices: int = 0
    run: int = 16
    ahead: int = 0
    registers: int = 0
    strands: int = 1

    def options(self, card: Card, integers: bool = False) -> dict[str, Any]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if card.family == "cdna":  # one instruction for every tile; a step of int8 is too shallow to pack two
            options |= {"matrix_instr_nonkdim": 16, "kpack": 1 if integers else 2}
        return options | {"maxnreg": self.registers} if self.registers else options

    def summing_warps(self, card: Card) -> int:
        return 1 if self.rows <= 16 else 8 if card.family == "hopper" and self.rows >= 64 else 4


class Product(NamedTuple):
    """`tokens` times `top` slots, spread over `experts` matrices of `rows` by `columns`. Dense has no experts.

    `path` is what the matrix instruction multiplies: "f16", "q8_1" or "f32".
    """

    tokens: int
    top: int
    experts: int
    rows: int
    columns: int
    path: str

    @property
    def per_expert(self) -> int:
        return ceil_div(self.tokens * self.top, max(self.experts, 1))

    @property
    def bucket(self) -> "Product":
        """With the tokens rounded up to one of TOKEN_BUCKETS, for choices that make a new variant."""
        return self._replace(tokens=ceil_pow2(self.tokens))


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
_OTHER_PATHS = {"f32": Tile(16, 16, 32, 2, 2, 4), "q8_1": Tile(32, 64, 32, 4, 2, 2)}
_HOPPER_INTEGERS = Tile(128, 64, 128, 4, 3, 2)


def path_of(activations: str | None, rows: int) -> str:
    return "f32" if rows < FEW_ROWS else activations or "f16"


def prefers_vendor_gemm(card: Card, tokens: int, weights: int = MAX_EXPANDED) -> bool:
    """Whether it is faster to expand a matrix of so many `weights` to bf16, and call the vendor's GEMM."""
    if card.family != "hopper" or tokens <= DECODE_TOKENS:
        return False
    return weights <= (MAX_EXPANDED if tokens >= VENDOR_TOKENS else ceil_pow2(tokens) << 15)


def _decode_rows(card: Card, product: Product, tokens: int, slices: int, kind: str) -> int:
    """Few rows fill the card more evenly; more rows share the cost of reading the tokens."""
    slots = product.bucket.tokens * product.top
    token_tiles = max(ceil_div(slots, tokens), min(slots, product.experts))
    per_unit = token_tiles * product.rows / card.units
    if card.family != "hopper":  # of these, only CDNA has the registers and shared memory for more
        return 32 if per_unit >= 64 and kind not in ("float", "grid") and card.family != "rdna" else 16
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


def _dense_strands(card: Card, product: Product) -> int:
    return 8 if card.family == "hopper" and product.rows <= 3 * PANEL * card.units and product.columns >= 4096 else 4


def _strands(card: Card, product: Product, stream_k: bool | None, layout: Layout) -> int:
    """How many sums take the columns in turns of STRAND. It does not depend on the tokens, so neither do the bits."""
    if stream_k:
        return 8
    if not product.experts:
        return _dense_strands(card, product)
    if card.family != "hopper" or product.rows < 1024 or product.columns > (3072 if _is_plain(layout) else 768):
        return 4
    # Many short rows fill the card as they are.
    return 1 if _is_plain(layout) and product.rows >= 2048 and product.columns <= 1024 else 2


def _halving_pays(card: Card, product: Product) -> bool:
    """Whether two programs for each panel fill the card so much more evenly as to pay for adding their parts."""
    panels = ceil_div(product.rows, PANEL)
    saved = ceil_div(panels, card.units) - ceil_div(2 * panels, card.units) / 2
    return panels > card.units and saved * product.columns >= 2500


def goes_singly(card: Card, product: Product) -> bool:
    """Whether each slot has a tile of its own. Few small experts are read again from the cache sooner than sorted."""
    if card.family != "hopper" or product.tokens > DECODE_TOKENS or product.path != "f16":
        return False
    weights = ceil_pow2(product.tokens) * product.top * product.rows * product.columns
    return product.tokens == 1 or (product.experts > 0 and weights <= 1 << 27)


def _share_of(nbytes: int, product: Product, layout: Layout) -> int:
    """So many bytes of the matrix, in SHARES."""
    words = ceil_div(product.rows, PANEL) * plane_offsets(layout, product.columns)[-1]
    return min(ceil_div(SHARES * nbytes, 4 * words), SHARES)


def _with_prefetching(card: Card, product: Product, layout: Layout, tile: Tile) -> Tile:
    """How far a dense tile reads ahead on Hopper. A last wave of few programs needs more of each one in flight."""
    per_unit = ceil_div(ceil_div(product.rows, PANEL), card.units)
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
    if deeper and tile.slices == 8 and 0 <= card.units - product.rows // PANEL < tile.tokens:
        return tile._replace(stages=6)  # else two would start on one unit while the kernel before holds a few others
    return tile._replace(stages=tile.stages + deeper)


def _in_parts(card: Card, product: Product, layout: Layout, strands: int) -> tuple[Tile, Split]:
    """The wgmma tile. A program takes several strands where that saves a wave, or the traffic of many partial sums."""
    tile = Tile(product.bucket.tokens, 64, STRAND, 4, 3, resident=3)
    tile = tile._replace(ahead=min(_share_of(PREFETCHED_BYTES, product, layout), SHARES // 4))
    tiles, wave = ceil_div(product.rows, tile.rows), tile.resident * card.units
    in_turn = 4 if tiles >= wave else 2 if tile.tokens > 32 and wave < tiles * strands <= 2 * wave else 1
    if in_turn > 1 and product.columns >= strands * STRAND:
        tile = tile._replace(strands=in_turn, registers=168 if in_turn == 2 else 0)
    parts = strands // tile.strands
    # Registers leave room for only two programs of four strands. Of few programs, no unit should get three.
    if tile.tokens > 32 and (tile.strands == 4 or tiles * parts <= 2 * card.units):
        tile = tile._replace(stages=4)
    return tile, Split(parts=parts if parts > 1 else 0)


def _decode(card: Card, product: Product, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    """Each strand is a warp's slice of a step, or a part with a program of its own. Both add up in the same order."""
    hopper, wanted = card.family == "hopper", product.bucket.per_expert
    if product.path != "f16":
        tile, parts = _OTHER_PATHS[product.path]._replace(tokens=16), 8
        if hopper and product.path == "q8_1":
            tile, parts = _HOPPER_INTEGERS._replace(tokens=min(max(ceil_pow2(wanted), 16), DECODE_TOKENS)), 4
        return tile, Split(parts=parts) if stream_k or (stream_k is None and not product.experts) else Split()
    strands = _strands(card, product, stream_k, layout)
    may_share = hopper and not product.experts and stream_k is not False
    # wgmma shares the tokens among four warps, and gives the bits that mma does for columns in their own order.
    large = product.rows * product.columns >= 6e6 or (product.rows >= 1024 and product.columns > 2048)
    if may_share and wanted > 16 and large and _is_plain(layout):
        return _in_parts(card, product, layout, strands)
    parts = 2 if stream_k or (may_share and strands == 8 and _halving_pays(card, product)) else 1
    slices = strands // parts
    fewest, most, stages = {"hopper": (8, 32, 3), "rdna": (16, 16, 1)}.get(card.family, (16, 32, 2))
    tokens = 1 if goes_singly(card, product) else min(max(ceil_pow2(wanted), fewest), most, 128 // slices)
    rows = _decode_rows(card, product, tokens, slices, layout.kind)
    tile = Tile(tokens, rows, slices * STRAND, slices, stages, resident=4, slices=slices)
    if hopper and not product.experts:
        tile = _with_prefetching(card, product, layout, tile)
    if card.family == "rdna" and layout.kind == "grid":  # a slice's table lookups would spill
        tile = Tile(tokens, 64, 128, 4, 1, resident=4, run=1)
    return tile, Split(parts=parts if parts > 1 else 0)


def _prefill_tile(card: Card, product: Product) -> Tile:
    if product.path != "f16":
        return _HOPPER_INTEGERS if card.family == "hopper" and product.path == "q8_1" else _OTHER_PATHS[product.path]
    if card.family == "hopper" and not product.experts:
        weights = product.rows * product.columns
        if product.bucket.tokens * weights <= 1 << 30:
            return Tile(64, 64, 64, 4, 5, 3)
        if product.tokens <= 128:
            return Tile(128, 128, 64, 8, 4, 1) if weights < 1 << 25 else Tile(128, 128, 64, 4, 4, 2)
    # Experts get more or fewer slots than their mean, by about its square root.
    usual = product.per_expert + (1.5 * product.per_expert**0.5 if product.experts else 0)
    tiles = _PREFILL[card.family]
    # Past one tile, an expert leaves half a tile empty on average, which outweighs what the largest gains until here.
    several = tiles[-2] if product.experts and product.per_expert < 1.5 * tiles[-1].tokens else tiles[-1]
    return next((tile for tile in tiles if usual <= tile.tokens), several if tiles[-1].tokens > 128 else tiles[-1])


def _prefill(card: Card, product: Product, stream_k: bool | None, layout: Layout) -> tuple[Tile, Split]:
    tile = _prefill_tile(card, product)
    needs_registers = card.backend == "hip" and layout.kind == "float"
    if card.family == "rdna":
        stream_k = bool(stream_k)  # so few compute units leave little to gain
        needs_registers |= stream_k or layout.kind == "grid" or layout.codes.width < 4
    if needs_registers:
        tile = tile._replace(rows=min(tile.rows, 64))
    programs = card.units * tile.resident
    if stream_k is not None or product.experts or product.rows > 8 * programs * tile.rows:
        return tile, Split(programs=programs if stream_k else 0)
    # Sharing saves the idle part of the last wave, and costs about 4% and the partial sums. A program for each tile
    # shares nothing, and needs no second variant of the kernel.
    tiles = ceil_div(product.tokens, tile.tokens) * ceil_div(product.rows, tile.rows)
    waves = ceil_div(tiles, programs)
    saved_columns = (waves - 1.04 * tiles / programs) * product.columns
    if product.path == "q8_1" and card.family == "hopper":  # a step takes longer, and sharing is short of registers
        if saved_columns < 700 or tiles > 0.68 * waves * programs:
            return tile, Split()
        return tile._replace(depth=64, stages=6) if layout.group < CHUNK else tile, Split(programs=programs)
    return tile, Split(programs=programs if saved_columns > 1400 else tiles)


def key_of(product: Product, ggml_type: int, default: Tile) -> str:
    shape, decoding = (product.experts, product.rows, product.columns), product.tokens <= DECODE_TOKENS
    return tuning_key(ggml_type, shape, decoding, product.bucket.tokens, default.tokens)


def with_tuning(card: Card, product: Product, default: Tile, tuned: Tuned) -> tuple[Tile, Split]:
    tile = default._replace(**tuned.tile, registers=0, strands=1)  # as the stored tile was checked
    if product.tokens <= DECODE_TOKENS:  # a stored tile is batch-invariant, and fits, for this many tokens
        most = 16 if not product.experts and _dense_strands(card, product) == 8 else 32
        tile = tile._replace(tokens=min(max(default.tokens, 8), most))
    elif product.experts:
        tile = tile._replace(tokens=default.tokens)
    return tile, Split(programs=card.units * tile.resident) if tuned.split == 1 else Split(parts=tuned.split)


def default_choice(card: Card, product: Product, stream_k: bool | None, ggml_type: int) -> tuple[Tile, Split]:
    """A routed tile's `tokens` does not depend on the format, so a block's weights can share routes."""
    return (_decode if product.tokens <= DECODE_TOKENS else _prefill)(card, product, stream_k, layout_of(ggml_type))


@lru_cache(maxsize=4096)
def choose(card: Card, product: Product, stream_k: bool | None, ggml_type: int) -> tuple[Tile, Split]:
    """The default, or what `tritonkern tune` found for this card."""
    tile, split = default_choice(card, product, stream_k, ggml_type)
    # A tuned tile was checked for one format, with its own split.
    if stream_k is None and product.path == "f16":
        if (tuned := read_tuning(card).get(key_of(product, ggml_type, tile))) and tuned.tile:
            return with_tuning(card, product, tile, tuned)
    return tile, split
