"""transformers would save a quantized layer's blocks, and then load the model with random weights in their place."""

import sys
from functools import cache, wraps
from typing import Any

from torch import nn

from tritonkern.runtime.errors import UnsupportedError


def guard_save_pretrained(weight_type: type) -> None:
    """Make `save_pretrained` refuse a model that holds a `weight_type`. Other models are saved as before.

    The base class is wrapped, since a layer does not know the model that it is, or will be, a part of.
    """
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _wrap(base, weight_type)


@cache
def _wrap(base: Any, weight_type: type) -> None:
    stock = base.save_pretrained

    @wraps(stock)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, weight_type) for module in model.modules()):
            raise UnsupportedError(
                "from_pretrained cannot read tritonkern's quantized layers: save this model with "
                "tritonkern.save_quantized(model, path), and fill a new one with tritonkern.load_quantized"
            )
        return stock(model, *args, **kwargs)

    base.save_pretrained = save_pretrained
