"""A call of an op beside its reference. `inspect` compiles such calls, and `check` runs them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tritonkern.quant import QuantWeight
from tritonkern.runtime.device import DeviceProps
from tritonkern.runtime.launch import Launch, recording
from tritonkern.synthetic.presets import PRESETS, Preset
from tritonkern.synthetic.weights import random_blocks


class Sizes(NamedTuple):
    """A prompt of `tokens`, for the layers of two models. `dense` is [N, K], and `routed` is [experts, N, K]."""

    tokens: int
    mamba: Preset
    delta: Preset
    dense: tuple[int, int]
    routed: tuple[int, int, int]
    top_k: int


_SUPER, _QWEN = PRESETS["nemotron-super"], PRESETS["qwen-27b"]
REAL = Sizes(
    16384, _SUPER, _QWEN, (_QWEN.ffn, _QWEN.hidden_size), (_SUPER.experts, _SUPER.ffn, _SUPER.latent), _SUPER.top_k
)
# Enough tokens for the largest tiles and for scans in segments, and few enough weights for a float64 reference.
QUICK = Sizes(600, _SUPER, _QWEN, (1040, 2048), (6, 288, 1024), 3)
TINY = Sizes(
    67,
    replace(PRESETS["nemotron-tiny"], ssm_heads=2, ssm_groups=1, state_dim=32, head_dim=64),
    replace(PRESETS["qwen-tiny"], ssm_heads=2, ssm_groups=1, ssm_head_dim=32, state_dim=32, head_dim=64, kv_heads=1),
    (64, 256),
    (2, 64, 256),
    2,
)


class Case(NamedTuple):
    """`reference(*args)`, with floats in float64 and weights as blocks, is what `function(*args)` should give.

    `tolerance` bounds the relative error of each result, and of each argument that is changed in place.
    """

    label: str
    role: str
    tolerance: float
    function: Callable[..., Any]
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    per_row: bool = True

    def launches(self, props: DeviceProps) -> list[Launch]:
        with recording(props) as launches:
            self.function(*self.args)
        return launches


class Inputs:
    """Seeded random arguments on a device, which may be the meta device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def halves(self, *shape: int) -> Tensor:
        return self.floats(*shape).bfloat16()

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def choices(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self._generator, device=self.device, dtype=torch.int32)

    def weight(self, ggml_type: Type, *shape: int) -> QuantWeight:
        return QuantWeight.from_blocks(random_blocks(ggml_type, shape, self.device), ggml_type)
