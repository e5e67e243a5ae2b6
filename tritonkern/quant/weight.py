"""A GGUF weight matrix, or a stack of them, held in its quantized size."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tritonkern.quant.packing import pack, unpack
from tritonkern.ref.formats import format_of
from tritonkern.runtime.checks import check_tensor


@dataclass(frozen=True, eq=False)
class QuantWeight:
    """`shape` is [N, K] or [experts, N, K]. `data` is private: the file's blocks on the CPU, panels on a GPU."""

    data: Tensor
    ggml_type: Type
    shape: tuple[int, ...]

    @classmethod
    def from_blocks(
        cls, blocks: Tensor | np.ndarray, ggml_type: Type | int | str, device: torch.device | str | None = None
    ) -> "QuantWeight":
        """Copy uint8 [N, row bytes] or [experts, N, row bytes] to `device`, by default the one that they are on."""
        form = format_of(ggml_type)
        source = torch.tensor(blocks) if isinstance(blocks, np.ndarray) else blocks
        check_tensor("blocks", source, dtypes=(torch.uint8,))
        if source.dim() not in (2, 3) or source.numel() == 0 or source.shape[-1] % form.block_bytes:
            raise ValueError(
                f"blocks has shape {list(source.shape)}; expected [N, row bytes] or [experts, N, row bytes], not empty,"
                f" with rows of whole {form.block_bytes}-byte {form.type.name} blocks"
            )
        target = source.device if device is None else torch.device(device)
        if target.type == "cpu":
            data = source.to(target, copy=True, memory_format=torch.contiguous_format).contiguous()
        else:
            data = pack(source, form, target)
        return cls(data, form.type, (*source.shape[:-1], source.shape[-1] // form.block_bytes * form.block_weights))

    def to_blocks(self) -> Tensor:
        """The bytes that `from_blocks` was given, on this weight's device."""
        if self.data.dtype == torch.uint8:
            return self.data.clone()
        return unpack(self.data, format_of(self.ggml_type), *self.shape[-2:])

    def to(self, device: torch.device | str) -> "QuantWeight":
        if torch.empty(0, device=device).device == self.device:
            return self
        return self.from_blocks(self.to_blocks(), self.ggml_type, device)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds GGUF blocks, so that the packed layout is free to change."""
        return self.from_blocks, (self.to_blocks(), int(self.ggml_type))

    def __repr__(self) -> str:
        return f"QuantWeight({self.ggml_type.name}, shape={list(self.shape)}, device={self.device})"


def check_weight(name: str, w: object, dims: int | None = None) -> None:
    if not isinstance(w, QuantWeight):
        raise TypeError(f"{name} must be a QuantWeight, not {type(w).__name__}")
    if dims is not None and len(w.shape) != dims:
        raise ValueError(f"{name} has shape {list(w.shape)}; expected {'[N, K]' if dims == 2 else '[experts, N, K]'}")
