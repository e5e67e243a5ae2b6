"""The chunked delta rule's walk along a sequence, with the state held on chip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonkern.delta import tiles
from tritonkern.delta.gates import key_head_of
from tritonkern.delta.prepare import FADE, GATE_ROWS, KEY_FADE, QUERY_FADE, delta_prepare_kernel
from tritonkern.recurrent.chunks import chunk_mask, chunk_pointers, product
from tritonkern.recurrent.sequences import count_pieces, first_piece, new_results, packed, sequence_bounds, token_rows
from tritonkern.runtime.launch import card_of, ceil_div, ceil_pow2, launch
from tritonkern.runtime.primitives import await_inputs, narrow


@triton.jit(do_not_specialize=["length", "lead", "cu_seqlens"])
def delta_scan_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    gates: tl.tensor, solve: tl.tensor, scores: tl.tensor, initial: tl.tensor, o: tl.tensor, final: tl.tensor,
    cu_seqlens: tl.tensor, length: tl.tensor, lead: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_KEY: tl.constexpr, CHUNK: tl.constexpr,
    TILED: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr,
    RELAY: tl.constexpr,
) -> None:  # fmt: skip
    """One program walks one sequence, with BLOCK values of one head's state.

    With RELAY, a second program writes the outputs of the first `lead` percent of the chunks. The first passes those
    faster, since it only needs their state, so the two end together, and neither waits for the other.
    Tokens are the columns of every product, so that the state is a left operand and stays in registers.
    """
    await_inputs()
    operand: tl.constexpr = solve.dtype.element_ty
    blocks: tl.constexpr = (VALUE_DIM + BLOCK - 1) // BLOCK
    sequence, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    key_offset = key_head_of(head, HEADS, KEY_HEADS, TILED) * KEY_DIM
    i, p, n = tl.arange(0, CHUNK), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_KEY)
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
            first, place = start + index * CHUNK, (first_chunk + index).to(tl.int64) * HEADS + head
            row, square = gates + place * (GATE_ROWS * CHUNK), i[:, None] * CHUNK + i[None, :]
            has_value, has_key = (
                chunk_mask(end - first, p, VALUE_DIM, CHUNK),
                chunk_mask(end - first, n, KEY_DIM, CHUNK),
            )
            chunk_fade = tl.load(row + FADE * CHUNK + CHUNK - 1)
            keys = tl.load(chunk_pointers(k + key_offset, k_stride, first, n, CHUNK), has_key, 0.0)
            values = tl.load(chunk_pointers(v + head * VALUE_DIM, v_stride, first, p, CHUNK), has_value, 0.0).T

            predicted = product(state, keys.T, None, operand, FLIP) * tl.load(row + KEY_FADE * CHUNK + i)[None, :]
            error = values.to(tl.float32) - predicted
            if writes_outputs:
                queries = tl.load(chunk_pointers(q + key_offset, q_stride, first, n, CHUNK), has_key, 0.0).T
                out = product(state, queries, None, operand, FLIP) * tl.load(row + QUERY_FADE * CHUNK + i)[None, :]
                out = product(error, tl.load(scores + place * (CHUNK * CHUNK) + square), out, operand, FLIP).T
                target = chunk_pointers(o + head * VALUE_DIM, HEADS * VALUE_DIM, first, p, CHUNK)
                tl.store(target, narrow(out, o.dtype.element_ty), has_value)
            update = product(error, tl.load(solve + place * (CHUNK * CHUNK) + square), None, operand, FLIP)
            state = product(update, keys, state * chunk_fade, operand, FLIP)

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

    chunks, operand = count_pieces(v, cu_seqlens, tile.chunk), v.dtype if v.dtype == torch.bfloat16 else torch.float32
    gates = final.new_empty((chunks, heads, GATE_ROWS.value, tile.chunk))
    solve, scores = (v.new_empty((chunks, heads, tile.chunk, tile.chunk), dtype=operand) for _ in range(2))

    keys, cu_seqlens = (*token_rows(q), *token_rows(k)), packed(cu_seqlens)
    shape = {
        "HEADS": heads, "KEY_HEADS": key_heads, "KEY_DIM": key_dim, "BLOCK_KEY": max(ceil_pow2(key_dim), 16),
        "CHUNK": tile.chunk, "TILED": head_order == "tiled",
    }  # fmt: skip
    register_limit = {"maxnreg": tile.prepare_registers} if tile.prepare_registers else {}
    launch(
        delta_prepare_kernel, card, (chunks * key_heads,),
        *keys, *token_rows(g), *token_rows(beta), packed(A), packed(dt_bias), gates, solve, scores,
        cu_seqlens, len(final), length, key_dim**-0.5 if scale is None else scale,
        **shape, NORMALIZE=normalize, SIGMOID=beta_sigmoid, num_warps=tile.prepare_warps, num_stages=1, **register_limit,
    )  # fmt: skip
    launch(
        delta_scan_kernel, card, (programs, 2 if lead else 1),
        *keys, *token_rows(v), gates, solve, scores, packed(initial_state), o, final, cu_seqlens, length, lead,
        **shape, VALUE_DIM=value_dim, BLOCK=tile.block, FLIP=tile.flip, STAGES=tile.stages, RELAY=tile.lead > 0,
        num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return o, final
