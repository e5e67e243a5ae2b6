"""The chunked SSD scan, with the state held on chip.

A first kernel, parallel over chunks, does the work that needs no state. The second walks the chunks of one head.
When that would leave the card idle, sequences are cut into segments. The second kernel then runs twice: without
outputs, to find what each segment adds to the state, and again from the states that those sums give.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.chunks import chunk_mask, chunk_pointers, fade_between, product, running_decay
from tritonkern.recurrent.sequences import count_pieces, find_piece, first_piece, new_results, packed, token_rows
from tritonkern.runtime.launch import card_of, ceil_div, ceil_pow2, launch
from tritonkern.runtime.primitives import activate, await_inputs, narrow
from tritonkern.ssd import tiles
from tritonkern.ssd.gates import skip_arguments, step_size

# The rows of `gates` [chunks, heads, rows, CHUNK]: the running log2 decay; dt; what is left of the old state at each
# token; each token's weight in the new state; and, unless the inputs are bf16, the rounding error of the first row.
DECAY, STEP, FADE, WEIGHT, RESIDUE = map(tl.constexpr, range(5))
GATE_HEADS = tl.constexpr(16)


@triton.jit(do_not_specialize=["sequences", "length", "cu_seqlens"])
def ssd_prepare_kernel(
    dt: tl.tensor, dt_stride: tl.tensor, B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor,
    A: tl.tensor, dt_bias: tl.tensor, gates: tl.tensor, scores: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, dt_low: tl.tensor, dt_high: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, STATE_DIM: tl.constexpr, BLOCK_STATE: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, OPERAND: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    """For one chunk: the gates of GATE_HEADS heads, or the scores B C^T that the heads of one group share."""
    await_inputs()
    chunk, job = tl.program_id(0), tl.program_id(1)
    _, _, end, first = find_piece(cu_seqlens, chunk, sequences, length, CHUNK)
    if first >= end:
        return
    chunk, i = chunk.to(tl.int64), tl.arange(0, CHUNK)
    gate_jobs: tl.constexpr = (HEADS + GATE_HEADS - 1) // GATE_HEADS
    if job < gate_jobs:
        head = job * GATE_HEADS + tl.arange(0, GATE_HEADS)
        has_head, inside = (head < HEADS)[:, None], chunk_mask(end - first, head, HEADS, CHUNK)
        bias = 0.0
        if dt_bias is not None:
            bias = tl.load(dt_bias + head[:, None], has_head, 0.0).to(tl.float32)
        raw_step = tl.load(chunk_pointers(dt, dt_stride, first, head, CHUNK), inside, 0.0).T
        step = tl.where(inside.T, step_size(raw_step, bias, dt_low, dt_high, SOFTPLUS), 0.0)
        decay, residue, later = running_decay(step * tl.load(A + head[:, None], has_head, 0.0).to(tl.float32))
        row = gates + chunk * (HEADS * ROWS * CHUNK) + (head[:, None] * (ROWS * CHUNK) + i[None, :])
        tl.store(row + DECAY * CHUNK, decay, has_head)
        tl.store(row + STEP * CHUNK, step, has_head)
        tl.store(row + FADE * CHUNK, tl.exp2(decay), has_head)
        tl.store(row + WEIGHT * CHUNK, step * tl.exp2(later), has_head)
        if ROWS > RESIDUE:
            tl.store(row + RESIDUE * CHUNK, residue, has_head)
    elif scores is not None:
        group, n = job - gate_jobs, tl.arange(0, BLOCK_STATE)
        has_key = chunk_mask(end - first, n, STATE_DIM, CHUNK)
        keys = tl.load(chunk_pointers(B + group * STATE_DIM, B_stride, first, n, CHUNK), has_key, 0.0)
        queries = tl.load(chunk_pointers(C + group * STATE_DIM, C_stride, first, n, CHUNK), has_key, 0.0)
        square = scores + (chunk * GROUPS + group) * (CHUNK * CHUNK) + (i[:, None] * CHUNK + i[None, :])
        tl.store(square, product(keys, queries.T, None, OPERAND))


@triton.jit(do_not_specialize=["sequences", "length", "segment_length", "cu_seqlens"])
def ssd_scan_kernel(
    x: tl.tensor, x_stride: tl.tensor, B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor,
    z: tl.tensor, z_stride: tl.tensor, D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor,
    gates: tl.tensor, scores: tl.tensor, initial: tl.tensor, sums: tl.tensor, sum_fades: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, segment_length: tl.tensor,
    y: tl.tensor, final: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_STATE: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr,
    OPERAND: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program walks one segment, with BLOCK rows of one head's state.

    If y is None it starts from zero, and writes `sums` and `sum_fades` for a segment that another one follows.
    Tokens are the columns of every product, so that the state is a left operand and stays in registers.
    """
    await_inputs()
    blocks: tl.constexpr = (HEAD_DIM + BLOCK - 1) // BLOCK
    segment, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    sequence, start, end, begin = find_piece(cu_seqlens, segment, sequences, length, segment_length)
    is_last = end - begin <= segment_length
    if ((begin >= end) & (begin != start)) | (is_last & (y is None)):
        return
    stop = begin + tl.minimum(end - begin, segment_length)
    group = head // (HEADS // GROUPS)
    i, p, n = tl.arange(0, CHUNK), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_STATE)
    state_size: tl.constexpr = HEADS * HEAD_DIM * STATE_DIM
    cells = (head * HEAD_DIM + p[:, None]) * STATE_DIM + n[None, :]
    has_cell = (p[:, None] < HEAD_DIM) & (n[None, :] < STATE_DIM)

    # Only whole segments have a sum, so first token // segment_length gives each its own place.
    state, state_fade = tl.zeros((BLOCK, BLOCK_STATE), tl.float32), 1.0
    if y is not None:
        if initial is not None:
            state = tl.load(initial + sequence.to(tl.int64) * state_size + cells, has_cell, 0.0).to(tl.float32)
        for place in range(start // segment_length, begin // segment_length):
            added = tl.load(sums + tl.cast(place, tl.int64) * state_size + cells, has_cell, 0.0)
            state = state * tl.load(sum_fades + place * HEADS + head) + added
        if D is not None:
            skip = tl.load(D + head * D_head_stride + p * D_stride, p < HEAD_DIM).to(tl.float32)

    first_chunk = first_piece(cu_seqlens, sequence, start, length, CHUNK) + (begin - start) // CHUNK
    for index in tl.range(tl.cdiv(stop - begin, CHUNK), num_stages=STAGES):
        first, chunk = begin + index * CHUNK, (first_chunk + index).to(tl.int64)
        row = gates + (chunk * HEADS + head) * (ROWS * CHUNK)
        has_value, has_key = chunk_mask(stop - first, p, HEAD_DIM, CHUNK), chunk_mask(stop - first, n, STATE_DIM, CHUNK)
        chunk_fade = tl.load(row + FADE * CHUNK + CHUNK - 1)
        values = tl.load(chunk_pointers(x + head * HEAD_DIM, x_stride, first, p, CHUNK), has_value, 0.0).T
        keys = tl.load(chunk_pointers(B + group * STATE_DIM, B_stride, first, n, CHUNK), has_key, 0.0)

        if y is not None:
            queries = tl.load(chunk_pointers(C + group * STATE_DIM, C_stride, first, n, CHUNK), has_key, 0.0).T
            if scores is None:
                mix = product(keys, queries, None, OPERAND, FLIP)
            else:
                mix = tl.load(scores + (chunk * GROUPS + group) * (CHUNK * CHUNK) + (i[:, None] * CHUNK + i[None, :]))
            residue = tl.load(row + RESIDUE * CHUNK + i) if ROWS > RESIDUE else None
            mix *= fade_between(tl.load(row + DECAY * CHUNK + i), residue) * tl.load(row + STEP * CHUNK + i)[:, None]

            out = product(state, queries, None, OPERAND, FLIP) * tl.load(row + FADE * CHUNK + i)[None, :]
            if D is not None:
                out += skip[:, None] * values.to(tl.float32)
            out = product(values, mix, out, OPERAND, FLIP).T
            if z is not None:
                gate = tl.load(chunk_pointers(z + head * HEAD_DIM, z_stride, first, p, CHUNK), has_value, 0.0)
                out *= activate(gate.to(tl.float32), "silu")
            target = chunk_pointers(y + head * HEAD_DIM, HEADS * HEAD_DIM, first, p, CHUNK)
            tl.store(target, narrow(out, y.dtype.element_ty), has_value)

        weighted = values.to(tl.float32) * tl.load(row + WEIGHT * CHUNK + i)[None, :]
        state = product(weighted, keys, state * chunk_fade, OPERAND, FLIP)
        state_fade *= chunk_fade

    if y is None:
        own_place = (begin // segment_length).to(tl.int64)
        tl.store(sums + own_place * state_size + cells, state, has_cell)
        tl.store(sum_fades + own_place * HEADS + head, state_fade)
    elif is_last:
        tl.store(final + sequence.to(tl.int64) * state_size + cells, state, has_cell)


def launch_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_limit: Sequence[float],
) -> tuple[Tensor, Tensor]:
    batch, length, heads, head_dim = x.shape
    groups, state_dim = B.shape[2:]
    y, final = new_results(x, cu_seqlens, heads, head_dim, state_dim)
    card = card_of(x)
    tile = tiles.scan_tile(card, x.dtype, heads, head_dim, state_dim)
    programs = heads * ceil_div(head_dim, tile.block)
    segment_length = tiles.segment_length(card, tile, programs, batch * length)
    is_cut = segment_length < length

    operand, rows = (tl.bfloat16, RESIDUE.value) if x.dtype == torch.bfloat16 else (tl.float32, RESIDUE.value + 1)
    chunks, places = count_pieces(x, cu_seqlens, tile.chunk), batch * length // segment_length if is_cut else 0
    gates = final.new_empty((chunks, heads, rows, tile.chunk))
    scores = final.new_empty((chunks, groups, tile.chunk, tile.chunk)) if tile.share_scores else None
    sums, sum_fades = final.new_empty((places, *final.shape[1:])), final.new_empty((places, heads))

    keys, bounds = (*token_rows(B), *token_rows(C)), (packed(cu_seqlens), len(final), length)
    shape = {
        "HEADS": heads, "GROUPS": groups, "STATE_DIM": state_dim, "BLOCK_STATE": max(ceil_pow2(state_dim), 16),
        "CHUNK": tile.chunk, "ROWS": rows, "OPERAND": operand,
    }  # fmt: skip
    launch(
        ssd_prepare_kernel, card, (chunks, ceil_div(heads, GATE_HEADS.value) + groups * tile.share_scores),
        *token_rows(dt), *keys, packed(A), packed(dt_bias), gates, scores, *bounds, *dt_limit,
        **shape, SOFTPLUS=dt_softplus, num_warps=4,
    )  # fmt: skip
    inputs = (*token_rows(x), *keys, *token_rows(z), *skip_arguments(D), gates, scores, packed(initial_state))
    for out, stages in [(None, tile.state_stages)] * is_cut + [(y, tile.stages)]:
        launch(
            ssd_scan_kernel, card, (count_pieces(x, cu_seqlens, segment_length) * programs,),
            *inputs, sums, sum_fades, *bounds, segment_length, out, final,
            **shape, HEAD_DIM=head_dim, BLOCK=tile.block, FLIP=tile.flip, STAGES=stages,
            num_warps=tile.warps, num_stages=1,
        )  # fmt: skip
    return y, final
