"""What a tile is chosen for, and what the choice is."""

from typing import NamedTuple

from tritonkern.runtime.launch import ceil_div, ceil_pow2

# Up to this many tokens a GEMM counts as decoding, and is batch-invariant.
DECODE_TOKENS = 64
# Token counts that between them reach every compiled variant.
TOKEN_BUCKETS = tuple(1 << power for power in range(15))
# A smaller N is computed in float32. With so few outputs, cancellation could exceed fp16's tolerance for a row.
MIN_F16_N = 64


class Gemm(NamedTuple):
    """`tokens` times `top_k` output rows, spread over `experts` weights of [n, k]. A dense GEMM has 0 experts."""

    tokens: int
    top_k: int
    experts: int
    n: int
    k: int
    compute_dtype: str  # what the matrix instruction multiplies: "f16", "q8_1" or "f32"

    @property
    def m_per_expert(self) -> int:
        """On average. For a dense GEMM it is M."""
        return ceil_div(self.tokens * self.top_k, max(self.experts, 1))

    @property
    def bucket(self) -> "Gemm":
        """With the tokens rounded up to one of TOKEN_BUCKETS, for choices that compile a new variant."""
        return self._replace(tokens=ceil_pow2(self.tokens))


def compute_dtype_of(activations: str | None, n: int) -> str:
    return "f32" if n < MIN_F16_N else activations or "f16"


class TileConstants(NamedTuple):
    """A `Tile` as the kernels' constexpr TILE. It leaves out what need not compile a new variant."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    EVEN_K: bool  # BLOCK_K divides K, so loads need no mask along K
    NUM_STAGES: int
    SLICED_K: int
    ROW_RUN: int
    SERIAL_SPLIT_K: int
    ALONE_ON_CU: bool
    PREFETCH: bool


class Tile(NamedTuple):
    block_m: int  # tokens
    block_n: int  # weight rows
    block_k: int
    num_warps: int
    num_stages: int
    occupancy: int  # the programs that fit a CU at once
    sliced_k: int = 0  # how many warps divide each step's K; 0 is no sliced-K
    # Adjacent weight rows that are loaded as one run. A whole panel of 16 suits weights that are dequantized in the
    # matrix instruction's layout, and 1 suits those that pass through LDS.
    row_run: int = 16
    # The rest is for Hopper.
    prefetch: int = 0  # how much of K is fetched while the previous kernel runs, in 1 / PREFETCH_STEPS
    max_registers: int = 0  # for a thread; 0 is no limit
    serial_split_k: int = 1  # the split-K partial sums that one program computes, one after the other

    def constants(self, k: int) -> TileConstants:
        return TileConstants(
            BLOCK_M=self.block_m,
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            EVEN_K=k % self.block_k == 0,
            NUM_STAGES=self.num_stages,
            SLICED_K=self.sliced_k,
            ROW_RUN=min(self.row_run, self.block_n),
            SERIAL_SPLIT_K=self.serial_split_k,
            ALONE_ON_CU=self.occupancy == 1,
            PREFETCH=self.prefetch > 0,
        )
