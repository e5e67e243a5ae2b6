"""Tiny models for tests: the presets, and edits of them that reach what the presets do not."""

import os
import zlib
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tritonkern.engine.engine import Engine
from tritonkern.files.model_file import ModelFile, TensorInfo
from tritonkern.model.loading import load
from tritonkern.model.model import Model
from tritonkern.nets.blocks.feed_forward import Mixture
from tritonkern.ref.accuracy import TOLERANCES
from tritonkern.synthetic.model import synthetic_model
from tritonkern.synthetic.presets import PRESETS
from tritonkern.timing.block_check import TOKEN_ALLOWANCE

TOKENS = [zlib.crc32(bytes([index])) % 1000 for index in range(150)]


def resized(preset, **sizes):
    with patch.dict(PRESETS, {preset: replace(PRESETS[preset], **sizes)}):
        return edited(synthetic_model(preset))


def edited(file, keys=None, add=None, remove=()):
    """A key set to None is removed. `add` maps names to (type, shape, blocks). Tensors are always made on the CPU."""
    add = add or {}
    metadata = file.metadata | {f"{file.architecture}.{key}": value for key, value in (keys or {}).items()}
    tensors = {name: info for name, info in file.tensors.items() if name not in remove}
    tensors |= {name: TensorInfo(name, kind, shape) for name, (kind, shape, _) in add.items()}

    def source(info, device):
        return (add[info.name][2] if info.name in add else file.read(info.name, "cpu")).to(device, copy=True)

    return ModelFile(file.name, {key: value for key, value in metadata.items() if value is not None}, tensors, source)


def floats(low, high, *shape):
    values = np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)
    return Type.F32, shape, torch.from_numpy(values.view(np.uint8))


def stacked(file, fused, parts):
    """The same model with `parts` stored as one tensor, in every block where they have one type."""
    add, remove = {}, []
    for block in range(file.metadata[f"{file.architecture}.block_count"]):
        infos = [file.tensors.get(f"blk.{block}.{part}.weight") for part in parts]
        if all(infos) and len({info.ggml_type for info in infos}) == 1:
            blocks = torch.cat([file.read(info.name, "cpu") for info in infos], -2)
            add[f"blk.{block}.{fused}.weight"] = infos[0].ggml_type, (*blocks.shape[:-1], infos[0].shape[-1]), blocks
            remove += [info.name for info in infos]
    assert add
    return edited(file, add=add, remove=remove)


def smallest_nemotron():
    """Every kind of Nemotron block, at sizes that the interpreter runs in a second or two."""
    return resized(
        "nemotron-tiny", pattern="ME*", hidden_size=64, vocabulary=300, heads=2, kv_heads=1, head_dim=32, ssm_heads=2,
        ssm_groups=1, ssm_head_dim=32, state_dim=16, ffn=32, experts=3, top_k=2, latent=32, shared_ffn=64,
    )  # fmt: skip


def smallest_qwen(**changes):
    sizes = dict(  # noqa: C408
        pattern="D*", hidden_size=64, vocabulary=300, heads=2, kv_heads=1, head_dim=32, ssm_heads=2,
        ssm_groups=1, ssm_head_dim=32, state_dim=32, ffn=32, experts=3, top_k=2, shared_ffn=64,
        keys={"attention.recurrent_layers": [True, False, False], "rope.dimension_count": 8},
    )  # fmt: skip
    return resized("qwen-moe-tiny", **(sizes | changes))


def _llama_scaled_rope_and_biases():
    sizes = {"attn_q": 256, "attn_k": 128, "attn_v": 128, "attn_output": 256, "ffn_up": 608, "ffn_down": 256}
    add = {f"blk.0.{name}.bias": floats(-0.5, 0.5, size) for name, size in sizes.items()}
    keys = {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}
    return edited(synthetic_model("llama-tiny", 1), keys, {**add, "rope_freqs.weight": floats(1, 8, 32)})


def _granite_dense_with_partial_rope():
    file = resized("granite-tiny", experts=0, top_k=0, shared_ffn=0)
    return edited(file, {"rope.scaling.finetuned": None, "rope.dimension_count": 32, "attention.scale": 0.5})


PRESET_NAMES = (
    "llama-tiny",
    "mamba2-tiny",
    "nemotron-h-tiny",
    "nemotron-tiny",
    "granite-tiny",
    "qwen-tiny",
    "qwen-moe-tiny",
    "qwen3-tiny",
    "qwen3-moe-tiny",
)
MODELS = {
    **{name: lambda name=name: resized(name) for name in PRESET_NAMES},
    "llama-scaled-rope-and-biases": _llama_scaled_rope_and_biases,
    "llama-experts": lambda: resized("llama-tiny", pattern="*", ffn=256, experts=12, top_k=3),
    "nemotron-no-latent": lambda: resized("nemotron-tiny", pattern="M*E", latent=0),
    "granite-dense-with-partial-rope": _granite_dense_with_partial_rope,
}


def load_quickly(file, device, **options):
    """With no warm-up, so that a test compiles only the kernels that it runs."""
    with patch.dict(os.environ, TRITONKERN_NO_WARMUP="1"):
        return load(file, device, **options)


def replanned(model, **changes):
    """The same weights in an engine with another plan. It runs a step ahead on the CPU too."""
    engine = Engine(model.engine.decoder, replace(model.engine.plan, **changes))
    engine.lookahead = 1
    return Model(model.name, engine, model.tokenizer, {})


def assert_logits_agree(out, expected, model):
    """In 16 bits the median row is held to the tolerance, and the worst to the allowance that a block's token has.

    Experts that nearly tie may swap there and spoil a few rows, so a model with experts has no limit for its worst.
    """
    errors = (out.cpu() - expected.cpu()).norm(dim=-1) / expected.cpu().norm(dim=-1)
    decoder = model.engine.decoder
    tolerance, is_16_bit = TOLERANCES["block"][decoder.dtype], decoder.dtype != torch.float32
    assert errors.isfinite().all()
    assert errors.median() < tolerance, errors.median()
    if not (is_16_bit and any(isinstance(layer.block, Mixture) for layer in decoder.layers)):
        assert errors.max() < tolerance * (TOKEN_ALLOWANCE if is_16_bit else 1), errors.max()
