"""Cases for the ops that read quantized weights."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tritonkern.mmq import Experts, matmul, moe_block, moe_matmul
from tritonkern.mmq.tiles import DECODE_TOKENS, MIN_F16_N, TOKEN_BUCKETS
from tritonkern.quant import QuantWeight, dequantize, embed
from tritonkern.ref import matmul as ref
from tritonkern.ref import quant
from tritonkern.ref.accuracy import TOLERANCES
from tritonkern.ref.formats import FORMATS
from tritonkern.validation.cases import Case, Inputs, Sizes

PREFILL, DECODE = "prefill-matmul", "decode-matmul"


def _default_role(tokens: int, sizes: Sizes) -> str:
    return DECODE if tokens <= DECODE_TOKENS else PREFILL if tokens == sizes.tokens else "short-matmul"


def _matmul_case(
    inputs: Inputs,
    sizes: Sizes,
    w: QuantWeight,
    tokens: int,
    stream_k: bool | None = None,
    activations: str | None = None,
    repeats: int = 1,
) -> Case:
    x, role = inputs.halves(tokens, w.shape[-1]), _default_role(tokens, sizes)
    label = f"{'moe_matmul' if len(w.shape) == 3 else 'matmul'} {w.ggml_type.name}, T={tokens}"
    if w.shape[-2] < MIN_F16_N:
        role, label = "float32-matmul", f"{label}, float32"
    if activations:
        role, label = "q8_1-matmul", f"{label}, q8_1"
    if stream_k is not None:
        role, label = "stream-k-matmul" if stream_k else role, f"{label}, stream-k {'on' if stream_k else 'off'}"
    tolerance = TOLERANCES["matmul_q8_1" if activations else "matmul"][x.dtype]
    function: Any = moe_matmul if len(w.shape) == 3 else matmul
    reference = partial(getattr(ref, function.__name__), activations=activations)
    args = (x, w, inputs.choices(w.shape[0], tokens, sizes.top_k).repeat(1, repeats)) if len(w.shape) == 3 else (x, w)
    if repeats > 1:
        label += f", each choice {repeats} times"
    return Case(label, role, tolerance, partial(function, stream_k=stream_k, activations=activations), reference, args)


def _expansions(inputs: Inputs, w: QuantWeight) -> Iterator[Case]:
    name, ids = w.ggml_type.name, inputs.choices(w.shape[0], 5).long()
    yield Case(f"dequantize {name}", "expand", 0, dequantize, lambda w: quant.dequantize(*w), (w,))
    yield Case(f"embed {name}", "expand", 0, embed, lambda w, ids: quant.embed(w[0], w[1], ids), (w, ids))


def _moe_block(
    x: Tensor, up: QuantWeight, down: QuantWeight, gate: QuantWeight | None, activation: str, *routing: Tensor
) -> Tensor:
    return moe_block(x, Experts(up, down, gate, activation), routing[0], routing[1])


def _blocks(inputs: Inputs, sizes: Sizes) -> Iterator[Case]:
    experts, rows, columns = sizes.routed
    up, down = inputs.weight(Type.Q4_K, *sizes.routed), inputs.weight(Type.Q5_0, experts, columns, rows)
    for tokens, gate, activation in (sizes.tokens, None, "relu2"), (1, None, "relu2"), (sizes.tokens, up, "silu"):
        routing = inputs.choices(experts, tokens, sizes.top_k), inputs.floats(tokens, sizes.top_k).sigmoid()
        args = inputs.halves(tokens, columns), up, down, gate, activation, *routing
        label, tolerance = f"moe_block {activation}, T={tokens}", TOLERANCES["moe_block"][torch.bfloat16]
        yield Case(label, _default_role(tokens, sizes), tolerance, _moe_block, ref.moe_block, args)


def matmul_cases(inputs: Inputs, sizes: Sizes, everything: bool = False) -> Iterator[Case]:
    """Every format in prefill, in decoding and in int8, and Q4_K at every tile. `everything` makes all like it."""
    counts = [tokens for tokens in TOKEN_BUCKETS if tokens < sizes.tokens and tokens not in (2, 4)]
    for ggml_type in FORMATS:
        dense, routed = inputs.weight(ggml_type, *sizes.dense), inputs.weight(ggml_type, *sizes.routed)
        case = partial(_matmul_case, inputs, sizes)
        yield from (case(dense, sizes.tokens), case(routed, sizes.tokens), case(dense, 1))
        quantized = FORMATS[ggml_type].kind not in quant.FLOAT_KINDS
        if everything or ggml_type == Type.Q4_K:
            yield from (case(w, tokens) for w, tokens in product((dense, routed), counts) if (w, tokens) != (dense, 1))
            for w, tokens in product((dense, routed), (1, sizes.tokens)):
                yield from (case(w, tokens, stream_k=True), case(w, tokens, stream_k=False))
                if quantized:
                    yield case(w, tokens, activations="q8_1")
            yield case(routed, 2)  # the fewest tokens that AMD sorts
            yield case(routed, DECODE_TOKENS, repeats=3)  # enough slots that an H100 sorts them
            yield case(inputs.weight(ggml_type, MIN_F16_N - 16, sizes.dense[1]), sizes.tokens)
            yield from _expansions(inputs, dense)
        elif quantized:
            yield case(dense, sizes.tokens, activations="q8_1")
    yield from _blocks(inputs, sizes)
    down = inputs.weight(Type.Q4_K, MIN_F16_N, sizes.delta.ffn)  # so wide that its input is quantized in segments
    yield _matmul_case(inputs, sizes, down, 3, activations="q8_1")
