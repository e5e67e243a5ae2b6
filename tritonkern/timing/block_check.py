"""Checks a loaded model's blocks against the references in float64, so that no wrong kernel is ever timed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.cache.slots import Cache, KeyValues, Room
from tritonkern.engine.plan import PADDED_LENGTHS
from tritonkern.mmq import Experts
from tritonkern.nets.blocks.attention import Attention
from tritonkern.nets.blocks.conv import Conv
from tritonkern.nets.blocks.delta import Delta
from tritonkern.nets.blocks.feed_forward import FeedForward, Mixture
from tritonkern.nets.blocks.mamba import Mamba
from tritonkern.nets.decoder import Block, Layer, Network, Span, Stream, layer_kinds
from tritonkern.nets.reader import Projection, passed_dtype
from tritonkern.quant import QuantWeight
from tritonkern.ref import activations, attention, conv, delta, matmul, norms, router, ssd
from tritonkern.ref.accuracy import Q8_0_ERROR, TOLERANCES, relative_error
from tritonkern.runtime.launch import ceil_div

CHECKED_TOKENS = 320
# One token may be this many times further off than all together: a sharp softmax magnifies the rounding of its scores.
TOKEN_ALLOWANCE = 5
EXPERTS_AT_ONCE = 64


class CheckError(RuntimeError):
    """A block's kernels disagree with the reference."""


class Checked(NamedTuple):
    """The relative error over `tokens` that ran in passes of `micro_batch`, and that of the worst among them."""

    block: int | None
    kind: str
    micro_batch: int
    tokens: int
    error: float
    worst_token_error: float
    tolerance: float


def _blocks(w: QuantWeight) -> matmul.Blocks:
    return w.to_blocks(), w.ggml_type


def _project(projection: Projection, x: Tensor) -> list[Tensor]:
    outputs: list[Tensor] = []
    for weight, bias, sizes in projection.pieces:
        outputs += (matmul.matmul(x, _blocks(weight)) + (0 if bias is None else bias)).split_with_sizes(sizes, -1)
    return [outputs[place] for place in projection.order]


def _convolve(block: Conv, x: Tensor) -> tuple[Tensor, ...]:
    return conv.causal_conv1d(x, block.weight, block.bias, "silu")[0].split_with_sizes(block.sizes, 2)


def _delta(block: Delta, x: Tensor) -> Tensor:
    inputs, gate, beta, alpha = _project(block.inward, x)
    q, k, v = (part.unflatten(2, (-1, block.key_dim)) for part in _convolve(block.conv, inputs))
    y, _ = delta.delta_scan(q, k, v, alpha, beta, **block.scan_options())
    return _project(block.outward, norms.gated_group_norm(y.flatten(2), gate, block.norm, block.eps, False))[0]


def _mamba(block: Mamba, x: Tensor) -> Tensor:
    gate, inputs, dt = _project(block.inward, x)
    y, _ = ssd.ssd_scan(*block.scan_arguments(_convolve(block.conv, inputs), dt))
    return _project(block.outward, norms.gated_group_norm(y.flatten(2), gate, block.norm, block.eps))[0]


def _attention(block: Attention, x: Tensor, stored: list[Tensor], tolerance: float) -> Tensor:
    """Rounding may choose other q8_0 codes, so what the kernels `stored` is checked, and then used on this side too."""
    q, *gate, k, v = (part.unflatten(2, (-1, block.head_dim)) for part in _project(block.inward, x))
    slots = torch.arange(len(x), device=x.device)
    starts = torch.zeros_like(slots)
    if block.norm:
        q, k = (norms.rms_norm(part, gain, block.norm.eps) for part, gain in zip((q, k), block.norm.gains, strict=True))
    if block.rope:
        q, k = (attention.rope(part, starts, *block.rope) for part in (q, k))
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if stored:
        exact, (k, v) = (k, v), torch.cat(stored, 1).double()
        if max(map(relative_error, (k, v), exact)) > tolerance + Q8_0_ERROR:
            raise CheckError("its q8_0 cache does not hold the keys and values")
    mixed = attention.attention(q, k, v, slots, starts, block.scale)
    return _project(block.outward, (mixed * gate[0].sigmoid() if gate else mixed).flatten(2))[0]


def _finish(block: FeedForward, up: Tensor, gate: Tensor | None = None, row_gate: Tensor | None = None) -> Tensor:
    return _project(block.outward, activations.ffn_activation(up, gate, block.activation, row_gate))[0]


