"""Checks a loaded model's blocks against the references in float64, so that no wrong kernel is ever timed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.matmul import Experts
from tritonkern.model.blocks.attention import Attention
from tritonkern.model.blocks.feed_forward import FeedForward, Mixture
from tritonkern.model.blocks.mamba import Mamba
from tritonkern.model.cache import Cache
from tritonkern.model.network import Block, Layer, Network, Stream
from tritonkern.model.reader import Projection
from tritonkern.quant import QuantWeight
from tritonkern.ref import activations, attention, conv, matmul, norms, router, ssd
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.runtime.launch import ceil_div

CHECKED_TOKENS = 320


class CheckError(RuntimeError):
    """A block's kernels disagree with the reference."""


class Checked(NamedTuple):
    """`error` is the worst token's, out of `tokens` that ran in passes of `micro_batch`."""

    block: int | None
    kind: str
    micro_batch: int
    tokens: int
    error: float
    tolerance: float


def _blocks(w: QuantWeight) -> matmul.Blocks:
    return w.to_blocks(), w.ggml_type


def _project(projection: Projection, x: Tensor) -> list[Tensor]:
    outputs: list[Tensor] = []
    for weight, bias, sizes in projection.pieces:
        outputs += (matmul.matmul(x, _blocks(weight)) + (0 if bias is None else bias)).split_with_sizes(sizes, -1)
    return outputs


def _mamba(block: Mamba, x: Tensor) -> Tensor:
    gate, inputs, dt = _project(block.inward, x)
    convolved, _ = conv.causal_conv1d(inputs, block.conv_weight, block.conv_bias, "silu")
    y, _ = ssd.ssd_scan(*block.scan_arguments(convolved, dt))
    return _project(block.outward, norms.gated_group_norm(y.flatten(2), gate, block.norm, block.eps))[0]


def _attention(block: Attention, x: Tensor) -> Tensor:
    q, k, v = (part.unflatten(2, (-1, block.head_dim)) for part in _project(block.inward, x))
    slots = torch.arange(len(x), device=x.device)
    starts = torch.zeros_like(slots)
    if block.rope:
        q, k = (attention.rope(part, starts, *block.rope) for part in (q, k))
    mixed = attention.attention(q, k.transpose(1, 2), v.transpose(1, 2), slots, starts, block.scale)
    return _project(block.outward, mixed.flatten(2))[0]


def _finish(block: FeedForward, up: Tensor, gate: Tensor | None = None) -> Tensor:
    return _project(block.outward, activations.ffn_activation(up, gate, block.activation))[0]


def _mixture(block: Mixture, x: Tensor, ids: Tensor, tolerance: float) -> Tensor:
    """Rounding may swap experts that nearly tie, so the kernels' choice is checked, and then used on this side too."""
    _, scoring, bias, renormalise, scale = block.routing
    scores = router.expert_scores(matmul.matmul(x, _blocks(block.router)), scoring)
    ranked, chosen = scores + (0 if bias is None else bias), ids.long().clamp(0, scores.shape[1] - 1)
    passed_over = ranked.scatter(1, chosen, -torch.inf).amax(1) - ranked.gather(1, chosen).amin(1)
    repeated = (ids.sort().values.diff() == 0).any()
    if repeated or (chosen != ids).any() or not (passed_over <= tolerance * scores.amax(1)).all():
        raise CheckError("the router did not choose the experts with the highest scores")
    weights = router.expert_weights(scores, ids, renormalise, scale)
    parts = _project(block.shared.inward, x) if block.shared else []
    experts = block.experts
    up, down, gate = _blocks(experts.up), _blocks(experts.down), experts.gate and _blocks(experts.gate)
    y = matmul.moe_block(parts.pop(0) if block.latent_up else x, up, down, gate, experts.activation, ids, weights)
    if block.latent_up:
        y = _project(block.latent_up, y)[0]
    return y + _finish(block.shared, *parts) if block.shared else y


def _check_layer(network: Network, layer: Layer, micro_batch: int) -> Checked:
    """Whole micro-batches run, so the tiles are those of the timed run. Their first tokens are compared."""
    block, device = layer.block, network.device
    length = min(micro_batch, CHECKED_TOKENS)
    generator = torch.Generator(device).manual_seed(micro_batch)
    slots = torch.zeros(1, dtype=torch.int64, device=device)
    inputs, outputs, ids = [], [], []
    for _ in range(ceil_div(CHECKED_TOKENS, length)):
        shape = micro_batch, network.width
        residual = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        branch = torch.randn(shape, generator=generator, dtype=network.dtype, device=device)
        inputs.append(residual[:length].double() + network.branch_scale * branch[:length].double())
        rows = network.normalise(Stream(residual, (branch,)), layer.norm)
        cache = Cache([block], 1, micro_batch, device)
        branches = block(rows, cache.states[0], cache.advance(slots, micro_batch, decoding=False))
        outputs.append(torch.stack([each[:length] for each in branches]).double().sum(0))
        if isinstance(block, Mixture):
            ids.append(block.route(rows)[0][:length])

    x, tolerance = norms.rms_norm(torch.stack(inputs), layer.norm, network.eps), TOLERANCES["block"][network.dtype]
    match block:
        case Mamba():
            expected = _mamba(block, x)
        case Attention():
            expected = _attention(block, x)
        case FeedForward():
            expected = _finish(block, *_project(block.inward, x))
        case Mixture():
            expected = _mixture(block, x.flatten(0, 1), torch.cat(ids), tolerance)
        case _:
            raise CheckError(f"there is no reference for a {type(block).__name__} block")
    error = relative_error(torch.cat(outputs), expected.flatten(0, -2), per_row=True)
    if error > tolerance:
        raise CheckError(f"its relative error is {error:.2g}, and at most {tolerance:.0e} is allowed")
    return Checked(layer.index_in_file, type(block).__name__, micro_batch, length * len(inputs), error, tolerance)


def _weights(part: object) -> Iterator[QuantWeight]:
    if isinstance(part, QuantWeight):
        yield part
    elif isinstance(part, list | tuple):
        for item in part:
            yield from _weights(item)
    elif isinstance(part, Mamba | Attention | FeedForward | Mixture):
        yield from _weights(list(vars(part).values()))
    elif isinstance(part, Experts):
        yield from _weights([part.up, part.down, part.gate])


def _kind(block: Block) -> tuple[object, ...]:
    """Blocks of one class run different kernels when their quant types differ."""
    return type(block), *(w.ggml_type for w in _weights(block))


def check_blocks(network: Network, micro_batches: Iterable[int]) -> list[Checked]:
    """Check the first block of each kind at each size of micro-batch. Raises CheckError at the first that fails."""
    firsts: dict[tuple[object, ...], Layer] = {}
    for layer in network.layers:
        firsts.setdefault(_kind(layer.block), layer)
    results = []
    for size in micro_batches:
        for layer in firsts.values():
            try:
                results.append(_check_layer(network, layer, size))
            except CheckError as error:
                where = f"block {layer.index_in_file} ({type(layer.block).__name__}) at {size:,} tokens"
                raise CheckError(f"{where} disagrees with the reference: {error}") from None
    return results
