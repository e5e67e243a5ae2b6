"""Translates the keys and tensors that ollama's converter writes into llama.cpp's, which the architectures read.

Each rule applies only to a name, key or shape that llama.cpp's converter does not write, so its files pass unchanged.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tritonkern.files.header import TensorInfo

# Vision and audio towers with their projectors, and the copy of rope's frequencies that old checkpoints carry.
UNUSED_FOR_TEXT = re.compile(r"(v|a|mm)\..*|.*\.rotary_emb\.inv_freq")
BLOCK_NAMES = {
    "ssm_dt": "ssm_dt.bias",
    "exp_probs_b": "exp_probs_b.bias",
    "ffn_latent_in.weight": "ffn_latent_down.weight",
    "ffn_latent_out.weight": "ffn_latent_up.weight",
}
# Qwen's converter adds 1 to the norms whose names end in `_norm.weight`, which leaves these centred on zero.
ZERO_CENTRED_HEAD_NORMS = {
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
HEAD_NAMES = ZERO_CENTRED_HEAD_NORMS | {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    # Nemotron's head is two layers, attention and then experts, which make one block.
    "mtp.layers.0.enorm.weight": "nextn.enorm.weight",
    "mtp.layers.0.hnorm.weight": "nextn.hnorm.weight",
    "mtp.layers.0.eh_proj.weight": "nextn.eh_proj.weight",
    "mtp.layers.1.attn_norm.weight": "post_attention_norm.weight",
    "mtp.layers.1.final_layernorm.weight": "nextn.shared_head_norm.weight",
}
# The block, the expert's number and the projection, for experts that are stored one by one.
SINGLE_EXPERT = re.compile(r"(blk\.\d+)\.(?:mlp|mixer)\.experts\.(\d{1,9})\.(gate|up|down)_proj\.weight")


class Stored(NamedTuple):
    """A tensor's bytes are those of its `parts` in the file, joined. `convert` maps the values of an F32 vector."""

    parts: tuple[TensorInfo, ...]
    convert: Callable[[Tensor], Tensor] | None = None

    def info(self, name: str) -> TensorInfo:
        first, count = self.parts[0], len(self.parts)
        return TensorInfo(name, first.ggml_type, first.shape if count == 1 else (count, *first.shape))


Tensors = dict[str, Stored]


def translate(metadata: dict[str, Any], tensors: dict[str, TensorInfo]) -> tuple[dict[str, Any], Tensors]:
    """What no rule fits is kept, so that building the network refuses it by name."""
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    others = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    if architecture == "nemotron_h_omni":
        architecture = others["general.architecture"] = "nemotron_h_moe" if keys.get("expert_count") else "nemotron_h"

    stored = {name: Stored((info,)) for name, info in tensors.items() if not UNUSED_FOR_TEXT.fullmatch(name)}
    _append_head(architecture, keys, stored)
    for name in list(stored):
        if (block := re.fullmatch(r"(blk\.\d+\.)(.*)", name)) and block[2] in BLOCK_NAMES:
            _rename(stored, name, block[1] + BLOCK_NAMES[block[2]])
    _stack_experts(stored)
    _unswap_experts(stored)
    _add_sizes(architecture, keys, stored)
    if architecture == "llama" and type(keys.get("attention.head_dim")) is int:
        _fix_llama_heads(keys, stored)
    return others | {f"{architecture}.{key}": value for key, value in keys.items()}, stored


def _rename(stored: Tensors, old: str, new: str) -> None:
    if new not in stored:
        stored[new] = stored.pop(old)


def _is_f32_vector(tensor: Stored) -> bool:
    return tensor.parts[0].ggml_type == Type.F32 and len(tensor.parts[0].shape) == 1


def _append_head(architecture: str, keys: dict[str, Any], stored: Tensors) -> None:
    """`mtp.*` becomes one more block. A head that is not understood then fails as a head, and the trunk still runs."""
    head = {name: stored.pop(name) for name in list(stored) if name.startswith("mtp.")}
    blocks = keys.get("block_count")
    if not head or keys.get("nextn_predict_layers") or type(blocks) is not int:
        return
    keys |= {"block_count": blocks + 1, "nextn_predict_layers": 1}
    for key in ("attention.head_count", "attention.head_count_kv"):
        if isinstance(counts := keys.get(key), list):
            keys[key] = [*counts[:blocks], max(counts, default=0)]
    layers = ("0", "1") if architecture.startswith("nemotron_h") else ("0",)
    for name, tensor in head.items():
        layer = re.fullmatch(r"mtp\.layers\.(\d+)\.(.*)", name)
        if layer and layer[1] not in layers:  # only the first head drafts
            continue
        new = HEAD_NAMES.get(name, layer[2] if layer else name)
        if name in ZERO_CENTRED_HEAD_NORMS:
            new, tensor = new if _is_f32_vector(tensor) else name, tensor._replace(convert=lambda norm: norm + 1)
        stored[f"blk.{blocks}.{name if f'blk.{blocks}.{new}' in stored else new}"] = tensor


def _stack_experts(stored: Tensors) -> None:
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for name in stored:
        if expert := SINGLE_EXPERT.fullmatch(name):
            groups[f"{expert[1]}.ffn_{expert[3]}_exps.weight"][int(expert[2])] = name
    for stacked, names in groups.items():
        kinds = {stored[name].info(stacked) for name in names.values()}
        if len(kinds) == 1 and max(names) == len(names) - 1 and stacked not in stored:
            stored[stacked] = Stored(tuple(stored.pop(names[index]).parts[0] for index in sorted(names)))


def _unswap_experts(stored: Tensors) -> None:
    """Mixtral's converter exchanges the names of the up and down projections. Their shapes show it."""
    for up in [name for name in stored if name.endswith(".ffn_up_exps.weight")]:
        gate, down = (up.replace("_up_", other) for other in ("_gate_", "_down_"))
        if gate in stored and down in stored:
            if stored[down].info(down).shape == stored[gate].info(gate).shape != stored[up].info(up).shape:
                stored[up], stored[down] = stored[down], stored[up]


def _add_sizes(architecture: str, keys: dict[str, Any], stored: Tensors) -> None:
    """Sizes that ollama takes from the tensors. Its `feed_forward_length` for Qwen3 is not that of the experts."""
    matrices = {"ffn_latent_down.weight": "moe_latent_size"}
    if architecture == "qwen3moe":
        matrices["ffn_up_exps.weight"] = "expert_feed_forward_length"
    for name, tensor in stored.items():
        if (key := matrices.get(name.split(".", 2)[-1])) and len(shape := tensor.info(name).shape) > 1:
            keys.setdefault(key, shape[-2])


def _fix_llama_heads(keys: dict[str, Any], stored: Tensors) -> None:
    """Only ollama writes `attention.head_dim`. It gives rope width / heads, and permutes q and k but not the biases."""
    head_dim = keys["rope.dimension_count"] = keys["attention.head_dim"]
    for name, tensor in stored.items():
        if name.endswith((".attn_q.bias", ".attn_k.bias")) and _is_f32_vector(tensor):
            if head_dim > 0 and head_dim % 2 == tensor.parts[0].shape[0] % head_dim == 0:
                stored[name] = tensor._replace(convert=partial(_interleave_halves, head_dim))


def _interleave_halves(head_dim: int, bias: Tensor) -> Tensor:
    return bias.view(-1, 2, head_dim // 2).transpose(1, 2).flatten()
