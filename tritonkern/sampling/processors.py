"""Logit processors: a bias, the three penalties and a grammar's mask, in one pass over logits [B, n + 1, V].

Row j of a sequence is processed as if its first j drafts had been accepted, so drafts change no token. A sequence with
no such settings keeps its logits' values. `process_logits` in ref/verify.py describes the arguments.
"""

import triton
import triton.language as tl
from torch import Tensor

from tritonkern.ref import verify as reference
from tritonkern.runtime.lang.common import fma
from tritonkern.runtime.lang.nvidia import pdl_wait
from tritonkern.runtime.launch import launch, props_of
from tritonkern.runtime.registry import register
from tritonkern.sampling.filters import FLOAT_MAX, load_raw_logits, program_block
from tritonkern.sampling.tiles import vocab_blocks

FORBIDDEN, LEAST_LOGIT = tl.constexpr(reference.FORBIDDEN), tl.constexpr(reference.LEAST_LOGIT)
# Indices into a row of `settings`, after those of the filters.
REPETITION, PRESENCE, FREQUENCY, CONSTRAINED, SETTINGS = map(tl.constexpr, range(4, 9))


@triton.jit(do_not_specialize=["drafts", "slots", "masks", "length", "draft_stride"])
def process_logits_kernel(
    logits: tl.tensor, drafts: tl.tensor, slots: tl.tensor, settings: tl.tensor, seen: tl.tensor, bias: tl.tensor,
    masks: tl.tensor, out: tl.tensor, length: int, draft_stride: int,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    row, ids = program_block(BLOCK_V, BLOCKS)
    sequence, present = row // length, ids < VOCAB_SIZE
    settings += sequence * SETTINGS
    table_row = tl.maximum(tl.load(slots + sequence), 0) * VOCAB_SIZE
    # Twice the count in the reply, plus 1 for a token of the prompt.
    raw, packed = load_raw_logits(logits, row, ids, VOCAB_SIZE), tl.load(seen + table_row + ids, present, 0)
    for index in range((row % length).to(tl.int32)):
        packed += tl.where(ids == tl.load(drafts + sequence * draft_stride + index).to(tl.int32), 2, 0)
    x, repetition = raw + tl.load(bias + table_row + ids, present, 0.0), tl.load(settings + REPETITION)
    x *= tl.where(packed == 0, 1.0, tl.where(x > 0, tl.div_rn(1.0, repetition), repetition))
    presence = tl.where(packed > 1, tl.load(settings + PRESENCE), 0.0)
    x -= fma((packed >> 1).to(tl.float32), tl.load(settings + FREQUENCY), presence)
    x = tl.minimum(tl.maximum(x, LEAST_LOGIT), FLOAT_MAX)
    if tl.load(settings + CONSTRAINED) != 0:
        words = tl.load(masks + row * ((VOCAB_SIZE + 31) // 32) + ids // 32, present, 0)
        x = tl.where((words >> (ids % 32)) & 1 != 0, x, FORBIDDEN)
    # A broken logit stays broken, so that the sampler reports it.
    tl.store(out + row * VOCAB_SIZE + ids, tl.where(tl.abs(raw) <= FLOAT_MAX, x, raw), present)


def _launch(
    logits: Tensor, drafts: Tensor, slots: Tensor, settings: Tensor, seen: Tensor, bias: Tensor, masks: Tensor
) -> Tensor:
    """Every tensor is contiguous, but `drafts` only within its rows."""
    batch, length, vocabulary = logits.shape
    props, out = props_of(logits), logits.new_empty(logits.shape)
    shape = vocab_blocks(props, vocabulary)
    launch(
        process_logits_kernel, props, (batch * length * shape["BLOCKS"],),
        logits, drafts, slots, settings, seen, bias, masks, out, length, drafts.stride(0), **shape,
    )  # fmt: skip
    return out


process_logits = register(
    "process_logits", _launch, reference.process_logits, lambda logits, *_: logits.new_empty(logits.shape)
)
