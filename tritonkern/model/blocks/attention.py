"""The attention block, and reading a file's rope."""

import torch
from torch import Tensor

from tritonkern.layers.attention import attention, check_head_dim
from tritonkern.layers.rope import Rope, rope_and_store
from tritonkern.matmul.rows import Rows
from tritonkern.model.cache import KeyValues, Step
from tritonkern.model.reader import Reader
from tritonkern.model.settings import Settings


def head_size(settings: Settings) -> int:
    size = settings.count("attention.key_length", settings.width // settings.count("attention.head_count"))
    settings.require("attention.value_length", size)
    check_head_dim(size)
    return size


def read_rope(reader: Reader, interleaved: bool) -> Rope:
    """Plain rope, linear scaling, and Llama 3's scaling, which a file gives as a divisor for each frequency."""
    settings, whole = reader.settings, reader.block(None)
    settings.require("rope.scaling.type", "none", "linear")
    settings.require("rope.scaling.attn_factor", 1)
    settings.require("rope.scaling.alpha", 0)
    head_dim = head_size(settings)
    turned = settings.count("rope.dimension_count", head_dim)
    if turned % 2 or turned > head_dim:
        raise settings.wrong("rope.dimension_count", f"an even number up to the head size, {head_dim}")
    exponents = torch.arange(0, turned, 2, dtype=torch.float64, device="cpu") / turned
    frequencies = settings.number("rope.freq_base", 10000.0) ** -exponents
    if settings.get("rope.scaling.type") != "none":
        frequencies /= settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    frequencies = frequencies.to(reader.device, torch.float32)
    divisors = whole.optional_floats("rope_freqs.weight", turned // 2)
    return Rope(frequencies if divisors is None else frequencies / divisors, interleaved)


class Attention:
    def __init__(self, reader: Reader, rope: Rope | None) -> None:
        settings = reader.settings
        settings.require("attention.causal", True)
        self.heads, self.head_dim = settings.count("attention.head_count"), head_size(settings)
        self.kv_heads = settings.count("attention.head_count_kv", self.heads)
        if self.heads % self.kv_heads:
            raise settings.wrong("attention.head_count_kv", f"a divisor of the {self.heads} heads")
        self.scale, self.rope = settings.number("attention.scale", self.head_dim**-0.5), rope
        self.device, self.dtype = reader.device, reader.dtype
        inner, cached = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.inward = reader.projection(
            settings.width, {"attn_q": inner, "attn_k": cached, "attn_v": cached}, fused="attn_qkv"
        )
        self.outward = reader.projection(inner, {"attn_output": settings.width})
        self.scratch = 4 * inner + 2 * cached

    def new_state(self, slots: int, capacity: int) -> KeyValues:
        keys = torch.empty((slots, self.kv_heads, capacity, self.head_dim), dtype=self.dtype, device=self.device)
        return KeyValues(keys, torch.empty_like(keys))

    def __call__(self, x: Rows, state: KeyValues, step: Step) -> tuple[Tensor, ...]:
        q, k, v = (step.by_sequence(part, -1, self.head_dim) for part in self.inward(x))
        cache = state.keys, state.values, step.slots, step.starts
        q = rope_and_store(q, k, v, *cache, self.rope)
        return self.outward(attention(q, *cache, self.scale, step.decoding).view(-1, self.heads * self.head_dim))
