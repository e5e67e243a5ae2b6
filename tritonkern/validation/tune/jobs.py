"""What `tune` works on: one job for each entry of the tuning file that a model's matmuls would look up."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType as Type

from tritonkern.files.model_file import ModelFile
from tritonkern.mmq.tiles import (
    DECODE_TOKENS,
    TOKEN_BUCKETS,
    Gemm,
    compute_dtype_of,
    default_choice,
    key_of,
    prefers_vendor_gemm,
)
from tritonkern.nets.blocks.feed_forward import Mixture
from tritonkern.nets.build import build_decoder
from tritonkern.nets.decoder import weights_of
from tritonkern.nets.reader import Reader
from tritonkern.runtime.device import DeviceProps

# A decode job is timed at the tokens of a short draft, and a prefill job as near to a long prompt as is quick.
DRAFT_TOKENS, PROMPT_TOKENS = 4, 4096


class TuningJob(NamedTuple):
    """`gemm` is what candidates are timed on. `counts` are token counts that use the same entry."""

    key: str
    ggml_type: Type
    gemm: Gemm
    counts: tuple[int, ...]

    @property
    def decoding(self) -> bool:
        return self.gemm.tokens <= DECODE_TOKENS


def weight_jobs(props: DeviceProps, ggml_type: Type, gemm: Gemm, most_tokens: int) -> Iterator[TuningJob]:
    """Decoding first, then from the longest prompts to the shortest."""
    counts_by_key: dict[str, list[int]] = {}
    for tokens in (tokens for tokens in TOKEN_BUCKETS if tokens <= max(most_tokens, DECODE_TOKENS)):
        if gemm.experts or not prefers_vendor_gemm(props, tokens, gemm.n * gemm.k):
            sized = gemm._replace(tokens=tokens)
            tile, _ = default_choice(props, sized, None, ggml_type)
            counts_by_key.setdefault(key_of(sized, ggml_type, tile), []).append(tokens)
    (key, counts), *prefills = counts_by_key.items()
    yield TuningJob(key, ggml_type, gemm._replace(tokens=DRAFT_TOKENS), tuple(counts))
    for key, counts in reversed(prefills):
        timed = max((tokens for tokens in counts if tokens <= PROMPT_TOKENS), default=counts[0])
        yield TuningJob(key, ggml_type, gemm._replace(tokens=timed), tuple(sorted({counts[0], timed})))


def model_jobs(props: DeviceProps, files: list[ModelFile], most_tokens: int = TOKEN_BUCKETS[-1]) -> list[TuningJob]:
    """The most useful first: the weights that a token reads most of, in decoding and in long prompts."""
    read: Counter[tuple[Type, Gemm]] = Counter()
    for file in files:
        decoder = build_decoder(Reader(file, torch.device("meta"), torch.bfloat16))
        for block in (layer.block for layer in decoder.layers):
            for w in weights_of(block):
                *experts, rows, columns = w.shape
                top_k, count = (block.routing.top_k, experts[0]) if isinstance(block, Mixture) and experts else (1, 0)
                gemm = Gemm(1, top_k, count, rows, columns, compute_dtype_of(None, rows))
                read[w.ggml_type, gemm] += w.nbytes * top_k // max(count, 1)
        # A prompt needs the logits of its last token only.
        output = Gemm(0, 1, 0, decoder.output.shape[0], decoder.output.shape[1], "f16")
        read[decoder.output.ggml_type, output] += decoder.output.nbytes
    ranked = [
        (max(priority, 1), rank, job)
        for rank, ((ggml_type, gemm), _) in enumerate(read.most_common())
        if gemm.compute_dtype == "f16"
        for priority, job in enumerate(weight_jobs(props, ggml_type, gemm, most_tokens if gemm.tokens else 0))
    ]
    jobs: dict[str, TuningJob] = {}
    for *_, job in sorted(ranked, key=lambda each: each[:2]):
        jobs.setdefault(job.key, job)
    return list(jobs.values())
