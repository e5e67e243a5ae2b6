"""Choose a matmul's tile, and how K is split, from sizes that the host knows."""

from typing import Any, NamedTuple

from tritonkern.matmul.stream_k import Split
from tritonkern.runtime.card import Card
from tritonkern.runtime.launch import ceil_div

DECODE_TOKENS = 64
# Token counts that between them reach every variant.
TOKEN_BUCKETS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)


class Tile(NamedTuple):
    """`rows` of the weight by `tokens`, `depth` of K at a step. `resident` programs fit a compute unit at once."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    resident: int
    slices: int = 0

    def options(self, card: Card) -> dict[str, Any]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if card.family == "cdna":
            options["matrix_instr_nonkdim"] = 16
        return options


def prefers_vendor_gemm(card: Card, tokens: int) -> bool:
    return card.family == "hopper" and tokens >= 1024


def choose_tile(card: Card, tokens: int, per_expert: int, activations: str | None) -> Tile:
    if activations:
        return Tile(64, 64, 32, 4, 2, 2)
    if card.family != "hopper":
        size = next((size for size in (16, 32, 64) if per_expert <= size), 128)
        return Tile(size, 64 if size <= 64 else 128, 128 if size <= 64 else 64, 4 if size <= 64 else 8, 2, 2)
    if tokens <= DECODE_TOKENS:
        return Tile(8 if per_expert <= 8 else 16 if per_expert <= 16 else 32, 32, 512, 4, 3, 4, 4)
    if per_expert > 200:
        return Tile(256, 128, 64, 8, 3, 1)
    return Tile(32 if per_expert <= 26 else 64 if per_expert <= 56 else 128, 128, 64, 4, 4, 2)


def choose_split(
    card: Card, tile: Tile, tokens: int, tiles: int, columns: int, routed: bool, stream_k: bool | None
) -> Split:
    programs = card.units * tile.resident
    if stream_k is None and tokens > DECODE_TOKENS and not routed:
        stream_k = (ceil_div(tiles, programs) - 1.04 * tiles / programs) * columns > 768
    if not stream_k:
        return Split()
    return Split(parts=2) if tokens <= DECODE_TOKENS else Split(programs=programs)
