"""A decoder's blocks, from normalised inputs x [batch, T, hidden_size] and an empty state.

A `Linear` maps x to the output of each of its matrices, in order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritonkern.ref.activations import ffn_activation
from tritonkern.ref.attention import causal_attention, norm_and_rotate
from tritonkern.ref.conv import causal_conv1d
from tritonkern.ref.delta import delta_scan
from tritonkern.ref.norms import gated_group_norm
from tritonkern.ref.ssd import ssd_scan

Linear = Callable[[Tensor], Sequence[Tensor]]


class RecurrentWeights(NamedTuple):
    """What a Mamba-2 block and a delta-rule block both have. The conv's channels are split into `conv_sizes`."""

    in_proj: Linear
    conv_weight: Tensor
    conv_bias: Tensor | None
    conv_sizes: list[int]
    A: Tensor
    dt_bias: Tensor
    norm: Tensor
    eps: float
    out_proj: Linear

    def convolve(self, x: Tensor) -> Sequence[Tensor]:
        return causal_conv1d(x, self.conv_weight, self.conv_bias, "silu")[0].split_with_sizes(self.conv_sizes, 2)


def mamba_block(x: Tensor, w: RecurrentWeights, D: Tensor, groups: int) -> Tensor:
    gate, conv_inputs, dt = w.in_proj(x)
    values, B, C = w.convolve(conv_inputs)
    values, B, C = values.unflatten(2, (len(w.A), -1)), B.unflatten(2, (groups, -1)), C.unflatten(2, (groups, -1))
    y, _ = ssd_scan(values, dt, w.A, B, C, D, dt_bias=w.dt_bias, dt_softplus=True)
    return w.out_proj(gated_group_norm(y.flatten(2), gate, w.norm, w.eps))[0]


def delta_block(x: Tensor, w: RecurrentWeights, head_dim: int, head_order: str) -> Tensor:
    conv_inputs, gate, beta, g = w.in_proj(x)
    q, k, v = (each.unflatten(2, (-1, head_dim)) for each in w.convolve(conv_inputs))
    y, _ = delta_scan(
        q, k, v, g, beta, normalize=True, A=w.A, dt_bias=w.dt_bias, beta_sigmoid=True, head_order=head_order
    )
    return w.out_proj(gated_group_norm(y.flatten(2), gate, w.norm, w.eps, False))[0]


def attention_block(
    x: Tensor,
    in_proj: Linear,
    out_proj: Linear,
    head_dim: int,
    scale: float,
    qk_norm: tuple[Tensor, float] | None,
    rotary: tuple[Tensor, bool] | None,
    through_cache: Callable[[Tensor, Tensor], Sequence[Tensor]] = lambda k, v: (k, v),
) -> Tensor:
    """`in_proj` gives q, perhaps an output gate, k and v. `through_cache` rounds k and v [batch, heads, T, dim]."""
    q, *gate, k, v = (each.unflatten(2, (-1, head_dim)) for each in in_proj(x))
    starts = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    q, k = norm_and_rotate(q, k, starts, *(rotary or (None, False)), *(qk_norm or (None, 0.0)))
    k, v = through_cache(k.transpose(1, 2), v.transpose(1, 2))
    out = torch.stack([causal_attention(q[row], k[row], v[row], scale) for row in range(len(x))])
    return out_proj((out * gate[0].sigmoid() if gate else out).flatten(2))[0]


def feed_forward_block(
    x: Tensor, in_proj: Linear, out_proj: Linear, activation: str, output_gate: Tensor | None = None
) -> Tensor:
    """`in_proj` gives up, and for SwiGLU the gate. The result is scaled by sigmoid(output_gate)."""
    up, *gate = in_proj(x)
    return out_proj(ffn_activation(up, gate[0] if gate else None, activation, output_gate))[0]


def moe_layer(
    x: Tensor,
    routed: Callable[[Tensor], Tensor],
    latent: tuple[Linear, Linear] | None,
    shared: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """`routed` is the weighted sum of the chosen experts. With `latent`, they lie between two projections."""
    y = latent[1](routed(latent[0](x)[0]))[0] if latent else routed(x)
    return y + shared(x) if shared else y
