"""The chunked gated delta rule, for prefill. For each value head, with a state S [key_dim, value_dim], it computes

    S    = exp(g[t]) * S
    S    = S + k[t] (beta[t] * (v[t] - k[t]^T S))^T
    o[t] = scale * q[t]^T S

q and k are [batch, T, key_heads, key_dim], v and o are [batch, T, heads, value_dim], and g and beta are [batch, T,
heads]. The launches are:

1. delta_prepare_kernel, parallel over chunks. prepare.py has the equations of a chunk.
2. delta_scan_kernel, the inter-chunk scan: sequential over a sequence's chunks, with S in registers. An update depends
   on the state, so segments cannot be summed as in SSD, and the time is bound by what one CU does for a chunk.
3. delta_rescan_kernel, which has work only if a sequence holds a NaN or an infinity.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.delta import nvidia, tiles
from tritonkern.delta.gates import GATE_ROWS, LOG2_DECAY, key_head_of
from tritonkern.delta.prepare import delta_prepare_kernel
from tritonkern.delta.rescan import delta_rescan_kernel
from tritonkern.recurrent.blocks import load_scratch, load_tokens, scratch_blocks, store_tokens, token_blocks
from tritonkern.recurrent.chunks import chunk_dot
from tritonkern.recurrent.rescan import rescan_grid
from tritonkern.recurrent.sequences import (
    contiguous_or_none,
    count_chunks,
    count_varlen,
    first_chunk_index,
    new_results,
    sequence_bounds,
    token_rows,
)
from tritonkern.recurrent.state import advance_state, load_keys, load_state, store_state, transposed_slice
from tritonkern.recurrent.tiles import mfma_options, rescan_warps
from tritonkern.runtime.lang.amd import chained
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of


@triton.jit(do_not_specialize=["length", "cu_seqlens", "phase_start", "phase_end"])
def delta_scan_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    o: tl.tensor, o_stride: tl.tensor, solved_keys: tl.tensor, solved_stride: tl.tensor,
    gates: tl.tensor, gate_blocks: tl.tensor, scores: tl.tensor,
    initial: tl.tensor, final: tl.tensor, cu_seqlens: tl.tensor,
    length: tl.tensor, phase_start: tl.tensor, phase_end: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr,
    TILED: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, DOT_DTYPE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (sequence, head, block of BLOCK_V values), flattened.

    Every dot is transposed, with tokens as its columns, so that the state is a left operand and stays in registers.
    `phase_start` is None except on Hopper (nvidia.py). There a launch takes the chunks from it up to `phase_end`, and a
    later phase resumes from the state in `final`.
    """
    pdl_wait()
    blocks: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    sequence, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    key_head, column = key_head_of(head, HEADS, KEY_HEADS, TILED), tl.program_id(0) % blocks * BLOCK_V
    p = column + tl.arange(0, BLOCK_V)
    start, end = sequence_bounds(cu_seqlens, sequence, length)
    first_chunk = first_chunk_index(cu_seqlens, sequence, start, length, CHUNK)

    state = load_state(initial, sequence * HEADS + head, p, VALUE_DIM, KEY_DIM, BLOCK_K, False)
    if phase_start is not None:
        if phase_start > 0:
            state = load_state(final, sequence * HEADS + head, p, VALUE_DIM, KEY_DIM, BLOCK_K, False)
        end = start + tl.minimum(end - start, phase_end * CHUNK)
        start, first_chunk = start + phase_start * CHUNK, first_chunk + phase_start
    for index in tl.range(tl.cdiv(end - start, CHUNK), num_stages=STAGES):
        first, chunk_head = start + index * CHUNK, (first_chunk + index) * HEADS + head
        chunk_decay = tl.exp2(
            tl.load(gates + chunk_head.to(tl.int64) * (GATE_ROWS * CHUNK) + (LOG2_DECAY + 1) * CHUNK - 1)
        )
        keys = load_keys(k, k_stride, first, end, key_head, KEY_DIM, CHUNK, BLOCK_K)
        values = load_tokens(v, v_stride, first, end, head, column, VALUE_DIM, CHUNK, BLOCK_V).T
        key_decay, query_decay = tl.split(load_scratch(gate_blocks, chunk_head * (GATE_ROWS // 2), 2, CHUNK).T)
        solved = load_keys(solved_keys, solved_stride, first, end, head, KEY_DIM, CHUNK, BLOCK_K)
        queries = load_keys(q, q_stride, first, end, key_head, KEY_DIM, CHUNK, BLOCK_K)
        mix = load_scratch(scores, chunk_head, CHUNK, CHUNK)

        predicted, out = tl.zeros((BLOCK_V, CHUNK), tl.float32), tl.zeros((BLOCK_V, CHUNK), tl.float32)
        for s in tl.static_range(len(state)):
            predicted = chunk_dot(state[s], transposed_slice(keys, s), predicted, DOT_DTYPE)
            out = chunk_dot(state[s], transposed_slice(queries, s), out, DOT_DTYPE)
        error = values.to(tl.float32) - predicted * key_decay[None, :]
        out = chunk_dot(error, mix, out * query_decay[None, :], DOT_DTYPE)
        store_tokens(o, o_stride, first, end, head, column, VALUE_DIM, out.T)
        state = advance_state(state, chunk_decay, chained(error, out), solved, DOT_DTYPE)

    store_state(final, sequence * HEADS + head, p, state, VALUE_DIM, KEY_DIM, BLOCK_K, False)


def launch_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalize: bool,
    A: Tensor | None,
    dt_bias: Tensor | None,
    beta_sigmoid: bool,
    head_order: str,
) -> tuple[Tensor, Tensor]:
    batch, length, heads, value_dim = v.shape
    key_heads, key_dim = k.shape[2:]
    o, final = new_results(v, cu_seqlens, heads, key_dim, value_dim)
    props, is_bf16 = props_of(v), v.dtype == torch.bfloat16
    if props.backend == "cuda":
        is_bounded = normalize and beta_sigmoid
        tile = nvidia.scan_tile(props, is_bf16, key_dim, value_dim, is_bounded, count_varlen(cu_seqlens))
    else:
        tile = tiles.scan_tile(props, is_bf16, key_dim, value_dim)
    scan, programs = tile.scan, len(final) * heads * ceil_div(value_dim, tile.scan.block_v)

    chunks = count_chunks(v, cu_seqlens, scan.chunk)
    gates = final.new_empty((chunks, heads, GATE_ROWS.value, scan.chunk))
    operands = v if is_bf16 else final
    solved = token_rows(operands.new_empty((batch, length, heads, key_dim)))
    scores = scratch_blocks(operands.new_empty((chunks, heads, scan.chunk, scan.chunk)), scan.chunk, scan.use_tma)

    q_rows, k_rows, v_rows, g_rows, beta_rows, o_rows = map(token_rows, (q, k, v, g, beta, o))
    A, dt_bias, initial_state, cu_seqlens = map(contiguous_or_none, (A, dt_bias, initial_state, cu_seqlens))
    bounds = cu_seqlens, len(final), length, key_dim**-0.5 if scale is None else scale
    shape = {
        "HEADS": heads, "KEY_HEADS": key_heads, "KEY_DIM": key_dim, "CHUNK": scan.chunk, "TILED": head_order == "tiled",
        **mfma_options(props),
    }  # fmt: skip
    inputs = (
        *q_rows, *k_rows, *g_rows, *beta_rows, A, dt_bias,
        gates, *token_blocks(solved, scan.chunk, tile.prepare_block_k, scan.use_tma), scores, *bounds,
    )  # fmt: skip
    keys = [arg for x in (q_rows, k_rows) for arg in token_blocks(x, scan.chunk, scan.block_k, scan.use_tma)]
    values = [arg for x in (v_rows, o_rows) for arg in token_blocks(x, scan.chunk, scan.block_v, scan.use_tma)]
    prepared = (
        *keys, *values, *token_blocks(solved, scan.chunk, scan.block_k, scan.use_tma),
        gates, scratch_blocks(gates, 2, scan.use_tma), scores, initial_state, final, cu_seqlens, length,
    )  # fmt: skip
    register_limit = {"maxnreg": tile.prepare_registers} if tile.prepare_registers else {}
    phases = nvidia.phases(props, len(final), programs, chunks) if tile.overlap_phases else [(0, chunks)]
    for phase_start, phase_end in phases:
        launch(
            delta_prepare_kernel, props, ((phase_end - phase_start) * key_heads + (phase_start > 0),),
            *inputs, phase_start if tile.overlap_phases else None,
            **shape, BLOCK_K=tile.prepare_block_k, BLOCK_GROUP=ceil_pow2(heads // key_heads), NORMALIZE=normalize,
            SIGMOID=beta_sigmoid, UNDECAYED=tile.undecayed, DOT_DTYPE=tl.float16 if is_bf16 else tl.float32,
            num_warps=tile.prepare_warps, num_stages=1, **register_limit,
        )  # fmt: skip
        launch(
            delta_scan_kernel, props, (programs,), *prepared,
            *((phase_start, phase_end) if tile.overlap_phases else (None, None)),
            **shape, BLOCK_K=scan.block_k, VALUE_DIM=value_dim, BLOCK_V=scan.block_v,
            DOT_DTYPE=tl.bfloat16 if is_bf16 else tl.float32, STAGES=scan.stages, num_warps=scan.warps,
        )  # fmt: skip
    launch(
        delta_rescan_kernel, props, rescan_grid(len(final), heads, value_dim),
        *q_rows, *k_rows, *v_rows, *g_rows, *beta_rows, A, dt_bias, initial_state, final, o, *bounds,
        HEADS=heads, KEY_HEADS=key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, BLOCK_K=ceil_pow2(key_dim),
        NORMALIZE=normalize, SIGMOID=beta_sigmoid, TILED=head_order == "tiled",
        num_warps=rescan_warps(props, key_dim), num_stages=1,
    )  # fmt: skip
    return o, final
