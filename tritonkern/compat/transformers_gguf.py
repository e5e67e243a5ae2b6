"""transformers' packed GGUF layers, on tritonkern's matmul.

A layer is repacked in place, once: when its model has been loaded, or else at its first call. It then has one of the
classes here, and keeps the attributes that transformers gave it.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tritonkern.mmq import moe_matmul
from tritonkern.modules.layers import QuantEmbedding, QuantLinear
from tritonkern.modules.parameter import QuantParameter
from tritonkern.modules.swapping import convert_
from tritonkern.quant import QuantWeight, dequantize
from tritonkern.ref.formats import FORMATS
from tritonkern.runtime.errors import UnsupportedError


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


class PackedLinear(QuantLinear):
    input_permutation: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        if self.input_permutation is not None:
            x = x.index_select(-1, self.input_permutation)
        if not needs_gradient(x):
            return super().forward(x)
        y = x @ dequantize(self.weight.packed, x.dtype).T
        return y if self.bias is None else y + self.bias.to(y.dtype)


class PackedEmbedding(QuantEmbedding):
    def forward(self, input_ids: Tensor) -> Tensor:
        return super().forward(input_ids)


def _expert_matmul(x: Tensor, w: QuantWeight, ids: Tensor) -> Tensor:
    """x [T, K] or [T, top_k, K] -> [T, top_k, N]. For a gradient, the experts in use are expanded one at a time."""
    if not needs_gradient(x):
        return moe_matmul(x, w, ids)
    inputs, out = (x[:, None] if x.dim() == 2 else x).expand(*ids.shape, -1), x.new_zeros((*ids.shape, w.shape[1]))
    for expert in ids[(ids >= 0) & (ids < w.shape[0])].unique().tolist():
        matrix = dequantize(QuantWeight(w.data[expert], w.ggml_type, w.shape[1:]), x.dtype)
        out[ids == expert] = inputs[ids == expert] @ matrix.T
    return out


class PackedExperts(nn.Module):
    gate_up_proj: QuantParameter
    down_proj: QuantParameter
    act_fn: Callable[[Tensor], Tensor]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate, up = _expert_matmul(hidden_states, self.gate_up_proj.packed, top_k_index).chunk(2, -1)
        outputs = _expert_matmul(self.act_fn(gate) * up, self.down_proj.packed, top_k_index)
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


# transformers' class: ours, and for each of its weights the attribute that has the type.
LAYERS: dict[str, tuple[type[nn.Module], dict[str, str]]] = {
    "GgufLinear": (PackedLinear, {"weight": "ggml_type"}),
    "GgufEmbedding": (PackedEmbedding, {"weight": "ggml_type"}),
    "GgufExperts": (PackedExperts, {"gate_up_proj": "gate_up_type", "down_proj": "down_type"}),
}

# An output layer that is tied to the embedding stays so.
_repacked = WeakIdKeyDictionary()


def _repack(layer: Any, kind: str, dtype: torch.dtype) -> None:
    if getattr(getattr(layer, "_hf_hook", None), "offload", False) or next(layer.parameters()).is_meta:
        raise UnsupportedError("tritonkern cannot run offloaded GGUF layers: use a device_map of GPUs only")
    ours, types = LAYERS[kind]
    weights = {}
    for name, type_name in types.items():
        blocks = getattr(layer, name)
        if blocks not in _repacked:
            _repacked[blocks] = QuantParameter(QuantWeight.from_blocks(blocks.data, getattr(layer, type_name)), dtype)
        weights[name] = _repacked[blocks]
        weights[name].dtype = getattr(layer, "compute_dtype", weights[name].dtype)
    convert_(layer, ours, **weights)


def _forward(stock: Any) -> Callable[..., Tensor]:
    kind, theirs = stock.__name__, list(inspect.signature(stock.forward).parameters)
    if kind not in LAYERS or theirs != list(inspect.signature(LAYERS[kind][0].forward).parameters):
        raise UnsupportedError(f"{kind}.forward({', '.join(theirs)}) is unknown")
    ours = LAYERS[kind][0]

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(layer, ours):
            _repack(layer, kind, torch.get_default_dtype())
        return ours.forward(layer, *args, **kwargs)

    return forward


class _Kernel:
    """All that the loader asks of a kernel. With none, it expands the whole model."""

    def supports(self, ggml_type: int) -> bool:
        return ggml_type in FORMATS


def plan() -> list[tuple[Any, str, Any]]:
    """What to set, as (owner, attribute, value). The loader may use any of its layers, so all of them must be known."""
    definitions = vars(import_module("transformers.integrations.gguf.utils")).values()
    layers = [each for each in definitions if isinstance(each, type) and issubclass(each, nn.Module)]
    loader = import_module("transformers.quantizers.quantizer_gguf")
    finish = loader.GgufHfQuantizer._process_model_after_weight_loading

    def finish_and_repack(quantizer: Any, model: nn.Module, **kwargs: Any) -> Any:
        result = finish(quantizer, model, **kwargs)
        for layer in quantizer.packed_modules.values():
            if type(layer) in layers:
                _repack(layer, type(layer).__name__, quantizer.dtype)
        return result

    return [
        *((stock, "forward", _forward(stock)) for stock in layers),
        (loader, "get_gguf_kernel", _Kernel),
        (loader.GgufHfQuantizer, "_process_model_after_weight_loading", finish_and_repack),
    ]