def _experts(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """A few experts at a time, since the model may leave little memory. Ids outside those few give zeros."""

    def few(w: QuantWeight, first: int) -> matmul.Blocks:
        data = w.data[first : first + EXPERTS_AT_ONCE]
        return _blocks(QuantWeight(data, w.ggml_type, (len(data), *w.shape[1:])))

    total = torch.zeros_like(x)
    for first in range(0, experts.up.shape[0], EXPERTS_AT_ONCE):
        up, down = few(experts.up, first), few(experts.down, first)
        gate = few(experts.gate, first) if experts.gate else None
        total += matmul.moe_block(x, up, down, gate, experts.activation, ids - first, weights)
    return total


def _mixture(block: Mixture, x: Tensor, ids: Tensor, tolerance: float) -> Tensor:
    """Rounding may swap experts that nearly tie, so the kernels' choice is checked, and then used on this side too."""
    _, scoring, bias, renormalise, scale = block.routing
    logits, *gate = _project(block.router, x)
    scores = router.expert_scores(logits, scoring)
    ranked, chosen = scores + (0 if bias is None else bias), ids.long().clamp(0, scores.shape[1] - 1)
    passed_over = ranked.scatter(1, chosen, -torch.inf).amax(1) - ranked.gather(1, chosen).amin(1)
    repeated = (ids.sort().values.diff() == 0).any()
    if repeated or (chosen != ids).any() or not (passed_over <= tolerance * scores.amax(1)).all():
        raise CheckError("the router did not choose the experts with the highest scores")
    weights = router.expert_weights(scores, ids, renormalise, scale)
    parts = _project(block.shared.inward, x) if block.shared else []
    y = _experts(block.experts, parts.pop(0) if block.latent_up else x, ids, weights)
    if block.latent_up:
        y = _project(block.latent_up, y)[0]
    return y + _finish(block.shared, *parts, *gate) if block.shared else y


class _Run(NamedTuple):
    """A block's float64 `inputs` [sequences, length, D], and what its kernels gave, [sequences * length, ...]."""

    inputs: Tensor
    outputs: Tensor
    expert_ids: list[Tensor]
    stored: list[Tensor]


def _run(network: Network, span: Span, layer: Layer, micro_batch: int, decoding: bool) -> _Run:
    """Whole micro-batches run, so the tiles are those of the timed run. Their first tokens are kept."""
    block, device = layer.block, span.device
    length, shape = min(micro_batch, CHECKED_TOKENS), (micro_batch, network.width)
    generator = torch.Generator(device).manual_seed(micro_batch)
    slots = torch.zeros(1, dtype=torch.int64, device=device)
    bounds = slots.new_tensor([0, micro_batch]) if micro_batch in PADDED_LENGTHS and not decoding else None
    inputs, outputs, ids, stored = [], [], [], []
    for _ in range(ceil_div(CHECKED_TOKENS, length)):
        residual = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        branch = torch.randn(shape, generator=generator, dtype=passed_dtype(residual, span.dtype), device=device)
        inputs.append(residual[:length].double() + network.branch_scale * branch[:length].double())
        rows = network.normalise(Stream(residual, (branch,)), layer.norm)
        cache = Cache([block], Room(1, micro_batch), device)
        step = cache.advance(slots, micro_batch, decoding, bounds)
        branches = block(rows, cache.states[0], step)
        outputs.append(torch.stack([each[:length] for each in branches]).double().sum(0))
        if isinstance(block, Mixture):
            ids.append(block.route(rows, step)[0][:length])
        if isinstance(state := cache.states[0], KeyValues) and state.scales is not None:
            kept = slice(None), slice(None), slice(length)
            stored.append(torch.stack(attention.read_cache(state.keys, state.values, state.scales, kept)))
    return _Run(norms.rms_norm(torch.stack(inputs), layer.norm, network.eps), torch.cat(outputs), ids, stored)


def _expected(block: Block, runs: list[_Run], tolerance: float) -> Sequence[Tensor]:
    match block:
        case Mamba():
            return [_mamba(block, run.inputs) for run in runs]
        case Delta():
            return [_delta(block, run.inputs) for run in runs]
        case Attention():
            return [_attention(block, run.inputs, run.stored, tolerance) for run in runs]
        case FeedForward():
            return [_finish(block, *_project(block.inward, run.inputs)) for run in runs]
        case Mixture():  # all runs together, so that each expert is expanded once
            x = torch.cat([run.inputs.flatten(0, 1) for run in runs])
            ids = torch.cat([ids for run in runs for ids in run.expert_ids])
            return _mixture(block, x, ids, tolerance).split_with_sizes([len(run.outputs) for run in runs])
    raise CheckError("it has no reference")


def _check_layer(
    network: Network, span: Span, layer: Layer, micro_batches: Sequence[int], decoding: bool
) -> Iterator[Checked]:
    runs = [_run(network, span, layer, size, decoding) for size in micro_batches]
    tolerance = TOLERANCES["block"][span.dtype]
    for size, run, expected in zip(micro_batches, runs, _expected(layer.block, runs, tolerance), strict=True):
        error, worst = (relative_error(run.outputs, expected.flatten(0, -2), per_row) for per_row in (False, True))
        if error > tolerance or worst > TOKEN_ALLOWANCE * tolerance:
            raise CheckError(
                f"at {size:,} tokens its relative error is {error:.2g} ({worst:.2g} for the worst token); "
                f"the limits are {tolerance:.2g} and {TOKEN_ALLOWANCE * tolerance:.2g}"
            )
        yield Checked(layer.index_in_file, type(layer.block).__name__, size, len(run.outputs), error, worst, tolerance)


def check_blocks(network: Network, micro_batches: Sequence[int], decoding: bool = False) -> list[Checked]:
    """Check each stage's first block of each kind at each size of micro-batch. Raises CheckError if one fails."""
    results: list[Checked] = []
    kinds = [(span, layer) for span in network.spans for layer in layer_kinds(network.layers[span.layers])]
    for span, layer in kinds:
        try:
            results += _check_layer(network, span, layer, micro_batches, decoding)
        except CheckError as error:
            name = f"block {layer.index_in_file} ({type(layer.block).__name__})"
            raise CheckError(f"{name} fails its check against the reference: {error}") from None
    return results
