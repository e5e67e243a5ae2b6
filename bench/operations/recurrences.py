"""Cases for the scans, their one-token steps and the convolution, on slices of one projection as models have them."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tritonkern as tk
from bench.operations import shapes
from bench.operations.measuring import OpBenchmark, graph_seconds
from bench.peers import scans as peers
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.ref.conv import causal_conv1d
from tritonkern.ref.delta import delta_scan
from tritonkern.ref.ssd import ssd_scan
from tritonkern.tools.options import positive

STEP_SEQUENCES = 32
CHECKED_TOKENS = 300
Inputs = dict[str, Any]


def _slices(options: Namespace, lead: tuple[int, int], *parts: tuple[int, ...]) -> list[Tensor]:
    widths = [torch.Size(shape).numel() for shape in parts]
    whole = torch.randn(*lead, sum(widths), dtype=options.dtype, device=options.device)
    return [columns.unflatten(-1, shape) for columns, shape in zip(whole.split(widths, -1), parts, strict=True)]


def _decay(heads: int, device: torch.device) -> Inputs:
    """From heads that forget within a token to heads that remember for thousands."""
    return {"A": -torch.logspace(-2, 1.2, heads, device=device), "dt_bias": torch.rand(heads, device=device) - 4}


def _ssd_inputs(options: Namespace, lead: tuple[int, int], heads: int, groups: int) -> Inputs:
    x, B, C, dt = _slices(options, lead, (heads, 64), (groups, 128), (groups, 128), (heads,))
    skip = torch.randn(heads, device=options.device)
    return {"x": x, "dt": dt, "B": B, "C": C, "D": skip, "dt_softplus": True, **_decay(heads, options.device)}


def _delta_inputs(options: Namespace, lead: tuple[int, int], heads: int, key_heads: int) -> Inputs:
    parts = _slices(options, lead, (key_heads, 128), (key_heads, 128), (heads, 128), (heads,), (heads,))
    named = dict(zip(("q", "k", "v", "g", "beta"), parts, strict=True))
    return {**named, "normalize": True, "beta_sigmoid": True, **_decay(heads, options.device)}


def _conv_inputs(options: Namespace, lead: tuple[int, int], heads: int, groups: int) -> Inputs:
    channels = heads * 64 + 2 * groups * 128
    weight, bias = torch.randn(channels, 4, device=options.device), torch.randn(channels, device=options.device)
    x = _slices(options, lead, (heads * 64,), (channels,), (heads,))[1]
    return {"x": x, "weight": weight, "bias": bias, "activation": "silu"}


class _Op(NamedTuple):
    """`flops` are those of the plain recurrence, for one token and one value of the state."""

    models: dict[str, list[tuple[int, int]]]
    inputs: Callable[..., Inputs]
    reference: Callable[..., tuple[Tensor, Tensor]]
    scan: Callable[..., tuple[Tensor, Tensor]]
    step: Callable[..., Tensor]
    flops: int


OPS = {
    "ssd": _Op(shapes.SSD, _ssd_inputs, ssd_scan, tk.ssd_scan, tk.ssd_step, 5),
    "delta": _Op(shapes.DELTA, _delta_inputs, delta_scan, tk.delta_scan, tk.delta_step, 7),
    "conv": _Op(shapes.SSD, _conv_inputs, causal_conv1d, tk.causal_conv1d, tk.causal_conv1d_step, 3),
}


def _per_token(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.dim() > 2}


def _expected(op: _Op, inputs: Inputs, **more: Tensor) -> Tensor:
    """The first tokens' outputs, from float64."""
    short = inputs | {name: value[:, :CHECKED_TOKENS] for name, value in _per_token(inputs).items()} | more
    floats = {name: v.double() for name, v in short.items() if isinstance(v, Tensor) and v.is_floating_point()}
    return op.reference(**short | floats)[0]


def _scan_case(name: str, options: Namespace, shape: tuple[int, int], lengths: list[int]) -> OpBenchmark:
    """More than one length makes a varlen batch."""
    op, tokens = OPS[name], sum(lengths)
    inputs, checked, variant = op.inputs(options, (1, tokens), *shape), {}, "scan"
    if len(lengths) > 1:
        bounds, variant = torch.tensor([0, *lengths]).cumsum(0), f"pack of {len(lengths)}"
        inputs["cu_seqlens"] = bounds.to(options.device)
        checked["cu_seqlens"] = bounds.clamp(max=CHECKED_TOKENS).unique().to(options.device)
    out, state = op.scan(**inputs)
    calls, nbytes = min(max(32768 // tokens, 2), 32), out.nbytes + sum(v.nbytes for v in _per_token(inputs).values())

    def fastest(choices: list[Callable[[int], object]]) -> float:
        return min(graph_seconds(choice, calls, options.device) for choice in choices)

    return OpBenchmark(
        name, "x".join(map(str, shape)), variant, tokens, lambda _: op.scan(**inputs), calls,
        lambda: relative_error(out[:, :CHECKED_TOKENS], _expected(op, inputs, **checked)),
        TOLERANCES["scan"][options.dtype], op.flops * tokens * state[0].numel(), nbytes + state[1:].nbytes,
        {peer: partial(fastest, choices) for peer, choices in peers.of(name, inputs).items()},
    )  # fmt: skip


def _step_case(name: str, options: Namespace, shape: tuple[int, int]) -> OpBenchmark:
    op = OPS[name]
    inputs = op.inputs(options, (STEP_SEQUENCES, 1), *shape)
    before = op.scan(**inputs)[1]
    pools = [before.clone() for _ in range(4)]
    return OpBenchmark(
        name, "x".join(map(str, shape)), f"step of {STEP_SEQUENCES}", 1, lambda i: op.step(pools[i % 4], **inputs), 32,
        lambda: relative_error(op.step(before.clone(), **inputs), _expected(op, inputs, initial_state=before)),
        TOLERANCES["scan"][options.dtype], op.flops * before.numel(), 2 * before.nbytes,
    )  # fmt: skip


def pack(text: str) -> list[int]:
    """The lengths that "5,70,3x37" stands for: 5, 70, 37, 37 and 37."""
    runs = (shape.rpartition("x") for shape in text.split(","))
    return [positive(length) for count, _, length in runs for _ in range(positive(count or "1"))]


def cases(name: str, options: Namespace, llama: object) -> Iterator[OpBenchmark]:
    """A length of 1 times the step."""
    for shape in options.shapes or shapes.of_models(OPS[name].models, options.models):
        for tokens in options.tokens:
            yield _step_case(name, options, shape) if tokens == 1 else _scan_case(name, options, shape, [tokens])
        for lengths in options.packs:
            yield _scan_case(name, options, shape, lengths)
