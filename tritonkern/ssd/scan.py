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

from tritonkern.recurrent.blocks import (
    load_scratch,
    load_tokens,
    scratch_blocks,
    store_scratch,
    store_tokens,
    token_blocks,
)
from tritonkern.recurrent.chunks import fade_between, matrix_options, product, running_decay
from tritonkern.recurrent.sequences import count_pieces, find_piece, first_piece, new_results, packed, token_rows
from tritonkern.runtime.launch import card_of, ceil_div, ceil_pow2, launch
from tritonkern.runtime.primitives import activate, await_inputs
from tritonkern.ssd import tiles
from tritonkern.ssd.gates import skip_arguments, step_size

# The rows of `gates` [chunks, heads, ROWS, CHUNK]: the running log2 decay; dt; each token's weight in the new state;
# and the rounding error of the first row.
DECAY, STEP, WEIGHT, RESIDUE, ROWS = map(tl.constexpr, range(5))
GATE_HEADS = tl.constexpr(16)


@triton.jit(do_not_specialize=["sequences", "length", "cu_seqlens"])
def ssd_prepare_kernel(
    dt: tl.tensor, dt_stride: tl.tensor, B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor,
    A: tl.tensor, dt_bias: tl.tensor, gates: tl.tensor, scores: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, dt_low: tl.tensor, dt_high: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, STATE_DIM: tl.constexpr, BLOCK_STATE: tl.constexpr,
    CHUNK: tl.constexpr, OPERAND: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    """For one chunk: the gates of GATE_HEADS heads, or the scores B C^T that the heads of one group share."""
    await_inputs()
    chunk, job = tl.program_id(0), tl.program_id(1)
    _, _, end, first = find_piece(cu_seqlens, chunk, sequences, length, CHUNK)
    if first >= end:
        return
    gate_jobs: tl.constexpr = (HEADS + GATE_HEADS - 1) // GATE_HEADS
    if job < gate_jobs:
        head, i = job * GATE_HEADS + tl.arange(0, GATE_HEADS)[:, None], tl.arange(0, CHUNK)[None, :]
        has_head, bias = head < HEADS, 0.0
        if dt_bias is not None:
            bias = tl.load(dt_bias + head, has_head, 0.0).to(tl.float32)
        raw_step = load_tokens(dt, dt_stride, first, end, 0, job * GATE_HEADS, HEADS, CHUNK, GATE_HEADS).T
        step = tl.where(i < end - first, step_size(raw_step, bias, dt_low, dt_high, SOFTPLUS), 0.0)
        rate = tl.load(A + head, has_head, 0.0).to(tl.float32)
        decay, residue, later = running_decay(step * rate, OPERAND == tl.float32)
        row = gates + chunk.to(tl.int64) * (HEADS * ROWS * CHUNK) + (head * (ROWS * CHUNK) + i)
        tl.store(row + DECAY * CHUNK, decay, has_head)
        tl.store(row + STEP * CHUNK, step, has_head)
        tl.store(row + WEIGHT * CHUNK, step * tl.exp2(later), has_head)
        if OPERAND == tl.float32:
            tl.store(row + RESIDUE * CHUNK, residue, has_head)
    elif scores is not None:
        group = job - gate_jobs
        keys = load_tokens(B, B_stride, first, end, group, 0, STATE_DIM, CHUNK, BLOCK_STATE)
        queries = load_tokens(C, C_stride, first, end, group, 0, STATE_DIM, CHUNK, BLOCK_STATE)
        store_scratch(scores, chunk * GROUPS + group, product(keys, queries.T, None, OPERAND))


@triton.jit(do_not_specialize=["sequences", "length", "segment_length", "cu_seqlens"])
def ssd_scan_kernel(
    B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    z: tl.tensor, z_stride: tl.tensor, D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor,
    gates: tl.tensor, gate_blocks: tl.tensor, scores: tl.tensor, initial: tl.tensor, sums: tl.tensor, sum_fades: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, segment_length: tl.tensor,
    y: tl.tensor, y_stride: tl.tensor, final: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_STATE: tl.constexpr, CHUNK: tl.constexpr,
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
    group, column = head // (HEADS // GROUPS), tl.program_id(0) % blocks * BLOCK
    p, n = column + tl.arange(0, BLOCK), tl.arange(0, BLOCK_STATE)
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
        first, chunk = begin + index * CHUNK, first_chunk + index
        chunk_fade = tl.exp2(tl.load(gates + (chunk * HEADS + head).to(tl.int64) * (ROWS * CHUNK) + CHUNK - 1))
        rows = load_scratch(gate_blocks, chunk * HEADS + head, ROWS, CHUNK)
        even, odd = tl.split(tl.reshape(rows.T, (CHUNK, 2, 2)))
        decay, weight = tl.split(even)
        step, residue = tl.split(odd)
        values = load_tokens(x, x_stride, first, stop, head, column, HEAD_DIM, CHUNK, BLOCK).T
        keys = load_tokens(B, B_stride, first, stop, group, 0, STATE_DIM, CHUNK, BLOCK_STATE)

        if y is not None:
            queries = load_tokens(C, C_stride, first, stop, group, 0, STATE_DIM, CHUNK, BLOCK_STATE).T
            if scores is None:
                mix = product(keys, queries, None, OPERAND, FLIP)
            else:
                mix = load_scratch(scores, chunk * GROUPS + group, CHUNK, CHUNK)
            mix *= fade_between(decay, residue if OPERAND == tl.float32 else None).T * step[:, None]

            out = product(state, queries, None, OPERAND, FLIP) * tl.exp2(decay)[None, :]
            if D is not None:
                out += skip[:, None] * values.to(tl.float32)
            out = product(values, mix, out, OPERAND, FLIP).T
            if z is not None:
                gate = load_tokens(z, z_stride, first, stop, head, column, HEAD_DIM, CHUNK, BLOCK)
                out *= activate(gate.to(tl.float32), "silu")
            store_tokens(y, y_stride, first, stop, head, column, HEAD_DIM, out)

        state = product(values.to(tl.float32) * weight[None, :], keys, state * chunk_fade, OPERAND, FLIP)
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

    operand = tl.bfloat16 if x.dtype == torch.bfloat16 else tl.float32
    chunks, places = count_pieces(x, cu_seqlens, tile.chunk), batch * length // segment_length if is_cut else 0
    gates = final.new_empty((chunks, heads, ROWS.value, tile.chunk))
    scores = final.new_empty((chunks, groups, tile.chunk, tile.chunk)) if tile.share_scores else None
    sums, sum_fades = final.new_empty((places, *final.shape[1:])), final.new_empty((places, heads))

    block_state = max(ceil_pow2(state_dim), 16)
    keys = [part for each in (B, C) for part in token_blocks(each, tile.chunk, block_state, tile.descriptors)]
    values = [part for each in (x, z) for part in token_blocks(each, tile.chunk, tile.block, tile.descriptors)]
    bounds = (packed(cu_seqlens), len(final), length)
    shape = {
        "HEADS": heads, "GROUPS": groups, "STATE_DIM": state_dim, "BLOCK_STATE": block_state,
        "CHUNK": tile.chunk, "OPERAND": operand,
    }  # fmt: skip
    launch(
        ssd_prepare_kernel, card, (chunks, ceil_div(heads, GATE_HEADS.value) + groups * tile.share_scores),
        *token_rows(dt), *keys, packed(A), packed(dt_bias), gates, scores, *bounds, *dt_limit,
        **shape, SOFTPLUS=dt_softplus, num_warps=4, **matrix_options(card),
    )  # fmt: skip
    prepared = (
        gates,
        scratch_blocks(gates, ROWS.value, tile.descriptors),
        scratch_blocks(scores, tile.chunk, tile.descriptors),
    )
    inputs = (*keys, *values, *skip_arguments(D), *prepared, packed(initial_state), sums, sum_fades, *bounds)
    for out, stages in [(None, tile.state_stages)] * is_cut + [(y, tile.stages)]:
        launch(
            ssd_scan_kernel, card, (count_pieces(x, cu_seqlens, segment_length) * programs,),
            *inputs, segment_length, *token_blocks(out, tile.chunk, tile.block, tile.descriptors), final,
            **shape, HEAD_DIM=head_dim, BLOCK=tile.block, FLIP=tile.flip, STAGES=stages, num_warps=tile.warps, **matrix_options(card),
        )  # fmt: skip
    return y, final
