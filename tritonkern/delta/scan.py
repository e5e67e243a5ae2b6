"""The chunked delta rule's walk along a sequence, with the state held on chip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.delta import tiles
from tritonkern.delta.gates import key_head_of
from tritonkern.delta.prepare import DECAY, ROWS, delta_prepare_kernel
from tritonkern.recurrent.blocks import load_scratch, load_tokens, scratch_blocks, store_tokens, token_blocks
from tritonkern.recurrent.chunks import matrix_options, product
from tritonkern.recurrent.sequences import count_pieces, first_piece, new_results, packed, sequence_bounds, token_rows
from tritonkern.runtime.launch import card_of, ceil_div, ceil_pow2, launch
from tritonkern.runtime.primitives import await_inputs


@triton.jit(do_not_specialize=["length", "lead", "cu_seqlens"])
def delta_scan_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    o: tl.tensor, o_stride: tl.tensor, gates: tl.tensor, gate_blocks: tl.tensor, solve: tl.tensor, scores: tl.tensor,
    initial: tl.tensor, final: tl.tensor, cu_seqlens: tl.tensor, length: tl.tensor, lead: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_KEY: tl.constexpr, CHUNK: tl.constexpr,
    TILED: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr, OPERAND: tl.constexpr, FLIP: tl.constexpr,
    STAGES: tl.constexpr, RELAY: tl.constexpr,
) -> None:  # fmt: skip
    """One program walks one sequence, with BLOCK values of one head's state.

    With RELAY, a second program writes the outputs of the first `lead` percent of the chunks. The first passes those
    faster, since it only needs their state, so the two end together, and neither waits for the other.
    Tokens are the columns of every product, so that the state is a left operand and stays in registers.
    """
    await_inputs()
    blocks: tl.constexpr = (VALUE_DIM + BLOCK - 1) // BLOCK
    sequence, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    key_head, column = key_head_of(head, HEADS, KEY_HEADS, TILED), tl.program_id(0) % blocks * BLOCK
    p, n = column + tl.arange(0, BLOCK), tl.arange(0, BLOCK_KEY)
    start, end = sequence_bounds(cu_seqlens, sequence, length)
    first_chunk = first_piece(cu_seqlens, sequence, start, length, CHUNK)
    chunks = tl.cdiv(end - start, CHUNK)
    handover = (chunks.to(tl.int64) * lead // 100).to(tl.int32)
    finishes = tl.program_id(1) == 0
    bounds = (0, tl.where(finishes, handover, 0), tl.where(finishes, chunks, handover))

    state_offset = (sequence.to(tl.int64) * HEADS + head) * (KEY_DIM * VALUE_DIM)
    cells, has_cell = n[None, :] * VALUE_DIM + p[:, None], (p[:, None] < VALUE_DIM) & (n[None, :] < KEY_DIM)
    state = tl.zeros((BLOCK, BLOCK_KEY), tl.float32)
    if initial is not None:
        state = tl.load(initial + state_offset + cells, has_cell, 0.0).to(tl.float32)

    for writes_outputs in tl.static_range(0 if RELAY else 1, 2):
        for index in tl.range(bounds[writes_outputs], bounds[writes_outputs + 1], num_stages=STAGES):
            first, place = start + index * CHUNK, (first_chunk + index) * HEADS + head
            chunk_fade = tl.exp2(tl.load(gates + place.to(tl.int64) * (ROWS * CHUNK) + (DECAY + 1) * CHUNK - 1))
            keys = load_tokens(k, k_stride, first, end, key_head, 0, KEY_DIM, CHUNK, BLOCK_KEY)
            values = load_tokens(v, v_stride, first, end, head, column, VALUE_DIM, CHUNK, BLOCK).T
            key_fade, query_fade = tl.split(load_scratch(gate_blocks, place * (ROWS // 2), 2, CHUNK).T)
            to_state = load_scratch(solve, place, CHUNK, CHUNK).T
            if writes_outputs:
                queries = load_tokens(q, q_stride, first, end, key_head, 0, KEY_DIM, CHUNK, BLOCK_KEY)
                to_outputs = load_scratch(scores, place, CHUNK, CHUNK).T

            error = values.to(tl.float32) - product(state, keys.T, None, OPERAND, FLIP) * key_fade[None, :]
            if writes_outputs:
                out = product(state, queries.T, None, OPERAND, FLIP) * query_fade[None, :]
                out = product(error, to_outputs, out, OPERAND, FLIP)
                store_tokens(o, o_stride, first, end, head, column, VALUE_DIM, out.T)
            update = product(error, to_state, None, OPERAND, FLIP)
            state = product(update, keys, state * chunk_fade, OPERAND, FLIP)

    tl.store(final + state_offset + cells, state, has_cell & finishes)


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
    _, length, heads, value_dim = v.shape
    key_heads, key_dim = k.shape[2:]
    o, final = new_results(v, cu_seqlens, heads, key_dim, value_dim)
    card = card_of(v)
    tile = tiles.scan_tile(card, v.dtype, heads, key_dim, value_dim)
    programs = len(final) * heads * ceil_div(value_dim, tile.block)
    lead = tile.lead if 2 * programs <= card.units * tile.residents else 0

    chunks, is_bf16 = count_pieces(v, cu_seqlens, tile.chunk), v.dtype == torch.bfloat16
    gates = final.new_empty((chunks, heads, ROWS.value, tile.chunk))
    squares = (v if is_bf16 else final).new_empty((2, chunks, heads, tile.chunk, tile.chunk))
    solve, scores = (scratch_blocks(square, tile.chunk, tile.descriptors) for square in squares)

    block_key, cu_seqlens = max(ceil_pow2(key_dim), 16), packed(cu_seqlens)
    shape = {
        "HEADS": heads, "KEY_HEADS": key_heads, "KEY_DIM": key_dim, "BLOCK_KEY": block_key, "CHUNK": tile.chunk,
        "TILED": head_order == "tiled",
    }  # fmt: skip
    register_limit = {"maxnreg": tile.prepare_registers} if tile.prepare_registers else {}
    launch(
        delta_prepare_kernel, card, (chunks * key_heads,),
        *token_rows(q), *token_rows(k), *token_rows(g), *token_rows(beta), packed(A), packed(dt_bias),
        gates, solve, scores, cu_seqlens, len(final), length, key_dim**-0.5 if scale is None else scale,
        **shape, BLOCK_READERS=ceil_pow2(heads // key_heads), OPERAND=tl.float16 if is_bf16 else tl.float32, NORMALIZE=normalize, SIGMOID=beta_sigmoid,
        num_warps=tile.prepare_warps, num_stages=1, **register_limit, **matrix_options(card),
    )  # fmt: skip
    keys = [part for each in (q, k) for part in token_blocks(each, tile.chunk, block_key, tile.descriptors)]
    values = [part for each in (v, o) for part in token_blocks(each, tile.chunk, tile.block, tile.descriptors)]
    launch(
        delta_scan_kernel, card, (programs, 2 if lead else 1),
        *keys, *values, gates, scratch_blocks(gates, 2, tile.descriptors), solve, scores,
        packed(initial_state), final, cu_seqlens, length, lead,
        **shape, VALUE_DIM=value_dim, BLOCK=tile.block, OPERAND=tl.bfloat16 if is_bf16 else tl.float32,
        FLIP=tile.flip, RELAY=tile.lead > 0, STAGES=tile.stages, num_warps=tile.warps, **matrix_options(card),
    )  # fmt: skip
    return o, final
