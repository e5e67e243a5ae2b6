"""The chunked SSD scan, for prefill. For each head, with a state S [head_dim, state_dim], it computes

    S    = exp(dt[t] * A) * S + dt[t] * x[t] B[t]^T
    y[t] = (S C[t] + D * x[t]) * silu(z[t])

x, z and y are [batch, T, heads, head_dim], dt is [batch, T, heads], and B and C are [batch, T, groups, state_dim]. The
heads of a group share B and C. The code uses linear attention's names: x is the values, B the keys and C the queries.

Tokens are taken CHUNK at a time, which turns the recurrence into dots. Let L[i] be the sum of dt * A over the chunk up
to and including token i, in log2, and let S be the state before the chunk. Then, before D and z,

    y[i] = 2^L[i] * S C[i]  +  sum over j <= i of x[j] * mix[j, i]
    mix[j, i] = (B[j] . C[i]) * 2^(L[i] - L[j]) * dt[j]
    next S = 2^L[last] * S  +  sum over j of x[j] B[j]^T * dt[j] * 2^(L[last] - L[j])

The launches are:

1. ssd_prepare_kernel, parallel over chunks: what needs no state, which is dt, L (see gates.py) and the scores B C^T.
2. ssd_scan_kernel without outputs, only if there are too few heads and sequences to fill the GPU. Sequences are then
   split into segments, and this segment-sum pass finds what each adds to the state, and its total decay.
3. ssd_scan_kernel, the inter-chunk scan: sequential over a segment's chunks, with S in registers. An unsplit sequence
   is one segment. Its time is bound by what one CU does for a chunk.
4. ssd_rescan_kernel, which has work only if a sequence holds a NaN or an infinity.

EARLY_UPDATE is False except on Hopper (nvidia.py), and `pdl_wait` is empty on AMD.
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
from tritonkern.recurrent.chunks import chunk_dot, cumulative_decay, decay_matrix
from tritonkern.recurrent.rescan import rescan_grid
from tritonkern.recurrent.sequences import (
    contiguous_or_none,
    count_chunks,
    count_varlen,
    find_chunk,
    first_chunk_index,
    new_results,
    token_rows,
)
from tritonkern.recurrent.state import advance_state, inner_products, load_keys, load_state, store_state
from tritonkern.recurrent.tiles import mfma_options, rescan_warps
from tritonkern.runtime.lang.amd import chained
from tritonkern.runtime.lang.common import activate
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of
from tritonkern.ssd import nvidia, tiles
from tritonkern.ssd.gates import GATE_ROWS, LOG2_DECAY, RESIDUE, STEP, WEIGHT, skip_arguments, step_size
from tritonkern.ssd.nvidia import EARLY_DECAY, load_early_gates, update_state_early
from tritonkern.ssd.rescan import ssd_rescan_kernel

# Heads in one program of the prepare kernel.
GATE_HEADS = tl.constexpr(16)


@triton.jit(do_not_specialize=["sequences", "length", "cu_seqlens", "dt", "dt_stride"])
def ssd_prepare_kernel(
    dt: tl.tensor, dt_stride: tl.tensor, B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor,
    A: tl.tensor, dt_bias: tl.tensor, gates: tl.tensor, scores: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, dt_low: tl.tensor, dt_high: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, STATE_DIM: tl.constexpr, BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr, DOT_DTYPE: tl.constexpr, EARLY_UPDATE: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (chunk, task). The first tasks each write the `gates` of GATE_HEADS heads.

    Unless `scores` [chunks, groups, CHUNK, CHUNK] is None, one more task for each group writes its B C^T.
    """
    pdl_wait()
    chunk, task = tl.program_id(0), tl.program_id(1)
    _, _, end, first = find_chunk(cu_seqlens, chunk, sequences, length, CHUNK)
    if first >= end:
        return
    gate_tasks: tl.constexpr = (HEADS + GATE_HEADS - 1) // GATE_HEADS
    if task < gate_tasks:
        head, i = task * GATE_HEADS + tl.arange(0, GATE_HEADS)[:, None], tl.arange(0, CHUNK)[None, :]
        has_head, bias = head < HEADS, 0.0
        if dt_bias is not None:
            bias = tl.load(dt_bias + head, has_head, 0.0).to(tl.float32)
        raw_step = load_tokens(dt, dt_stride, first, end, 0, task * GATE_HEADS, HEADS, CHUNK, GATE_HEADS).T
        step = tl.where(i < end - first, step_size(raw_step, bias, dt_low, dt_high, SOFTPLUS), 0.0)
        rate = tl.load(A + head, has_head, 0.0).to(tl.float32)
        log2_decay, residue, to_end = cumulative_decay(step * rate, DOT_DTYPE.is_fp32())
        row = gates + chunk.to(tl.int64) * (HEADS * GATE_ROWS * CHUNK) + (head * (GATE_ROWS * CHUNK) + i)
        tl.store(row + LOG2_DECAY * CHUNK, log2_decay, has_head)
        tl.store(row + STEP * CHUNK, step, has_head)
        tl.store(row + WEIGHT * CHUNK, step * tl.exp2(to_end), has_head)
        if EARLY_UPDATE:
            tl.store(row + EARLY_DECAY * CHUNK, tl.exp2(log2_decay), has_head)
        elif DOT_DTYPE.is_fp32():
            tl.store(row + RESIDUE * CHUNK, residue, has_head)
    elif scores is not None:
        group = task - gate_tasks
        keys = load_keys(B, B_stride, first, end, group, STATE_DIM, CHUNK, BLOCK_K)
        queries = load_keys(C, C_stride, first, end, group, STATE_DIM, CHUNK, BLOCK_K)
        store_scratch(scores, chunk * GROUPS + group, inner_products(keys, queries, DOT_DTYPE))


