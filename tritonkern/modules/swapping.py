"""Turn a model's float layers into quantized ones."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tritonkern.modules.layers import QuantLinear
from tritonkern.modules.parameter import QuantParameter
from tritonkern.modules.quantizer import quantizable_format, quantize

Model = TypeVar("Model", bound=nn.Module)

# For rows that are no multiple of 256: a format with blocks of 32 that is at least as accurate.
SMALL_BLOCKS = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}


def convert_(layer: nn.Module, kind: type[nn.Module], **weights: QuantParameter) -> None:
    """Make `layer` a `kind` that holds `weights`. It stays one object, so its hooks and its other owners follow."""
    for name, weight in weights.items():
        delattr(layer, name)
        layer.add_module(name, weight)
    layer.__class__ = kind
    layer.requires_grad_(False)


def is_plain_linear(layer: nn.Module) -> bool:
    """A subclass, or a weight that a hook computes, may mean more than x @ weight.T."""
    return type(layer) is nn.Linear and isinstance(layer.weight, nn.Parameter)


def quantize_(
    model: Model, ggml_type: Type | int | str, select: Callable[[str, nn.Linear], bool] | None = None
) -> Model:
    """Turn each `nn.Linear`, or those for which `select(name, layer)` holds, into a `QuantLinear`. Returns the model.

    Rows that do not fit the format's blocks take a finer format. A warning names the layers that stay in floats.
    """
    form = quantizable_format(ggml_type)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    done, kept = WeakIdKeyDictionary(), []
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, nn.Linear) or (select and not select(name, layer)):
            continue
        if not is_plain_linear(layer) or layer.in_features % 32 or layer.weight.numel() == 0:
            kept.append(name)
            continue
        weight: Tensor = layer.weight
        if weight not in done:
            fitting = SMALL_BLOCKS[form.type] if layer.in_features % form.block_weights else form.type
            try:
                done[weight] = QuantParameter(quantize(weight, fitting), weight.dtype)
            except ValueError as error:
                raise ValueError(f"cannot quantize {name or 'the layer'}: {error}") from None
        convert_(layer, QuantLinear, weight=done[weight])
    if kept:
        warnings.warn(
            f"{len(kept)} layers stay in floats, being no plain nn.Linear with a multiple of 32 inputs:"
            f" {', '.join(kept[:8])}{', ...' if kept[8:] else ''}",
            stacklevel=2,
        )
    return model
