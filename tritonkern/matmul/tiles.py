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

    def options(self, card: Card) -> dict[str, Any]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if card.family == "cdna":
            options["matrix_instr_nonkdim"] = 16
        return options


def prefers_vendor_gemm(card: Card, tokens: int) -> bool:
    return False


def choose_tile(card: Card, tokens: int, activations: str | None) -> Tile:
    size = next((size for size in (16, 32, 64) if tokens <= size), 128)
    return Tile(
        size,
        64 if size <= 64 else 128,
        32 if activations else 128 if size <= 64 else 64,
        4,
        2 if card.backend == "hip" else 3,
        2,
    )


def choose_split(
    card: Card, tile: Tile, tokens: int, tiles: int, columns: int, routed: bool, stream_k: bool | None
) -> Split:
    if not stream_k:
        return Split()
    return Split(parts=2) if routed and tokens <= DECODE_TOKENS else Split(programs=card.units * tile.resident)
