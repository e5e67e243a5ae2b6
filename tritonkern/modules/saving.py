"""Quantized models in safetensors files.

A file holds the model's state dict, in which a quantized weight is GGUF's own blocks and their type number. Its
metadata has the format's version, and for a tensor with several names, the one that it is stored under.
"""

import json
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from tritonkern.modules.layers import QuantLinear
from tritonkern.modules.parameter import BLOCKS, TYPE, QuantParameter, stored_weight
from tritonkern.modules.swapping import Model, convert_, is_plain_linear
from tritonkern.quant import QuantWeight
from tritonkern.runtime.errors import ModelFileError, UnsupportedError
from tritonkern.runtime.writing import FileKind, writing

VERSION = "1"
VERSION_KEY, ALIASES_KEY = "tritonkern.version", "tritonkern.aliases"
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def _is_saved_model(file: BinaryIO) -> bool:
    """By its header alone, so that a file which was cut short may be replaced."""
    length = int.from_bytes(file.read(8), "little")
    return length <= MAX_HEADER_BYTES and f'"{VERSION_KEY}"'.encode() in file.read(length)


SAVED_MODEL = FileKind("file of save_quantized", _is_saved_model)


def _prefixed_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name + "." * bool(name): module for name, module in model.named_modules(remove_duplicate=False)}


def _owner(modules: dict[str, nn.Module], name: str) -> nn.Module | None:
    return modules.get(name[: name.rfind(".") + 1])


def save_quantized(model: nn.Module, path: str | PathLike[str]) -> None:
    """Write all of the model's weights, quantized or not, to one safetensors file.

    A file that this function did not write, such as the float model's, is never replaced: that raises FileExistsError.
    """
    with writing(Path(path), SAVED_MODEL) as draft:
        tensors, aliases = _distinct_tensors(model)
        try:
            save_file(tensors, draft, {"format": "pt", VERSION_KEY: VERSION, ALIASES_KEY: json.dumps(aliases)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def _distinct_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor under its first name, and for every further name that first one."""
    modules, state = _prefixed_modules(model), model.state_dict(keep_vars=True)
    tensors, aliases = {}, {}
    first_names: dict[tuple[int, str], str] = {}
    for name, tensor in state.items():
        owner, leaf = _owner(modules, name), name.rpartition(".")[2]
        identity = (id(owner), leaf) if isinstance(owner, QuantParameter) else (id(tensor), "")
        if first_names.setdefault(identity, name) == name:
            # safetensors refuses tensors that share memory, as views of one buffer do.
            is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
            tensors[name] = tensor.detach().to("cpu", copy=is_view).contiguous()
        else:
            aliases[name] = first_names[identity]
    return tensors, aliases


def _read(path: str | PathLike[str]) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            metadata, state = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ModelFileError(f"cannot read {path} as safetensors: {error}") from None
    if VERSION_KEY not in metadata:
        raise ModelFileError(f"{path} was not written by save_quantized: its metadata has no {VERSION_KEY}")
    if metadata[VERSION_KEY] != VERSION:
        raise UnsupportedError(f"{path} has format version {metadata[VERSION_KEY]}; this tritonkern reads {VERSION}")
    try:
        return state | {name: state[first] for name, first in json.loads(metadata[ALIASES_KEY]).items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelFileError(f"{path} has a damaged {ALIASES_KEY} in its metadata") from None


def _check_fit(modules: dict[str, nn.Module], state: dict[str, Tensor], linears: dict[str, nn.Module]) -> None:
    """Raise ValueError or TypeError unless `state` fills the model exactly, once `linears` are quantized."""
    quantized = {prefix: module.shape for prefix, module in modules.items() if isinstance(module, QuantParameter)}
    quantized |= {prefix: layer.get_parameter("weight").shape for prefix, layer in linears.items()}
    plain: dict[str, Tensor] = {}
    for prefix, module in modules.items():
        if prefix not in quantized:
            module._save_to_state_dict(plain, prefix, keep_vars=True)
    wanted = {name for name in plain if name + "." not in linears}
    wanted |= {prefix + leaf for prefix in quantized for leaf in (BLOCKS, TYPE)}
    for names, verdict in (wanted - state.keys(), "lacks"), (state.keys() - wanted, "has a surplus of"):
        if names:
            raise ValueError(f"it {verdict} {len(names)} tensors, such as {min(names)}")
    for prefix, shape in quantized.items():
        stored_weight(state, prefix, shape)
    for name in plain.keys() & state.keys():
        if state[name].shape != plain[name].shape:
            raise ValueError(f"{name} has shape {list(state[name].shape)}; expected {list(plain[name].shape)}")


def load_quantized(model: Model, path: str | PathLike[str]) -> Model:
    """Fill `model` from a file of `save_quantized`, and return it. A file that does not fit leaves it unchanged.

    An `nn.Linear` that the file has in blocks becomes a `QuantLinear`. A model on the meta device lands on the CPU.
    """
    state, modules = _read(path), _prefixed_modules(model)
    linears = {
        f"{prefix}weight.": layer
        for prefix, layer in modules.items()
        if is_plain_linear(layer) and f"{prefix}weight.{BLOCKS}" in state
    }
    try:
        _check_fit(modules, state, linears)
    except (TypeError, ValueError) as error:
        raise ModelFileError(f"{path} does not fit the model: {error}") from None
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    made: dict[int, QuantParameter] = {}
    for prefix, layer in linears.items():
        blocks, ggml_type = state[prefix + BLOCKS], int(state[prefix + TYPE])
        if isinstance(layer, nn.Linear):  # under its second name, a layer has been converted already
            if id(blocks) not in made:
                device = torch.device("cpu") if on_meta else layer.weight.device
                packed = QuantWeight.from_blocks(blocks, ggml_type, device)
                made[id(blocks)] = QuantParameter(packed, layer.weight.dtype)
            convert_(layer, QuantLinear, weight=made[id(blocks)])
    rest = {name: tensor for name, tensor in state.items() if name.rpartition(".")[0] + "." not in linears}
    if on_meta:
        # The model keeps these very tensors, which map the file. Quantized weights copy their blocks themselves.
        kept = {name: tensor for name, tensor in rest.items() if not isinstance(_owner(modules, name), QuantParameter)}
        copies = {tensor: tensor.clone() for tensor in set(kept.values())}
        rest |= {name: copies[tensor] for name, tensor in kept.items()}
    model.load_state_dict(rest, strict=False, assign=on_meta)
    return model
