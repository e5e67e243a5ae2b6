"""Cases for the ops that read no quantized weights, with arguments shaped as the models' blocks pass them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonkern import delta, ssd
from tritonkern.attention.ops import attention
from tritonkern.attention.rope import HeadNorm, Rope, rope_and_store
from tritonkern.attention.tiles import value_tokens
from tritonkern.cache.states import PAGE_SIZE
from tritonkern.compat.foreign_states import selective_update, window_update
from tritonkern.compat.vllm_gguf import MOE_BLOCK
from tritonkern.layers import conv
from tritonkern.layers.activations import ffn_activation
from tritonkern.layers.norms import add_rms_norm, gated_group_norm
from tritonkern.layers.router import choose_experts
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.ref import activations, compat, norms, router
from tritonkern.ref import attention as attention_reference
from tritonkern.ref import conv as conv_reference
from tritonkern.ref import delta as delta_reference
from tritonkern.ref import ssd as ssd_reference
from tritonkern.ref import verify as verify_reference
from tritonkern.ref.accuracy import TOLERANCES
from tritonkern.ref.attention import KVPages, PagedBatch
from tritonkern.runtime.launch import ceil_div, props_at
from tritonkern.sampling.commit import commit_tokens
from tritonkern.sampling.processors import process_logits
from tritonkern.sampling.verify import verify
from tritonkern.synthetic.presets import Preset
from tritonkern.validation.cases import Case, Inputs, Sizes

SCAN, ELEMENTWISE = TOLERANCES["scan"][torch.bfloat16], TOLERANCES["elementwise"][torch.bfloat16]
DRAFTS, EPS, START = 3, 1e-5, 37

Function = Callable[..., Any]


def _decays(inputs: Inputs, heads: int) -> dict[str, Tensor]:
    """From weak to strong, since strong decay alone would hide a broken hand-over between chunks."""
    return {"A": -torch.logspace(-2, 1, heads, device=inputs.device), "dt_bias": inputs.floats(heads) - 3}


def _recurrent(
    name: str, scan: Function, step: Function, new_record: Function, reference: Function,
    tokens: dict[str, Tensor], rest: dict[str, Any], state: Tensor,
) -> Iterator[Case]:  # fmt: skip
    """The scan, and two steps of which the second takes back half of the first. `tokens` are [1, T, ...]."""

    def whole(function: Function, tokens: dict[str, Tensor], rest: dict[str, Any], state: Tensor) -> Any:
        return function(**tokens, **rest, initial_state=state)

    def in_steps(tokens: dict[str, Tensor], rest: dict[str, Any], state: Tensor) -> tuple[Tensor, Tensor]:
        states, none = state.clone(), state.new_zeros(1, dtype=torch.int64)
        pool = {"slots": none, "record": new_record(states, DRAFTS + 1)}
        first = step(states, **tokens, **rest, **pool, accepted=none, speculative=True)
        again = {key: value[:, 2:] for key, value in tokens.items()}
        return torch.cat([first[:, :2], step(states, **again, **rest, **pool, accepted=none + 2)], 1), states

    expected, few = partial(whole, reference), {key: value[:, : DRAFTS + 1] for key, value in tokens.items()}
    role = "conv" if scan is conv.causal_conv1d else "scan"
    yield Case(name, role, SCAN, partial(whole, scan), expected, (tokens, rest, state), per_row=False)
    yield Case(step.__name__, "step", SCAN, in_steps, expected, (few, rest, state), per_row=False)


def _mamba(inputs: Inputs, sizes: Preset, length: int) -> Iterator[Case]:
    heads, keys = sizes.ssm_heads, (1, length, sizes.ssm_groups, sizes.state_dim)
    x, dt = inputs.halves(1, length, heads, sizes.ssm_head_dim), inputs.halves(1, length, heads)
    tokens = {"x": x, "dt": dt, "B": inputs.halves(*keys), "C": inputs.halves(*keys)}
    rest = {**_decays(inputs, heads), "D": inputs.floats(heads), "dt_softplus": True}
    state = inputs.floats(1, heads, sizes.ssm_head_dim, sizes.state_dim)
    yield from _recurrent(
        "ssd_scan", ssd.ssd_scan, ssd.ssd_step, ssd.ssd_record, ssd_reference.ssd_scan, tokens, rest, state
    )
    rates, keys_now = -inputs.floats(*state.shape[1:]).exp(), (tokens["B"][:, 0], tokens["C"][:, 0])
    args = state.clone(), x[:, 0], x[:, 1], rates, *keys_now, None, None, None, True, None
    yield Case("selective_update", "compat", SCAN, selective_update, compat.selective_update, args, per_row=False)

    channels = heads * sizes.ssm_head_dim + 2 * sizes.ssm_groups * sizes.state_dim
    x, weight = inputs.halves(1, length, channels), inputs.floats(channels, 4)
    taps = {"weight": weight, "bias": inputs.floats(channels), "activation": "silu"}
    yield from _recurrent(
        "causal_conv1d", conv.causal_conv1d, conv.causal_conv1d_step, conv.causal_conv1d_record,
        conv_reference.causal_conv1d, {"x": x}, taps, inputs.floats(1, 3, channels),
    )  # fmt: skip
    window = inputs.halves(1, channels, 4), x[:, :1].mT, weight, None, "silu", None, None
    yield Case("window_update", "compat", ELEMENTWISE, window_update, compat.window_update, window)


def _delta(inputs: Inputs, sizes: Preset, length: int) -> Iterator[Case]:
    heads, keys = sizes.ssm_heads, (sizes.ssm_groups, sizes.state_dim)
    shapes = {"q": keys, "k": keys, "v": (heads, sizes.ssm_head_dim), "g": (heads,), "beta": (heads,)}
    tokens = {name: inputs.halves(1, length, *shape) for name, shape in shapes.items()}
    rest = {**_decays(inputs, heads), "normalize": True, "beta_sigmoid": True, "head_order": "tiled"}
    state = inputs.floats(1, heads, sizes.state_dim, sizes.ssm_head_dim)
    yield from _recurrent(
        "delta_scan", delta.delta_scan, delta.delta_step, delta.delta_record, delta_reference.delta_scan,
        tokens, rest, state,
    )  # fmt: skip


def _rope_reference(q: Tensor, k: Tensor, v: Tensor, cache: Any, batch: Any, *rest: Any) -> Tensor:
    rotated, (rope, norm) = torch.empty_like(q), rest
    arguments: list[Any] = [q, k, v, *cache, *batch, *rope, *norm, rotated]
    attention_reference.rope_and_store(*arguments)
    return rotated


def _attention_reference(q: Tensor, cache: Any, batch: Any, scale: float, decoding: bool) -> Tensor:
    arguments: list[Any] = [q, *cache, *batch, scale, decoding, 0, None, q.shape[3]]
    return attention_reference.attention(*arguments)


def _by_token(function: Function) -> Function:
    """A row is all of a token's heads. Dequantized q8_0 keys are rounded, which one head's sharp softmax magnifies."""
    return lambda *args: function(*args).flatten(2)


def _attention(inputs: Inputs, sizes: Preset, length: int) -> Iterator[Case]:
    size, pages = sizes.head_dim, ceil_div(START + length, PAGE_SIZE)
    tables = inputs.ints([[-1] * pages, list(range(pages, 0, -1))]).int()
    keys = inputs.halves(pages + 1, sizes.kv_heads, PAGE_SIZE, size)
    values = inputs.halves(pages + 1, sizes.kv_heads, PAGE_SIZE, size)
    q, k, v = (inputs.halves(1, length, heads, size) for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads))
    rope_and_norm = Rope(inputs.floats(size // 8).sigmoid(), False), HeadNorm(inputs.floats(2, size), EPS)
    (key_codes, key_scales), (value_codes, value_scales) = map(attention_reference.quantize, (keys, values))
    adjacent = value_tokens(props_at(inputs.device))
    values, value_codes = (x.unflatten(2, (-1, adjacent)).mT.contiguous() for x in (values, value_codes))
    caches = {
        f"heads of {size}": KVPages(keys, values),
        f"q8_0 heads of {size}": KVPages(key_codes, value_codes, torch.stack([key_scales, value_scales], 3)),
    }
    prefill = PagedBatch(tables, inputs.ints([1]), inputs.ints([START]), inputs.ints([0, length]))
    step = PagedBatch(tables, inputs.ints([1]), inputs.ints([length]))
    for name, cache in caches.items():
        kernel, reference = (f if cache.scales is None else _by_token(f) for f in (attention, _attention_reference))
        for label, queries, batch in ("prefill", q, prefill), ("decoding", q[:, :4], step):
            args: tuple[Any, ...] = queries, cache, batch, size**-0.5, batch is step
            yield Case(f"attention {label}, {name}", "attention", ELEMENTWISE, kernel, reference, args)
        args = q, k, v, cache, prefill, *rope_and_norm
        # A scale may rightly round the other way, which is a whole ulp of bf16 in a row of only a few.
        per_row = cache.scales is None
        yield Case(f"rope_and_store, {name}", "layer", ELEMENTWISE, rope_and_store, _rope_reference, args, per_row)


def _rows(inputs: Inputs, sizes: Preset, length: int) -> Iterator[Case]:
    def norm_reference(residual: Tensor, branches: list[Tensor], weight: Tensor, eps: float) -> Tensor:
        return norms.add_rms_norm(residual, branches[0], branches[1], 1.0, weight, eps)

    width, inner, is_mamba = sizes.hidden_size, sizes.ssm_heads * sizes.ssm_head_dim, "M" in sizes.pattern
    branches = [inputs.halves(length, width) for _ in range(2)]
    args: tuple[Any, ...] = inputs.floats(length, width), branches, inputs.floats(width), EPS
    yield Case(f"add_rms_norm, {width} wide", "layer", ELEMENTWISE, add_rms_norm, norm_reference, args)
    groups = sizes.ssm_groups if is_mamba else sizes.ssm_heads
    gains = inputs.floats(groups, inner // groups)
    args = inputs.halves(length, inner), inputs.halves(length, inner), gains, EPS, is_mamba
    yield Case(f"gated_group_norm, {inner} wide", "layer", ELEMENTWISE, gated_group_norm, norms.gated_group_norm, args)
    up = inputs.halves(length, sizes.shared_ffn or sizes.ffn)
    args = (up, None, "relu2") if is_mamba else (up, inputs.halves(*up.shape), "silu")
    yield Case(f"ffn_activation {args[2]}", "layer", ELEMENTWISE, ffn_activation, activations.ffn_activation, args)


def _routing(inputs: Inputs, sizes: Preset, length: int) -> Iterator[Case]:
    # Whole eighths tie exactly or not at all, so rounding cannot change the choice.
    logits, tolerance = inputs.choices(32, length, sizes.experts) / 8, TOLERANCES["elementwise"][torch.float32]
    yield Case(
        "choose_experts", "layer", tolerance, lambda x: choose_experts(x, sizes.top_k, "sigmoid"),
        lambda x: router.choose_experts(x, None, sizes.top_k, "sigmoid", True, 1.0), (logits,),
    )  # fmt: skip
    args = (
        inputs.ints([-1] * 3),
        inputs.ints([0, 2, 3, 3, 1, 3, 3, 3]),
        inputs.ints([0, 1]),
        inputs.ints([8]),
        MOE_BLOCK,
    )
    yield Case("unsort_experts", "compat", 0, torch.ops.tritonkern.unsort_experts, compat.unsort_experts, args)


def _sampling(inputs: Inputs, sizes: Preset) -> Iterator[Case]:
    logits = 4 * inputs.floats(2, DRAFTS + 1, sizes.vocabulary)
    drafts, settings = logits[:, :DRAFTS].argmax(2), torch.tensor([1.0, 40, 0.9, 0.01], device=inputs.device)
    args = logits, drafts.roll(1, 0).where(inputs.ints(range(DRAFTS)) == 2, drafts), *[None] * 4, False, True
    yield Case("verify_drafts greedy", "sampling", 0, verify, verify_reference.verify_drafts, args)
    sampled = logits, drafts, logits[:, :DRAFTS] / 2, settings, inputs.ints([5, 6]), inputs.ints([0, 9]), True, False
    yield Case("verify_drafts sampled", "sampling", 0, verify, verify_reference.verify_drafts, sampled)
    slots, seen = inputs.ints([1, 0]), inputs.choices(6, 2, sizes.vocabulary).int()
    settings = torch.tensor([[1.0, 0, 1, 0, 1.5, 0.5, 0.25, 0]] * 2, device=inputs.device)
    masks = seen.new_zeros(*logits.shape[:2], ceil_div(sizes.vocabulary, 32))
    args = logits, drafts, slots, settings, seen, inputs.floats(*seen.shape), masks
    tolerance = TOLERANCES["elementwise"][torch.float32]
    yield Case("process_logits", "sampling", tolerance, process_logits, verify_reference.process_logits, args)
    runs, stops = inputs.ints([[1, 2, 3], [4, 4, -1]]), inputs.ints([list(range(5))] * 2) == 2
    kept, latest, counts = runs.new_zeros(2, MAX_STEP_TOKENS), runs.new_zeros(2), runs.new_zeros(2)
    progress = inputs.ints([3, 4]), inputs.ints([2, 3]), inputs.ints([9, 9])
    commit = runs, slots, stops, seen[:, :5].contiguous(), *progress, kept, latest, counts
    yield Case("commit_tokens", "sampling", 0, commit_tokens, verify_reference.commit_tokens, commit)


def layer_cases(inputs: Inputs, sizes: Sizes) -> Iterator[Case]:
    yield from _mamba(inputs, sizes.mamba, sizes.tokens)
    yield from _delta(inputs, sizes.delta, sizes.tokens)
    yield from _attention(inputs, sizes.mamba, sizes.tokens)
    if sizes.delta.head_dim != sizes.mamba.head_dim:
        yield from _attention(inputs, sizes.delta, sizes.tokens)
    yield from _rows(inputs, sizes.mamba, sizes.tokens)
    yield from _rows(inputs, sizes.delta, sizes.tokens)
    yield from _routing(inputs, sizes.mamba, sizes.tokens)
    yield from _sampling(inputs, sizes.delta)
