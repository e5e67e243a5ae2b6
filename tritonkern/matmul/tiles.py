"""Choose a matmul's tile, and how K is split, from sizes that the host knows.

Hopper's choices are measured. AMD's come from its machine code: the largest tiles that spill no registers.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from tritonkern.matmul.stream_k import Split
from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import ceil_div

DECODE_TOKENS = 64
# Token counts that between them reach every variant.
TOKEN_BUCKETS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
# An output row of fewer values can be small by chance, and 16-bit products would then miss its relative error.
FEW_ROWS = 64


class Tile(NamedTuple):
    """`rows` of the weight by `tokens`, `depth` of K at a step. `resident` programs fit a compute unit at once.

    With `slices`, each warp takes its own slice of a step. `run` rows are read as one piece: a whole panel where
    weights are decoded in the matrix instruction's layout, and one row where they pass through LDS.
    """

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    resident: int
    slices: int = 0
    run: int = 16

    def options(self, card: Card) -> dict[str, Any]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if card.family == "cdna":  # one instruction for every tile, with 8 values of K to a lane
            options |= {"matrix_instr_nonkdim": 16, "kpack": 2}
        return options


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


_CDNA = (Tile(32, 128, 64, 4, 2, 3, 0, 1), Tile(64, 128, 64, 4, 2, 2, 0, 1), Tile(128, 128, 64, 4, 2, 2, 0, 1))
_RDNA = (Tile(32, 128, 32, 4, 2, 4, 0, 1), Tile(64, 128, 32, 4, 2, 4, 0, 1), Tile(128, 128, 32, 8, 2, 2, 0, 1))
_PREFILL = {
    "hopper": (
        Tile(32, 128, 64, 4, 4, 3),
        Tile(64, 128, 64, 4, 4, 2),
        Tile(128, 128, 64, 4, 3, 2),
        Tile(256, 128, 64, 8, 3, 1),
    ),
    "cdna": _CDNA,
    "rdna": _RDNA,
    "other": _CDNA,
}


def path_of(activations: str | None, rows: int) -> str:
    return "f32" if rows < FEW_ROWS else activations or "f16"


def prefers_vendor_gemm(card: Card, tokens: int) -> bool:
    """Whether it is faster to expand a weight to bf16 and call the vendor's GEMM."""
    return card.family == "hopper" and tokens >= 1024


def _decode_tile(card: Card, product: Product) -> Tile:
    """Only `tokens` and `rows` may depend on the number of tokens. Neither changes the order of a sum."""
    sizes = (8, 16, 32) if card.family == "hopper" else (16, 32)
    tokens = next((size for size in sizes if product.per_expert <= size), sizes[-1])
    stages = {"hopper": 3, "rdna": 1}.get(card.family, 2)
    return Tile(tokens, 32, 512, 4, stages, 4, 4)


def _choose_tile(card: Card, product: Product) -> Tile:
    if product.path == "f32":
        return Tile(16, 16, 32, 2, 2, 4)
    if product.path == "q8_1":
        return Tile(16 if product.per_expert <= 16 else 64, 64, 32, 4, 2, 2)
    if product.tokens <= DECODE_TOKENS:
        return _decode_tile(card, product)
    # Experts get more or fewer slots than their mean, by about its square root.
    usual = product.per_expert + (1.5 * product.per_expert**0.5 if product.experts else 0)
    tiles = _PREFILL[card.family]
    return next((tile for tile in tiles if usual <= tile.tokens), tiles[-1])


def _choose_split(card: Card, product: Product, tile: Tile, stream_k: bool | None) -> Split:
    programs = card.units * tile.resident
    if product.tokens <= DECODE_TOKENS:
        parts = 1 if product.experts else 2 * card.units // ceil_div(product.rows, 16)
        parts = min(parts, product.columns // (4 * tile.depth))
        return Split(parts=max(parts, 2)) if stream_k or (stream_k is None and parts > 1) else Split()
    if stream_k is None and not product.experts:
        waves = ceil_div(product.tokens, tile.tokens) * ceil_div(product.rows, tile.rows) / programs
        stream_k = (-(-waves // 1) - 1.04 * waves) * product.columns > 768
    return Split(programs=programs) if stream_k else Split()


@lru_cache(maxsize=4096)
def choose(card: Card, product: Product, stream_k: bool | None) -> tuple[Tile, Split]:
    """The tile's `tokens` does not depend on the weight's rows or columns, so several weights can share routes."""
    tile = _choose_tile(card, product)
    return tile, _choose_split(card, product, tile, stream_k)
