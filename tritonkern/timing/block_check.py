"""Checks a loaded model's blocks against the references in float64, so that no wrong kernel is ever timed."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.cache.states import PAGE_SIZE, CacheShape, KVCache
from tritonkern.cache.storage import Cache
from tritonkern.engine.plan import PADDED_LENGTHS
from tritonkern.mmq import Experts
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.blocks.attention import Attention
from tritonkern.nets.blocks.delta import Delta
from tritonkern.nets.blocks.feed_forward import FeedForward, Mixture
from tritonkern.nets.blocks.mamba import Mamba
from tritonkern.nets.decoder import Block, Decoder, Layer, PipelineStage, ResidualStream, layer_kinds
from tritonkern.nets.projection import Projection, output_dtype
from tritonkern.quant import QuantWeight
from tritonkern.ref import blocks, matmul, norms, router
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


def _linear(projection: Projection, outputs: slice = slice(None)) -> blocks.Linear:
    def project(x: Tensor) -> list[Tensor]:
        results: list[Tensor] = []
        for weight, bias, sizes in projection.gemms:
            results += (matmul.matmul(x, _blocks(weight)) + (0 if bias is None else bias)).split_with_sizes(sizes, -1)
        return [results[index] for index in projection.order[outputs]]

    return project


def _recurrent_weights(block: Mamba | Delta) -> blocks.RecurrentWeights:
    conv, gates = (block.conv.weight, block.conv.bias, block.conv.sizes), (block.A, block.dt_bias)
    in_proj, out_proj = _linear(block.in_proj), _linear(block.out_proj)
    return blocks.RecurrentWeights(in_proj, *conv, *gates, block.norm, block.eps, out_proj)


def _attention(block: Attention, x: Tensor, stored: list[Tensor], tolerance: float) -> Tensor:
    """Rounding may choose other q8_0 codes, so what the kernels `stored` is checked, and then used on this side too."""

    def through_cache(*exact: Tensor) -> Sequence[Tensor]:
        cached = torch.cat(stored, 1).double().unbind() if stored else exact
        if max(map(relative_error, cached, exact)) > tolerance + Q8_0_ERROR:
            raise CheckError("its q8_0 cache does not hold the keys and values")
        return cached

    projections = _linear(block.in_proj), _linear(block.out_proj)
    return blocks.attention_block(x, *projections, block.head_dim, block.scale, block.norm, block.rope, through_cache)


def _feed_forward(block: FeedForward, x: Tensor, output_gate: Tensor | None = None, fused: int = 0) -> Tensor:
    in_proj = _linear(block.in_proj, slice(fused, None))
    return blocks.feed_forward_block(x, in_proj, _linear(block.out_proj), block.activation, output_gate)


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


def _moe(block: Mixture, x: Tensor, ids: Tensor, tolerance: float) -> Tensor:
    """Rounding may swap experts that nearly tie, so the kernels' choice is checked, and then used on this side too."""
    _, scoring, bias, renormalise, scale = block.routing
    logits, *gate = _linear(block.router)(x)
    scores = router.expert_scores(logits, scoring)
    ranked, chosen = scores + (0 if bias is None else bias), ids.long().clamp(0, scores.shape[1] - 1)
    passed_over = ranked.scatter(1, chosen, -torch.inf).amax(1) - ranked.gather(1, chosen).amin(1)
    repeated = (ids.sort().values.diff() == 0).any()
    if repeated or (chosen != ids).any() or not (passed_over <= tolerance * scores.amax(1)).all():
        raise CheckError("the router did not choose the experts with the highest scores")
    weights = router.expert_weights(scores, ids, renormalise, scale)
    latent = shared = None
    if block.shared:
        shared = partial(
            _feed_forward, block.shared, output_gate=gate[0] if gate else None, fused=bool(block.latent_up)
        )
        latent = (_linear(block.shared.in_proj, slice(1)), _linear(block.latent_up)) if block.latent_up else None
    return blocks.moe_layer(x, partial(_experts, block.experts, ids=ids, weights=weights), latent, shared)


class _Run(NamedTuple):
    """A block's float64 `inputs` [sequences, length, D], and what its kernels gave, [sequences * length, ...]."""

    inputs: Tensor
    outputs: Tensor
    expert_ids: list[Tensor]
    stored: list[Tensor]


