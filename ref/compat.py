"""The ops that only stand-ins for other libraries need: steps on their states, and reading their routing."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tritonkern.ref.conv import causal_conv1d
from tritonkern.ref.precision import widen
from tritonkern.ref.recurrent import live_rows


def selective_update(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    slots: Tensor | None,
) -> Tensor:
    """SSD's step, with a dt for each channel and an A for each element of the state [heads, head_dim, state_dim]."""
    y, heads = x.new_zeros(x.shape), x.shape[1]
    for row, slot, _ in live_rows(len(x), states, slots, None):
        value, step = widen(x[row]), widen(dt[row]) + (0 if dt_bias is None else dt_bias)
        step = softplus(step) if dt_softplus else step
        key, query = (each[row].repeat_interleave(heads // B.shape[1], 0)[:, None] for each in (B, C))
        state = torch.exp(step[..., None] * A) * states[slot] + (step * value)[..., None] * key
        out = (state * query).sum(-1) + (0 if D is None else D * value)
        states[slot], y[row] = state, out if z is None else out * silu(widen(z[row]))
    return y


def window_update(
    windows: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    positions: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    """Convolve x [batch, channels, T] after `windows` [slots, channels, length], which then holds the latest inputs.

    With `positions`, a window is a ring whose oldest entry is at positions[row] % length. Returns [batch, T, channels].
    """
    y, tokens = x.new_zeros(x.mT.shape), x.shape[2]
    for row, slot, _ in live_rows(len(x), windows, slots, None):
        oldest = 0 if positions is None else int(positions[row])
        past = windows[slot].roll(-oldest, 1)
        y[row] = causal_conv1d(x[row].T[None], weight, bias, activation, past.T[None, 1 - weight.shape[1] :])[0][0]
        windows[slot] = torch.cat([past, x[row]], 1)[:, tokens:].roll(0 if positions is None else oldest + tokens, 1)
    return y


def unsort_experts(ids: Tensor, order: Tensor, experts: Tensor, used: Tensor, run: int) -> None:
    """Flat ids[order[i]] = experts[i // run] for each i below `used`. An order[i] outside ids is padding."""
    ids, entries = ids.view(-1), order[: min(int(used), len(experts) * run)]
    named = (entries >= 0) & (entries < len(ids))
    ids[entries[named]] = experts.repeat_interleave(run)[: len(entries)][named]
