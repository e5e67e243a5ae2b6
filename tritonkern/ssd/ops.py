"""The public SSD functions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tritonkern.recurrent.pool import check_pool, new_record, update_record_shape
from tritonkern.recurrent.sequences import check_sequences, new_results
from tritonkern.recurrent.tiles import MAX_KEY_DIM
from tritonkern.ref import ssd as reference
from tritonkern.runtime.checks import check_tensor
from tritonkern.runtime.registry import register
from tritonkern.ssd.scan import launch_scan
from tritonkern.ssd.step import launch_step

_scan = register(
    "ssd_scan",
    launch_scan,
    reference.ssd_scan,
    lambda x, dt, A, B, C, D, z, dt_bias, dt_softplus, initial_state, cu_seqlens, dt_limit: new_results(
        x, cu_seqlens, *x.shape[2:], B.shape[3]
    ),
)
_step = register(
    "ssd_step", launch_step, reference.ssd_step, lambda states, x, *_: x.new_empty(x.shape), ("states", "record")
)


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
    """Scan whole sequences. Returns y like x, and the float32 states [sequences, heads, head_dim, state_dim].

    x and z are [batch, T, heads, head_dim]; dt is [batch, T, heads]; B and C are [batch, T, groups, state_dim];
    A and dt_bias are [heads]; D is [heads] or [heads, head_dim]. With cu_seqlens [sequences + 1] the batch is 1.
    """
    state_shape = _check_inputs(x, dt, A, B, C, D, z, dt_bias, dt_limit)
    check_sequences(x, cu_seqlens, initial_state, state_shape)
    return _scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, initial_state, cu_seqlens, dt_limit)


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
    *,
    dt_limit: Sequence[float] = (0.0, math.inf),
    slots: Tensor | None = None,
    record: Tensor | None = None,
    accepted: Tensor | None = None,
    speculative: bool = False,
) -> Tensor:
    """Advance the float32 pool `states` [slots, heads, head_dim, state_dim] in place, and return y like x.

    The inputs are those of `ssd_scan`, with T up to 16. Row b uses slot slots[b], or slot b; a negative slot is
    padding and gives zeros. `record` is the rollback log: the slot's first accepted[b] logged tokens are applied to its
    state first. If `speculative`, the new tokens then go into the log and not into the state. T = 0 only applies
    `accepted`.
    """
    heads, head_dim, state_dim = _check_inputs(x, dt, A, B, C, D, z, dt_bias, dt_limit)
    record_shape = update_record_shape(heads, state_dim, head_dim)
    check_pool(states, x, (heads, head_dim, state_dim), record_shape, slots, record, accepted, speculative)
    return _step(states, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit, slots, record, accepted, speculative)


def ssd_record(states: Tensor, tokens: int) -> Tensor:
    """A rollback log for speculative steps of up to `tokens` tokens on the pool `states`, indexed by slot."""
    check_tensor("states", states, ("slots", "heads", "head_dim", "state_dim"), (torch.float32,))
    _, heads, head_dim, state_dim = states.shape
    return new_record(states, update_record_shape(heads, state_dim, head_dim), tokens)


def _check_inputs(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_limit: Sequence[float],
) -> tuple[int, int, int]:
    """Returns the shape of one state."""
    check_tensor("x", x, ("batch", "T", "heads", "head_dim"))
    batch, length, heads, head_dim = x.shape
    device = x.device
    check_tensor("dt", dt, (batch, length, heads), device=device)
    check_tensor("A", A, (heads,), device=device)
    check_tensor("B", B, (batch, length, "groups", "state_dim"), (x.dtype,), device)
    check_tensor("C", C, B.shape, (x.dtype,), device)
    groups, state_dim = B.shape[2:]
    if 0 in (heads, head_dim, groups) or heads % groups:
        raise ValueError(f"x has {heads} heads of {head_dim}; expected a nonzero multiple of B's {groups} groups")
    if not 1 <= state_dim <= MAX_KEY_DIM:
        raise ValueError(f"B has a state_dim of {state_dim}; expected 1 to {MAX_KEY_DIM}")
    if D is not None:
        check_tensor("D", D, (heads, head_dim) if getattr(D, "ndim", 1) > 1 else (heads,), device=device)
    if z is not None:
        check_tensor("z", z, x.shape, device=device)
    if dt_bias is not None:
        check_tensor("dt_bias", dt_bias, (heads,), device=device)
    if len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
        raise ValueError(f"dt_limit is {dt_limit}; expected (low, high)")
    return heads, head_dim, state_dim
