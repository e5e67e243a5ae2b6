"""Models with real shapes and random weights, made on the device with no file."""

import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUFValueType, GGUFWriter, TokenType
from gguf.vocab import bytes_to_unicode
from torch import Tensor

from tritonkern.files.model_file import ModelFile, TensorInfo
from tritonkern.runtime.checks import check_choice
from tritonkern.runtime.writing import FileKind, writing
from tritonkern.synthetic.layouts import MTP_ARCHITECTURES, list_keys, list_tensors
from tritonkern.synthetic.presets import PRESETS
from tritonkern.synthetic.weights import random_blocks

GGUF = FileKind("GGUF file", lambda file: file.read(4) == b"GGUF")
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def synthetic_model(preset: str, layers: int | None = None, seed: int = 0, mtp: bool | None = None) -> ModelFile:
    """The first `layers` layers of a preset. With `mtp=None`, the Qwen3.5 presets have an MTP head and no others do.

    A tensor depends on the seed and its name, and not on the order of reading.
    """
    check_choice("preset", preset, list(PRESETS))
    sizes = PRESETS[preset]
    if layers is not None and not 1 <= layers <= len(sizes.pattern):
        raise ValueError(f"layers is {layers}; {preset} has 1 to {len(sizes.pattern)}")
    if mtp and sizes.architecture not in MTP_ARCHITECTURES:
        raise ValueError(f"{preset} cannot have an MTP head; only {', '.join(MTP_ARCHITECTURES)} models can")
    sizes = replace(sizes, pattern=sizes.pattern[:layers], mtp=sizes.mtp if mtp is None else mtp)
    entries = {entry.info.name: entry for entry in list_tensors(sizes)}

    def make(info: TensorInfo, device: torch.device) -> Tensor:
        own_seed, bounds = zlib.crc32(f"{seed} {info.name}".encode()), entries[info.name].bounds
        if bounds is None:
            return random_blocks(info.ggml_type, info.shape, device, own_seed)
        values = np.random.default_rng(own_seed).uniform(*bounds, info.shape).astype(np.float32)
        return torch.from_numpy(values.view(np.uint8)).to(device)

    metadata: dict[str, Any] = {"general.architecture": sizes.architecture, "general.name": preset}
    # Floats are rounded as a file would hold them, so that the written model computes the same bits.
    keys = {key: float(np.float32(value)) if type(value) is float else value for key, value in list_keys(sizes).items()}
    metadata |= keys | _toy_tokenizer(sizes.vocabulary)
    return ModelFile(preset, metadata, {name: entry.info for name, entry in entries.items()}, make)


def _toy_tokenizer(vocabulary: int) -> dict[str, Any]:
    """Token n is byte n up to 255. Filler words follow, and the last token ends the text."""
    characters = bytes_to_unicode()
    words = [*(characters[byte] for byte in range(256)), "ab", *(f"w{index}" for index in range(257, vocabulary - 1))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [*words, "<|endoftext|>"],
        "tokenizer.ggml.token_type": [int(TokenType.NORMAL)] * len(words) + [int(TokenType.CONTROL)],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": len(words),
        "tokenizer.ggml.eos_token_id": len(words),
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def write_gguf(model: ModelFile, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
    """Writes one file that llama.cpp loads, a tensor at a time. `device` is where the tensors are read or made."""
    with writing(Path(path), GGUF, model.paths) as draft:
        _write(model, draft, device)


def _write(model: ModelFile, path: Path, device: torch.device | str) -> None:
    writer = GGUFWriter(path, model.architecture)
    for key, value in model.metadata.items():
        if key not in ("general.architecture", "general.alignment") and not key.startswith("split."):
            # llama.cpp wants integers unsigned, except in arrays.
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for info in model.tensors.values():
        writer.add_tensor_info(info.name, info.byte_shape, np.dtype(np.uint8), info.nbytes, info.ggml_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in model.tensors:
            writer.write_tensor_data(model.read(name, device).cpu().numpy())
    finally:
        writer.close()
