"""Cases for dense and routed matmuls."""

from argparse import Namespace
from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

import tritonkern as tk
from bench.operations import shapes
from bench.operations.measuring import OpBenchmark
from bench.peers.ggml import Ggml
from tritonkern.mmq.tiles import DECODE_TOKENS
from tritonkern.ref import matmul as ref
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.ref.formats import format_of
from tritonkern.ref.quant import dequantize
from tritonkern.runtime.launch import ceil_div
from tritonkern.synthetic.weights import random_blocks

# Calls rotate through this many bytes of weights, which is three times an H100's cache.
ROTATED_BYTES = 150 << 20
CHECKED_TOKENS = 16


def _calls(tokens: int, flops: int, nbytes: int, copies: int) -> int:
    """Enough to hide the cost of starting and ending a run. Where reading weights takes the time, use every copy."""
    calls = min(max(int(2e-3 / max(flops / 2e14, nbytes / 1e12)), 2), 64)
    return max(calls, copies) if tokens <= DECODE_TOKENS else calls


def _weight_cases(
    options: Namespace,
    llama: Ggml | None,
    kind: str,
    shape: tuple[int, ...],
    top: int,
    per_slot: bool,
    lengths: list[int],
) -> Iterator[OpBenchmark]:
    """`shape` is [N, K], or with `top`, [experts, N, K]."""
    device, (rows, columns) = options.device, shape[-2:]
    if columns % format_of(kind).block_weights or not lengths:
        return
    blocks = random_blocks(kind, shape, device)
    first = tk.QuantWeight.from_blocks(blocks, kind)
    copies = ceil_div(ROTATED_BYTES, blocks.nbytes) if device.type == "cuda" else 1
    weights = [tk.QuantWeight(first.data.clone(), first.ggml_type, shape) for _ in range(copies)]
    theirs = llama.hold(blocks, first.ggml_type, copies) if llama else None
    settings = {"stream_k": options.stream_k, "activations": options.activations}

    expanded = cache(lambda: dequantize(blocks, kind, torch.float64))

    def run(x: Tensor, ids: Tensor | None, i: int) -> Tensor:
        w = weights[i % copies]
        return tk.matmul(x, w, **settings) if ids is None else tk.moe_matmul(x, w, ids[i], **settings)

    def error(x: Tensor, ids: Tensor | None) -> float:
        if ids is None:
            checked = torch.linspace(0, len(x) - 1, CHECKED_TOKENS, device=device).long()
            return relative_error(run(x, ids, 0)[checked], x[checked].double() @ expanded().T, per_row=True)
        last = (x[-1:, -2:] if per_slot else x[-1:]).double()
        answer = ref.moe_matmul(last, (blocks, kind), ids[0, -1:, -2:])
        return relative_error(run(x, ids, 0)[-1:, -2:], answer, per_row=True)

    for tokens in lengths:
        x = torch.randn((tokens, top, columns) if per_slot else (tokens, columns), dtype=options.dtype, device=device)
        slots = tokens * max(top, 1)
        # Each of the experts is missed by a token with probability 1 - top / experts.
        read = 1 - (1 - top / shape[0]) ** tokens if top else 1
        flops, nbytes = 2 * slots * rows * columns, int(read * blocks.nbytes) + x.nbytes + slots * rows * x.itemsize
        calls = _calls(tokens, flops, nbytes, copies)
        ids = torch.rand(calls, tokens, shape[0], device=device).topk(top).indices.int() if top else None
        tolerance = TOLERANCES["matmul_q8_1" if options.activations else "matmul"][options.dtype]
        name = "x".join(map(str, shape)) + (f" top {top}" if top else "")
        work = partial(run, x, ids), calls, partial(error, x, ids), tolerance, flops, nbytes
        peers = {"llama.cpp": partial(theirs.matmul_seconds, x, ids, calls)} if theirs else {}
        yield OpBenchmark("moe" if top else "dense", name, kind, tokens, *work, dict(peers))
    if theirs:
        theirs.free()


def dense(options: Namespace, llama: Ggml | None) -> Iterator[OpBenchmark]:
    short = [tokens for tokens in options.tokens if tokens <= DECODE_TOKENS]
    chosen = [(shape, options.tokens) for shape in options.shapes or shapes.of_models(shapes.DENSE, options.models)]
    chosen += [(shape, short) for shape in shapes.of_models(shapes.OUTPUT, options.models) if not options.shapes]
    for shape, lengths in chosen:
        for kind in options.formats:
            yield from _weight_cases(options, llama, kind, shape, 0, False, lengths)


def moe(options: Namespace, llama: Ggml | None) -> Iterator[OpBenchmark]:
    for experts, top, inner, outer in options.shapes or shapes.of_models(shapes.MOE, options.models):
        for kind in options.formats:
            yield from _weight_cases(options, llama, kind, (experts, inner, outer), top, False, options.tokens)
            yield from _weight_cases(options, llama, kind, (experts, outer, inner), top, True, options.tokens)
