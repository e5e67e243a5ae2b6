"""The feed-forward blocks: dense, and a mixture of experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.cache.slots import Room, State, Step
from tritonkern.layers.activations import ffn_activation
from tritonkern.layers.router import choose_experts
from tritonkern.mmq import Experts, moe_block
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.reader import Reader, passed_dtype
from tritonkern.quant import QuantWeight


class FeedForward:
    """SwiGLU for "silu"; "relu2" has no gate. `riders` are more matrices on the same input, to share its matmul."""

    def __init__(
        self, reader: Reader, size: int, activation: str, suffix: str = "", riders: dict[str, int] | None = None
    ) -> None:
        width, self.activation = reader.settings.width, activation
        names = ("ffn_up", "ffn_gate") if activation == "silu" else ("ffn_up",)
        self.inward = reader.projection(width, {**(riders or {}), **{name + suffix: size for name in names}})
        self.outward = reader.projection(size, {"ffn_down" + suffix: width})
        self.scratch = (len(names) + 1) * size

    def new_state(self, room: Room) -> State:
        return State()

    def finish(self, up: Tensor, gate: Tensor | None = None, row_gate: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.outward(ffn_activation(up, gate, self.activation, row_gate))

    def __call__(self, x: Rows, state: State, step: Step) -> tuple[Tensor, ...]:
        return self.finish(*self.inward(x))


class Routing(NamedTuple):
    """The arguments of `choose_experts` after the logits."""

    top: int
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
        settings, self.dtype = reader.settings, reader.dtype
        settings.require("expert_group_count", 0, 1, settings.get("expert_group_used_count", 1))
        width, top = settings.width, settings.count("expert_used_count")
        # A pruned layer has fewer experts than the model's count.
        count = min(settings.count("expert_count"), reader.shape("ffn_gate_inp.weight")[0])
        if top > count:
            raise settings.wrong("expert_used_count", f"at most the {count} experts")
        gate = {"ffn_gate_inp_shexp": 1} if gated else {}
        self.router = reader.projection(width, {"ffn_gate_inp": count, **gate})._replace(dtype=torch.float32)
        bias = reader.floats("exp_probs_b.bias", count) if scoring == "sigmoid" else None
        self.routing = Routing(top, scoring, bias, renormalise, settings.number("expert_weights_scale", 1.0))

        has_latent = reader.has("ffn_latent_down.weight")
        inner = settings.count("moe_latent_size") if has_latent else width
        self.experts = _read_experts(reader, count, size, inner, activation)
        self.latent_up = reader.projection(inner, {"ffn_latent_up": width}) if has_latent else None
        self.shared = None
        self.scratch = top * (size * (2 if activation == "silu" else 1) + inner) + 3 * inner + 2 * count
        if shared_size := settings.count("expert_shared_feed_forward_length", 0, least=int(has_latent or gated)):
            riders = {"ffn_latent_down": inner} if has_latent else None
            self.shared = FeedForward(reader, shared_size, activation, "_shexp", riders)
            self.scratch += self.shared.scratch

    def new_state(self, room: Room) -> State:
        return State()

    def route(self, x: Rows, step: Step) -> tuple[Tensor, ...]:
        """The experts' ids and weights, and the shared expert's gate if it has one."""
        logits, *gate = self.router(x)
        ids, weights = choose_experts(logits, *self.routing)
        if step.padding is not None:  # whatever it holds, it must not change how the real tokens' sums are split
            ids.masked_fill_(step.padding, -1)
        return ids, weights, *gate

    def __call__(self, x: Rows, state: State, step: Step) -> tuple[Tensor, ...]:
        ids, weights, *gate = self.route(x, step)
        parts = list(self.shared.inward(x)) if self.shared else []
        inputs = parts.pop(0) if self.latent_up else x
        routed = moe_block(inputs, self.experts, ids, weights, out_dtype=passed_dtype(x, self.dtype))
        branches = self.latent_up(routed) if self.latent_up else (routed,)
        return branches + self.shared.finish(*parts, *gate) if self.shared else branches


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
    settings = reader.settings
    if not settings.count("expert_count", 0, least=0):
        return FeedForward(reader, settings.count("feed_forward_length"), "silu")
    size = settings.count("expert_feed_forward_length", 0, least=0) or settings.count("feed_forward_length")
    return Mixture(reader, size, "silu", "softmax", settings.flag("norm_top_k_prob", True), gated)
