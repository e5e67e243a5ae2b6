"""The GGUF tensors and keys of a preset, with the types that llama.cpp's Q4_K_M recipe gives them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as Type

from tritonkern.files.model_file import TensorInfo
from tritonkern.synthetic.presets import Preset

CONV_WIDTH = 4
MTP_ARCHITECTURES = ("nemotron_h_moe", "qwen35", "qwen35moe")
# Where a row is no multiple of 256 weights.
SMALL_BLOCK_TYPES = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}


class Entry(NamedTuple):
    """A tensor. An F32 one is uniform between its `bounds`; a quantized one has none."""

    info: TensorInfo
    bounds: tuple[float, float] | None = None


def list_tensors(preset: Preset) -> Iterator[Entry]:
    yield _matrix("token_embd", preset.vocabulary, preset.hidden_size, kind=Type.Q6_K if preset.tied else Type.Q4_K)
    for layer in range(len(preset.pattern) + preset.mtp):
        for info, bounds in _block(preset, layer):
            yield Entry(info._replace(name=f"blk.{layer}.{info.name}"), bounds)
    yield _norm("output_norm", preset.hidden_size)
    if not preset.tied:
        yield _matrix("output", preset.vocabulary, preset.hidden_size, kind=Type.Q6_K)


def list_keys(preset: Preset) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "vocab_size": preset.vocabulary,
        "context_length": preset.context,
        "embedding_length": preset.hidden_size,
        "block_count": len(preset.pattern) + preset.mtp,
        "feed_forward_length": preset.ffn,
        "attention.head_count": preset.heads,
        "attention.head_count_kv": preset.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    # These architectures mark a layer's kind by zeros. An MTP head has both attention and an FFN.
    if _is_nemotron(preset) or preset.architecture == "granitehybrid":
        keys["attention.head_count_kv"] = [
            preset.kv_heads * (kind == "*") for kind in preset.pattern + "*" * preset.mtp
        ]
    if _is_nemotron(preset):
        keys["feed_forward_length"] = [preset.ffn * (kind in "E-") for kind in preset.pattern + "E" * preset.mtp]
    optional = {
        "attention.key_length": preset.heads and preset.head_dim,
        "attention.value_length": preset.heads and preset.head_dim,
        "ssm.conv_kernel": preset.ssm_heads and CONV_WIDTH,
        "ssm.state_size": preset.ssm_heads and preset.state_dim,
        "ssm.inner_size": preset.ssm_heads * preset.ssm_head_dim,
        "ssm.time_step_rank": preset.ssm_heads,
        "ssm.group_count": preset.ssm_groups,
        "expert_count": preset.experts,
        "expert_used_count": preset.top_k,
        "expert_feed_forward_length": preset.experts and preset.architecture != "granitehybrid" and preset.ffn,
        "expert_shared_feed_forward_length": preset.shared_ffn,
        "moe_latent_size": preset.latent,
        "nextn_predict_layers": int(preset.mtp),
    }
    keys |= {key: value for key, value in optional.items() if value} | dict(preset.keys)
    return {f"{preset.architecture}.{key}": value for key, value in keys.items()}


def _block(preset: Preset, layer: int) -> Iterator[Entry]:
    is_head = layer == len(preset.pattern)
    mixer = {"M": _mamba, "D": _delta, "*": _attention, "E": _ffn, "-": _ffn}[(preset.pattern + "*")[layer]]
    sensitive = _sensitive_type(layer, len(preset.pattern))
    yield _norm("attn_norm", preset.hidden_size)
    yield from mixer(preset, sensitive)
    if is_head or (preset.ffn and not _is_nemotron(preset)):
        yield _norm(
            "post_attention_norm" if preset.architecture in MTP_ARCHITECTURES else "ffn_norm", preset.hidden_size
        )
        yield from _ffn(preset, sensitive)
    if is_head:
        yield _matrix("nextn.eh_proj", preset.hidden_size, 2 * preset.hidden_size)
        yield from (_norm(f"nextn.{name}", preset.hidden_size) for name in ("enorm", "hnorm", "shared_head_norm"))


def _mamba(preset: Preset, sensitive: Type) -> Iterator[Entry]:
    inner, channels = _ssm_widths(preset)
    yield _matrix("ssm_in", inner + channels + preset.ssm_heads, preset.hidden_size)
    yield _floats("ssm_conv1d.bias", -0.3, 0.1, channels)
    yield _floats("ssm_a", -4, -0.1, preset.ssm_heads, 1)
    yield _floats("ssm_d", -1, 1, preset.ssm_heads, 1)
    yield _norm("ssm_norm", preset.ssm_groups, inner // preset.ssm_groups)
    yield from _recurrent(preset)


def _delta(preset: Preset, sensitive: Type) -> Iterator[Entry]:
    inner, channels = _ssm_widths(preset)
    yield _matrix("attn_qkv", channels, preset.hidden_size, kind=sensitive)
    yield _matrix("attn_gate", inner, preset.hidden_size)
    yield _matrix("ssm_beta", preset.ssm_heads, preset.hidden_size)
    yield _matrix("ssm_alpha", preset.ssm_heads, preset.hidden_size)
    yield _floats("ssm_a", -4, -0.1, preset.ssm_heads)
    yield _norm("ssm_norm", preset.ssm_head_dim)
    yield from _recurrent(preset)


def _recurrent(preset: Preset) -> Iterator[Entry]:
    inner, channels = _ssm_widths(preset)
    yield _floats("ssm_conv1d.weight", -0.5, 0.5, channels, CONV_WIDTH)
    yield _floats("ssm_dt.bias", -6, -2, preset.ssm_heads)
    yield _matrix("ssm_out", preset.hidden_size, inner)


def _attention(preset: Preset, sensitive: Type) -> Iterator[Entry]:
    queries, keys = preset.heads * preset.head_dim, preset.kv_heads * preset.head_dim
    # Qwen3.5's query projection also makes the output gate.
    yield _matrix("attn_q", queries * (2 if preset.architecture.startswith("qwen35") else 1), preset.hidden_size)
    yield _matrix("attn_k", keys, preset.hidden_size)
    yield _matrix("attn_v", keys, preset.hidden_size, kind=sensitive)
    yield _matrix("attn_output", preset.hidden_size, queries)
    if preset.architecture.startswith("qwen3"):
        yield from (_norm(name, preset.head_dim) for name in ("attn_q_norm", "attn_k_norm"))


def _ffn(preset: Preset, sensitive: Type) -> Iterator[Entry]:
    def projections(suffix: str, outer: int, inner: int, *experts: int) -> Iterator[Entry]:
        for name in ("up",) if _is_nemotron(preset) else ("gate", "up"):
            yield _matrix(f"ffn_{name}{suffix}", *experts, inner, outer)
        yield _matrix(f"ffn_down{suffix}", *experts, outer, inner, kind=sensitive)

    if not preset.experts:
        yield from projections("", preset.hidden_size, preset.ffn)
        return
    # Router logits of unit variance spread the tokens evenly over the experts.
    bound = math.sqrt(3 / preset.hidden_size)
    yield _floats("ffn_gate_inp.weight", -bound, bound, preset.experts, preset.hidden_size)
    yield from projections("_exps", preset.latent or preset.hidden_size, preset.ffn, preset.experts)
    if _is_nemotron(preset):
        yield _floats("exp_probs_b.bias", -0.02, 0.02, preset.experts)
    if preset.latent:
        yield _matrix("ffn_latent_down", preset.latent, preset.hidden_size)
        yield _matrix("ffn_latent_up", preset.hidden_size, preset.latent)
    if preset.shared_ffn:
        yield from projections("_shexp", preset.hidden_size, preset.shared_ffn)
    if preset.architecture == "qwen35moe":
        yield _floats("ffn_gate_inp_shexp.weight", -bound, bound, preset.hidden_size)


def _is_nemotron(preset: Preset) -> bool:
    """A Nemotron layer has one mixer and no FFN after it, and its FFNs have no gate."""
    return preset.architecture.startswith("nemotron_h")


def _ssm_widths(preset: Preset) -> tuple[int, int]:
    """The channels of the scan's output, and those of the convolution."""
    inner = preset.ssm_heads * preset.ssm_head_dim
    return inner, inner + 2 * preset.ssm_groups * preset.state_dim


def _sensitive_type(layer: int, layers: int) -> Type:
    """Value and down projections get six bits in the first and last eighth of the layers, and every third between."""
    edge = layers // 8
    return Type.Q6_K if layer < edge or layer >= 7 * layers // 8 or (layer - edge) % 3 == 2 else Type.Q4_K


def _matrix(name: str, *shape: int, kind: Type = Type.Q4_K) -> Entry:
    return Entry(TensorInfo(f"{name}.weight", SMALL_BLOCK_TYPES[kind] if shape[-1] % 256 else kind, shape))


def _floats(name: str, low: float, high: float, *shape: int) -> Entry:
    return Entry(TensorInfo(name, Type.F32, shape), (low, high))


def _norm(name: str, *shape: int) -> Entry:
    return _floats(f"{name}.weight", 0.7, 1.3, *shape)
