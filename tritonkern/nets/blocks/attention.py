"""The attention block (GQA), and reading a file's RoPE settings."""

from typing import Any

import torch
from torch import Tensor

from tritonkern.attention.ops import attention, check_head_dim
from tritonkern.attention.rope import HeadNorm, Rope, rope_and_store
from tritonkern.attention.tiles import value_tokens
from tritonkern.cache.states import CacheShape, KVCache
from tritonkern.layers.activations import ffn_activation
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.hparams import Hparams
from tritonkern.nets.projection import read_projection
from tritonkern.nets.reader import Reader
from tritonkern.ref.attention import KVPages
from tritonkern.runtime.launch import props_at


def head_size(hparams: Hparams) -> int:
    size = hparams.count("attention.key_length", hparams.hidden_size // hparams.count("attention.head_count"))
    hparams.require("attention.value_length", size)
    check_head_dim(size)
    return size


def read_rope(reader: Reader, interleaved: bool) -> Rope:
    """Plain rope, linear scaling, and Llama 3's scaling, which a file gives as a divisor for each frequency."""
    hparams, whole = reader.hparams, reader.block(None)
    hparams.require("rope.scaling.type", "none", "linear")
    hparams.require("rope.scaling.attn_factor", 1)
    hparams.require("rope.scaling.alpha", 0)
    head_dim = head_size(hparams)
    rotary_dim = hparams.count("rope.dimension_count", head_dim)
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise hparams.wrong("rope.dimension_count", f"an even number up to the head size, {head_dim}")
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device="cpu") / rotary_dim
    frequencies = hparams.number("rope.freq_base", 10000.0) ** -exponents
    if hparams.get("rope.scaling.type") != "none":
        frequencies /= hparams.number("rope.scaling.factor", hparams.number("rope.scale_linear", 1.0))
    frequencies = frequencies.to(reader.device, torch.float32)
    divisors = whole.optional_floats("rope_freqs.weight", rotary_dim // 2)
    return Rope(frequencies if divisors is None else frequencies / divisors, interleaved)


class Attention:
    """`normalised` gives queries and keys an RMS norm. If `gated`, each head's query is followed by its output gate."""

    def __init__(self, reader: Reader, rope: Rope | None, normalised: bool = False, gated: bool = False) -> None:
        hparams = reader.hparams
        hparams.require("attention.causal", True)
        self.heads, self.head_dim = hparams.count("attention.head_count"), head_size(hparams)
        self.kv_heads = hparams.count("attention.head_count_kv", self.heads)
        if self.heads % self.kv_heads:
            raise hparams.wrong("attention.head_count_kv", f"a divisor of the {self.heads} heads")
        self.scale = hparams.number("attention.scale", self.head_dim**-0.5)
        self.rope = None
        if rope:  # through the host, since a direct copy between GPUs can corrupt data
            frequencies = rope.frequencies if rope.frequencies.is_meta else rope.frequencies.cpu()
            self.rope = Rope(frequencies.to(reader.device), rope.interleaved)
        self.device, self.dtype, self.quantized = reader.device, reader.dtype, reader.kv_cache == "q8_0"
        inner, cached = self.heads * self.head_dim, self.kv_heads * self.head_dim
        queries = [inner] * (1 + gated)
        sizes = {"attn_q": queries, "attn_k": [cached], "attn_v": [cached]}
        if reader.has("attn_qkv.weight"):
            sizes = {"attn_qkv": [*queries, cached, cached]}
        self.in_proj = read_projection(
            reader, hparams.hidden_size, sizes, self._gates_apart if gated else lambda rows: rows
        )
        self.out_proj = read_projection(reader, inner, {"attn_output": hparams.hidden_size})
        self.norm = None
        if normalised:
            gains = [reader.floats(f"attn_{name}_norm.weight", self.head_dim) for name in "qk"]
            self.norm = HeadNorm(torch.stack(gains), hparams.eps)
        self.scratch = (4 + gated) * inner + 2 * cached

    def _gates_apart(self, rows: Tensor) -> Tensor:
        """All the queries' rows, then all the gates', then whatever follows them."""
        paired = 2 * self.heads * self.head_dim
        return torch.cat([rows[:paired].unflatten(0, (self.heads, 2, -1)).transpose(0, 1).flatten(0, 2), rows[paired:]])

    def new_state(self, shape: CacheShape) -> KVCache:
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        sizes = shape.pages, self.kv_heads, shape.page_size, self.head_dim
        return KVCache(KVPages.empty(*sizes, like, self.quantized, value_tokens(props_at(self.device))))

    def store(self, x: Rows, state: Any, batch: ForwardBatch) -> tuple[Tensor, ...]:
        """Cache the keys and values. Returns the queries, and their gate if there is one."""
        q, *gate, k, v = self.in_proj(x)
        q, k, v = (batch.by_sequence(part, -1, self.head_dim) for part in (q, k, v))
        return rope_and_store(q, k, v, state.pages, batch.paged(state), self.rope, self.norm), *gate

    def __call__(self, x: Rows, state: KVCache, batch: ForwardBatch) -> tuple[Tensor, ...]:
        q, *gate = self.store(x, state, batch)
        out = attention(q, state.pages, batch.paged(state), self.scale, batch.decoding)
        out = out.view(-1, self.heads * self.head_dim)
        return self.out_proj(ffn_activation(out, gate[0], "sigmoid") if gate else out)
