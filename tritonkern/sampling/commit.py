"""Commits each sequence's sampled tokens, up to a stop token or its limit, so that later queued steps add none.

One program takes one sequence's new tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.ref import verify as reference
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import launch, props_of
from tritonkern.runtime.registry import register
from tritonkern.sampling.verify import NOT_FINITE


@triton.jit(
    do_not_specialize=["slots", "positions", "lengths", "limits", "kept", "latest", "counts", "length", "latest_stride"]
)
def commit_kernel(
    tokens: tl.tensor, slots: tl.tensor, stops: tl.tensor, seen: tl.tensor,
    positions: tl.tensor, lengths: tl.tensor, limits: tl.tensor, kept: tl.tensor, latest: tl.tensor, counts: tl.tensor,
    length: int, kept_stride: int, latest_stride: int, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    row, indices = tl.program_id(0), tl.arange(0, BLOCK)
    sampled = tl.load(tokens + row * length + indices, indices < length, -1)
    position, limit = tl.load(positions + row), tl.load(limits + row)
    cells = tl.maximum(tl.load(slots + row), 0) * VOCAB_SIZE + sampled
    stopping, seen_before = tl.load(stops + cells, sampled >= 0, 0) != 0, tl.load(seen + cells, sampled >= 0, 0)
    limit = tl.min(tl.where(stopping, tl.minimum(position + indices + 1, limit), limit))
    within_limit = position + indices < limit
    keeping = (sampled >= 0) & within_limit
    limit = tl.min(tl.where(within_limit & (sampled == NOT_FINITE), position + indices, limit))
    count = tl.sum(keeping.to(tl.int64))
    tl.store(kept + row * kept_stride + indices, tl.where(within_limit, sampled, -1))
    tl.store(latest + row * latest_stride, tl.max(tl.where(indices == count - 1, sampled, 0)), count > 0)
    # `seen` holds twice the count. Each copy of a token stores the same sum.
    copies = tl.sum(((sampled[:, None] == sampled[None, :]) & keeping[None, :]).to(tl.int32), 1)
    tl.store(seen + cells, seen_before + 2 * copies, keeping)
    tl.store(counts + row, count)
    tl.store(lengths + row, position + count - 1)
    tl.store(positions + row, position + count)
    tl.store(limits + row, limit)


def _launch(
    tokens: Tensor,
    slots: Tensor,
    stops: Tensor,
    seen: Tensor,
    positions: Tensor,
    lengths: Tensor,
    limits: Tensor,
    kept: Tensor,
    latest: Tensor,
    counts: Tensor,
) -> None:
    """Cut each row of `tokens` [B, n], padded with -1, at its limit or after a token that `stops` [slots, V] marks.

    What is left goes to `kept` [B, 16], its last token to `latest` [B], and its length to `counts` [B]. It is counted
    in `seen` [slots, V], as `process_logits` reads that. `positions` [B] advance by that length, `lengths` become
    `positions` - 1, and a stop token lowers `limits` [B] to the position after it. NOT_FINITE ends a request too: it
    goes to `kept`, and is not counted.
    """
    launch(
        commit_kernel, props_of(tokens), (len(tokens),),
        tokens, slots, stops, seen, positions, lengths, limits, kept, latest, counts,
        tokens.shape[1], kept.stride(0), latest.stride(0), VOCAB_SIZE=stops.shape[1], BLOCK=MAX_STEP_TOKENS,
        num_warps=1,
    )  # fmt: skip


_WRITTEN = "seen", "positions", "lengths", "limits", "kept", "latest", "counts"
commit_tokens = register("commit_tokens", _launch, reference.commit_tokens, lambda *_: None, _WRITTEN)