@triton.jit(do_not_specialize=["sequences", "length", "segment_length", "cu_seqlens"])
def ssd_scan_kernel(
    B: tl.tensor, B_stride: tl.tensor, C: tl.tensor, C_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    z: tl.tensor, z_stride: tl.tensor, D: tl.tensor, D_head_stride: tl.tensor, D_stride: tl.tensor,
    gates: tl.tensor, gate_blocks: tl.tensor, scores: tl.tensor,
    initial: tl.tensor, sums: tl.tensor, sum_decays: tl.tensor, final: tl.tensor,
    cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, segment_length: tl.tensor,
    y: tl.tensor, y_stride: tl.tensor,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, HEAD_DIM: tl.constexpr, STATE_DIM: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, CHUNK: tl.constexpr, DOT_DTYPE: tl.constexpr,
    STAGES: tl.constexpr, EARLY_UPDATE: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (segment, head, block of BLOCK_V rows of the state), flattened.

    With y, a program starts from `initial` and the sums of its sequence's earlier segments. It writes y, and the last
    segment writes `final`. If y is None, it starts from zero and writes the segment's `sums` [segments, heads,
    head_dim, state_dim] and `sum_decays` [segments, heads]. No one needs those of a sequence's last segment.

    Every dot is transposed, with tokens as its columns, so that the state is a left operand and stays in registers.
    `gate_blocks` is `gates` again, for loads of whole blocks.
    """
    pdl_wait()
    blocks: tl.constexpr = (HEAD_DIM + BLOCK_V - 1) // BLOCK_V
    segment, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    sequence, start, end, begin = find_chunk(cu_seqlens, segment, sequences, length, segment_length)
    is_last = end - begin <= segment_length
    # An empty segment has no work, except that an empty sequence passes on its initial state.
    if ((begin >= end) & (begin != start)) | (is_last & (y is None)):
        return
    stop = begin + tl.minimum(end - begin, segment_length)
    group, column = head // (HEADS // GROUPS), tl.program_id(0) % blocks * BLOCK_V
    p = column + tl.arange(0, BLOCK_V)

    state = load_state(None if y is None else initial, sequence * HEADS + head, p, HEAD_DIM, STATE_DIM, BLOCK_K, True)
    segment_decay = 1.0
    if y is not None:
        # Only full-length segments have a sum, so first token // segment_length is a unique index into `sums`.
        for earlier in range(start // segment_length, begin // segment_length):
            segment_head = earlier * HEADS + head
            state = _add_segment(
                state,
                tl.load(sum_decays + segment_head),
                load_state(sums, segment_head, p, HEAD_DIM, STATE_DIM, BLOCK_K, True),
            )
        if D is not None:
            skip = tl.load(D + head * D_head_stride + p * D_stride, p < HEAD_DIM).to(tl.float32)

    first_chunk = first_chunk_index(cu_seqlens, sequence, start, length, CHUNK) + (begin - start) // CHUNK
    for index in tl.range(tl.cdiv(stop - begin, CHUNK), num_stages=STAGES):
        first, chunk = begin + index * CHUNK, first_chunk + index
        chunk_head = chunk * HEADS + head
        last_gates = gates + chunk_head.to(tl.int64) * (GATE_ROWS * CHUNK) + CHUNK - 1
        if EARLY_UPDATE:
            chunk_decay, weight, decay = load_early_gates(last_gates, gate_blocks, chunk_head, CHUNK)
        else:
            chunk_decay = tl.exp2(tl.load(last_gates + LOG2_DECAY * CHUNK))
            # Two splits take the block apart into its four rows.
            even, odd = tl.split(tl.reshape(load_scratch(gate_blocks, chunk_head, GATE_ROWS, CHUNK).T, (CHUNK, 2, 2)))
            log2_decay, weight = tl.split(even)
            step, residue = tl.split(odd)
        values = load_tokens(x, x_stride, first, stop, head, column, HEAD_DIM, CHUNK, BLOCK_V).T
        keys = load_keys(B, B_stride, first, stop, group, STATE_DIM, CHUNK, BLOCK_K)
        weighted = values.to(tl.float32) * weight[None, :]

        if y is not None:
            queries = load_keys(C, C_stride, first, stop, group, STATE_DIM, CHUNK, BLOCK_K)
            if scores is None:
                mix = inner_products(keys, queries, DOT_DTYPE)
            else:
                mix = load_scratch(scores, chunk * GROUPS + group, CHUNK, CHUNK)
            if not EARLY_UPDATE:
                mix *= decay_matrix(log2_decay, residue if DOT_DTYPE.is_fp32() else None) * step[:, None]
            # out is [BLOCK_V, CHUNK]: first the old state's term, then D's, then that of the chunk's own tokens.
            out = inner_products(state, queries, DOT_DTYPE) * (decay if EARLY_UPDATE else tl.exp2(log2_decay))[None, :]
            if D is not None:
                out += skip[:, None] * values.to(tl.float32)
            if EARLY_UPDATE:
                state, mix = update_state_early(
                    state, chunk_decay, weighted, keys, queries, mix, gate_blocks, chunk_head, CHUNK, DOT_DTYPE
                )
            out = chunk_dot(values, mix, out, DOT_DTYPE)
            # `chained` changes no value. On AMD it keeps the state in registers, and out of LDS.
            weighted, out = chained(weighted, out), out.T
            if z is not None:
                gate = load_tokens(z, z_stride, first, stop, head, column, HEAD_DIM, CHUNK, BLOCK_V)
                out *= activate(gate.to(tl.float32), "silu")
            store_tokens(y, y_stride, first, stop, head, column, HEAD_DIM, out)

        if y is None or not EARLY_UPDATE:
            state = advance_state(state, chunk_decay, weighted, keys, DOT_DTYPE)
        segment_decay *= chunk_decay

    if y is None:
        segment_head = begin // segment_length * HEADS + head
        store_state(sums, segment_head, p, state, HEAD_DIM, STATE_DIM, BLOCK_K, True)
        tl.store(sum_decays + segment_head, segment_decay)
    elif is_last:
        store_state(final, sequence * HEADS + head, p, state, HEAD_DIM, STATE_DIM, BLOCK_K, True)


@triton.jit
def _add_segment(state: tl.tuple, decay: tl.tensor, added: tl.tuple) -> tl.tuple:
    """The state after a segment: decay * state + added."""
    result: tl.tuple = ()
    for i in tl.static_range(len(state)):
        result += (state[i] * decay + added[i],)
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
    if props.backend == "cuda":
        tile = nvidia.scan_tile(props, is_bf16, heads, head_dim, state_dim, count_varlen(cu_seqlens))
    else:
        tile = tiles.scan_tile(props, is_bf16, head_dim, state_dim)
    scan, programs = tile.scan, heads * ceil_div(head_dim, tile.scan.block_v)
    segment_length = tiles.segment_length(props, tile, batch * programs, len(final) * programs, length)
    is_split = segment_length < length

    chunks = count_chunks(x, cu_seqlens, scan.chunk)
    segments = batch * length // segment_length if is_split else 0
    gates = final.new_empty((chunks, heads, GATE_ROWS.value, scan.chunk))
    scores = final.new_empty((chunks, groups, scan.chunk, scan.chunk)) if tile.share_scores else None
    sums, sum_decays = final.new_empty((segments, *final.shape[1:])), final.new_empty((segments, heads))

    x_rows, dt_rows, B_rows, C_rows, z_rows = map(token_rows, (x, dt, B, C, z))
    A, dt_bias, initial_state = A.contiguous(), contiguous_or_none(dt_bias), contiguous_or_none(initial_state)
    keys = [arg for t in (B_rows, C_rows) for arg in token_blocks(t, scan.chunk, scan.block_k, scan.use_tma)]
    values = [arg for t in (x_rows, z_rows) for arg in token_blocks(t, scan.chunk, scan.block_v, scan.use_tma)]
    bounds = (contiguous_or_none(cu_seqlens), len(final), length)
    shape = {
        "HEADS": heads, "GROUPS": groups, "STATE_DIM": state_dim, "BLOCK_K": scan.block_k, "CHUNK": scan.chunk,
        "DOT_DTYPE": tl.bfloat16 if is_bf16 else tl.float32, "EARLY_UPDATE": tile.early_update, **mfma_options(props),
    }  # fmt: skip
    launch(
        ssd_prepare_kernel, props, (chunks, ceil_div(heads, GATE_HEADS.value) + groups * tile.share_scores),
        *dt_rows, *keys, A, dt_bias, gates, scores, *bounds, *dt_limit,
        **shape, SOFTPLUS=dt_softplus, num_warps=4,
    )  # fmt: skip
    gate_rows = 2 if tile.early_update else GATE_ROWS.value
    inputs = (
        *keys, *values, *skip_arguments(D), gates, scratch_blocks(gates, gate_rows, scan.use_tma),
        scratch_blocks(scores, scan.chunk, scan.use_tma), initial_state, sums, sum_decays, final, *bounds,
    )  # fmt: skip
    # The segment-sum pass, if there is one, and then the scan.
    for out, stages in [(None, tile.sum_stages)] * is_split + [(y, scan.stages)]:
        launch(
            ssd_scan_kernel, props, (count_chunks(x, cu_seqlens, segment_length) * programs,),
            *inputs, segment_length, *token_blocks(token_rows(out), scan.chunk, scan.block_v, scan.use_tma),
            **shape, HEAD_DIM=head_dim, BLOCK_V=scan.block_v, STAGES=stages, num_warps=scan.warps,
        )  # fmt: skip
    launch(
        ssd_rescan_kernel, props, rescan_grid(len(final), heads, head_dim),
        *x_rows, *dt_rows, *B_rows, *C_rows, *z_rows, *skip_arguments(D), A, dt_bias, initial_state, final, y,
        *bounds, *dt_limit,
        HEADS=heads, GROUPS=groups, HEAD_DIM=head_dim, STATE_DIM=state_dim, BLOCK_K=ceil_pow2(state_dim),
        SOFTPLUS=dt_softplus, num_warps=rescan_warps(props, state_dim), num_stages=1,
    )  # fmt: skip
    return y, final
