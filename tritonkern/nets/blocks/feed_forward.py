"""The feed-forward blocks: dense, and a mixture of experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.cache.states import CacheShape, LayerState
from tritonkern.layers.activations import ffn_activation
from tritonkern.layers.router import choose_experts
from tritonkern.mmq import Experts, moe_block
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.projection import output_dtype, read_projection
from tritonkern.nets.reader import Reader
from tritonkern.quant import QuantWeight


class FeedForward:
    """SwiGLU for "silu"; "relu2" has no gate. `fused` are other matrices on the same input, put before up and gate."""

    def __init__(
        self, reader: Reader, size: int, activation: str, suffix: str = "", fused: dict[str, int] | None = None
    ) -> None:
        hidden_size, self.activation = reader.hparams.hidden_size, activation
        names = ("ffn_up", "ffn_gate") if activation == "silu" else ("ffn_up",)
        self.in_proj = read_projection(
            reader, hidden_size, {**(fused or {}), **{name + suffix: size for name in names}}
        )
        self.out_proj = read_projection(reader, size, {"ffn_down" + suffix: hidden_size})
        self.scratch = (len(names) + 1) * size

    def new_state(self, shape: CacheShape) -> LayerState:
        return LayerState()

    def down(self, up: Tensor, gate: Tensor | None = None, row_gate: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.out_proj(ffn_activation(up, gate, self.activation, row_gate))

    def __call__(self, x: Rows, state: LayerState, batch: ForwardBatch) -> tuple[Tensor, ...]:
        return self.down(*self.in_proj(x))


class Routing(NamedTuple):
    """The arguments of `choose_experts` after the logits."""

    top_k: int
    scoring: str
    bias: Tensor | None
    renormalise: bool
    scale: float


class Mixture:
    """Routed experts of `size`, beside a shared expert if the file has one.

    With a latent size, the routed experts work in a narrower space, and their weighted sum is projected up once.
    If the shared expert is `gated`, its gate is one more row of the router.
    """

    def __init__(
        self, reader: Reader, size: int, activation: str, scoring: str, renormalise: bool = True, gated: bool = False
    ) -> None:
        hparams, self.dtype = reader.hparams, reader.dtype
        hparams.require("expert_group_count", 0, 1, hparams.get("expert_group_used_count", 1))
        hidden_size, top_k = hparams.hidden_size, hparams.count("expert_used_count")
        # A pruned layer has fewer experts than the model's count.
        count = min(hparams.count("expert_count"), reader.shape("ffn_gate_inp.weight")[0])
        if top_k > count:
            raise hparams.wrong("expert_used_count", f"at most the {count} experts")
        gate = {"ffn_gate_inp_shexp": 1} if gated else {}
        self.router = read_projection(reader, hidden_size, {"ffn_gate_inp": count, **gate})._replace(
            dtype=torch.float32
        )
        bias = reader.floats("exp_probs_b.bias", count) if scoring == "sigmoid" else None
        self.routing = Routing(top_k, scoring, bias, renormalise, hparams.number("expert_weights_scale", 1.0))

        has_latent = reader.has("ffn_latent_down.weight")
        inner = hparams.count("moe_latent_size") if has_latent else hidden_size
        self.experts = _read_experts(reader, count, size, inner, activation)
        self.latent_up = read_projection(reader, inner, {"ffn_latent_up": hidden_size}) if has_latent else None
        self.shared = None
        self.scratch = top_k * (size * (2 if activation == "silu" else 1) + inner) + 3 * inner + 2 * count
        if shared_size := hparams.count("expert_shared_feed_forward_length", 0, least=int(has_latent or gated)):
            fused = {"ffn_latent_down": inner} if has_latent else None
            self.shared = FeedForward(reader, shared_size, activation, "_shexp", fused)
            self.scratch += self.shared.scratch

    def new_state(self, shape: CacheShape) -> LayerState:
        return LayerState()

    def route(self, x: Rows, batch: ForwardBatch) -> tuple[Tensor, ...]:
        """The experts' ids and weights, and the shared expert's gate if it has one."""
        logits, *gate = self.router(x)
        ids, weights = choose_experts(logits, *self.routing)
        if batch.padding is not None:  # padded rows get no expert, so that they cannot change the real rows' tiles
            ids.masked_fill_(batch.padding, -1)
        return ids, weights, *gate

    def __call__(self, x: Rows, state: LayerState, batch: ForwardBatch) -> tuple[Tensor, ...]:
        ids, weights, *gate = self.route(x, batch)
        projected = list(self.shared.in_proj(x)) if self.shared else []
        inputs = projected.pop(0) if self.latent_up else x
        routed = moe_block(inputs, self.experts, ids, weights, out_dtype=output_dtype(x, self.dtype))
        branches = self.latent_up(routed) if self.latent_up else (routed,)
        return branches + self.shared.down(*projected, *gate) if self.shared else branches


def _read_experts(reader: Reader, count: int, size: int, inner: int, activation: str) -> Experts:
    gate = None
    if activation == "silu" and reader.has("ffn_gate_up_exps.weight"):
        blocks, ggml_type = reader.stored("ffn_gate_up_exps.weight", count, 2 * size, inner)
        gate, up = (QuantWeight.from_blocks(half.contiguous(), ggml_type, reader.device) for half in blocks.chunk(2, 1))
    else:
        up = reader.matrix("ffn_up_exps", count, size, inner)
        if activation == "silu":
            gate = reader.matrix("ffn_gate_exps", count, size, inner)
    return Experts(up, reader.matrix("ffn_down_exps", count, inner, size), gate, activation)


def swiglu(reader: Reader, gated: bool = False) -> FeedForward | Mixture:
    """The usual gated block: softmax-routed experts if the model has any, else dense."""
    hparams = reader.hparams
    if not hparams.count("expert_count", 0, least=0):
        return FeedForward(reader, hparams.count("feed_forward_length"), "silu")
    size = hparams.count("expert_feed_forward_length", 0, least=0) or hparams.count("feed_forward_length")
    return Mixture(reader, size, "silu", "softmax", hparams.flag("norm_top_k_prob", True), gated)
