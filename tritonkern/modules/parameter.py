"""A quantized weight as a part of a PyTorch model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonkern.mmq import matmul
from tritonkern.modules.pretrained import guard_save_pretrained
from tritonkern.quant import QuantWeight, dequantize
from tritonkern.ref.formats import format_of
from tritonkern.runtime.checks import FLOATS, INDICES, check_tensor
from tritonkern.runtime.trees import tree_map

BLOCKS, TYPE = "blocks", "ggml_type"


class QuantParameter(nn.Module):
    """Holds `packed`, moves it with the model, and puts it in a state dict as GGUF blocks and their type number.

    Models look at their layers' weights, so this has the `dtype`, `device` and `shape` of the float weight that it
    stands for. A torch function that is given it gets an expanded copy, except `linear`, which needs none.
    """

    requires_grad = False

    def __new__(cls, *_: Any, **__: Any) -> Self:
        guard_save_pretrained(QuantParameter)  # here, since unpickling skips __init__
        return super().__new__(cls)

    def __init__(self, packed: QuantWeight, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.packed, self.dtype = packed, dtype

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.packed.shape)

    @property
    def T(self) -> Tensor:
        return self.dequantize().T

    def dequantize(self) -> Tensor:
        return dequantize(self.packed, self.dtype if self.dtype in FLOATS else torch.float32).to(self.dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = matmul(x, self.packed)
        return y if bias is None else y.add_(bias)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear and len(args) == 3 and isinstance(args[1], cls):
            return args[1].linear(args[0], args[2])
        first = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(first, cls) and func.__name__.endswith("_") and not func.__name__.endswith("__"):
            raise TypeError(f"{func.__name__} cannot change a quantized weight in place")
        args, kwargs = tree_map(lambda leaf: leaf.dequantize() if isinstance(leaf, cls) else leaf, (args, kwargs))
        return func(*args, **kwargs or {})

    def extra_repr(self) -> str:
        return f"{self.packed.ggml_type.name}, shape={list(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its relatives. The layout depends on the device, so `fn` is only asked where things go."""
        target = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        self.packed, self.dtype = self.packed.to(target.device), target.dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # Blocks are a copy, and a second copy of the model may not fit the GPU.
        destination[prefix + BLOCKS] = self.packed.to_blocks().cpu()
        destination[prefix + TYPE] = torch.tensor(int(self.packed.ggml_type), dtype=torch.int32, device="cpu")

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool,
        missing: list[str], unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        keys = prefix + BLOCKS, prefix + TYPE
        unexpected.extend(key for key in state if key.startswith(prefix) and key not in keys)
        if absent := [key for key in keys if key not in state]:
            missing.extend(absent)
            return
        try:
            stored = stored_weight(state, prefix, self.shape)
        except (TypeError, ValueError) as error:
            errors.append(str(error))
        else:
            self.packed = QuantWeight.from_blocks(*stored, None if self.device.type == "meta" else self.device)


def stored_weight(state: Mapping[str, Tensor], prefix: str, shape: Sequence[int]) -> tuple[Tensor, int]:
    """The blocks and the type that a state dict holds under `prefix`, if they make a weight of this shape."""
    blocks, ggml_type = state[prefix + BLOCKS], state[prefix + TYPE]
    check_tensor(prefix + TYPE, ggml_type, (), INDICES)
    form = format_of(int(ggml_type))
    count, spare = divmod(shape[-1], form.block_weights)
    if spare:
        raise ValueError(f"{prefix}{BLOCKS} is {form.type.name}, whose blocks cannot make rows of {shape[-1]}")
    check_tensor(prefix + BLOCKS, blocks, (*shape[:-1], count * form.block_bytes), (torch.uint8,))
    return blocks, int(form.type)
