"""Ends a request on the device, so that decode steps which are already queued add no token to it.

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


@triton.jit(do_not_specialize=["positions", "limits", "kept", "latest", "counts", "length", "latest_stride"])
def commit_kernel(
    tokens: tl.tensor, stops: tl.tensor, positions: tl.tensor, limits: tl.tensor, kept: tl.tensor, latest: tl.tensor,
    counts: tl.tensor, length: int, kept_stride: int, latest_stride: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    row, indices = tl.program_id(0), tl.arange(0, BLOCK)
    sampled = tl.load(tokens + row * length + indices, indices < length, -1)
    position, limit = tl.load(positions + row), tl.load(limits + row)
    stopping = tl.load(stops + sampled, sampled >= 0, 0) != 0
    limit = tl.min(tl.where(stopping, tl.minimum(position + indices + 1, limit), limit))
    reached = position + indices < limit
    keeping = (sampled >= 0) & reached
    limit = tl.min(tl.where(reached & (sampled == NOT_FINITE), position + indices, limit))
    count = tl.sum(keeping.to(tl.int64))
    tl.store(kept + row * kept_stride + indices, tl.where(reached, sampled, -1))
    tl.store(latest + row * latest_stride, tl.max(tl.where(indices == count - 1, sampled, 0)), count > 0)
    tl.store(counts + row, count)
    tl.store(positions + row, position + count)
    tl.store(limits + row, limit)


def _launch(
    tokens: Tensor, stops: Tensor, positions: Tensor, limits: Tensor, kept: Tensor, latest: Tensor, counts: Tensor
) -> None:
    """Truncate each row of `tokens` [B, n], padded with -1, at its limit or after a token that `stops` [V] marks.

    What is left goes to `kept` [B, 16], its last token to `latest` [B], and its length to `counts` [B]. `positions` [B]
    advance by that length, and a stop token lowers `limits` [B] to the position after it. NOT_FINITE ends a request
    too: it goes to `kept`, and is not counted.
    """
    launch(
        commit_kernel, props_of(tokens), (len(tokens),), tokens, stops, positions, limits, kept, latest, counts,
        tokens.shape[1], kept.stride(0), latest.stride(0), BLOCK=MAX_STEP_TOKENS, num_warps=1,
    )  # fmt: skip


commit_tokens = register(
    "commit_tokens",
    _launch,
    reference.commit_tokens,
    lambda *_: None,
    ("positions", "limits", "kept", "latest", "counts"),
)
