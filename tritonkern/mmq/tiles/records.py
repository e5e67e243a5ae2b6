"""What a tile is chosen for, and what the choice is."""

from typing import Any, NamedTuple

from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import ceil_div, ceil_pow2

DECODE_TOKENS = 64
# Token counts that between them reach every variant.
TOKEN_BUCKETS = tuple(1 << power for power in range(15))
# An output row of fewer values can be small by chance, and 16-bit products would then miss its relative error.
FEW_ROWS = 64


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

    def options(self, props: DeviceProps, integers: bool = False) -> dict[str, Any]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if props.family == "cdna":  # one instruction for every tile; a step of int8 is too shallow to pack two
            options |= {"matrix_instr_nonkdim": 16, "kpack": 1 if integers else 2}
        return options | {"maxnreg": self.registers} if self.registers else options

    def summing_warps(self, props: DeviceProps) -> int:
        return 1 if self.rows <= 16 else 8 if props.family == "hopper" and self.rows >= 64 else 4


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


def path_of(activations: str | None, rows: int) -> str:
    return "f32" if rows < FEW_ROWS else activations or "f16"
