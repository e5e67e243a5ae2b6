"""NVIDIA only: the delta scan's tile rule, and two tricks for Hopper.

UNDECAYED leaves the decays out of the triangular system and applies them to its solution, which takes fewer registers.
It is for bf16 inputs with unit keys and beta at most 1: otherwise the solution without decays can overflow.

Overlapped phases take one long sequence in two ranges of chunks. Through programmatic dependent launch (PDL), the
second is prepared on the SMs that the first one's scan leaves idle. That scan has already waited for the inputs, so the
second prepare kernel does not wait for it: the one exception to calling `pdl_wait` first. One extra program does wait,
so that the kernel cannot end before that scan, whose state the next scan reads.
"""

import triton
import triton.language as tl

from tritonkern.delta.gates import COUPLING, LOG2_DECAY, QUERY_SIZE, RATE, TO_END
from tritonkern.delta.inverse import invert_triangular
from tritonkern.delta.tiles import DeltaTile, with_prepare_tile
from tritonkern.recurrent.chunks import chunk_dot, decay_matrix
from tritonkern.recurrent.nvidia import chunk_tile
from tritonkern.recurrent.tiles import ChunkTile, fit_block, fit_tile
from tritonkern.runtime.device import DeviceProps

# With fewer chunks, a second phase saves less than its launches cost.
MIN_CHUNKS_TO_OVERLAP = 24
# Scanning a chunk takes about this many times as long as preparing it on the whole GPU.
SCAN_OVER_PREPARE_TIME = 2


def scan_tile(
    props: DeviceProps, is_bf16: bool, key_dim: int, value_dim: int, is_bounded: bool, varlen_sequences: int
) -> DeltaTile:
    """`is_bounded` says that the kernel itself gives the keys unit length and keeps beta below 1."""
    if props.family != "hopper" or not is_bf16 or key_dim > 128:
        return with_prepare_tile(chunk_tile(props, is_bf16, key_dim, value_dim), key_dim)
    # Many sequences give programs to spare, and with chunks of 32 two scan programs fit on an SM.
    has_many = varlen_sequences >= 4
    scan = ChunkTile(chunk=32 if has_many else 64, block_v=64, block_k=128, warps=4, stages=3, use_tma=True)
    scan = fit_tile(scan, key_dim, value_dim)
    if has_many:
        return DeltaTile(scan, fit_block(32, key_dim), prepare_warps=2, undecayed=is_bounded)
    tile = DeltaTile(scan, fit_block(64, key_dim), prepare_warps=4, overlap_phases=props.uses_pdl)
    # Three prepare programs of 168 registers a thread fit on an SM.
    return tile._replace(prepare_block_k=scan.block_k, undecayed=True, prepare_registers=168) if is_bounded else tile


def phases(props: DeviceProps, sequences: int, programs: int, chunks: int) -> list[tuple[int, int]]:
    """Each phase's first chunk and end, for a scan of `programs` programs."""
    ratio = SCAN_OVER_PREPARE_TIME * max(1 - programs / props.num_cus, 0)  # of the second phase's chunks to the first's
    second = int(chunks * ratio / (1 + ratio))
    if sequences > 1 or chunks < MIN_CHUNKS_TO_OVERLAP or second < MIN_CHUNKS_TO_OVERLAP // 4:
        return [(0, chunks)]
    return [(0, chunks - second), (chunks - second, chunks)]


@triton.jit
def solve_undecayed(
    gram: tl.tensor, qk: tl.tensor, row: tl.tensor, CHUNK: tl.constexpr, DOT_DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The system's inverse, the weight of each solved key, and the scores. `row` points at the head's gates."""
    inverse = invert_triangular(gram.to(tl.float32) * tl.load(row + COUPLING * CHUNK)[None, :], DOT_DTYPE)
    weight = tl.load(row + RATE * CHUNK)[:, None]
    mix = chunk_dot(inverse, qk, None, DOT_DTYPE) * decay_matrix(tl.load(row + LOG2_DECAY * CHUNK), None, True)
    mix *= weight * tl.load(row + QUERY_SIZE * CHUNK)[None, :]
    weight *= tl.load(row + TO_END * CHUNK)[:, None]
    return inverse, weight, mix
