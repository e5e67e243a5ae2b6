"""Mamba-2's state-space recurrence, one token at a time.

state = exp(dt * A) * state + B (dt * x)^T
y = (C^T state + D * x) * silu(z)
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tritonkern.ref import recurrent
from tritonkern.ref.recurrent import Recurrence, Update, read


def _recurrence(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: Sequence[float],
) -> Recurrence:
    heads = x.shape[2]
    group = torch.arange(heads, device=x.device) // (heads // B.shape[2])

    def advance(state: Tensor, row: int, token: int) -> tuple[Tensor, Update, Tensor]:
        value, step, key, query = (each[row, token].to(state.dtype) for each in (x, dt, B, C))
        if dt_bias is not None:
            step = step + dt_bias
        step = (softplus(step) if dt_softplus else step).clamp(dt_limit[0], dt_limit[1])
        update = Update(torch.exp(step * A), key[group], step[:, None] * value)
        state = update.apply(state)
        y = read(state, query[group])
        if D is not None:
            y = y + D.reshape(heads, -1) * value
        return state, update, y if z is None else y * silu(z[row, token].to(state.dtype))

    return advance


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_limit: Sequence[float] = (0.0, math.inf),
) -> tuple[Tensor, Tensor]:
    recurrence = _recurrence(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit)
    initial_state = None if initial_state is None else initial_state.mT
    y, states = recurrent.scan(recurrence, x, B.shape[3], initial_state, cu_seqlens)
    return y, states.mT.clone(memory_format=torch.contiguous_format)


def ssd_step(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    slots: Tensor | None = None,
    record: Tensor | None = None,
    accepted: Tensor | None = None,
    speculative: bool = False,
) -> Tensor:
    recurrence = _recurrence(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit)
    return recurrent.step(recurrence, states.mT, x, slots, record, accepted, speculative)
