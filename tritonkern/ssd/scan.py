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
from tritonkern.recurrent.chunks import fade_between, product, running_decay
from tritonkern.recurrent.rescan import rescan_grid
from tritonkern.recurrent.sequences import (
    count_packed,
    count_pieces,
    find_piece,
    first_piece,
    new_results,
    packed,
    token_rows,
)
from tritonkern.recurrent.state import advance_state, inner_products, load_keys, load_state, store_state
from tritonkern.recurrent.tiles import matrix_options, rescan_warps
from tritonkern.runtime.lang.amd import chained
from tritonkern.runtime.lang.common import activate
from tritonkern.runtime.lang.nvidia import drop_pipeline_buffer, pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of
from tritonkern.ssd import tiles
from tritonkern.ssd.gates import skip_arguments, step_size
from tritonkern.ssd.rescan import ssd_rescan_kernel

# The rows of `gates` [chunks, heads, ROWS, CHUNK]: the running log2 decay; dt; each token's weight in the new state;
# and the rounding error of the first row. An EARLY walk, which is for bf16, has 2^decay in the last row.
DECAY, STEP, WEIGHT, RESIDUE, ROWS = map(tl.constexpr, range(5))
FADE = RESIDUE
GATE_HEADS = tl.constexpr(16)


@triton.jit(do_not_specialize=["sequences", "length", "cu_seqlens", "dt", "dt_stride"])
def ssd_prepare_kernel(
    dt: tl.tensor, dt_stride: tl.tensor, B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor,
    A: tl.tensor, dt_bias: tl.tensor, gates: tl.tensor, scores: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, dt_low: tl.tensor, dt_high: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, STATE_DIM: tl.constexpr, SLICE: tl.constexpr,
    CHUNK: tl.constexpr, OPERAND: tl.constexpr, EARLY: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    """For one chunk: the gates of GATE_HEADS heads, or the scores B C^T that the heads of one group share."""
    pdl_wait()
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
        decay, residue, later = running_decay(step * rate, OPERAND.is_fp32())
        row = gates + chunk.to(tl.int64) * (HEADS * ROWS * CHUNK) + (head * (ROWS * CHUNK) + i)
        tl.store(row + DECAY * CHUNK, decay, has_head)
        tl.store(row + STEP * CHUNK, step, has_head)
        tl.store(row + WEIGHT * CHUNK, step * tl.exp2(later), has_head)
        if EARLY:
            tl.store(row + FADE * CHUNK, tl.exp2(decay), has_head)
        elif OPERAND.is_fp32():
            tl.store(row + RESIDUE * CHUNK, residue, has_head)
    elif scores is not None:
        group = job - gate_jobs
        keys = load_keys(B, B_stride, first, end, group, STATE_DIM, CHUNK, SLICE)
        queries = load_keys(C, C_stride, first, end, group, STATE_DIM, CHUNK, SLICE)
        store_scratch(scores, chunk * GROUPS + group, inner_products(keys, queries, OPERAND))


@triton.jit(do_not_specialize=["sequences", "length", "segment_length", "cu_seqlens"])
def ssd_scan_kernel(
    B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    z: tl.tensor, z_stride: tl.tensor, D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor,
    gates: tl.tensor, gate_blocks: tl.tensor, scores: tl.tensor,
    initial: tl.tensor, sums: tl.tensor, sum_fades: tl.tensor, final: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, segment_length: tl.tensor,
    y: tl.tensor, y_stride: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr, SLICE: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, OPERAND: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program walks one segment, with BLOCK rows of one head's state.

    If y is None it starts from zero, and writes `sums` and `sum_fades` for a segment that another one follows.
    Tokens are the columns of every product, so that the state is a left operand and stays in registers.
    """
    pdl_wait()
    blocks: tl.constexpr = (HEAD_DIM + BLOCK - 1) // BLOCK
    segment, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    sequence, start, end, begin = find_piece(cu_seqlens, segment, sequences, length, segment_length)
    is_last = end - begin <= segment_length
    if ((begin >= end) & (begin != start)) | (is_last & (y is None)):
        return
    stop = begin + tl.minimum(end - begin, segment_length)
    group, column = head // (HEADS // GROUPS), tl.program_id(0) % blocks * BLOCK
    p = column + tl.arange(0, BLOCK)

    # Only whole segments have a sum, so first token // segment_length gives each its own place.
    state = load_state(None if y is None else initial, sequence * HEADS + head, p, HEAD_DIM, STATE_DIM, SLICE, True)
    state_fade = 1.0
    if y is not None:
        for earlier in range(start // segment_length, begin // segment_length):
            place = earlier * HEADS + head
            state = _join(
                state, tl.load(sum_fades + place), load_state(sums, place, p, HEAD_DIM, STATE_DIM, SLICE, True)
            )
        if D is not None:
            skip = tl.load(D + head * D_head_stride + p * D_stride, p < HEAD_DIM).to(tl.float32)

    first_chunk = first_piece(cu_seqlens, sequence, start, length, CHUNK) + (begin - start) // CHUNK
    for index in tl.range(tl.cdiv(stop - begin, CHUNK), num_stages=STAGES):
        first, chunk = begin + index * CHUNK, first_chunk + index
        place = chunk * HEADS + head
        row_ends = gates + place.to(tl.int64) * (ROWS * CHUNK) + CHUNK - 1
        if EARLY:
            # There are registers for only two rows at a time.
            chunk_fade = tl.load(row_ends + FADE * CHUNK)
            weight, fade = tl.split(load_scratch(gate_blocks, 2 * place + 1, 2, CHUNK).T)
        else:
            chunk_fade = tl.exp2(tl.load(row_ends + DECAY * CHUNK))
            even, odd = tl.split(tl.reshape(load_scratch(gate_blocks, place, ROWS, CHUNK).T, (CHUNK, 2, 2)))
            decay, weight = tl.split(even)
            step, residue = tl.split(odd)
        values = load_tokens(x, x_stride, first, stop, head, column, HEAD_DIM, CHUNK, BLOCK).T
        keys = load_keys(B, B_stride, first, stop, group, STATE_DIM, CHUNK, SLICE)
        weighted = values.to(tl.float32) * weight[None, :]

        if y is not None:
            queries = load_keys(C, C_stride, first, stop, group, STATE_DIM, CHUNK, SLICE)
            if scores is None:
                mix = inner_products(keys, queries, OPERAND)
            else:
                mix = load_scratch(scores, chunk * GROUPS + group, CHUNK, CHUNK)
            if not EARLY:
                mix *= fade_between(decay, residue if OPERAND.is_fp32() else None) * step[:, None]
            out = inner_products(state, queries, OPERAND) * (fade if EARLY else tl.exp2(decay))[None, :]
            if D is not None:
                out += skip[:, None] * values.to(tl.float32)
            if EARLY:
                # The matrix units update the state while the scores are weighed. They finish before the next product.
                state = advance_state(state, chunk_fade, weighted, keys, OPERAND)
                decay, step = tl.split(load_scratch(gate_blocks, 2 * place, 2, CHUNK).T)
                mix *= fade_between(decay, None, LEAN=True) * step[:, None]
                drop_pipeline_buffer(keys + queries)
            out = product(values, mix, out, OPERAND)
            weighted, out = chained(weighted, out), out.T
            if z is not None:
                gate = load_tokens(z, z_stride, first, stop, head, column, HEAD_DIM, CHUNK, BLOCK)
                out *= activate(gate.to(tl.float32), "silu")
            store_tokens(y, y_stride, first, stop, head, column, HEAD_DIM, out)

        if y is None or not EARLY:
            state = advance_state(state, chunk_fade, weighted, keys, OPERAND)
        state_fade *= chunk_fade

    if y is None:
        own_place = begin // segment_length * HEADS + head
        store_state(sums, own_place, p, state, HEAD_DIM, STATE_DIM, SLICE, True)
        tl.store(sum_fades + own_place, state_fade)
    elif is_last:
        store_state(final, sequence * HEADS + head, p, state, HEAD_DIM, STATE_DIM, SLICE, True)


@triton.jit
def _join(state: tl.tuple, fade: tl.tensor, added: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for part in tl.static_range(len(state)):
        result += (state[part] * fade + added[part],)
    return result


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
    props, is_bf16 = props_of(x), x.dtype == torch.bfloat16
    tile = tiles.scan_tile(props, is_bf16, heads, head_dim, state_dim, count_packed(cu_seqlens))
    walk, programs = tile.walk, heads * ceil_div(head_dim, tile.walk.block)
    segment_length = tiles.segment_length(props, tile, batch * programs, len(final) * programs, length)
    is_cut = segment_length < length

    chunks, places = count_pieces(x, cu_seqlens, walk.chunk), batch * length // segment_length if is_cut else 0
    gates = final.new_empty((chunks, heads, ROWS.value, walk.chunk))
    scores = final.new_empty((chunks, groups, walk.chunk, walk.chunk)) if tile.share_scores else None
    sums, sum_fades = final.new_empty((places, *final.shape[1:])), final.new_empty((places, heads))

    x_rows, dt_rows, B_rows, C_rows, z_rows = map(token_rows, (x, dt, B, C, z))
    A, dt_bias, initial_state = A.contiguous(), packed(dt_bias), packed(initial_state)
    keys = [arg for t in (B_rows, C_rows) for arg in token_blocks(t, walk.chunk, walk.key_slice, walk.descriptors)]
    values = [arg for t in (x_rows, z_rows) for arg in token_blocks(t, walk.chunk, walk.block, walk.descriptors)]
    bounds = (packed(cu_seqlens), len(final), length)
    shape = {
        "HEADS": heads, "GROUPS": groups, "STATE_DIM": state_dim, "SLICE": walk.key_slice, "CHUNK": walk.chunk,
        "OPERAND": tl.bfloat16 if is_bf16 else tl.float32, "EARLY": tile.early, **matrix_options(props),
    }  # fmt: skip
    launch(
        ssd_prepare_kernel, props, (chunks, ceil_div(heads, GATE_HEADS.value) + groups * tile.share_scores),
        *dt_rows, *keys, A, dt_bias, gates, scores, *bounds, *dt_limit,
        **shape, SOFTPLUS=dt_softplus, num_warps=4,
    )  # fmt: skip
    gate_rows = 2 if tile.early else ROWS.value
    inputs = (
        *keys, *values, *skip_arguments(D), gates, scratch_blocks(gates, gate_rows, walk.descriptors),
        scratch_blocks(scores, walk.chunk, walk.descriptors), initial_state, sums, sum_fades, final, *bounds,
    )  # fmt: skip
    for out, stages in [(None, tile.sum_stages)] * is_cut + [(y, walk.stages)]:
        launch(
            ssd_scan_kernel, props, (count_pieces(x, cu_seqlens, segment_length) * programs,),
            *inputs, segment_length, *token_blocks(token_rows(out), walk.chunk, walk.block, walk.descriptors),
            **shape, HEAD_DIM=head_dim, BLOCK=walk.block, STAGES=stages, num_warps=walk.warps,
        )  # fmt: skip
    launch(
        ssd_rescan_kernel, props, rescan_grid(len(final), heads, head_dim),
        *x_rows, *dt_rows, *B_rows, *C_rows, *z_rows, *skip_arguments(D), A, dt_bias, initial_state, final, y,
        *bounds, *dt_limit,
        HEADS=heads, GROUPS=groups, HEAD_DIM=head_dim, STATE_DIM=state_dim, BLOCK_STATE=ceil_pow2(state_dim),
        SOFTPLUS=dt_softplus, num_warps=rescan_warps(props, state_dim), num_stages=1,
    )  # fmt: skip
    return y, final
