"""The chunked delta rule's walk along a sequence, with the state held on chip. prepare.py has the equations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.delta import tiles
from tritonkern.delta.gates import key_head_of
from tritonkern.delta.prepare import DECAY, ROWS, delta_prepare_kernel
from tritonkern.delta.rescan import delta_rescan_kernel
from tritonkern.recurrent.blocks import load_scratch, load_tokens, scratch_blocks, store_tokens, token_blocks
from tritonkern.recurrent.chunks import product
from tritonkern.recurrent.rescan import rescan_grid
from tritonkern.recurrent.sequences import (
    count_packed,
    count_pieces,
    first_piece,
    new_results,
    packed,
    sequence_bounds,
    token_rows,
)
from tritonkern.recurrent.state import advance_state, load_keys, load_state, store_state
from tritonkern.recurrent.tiles import matrix_options, rescan_warps
from tritonkern.runtime.lang.amd import chained
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import ceil_div, ceil_pow2, launch, props_of


@triton.jit(do_not_specialize=["length", "cu_seqlens", "done", "stop"])
def delta_scan_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    o: tl.tensor, o_stride: tl.tensor, solved_keys: tl.tensor, solved_stride: tl.tensor,
    gates: tl.tensor, gate_blocks: tl.tensor, scores: tl.tensor,
    initial: tl.tensor, final: tl.tensor, cu_seqlens: tl.tensor, length: tl.tensor, done: tl.tensor, stop: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, SLICE: tl.constexpr, CHUNK: tl.constexpr,
    TILED: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr, OPERAND: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program walks one sequence, with BLOCK values of one head's state.

    Unless `done` is None, it walks only the chunks from `done` up to `stop`, and takes up the state from `final`.
    Tokens are the columns of every product, so that the state is a left operand and stays in registers.
    """
    pdl_wait()
    blocks: tl.constexpr = (VALUE_DIM + BLOCK - 1) // BLOCK
    sequence, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    key_head, column = key_head_of(head, HEADS, KEY_HEADS, TILED), tl.program_id(0) % blocks * BLOCK
    p = column + tl.arange(0, BLOCK)
    start, end = sequence_bounds(cu_seqlens, sequence, length)
    first_chunk = first_piece(cu_seqlens, sequence, start, length, CHUNK)

    state = load_state(initial, sequence * HEADS + head, p, VALUE_DIM, KEY_DIM, SLICE, False)
    if done is not None:
        if done > 0:
            state = load_state(final, sequence * HEADS + head, p, VALUE_DIM, KEY_DIM, SLICE, False)
        end = start + tl.minimum(end - start, stop * CHUNK)
        start, first_chunk = start + done * CHUNK, first_chunk + done
    for index in tl.range(tl.cdiv(end - start, CHUNK), num_stages=STAGES):
        first, place = start + index * CHUNK, (first_chunk + index) * HEADS + head
        chunk_fade = tl.exp2(tl.load(gates + place.to(tl.int64) * (ROWS * CHUNK) + (DECAY + 1) * CHUNK - 1))
        keys = load_keys(k, k_stride, first, end, key_head, KEY_DIM, CHUNK, SLICE)
        values = load_tokens(v, v_stride, first, end, head, column, VALUE_DIM, CHUNK, BLOCK).T
        key_fade, query_fade = tl.split(load_scratch(gate_blocks, place * (ROWS // 2), 2, CHUNK).T)
        solved = load_keys(solved_keys, solved_stride, first, end, head, KEY_DIM, CHUNK, SLICE)
        queries = load_keys(q, q_stride, first, end, key_head, KEY_DIM, CHUNK, SLICE)
        mix = load_scratch(scores, place, CHUNK, CHUNK)

        predicted, out = tl.zeros((BLOCK, CHUNK), tl.float32), tl.zeros((BLOCK, CHUNK), tl.float32)
        for part in tl.static_range(len(state)):
            predicted = product(state[part], keys[part].T, predicted, OPERAND)
            out = product(state[part], queries[part].T, out, OPERAND)
        error = values.to(tl.float32) - predicted * key_fade[None, :]
        out = product(error, mix, out * query_fade[None, :], OPERAND)
        store_tokens(o, o_stride, first, end, head, column, VALUE_DIM, out.T)
        state = advance_state(state, chunk_fade, chained(error, out), solved, OPERAND)

    store_state(final, sequence * HEADS + head, p, state, VALUE_DIM, KEY_DIM, SLICE, False)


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
    tile = tiles.scan_tile(props, is_bf16, key_dim, value_dim, normalize and beta_sigmoid, count_packed(cu_seqlens))
    walk, programs = tile.walk, len(final) * heads * ceil_div(value_dim, tile.walk.block)

    chunks = count_pieces(v, cu_seqlens, walk.chunk)
    gates = final.new_empty((chunks, heads, ROWS.value, walk.chunk))
    operands = v if is_bf16 else final
    solved = token_rows(operands.new_empty((batch, length, heads, key_dim)))
    scores = scratch_blocks(operands.new_empty((chunks, heads, walk.chunk, walk.chunk)), walk.chunk, walk.descriptors)

    q_rows, k_rows, v_rows, g_rows, beta_rows, o_rows = map(token_rows, (q, k, v, g, beta, o))
    A, dt_bias, initial_state, cu_seqlens = map(packed, (A, dt_bias, initial_state, cu_seqlens))
    bounds = cu_seqlens, len(final), length, key_dim**-0.5 if scale is None else scale
    shape = {
        "HEADS": heads, "KEY_HEADS": key_heads, "KEY_DIM": key_dim, "CHUNK": walk.chunk, "TILED": head_order == "tiled",
        **matrix_options(props),
    }  # fmt: skip
    inputs = (
        *q_rows, *k_rows, *g_rows, *beta_rows, A, dt_bias,
        gates, *token_blocks(solved, walk.chunk, tile.prepare_slice, walk.descriptors), scores, *bounds,
    )  # fmt: skip
    keys = [arg for x in (q_rows, k_rows) for arg in token_blocks(x, walk.chunk, walk.key_slice, walk.descriptors)]
    values = [arg for x in (v_rows, o_rows) for arg in token_blocks(x, walk.chunk, walk.block, walk.descriptors)]
    prepared = (
        *keys, *values, *token_blocks(solved, walk.chunk, walk.key_slice, walk.descriptors),
        gates, scratch_blocks(gates, 2, walk.descriptors), scores, initial_state, final, cu_seqlens, length,
    )  # fmt: skip
    limit = {"maxnreg": tile.most_registers} if tile.most_registers else {}
    for done, stop in tiles.laps(props, tile, len(final), programs, chunks):
        launch(
            delta_prepare_kernel, props, ((stop - done) * key_heads + (done > 0),),
            *inputs, done if tile.overlap else None,
            **shape, SLICE=tile.prepare_slice, BLOCK_READERS=ceil_pow2(heads // key_heads), NORMALIZE=normalize,
            SIGMOID=beta_sigmoid, UNDECAYED=tile.undecayed, OPERAND=tl.float16 if is_bf16 else tl.float32,
            num_warps=tile.prepare_warps, num_stages=1, **limit,
        )  # fmt: skip
        launch(
            delta_scan_kernel, props, (programs,), *prepared, *((done, stop) if tile.overlap else (None, None)),
            **shape, SLICE=walk.key_slice, VALUE_DIM=value_dim, BLOCK=walk.block,
            OPERAND=tl.bfloat16 if is_bf16 else tl.float32, STAGES=walk.stages, num_warps=walk.warps,
        )  # fmt: skip
    launch(
        delta_rescan_kernel, props, rescan_grid(len(final), heads, value_dim),
        *q_rows, *k_rows, *v_rows, *g_rows, *beta_rows, A, dt_bias, initial_state, final, o, *bounds,
        HEADS=heads, KEY_HEADS=key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, BLOCK_KEY=ceil_pow2(key_dim),
        NORMALIZE=normalize, SIGMOID=beta_sigmoid, TILED=head_order == "tiled",
        num_warps=rescan_warps(props, key_dim), num_stages=1,
    )  # fmt: skip
    return o, final
