"""The gated delta rule, one token at a time.

state = exp(g) * state
state = state + k (beta * (v - k^T state))^T
o = scale * q^T state
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tritonkern.ref import recurrent
from tritonkern.ref.recurrent import Recurrence, Update, read

NORM_EPSILON = 1e-6


def _unit(x: Tensor) -> Tensor:
    """In float64, where the square of 1e30 fits."""
    wide = x.double()
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + NORM_EPSILON)).to(x.dtype)


def _recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    normalize: bool,
    A: Tensor | None,
    dt_bias: Tensor | None,
    beta_sigmoid: bool,
    head_order: str,
) -> Recurrence:
    key_heads, heads = k.shape[2], v.shape[2]
    head = torch.arange(heads, device=v.device)
    key_head = head % key_heads if head_order == "tiled" else head // (heads // key_heads)
    factor = k.shape[3] ** -0.5 if scale is None else scale

    def advance(state: Tensor, row: int, token: int) -> tuple[Tensor, Update, Tensor]:
        query, key, value, log_decay, rate = (each[row, token].to(state.dtype) for each in (q, k, v, g, beta))
        if normalize:
            query, key = _unit(query), _unit(key)
        if A is not None:
            log_decay = A * softplus(log_decay if dt_bias is None else log_decay + dt_bias)
        if beta_sigmoid:
            rate = rate.sigmoid()
        decay, key = log_decay.exp(), key[key_head]
        update = Update(decay, key, rate[:, None] * (value - decay[:, None] * read(state, key)))
        state = update.apply(state)
        return state, update, factor * read(state, query[key_head])

    return advance


def delta_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    A: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_sigmoid: bool = False,
    head_order: str = "grouped",
) -> tuple[Tensor, Tensor]:
    recurrence = _recurrence(q, k, v, g, beta, scale, normalize, A, dt_bias, beta_sigmoid, head_order)
    return recurrent.scan(recurrence, v, k.shape[3], initial_state, cu_seqlens)


def delta_step(
    states: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    normalize: bool = False,
    A: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_sigmoid: bool = False,
    head_order: str = "grouped",
    slots: Tensor | None = None,
    record: Tensor | None = None,
    accepted: Tensor | None = None,
    speculative: bool = False,
) -> Tensor:
    recurrence = _recurrence(q, k, v, g, beta, scale, normalize, A, dt_bias, beta_sigmoid, head_order)
    return recurrent.step(recurrence, states, v, slots, record, accepted, speculative)