def _run(decoder: Decoder, stage: PipelineStage, layer: Layer, micro_batch: int, decoding: bool) -> _Run:
    """Whole micro-batches run, so the tiles are those of the timed run. Their first tokens are kept."""
    block, device = layer.block, stage.device
    length, shape = min(micro_batch, CHECKED_TOKENS), (micro_batch, decoder.hidden_size)
    generator = torch.Generator(device).manual_seed(micro_batch)
    slots = torch.zeros(1, dtype=torch.int64, device=device)
    bounds, pages = slots.new_tensor([0, micro_batch]), ceil_div(micro_batch, PAGE_SIZE)
    batch = ForwardBatch.prefill(slots, slots, bounds, micro_batch, micro_batch in PADDED_LENGTHS)
    batch = ForwardBatch(slots, slots, micro_batch, slots) if decoding else batch
    inputs, outputs, ids, stored = [], [], [], []
    for _ in range(ceil_div(CHECKED_TOKENS, length)):
        residual = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        branch = torch.randn(shape, generator=generator, dtype=output_dtype(residual, stage.dtype), device=device)
        inputs.append(residual[:length].double() + decoder.branch_scale * branch[:length].double())
        rows = decoder.normalise(ResidualStream(residual, (branch,)), layer.norm)
        cache = Cache([block], CacheShape(1, micro_batch, pages, (micro_batch - 1) * decoding))
        cache.set_pages(0, range(pages)[::-1])
        branches = block(rows, cache.states[0], batch)
        outputs.append(torch.stack([each[:length] for each in branches]).double().sum(0))
        if isinstance(block, Mixture):
            ids.append(block.route(rows, batch)[0][:length])
        if isinstance(state := cache.states[0], KVCache) and state.pages.scales is not None:
            stored.append(torch.stack(state.pages.read(state.tables[0], length))[:, None])
    return _Run(norms.rms_norm(torch.stack(inputs), layer.norm, decoder.eps), torch.cat(outputs), ids, stored)


def _expected(block: Block, runs: list[_Run], tolerance: float) -> Sequence[Tensor]:
    match block:
        case Mamba():
            return [blocks.mamba_block(run.inputs, _recurrent_weights(block), block.D, block.groups) for run in runs]
        case Delta():
            weights = _recurrent_weights(block)
            return [blocks.delta_block(run.inputs, weights, block.key_dim, block.head_order) for run in runs]
        case Attention():
            return [_attention(block, run.inputs, run.stored, tolerance) for run in runs]
        case FeedForward():
            return [_feed_forward(block, run.inputs) for run in runs]
        case Mixture():  # all runs together, so that each expert is expanded once
            x = torch.cat([run.inputs.flatten(0, 1) for run in runs])
            ids = torch.cat([ids for run in runs for ids in run.expert_ids])
            return _moe(block, x, ids, tolerance).split_with_sizes([len(run.outputs) for run in runs])
    raise CheckError("it has no reference")


def _check_layer(
    decoder: Decoder, stage: PipelineStage, layer: Layer, micro_batches: Sequence[int], decoding: bool
) -> Iterator[Checked]:
    runs = [_run(decoder, stage, layer, size, decoding) for size in micro_batches]
    tolerance = TOLERANCES["block"][stage.dtype]
    for size, run, expected in zip(micro_batches, runs, _expected(layer.block, runs, tolerance), strict=True):
        error, worst = (relative_error(run.outputs, expected.flatten(0, -2), per_row) for per_row in (False, True))
        if error > tolerance or worst > TOKEN_ALLOWANCE * tolerance:
            raise CheckError(
                f"at {size:,} tokens its relative error is {error:.2g} ({worst:.2g} for the worst token); "
                f"the limits are {tolerance:.2g} and {TOKEN_ALLOWANCE * tolerance:.2g}"
            )
        yield Checked(layer.index_in_file, type(layer.block).__name__, size, len(run.outputs), error, worst, tolerance)


def check_blocks(decoder: Decoder, micro_batches: Sequence[int], decoding: bool = False) -> list[Checked]:
    """Check each stage's first block of each kind at each size of micro-batch. Raises CheckError if one fails."""
    results: list[Checked] = []
    kinds = [(stage, layer) for stage in decoder.stages for layer in layer_kinds(decoder.layers[stage.layers])]
    for stage, layer in kinds:
        try:
            results += _check_layer(decoder, stage, layer, micro_batches, decoding)
        except CheckError as error:
            name = f"block {layer.index_in_file} ({type(layer.block).__name__})"
            raise CheckError(f"{name} fails its check against the reference: {error}") from None
    return results
