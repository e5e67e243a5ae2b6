"""mamba_ssm's chunked scan and its decode step."""

import math
from collections.abc import Sequence

from torch import Tensor

from tritonkern.compat.foreign_states import BLOCK_ELEMENTS, check_slots, selective_update
from tritonkern.compat.sequence_ids import end_to_end, to_varlen
from tritonkern.runtime.checks import check_tensor
from tritonkern.ssd import ssd_scan


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Shapes are those of `ssd_scan`. Returns y, then if asked the states of the batch rows, and of the sequences.

    `chunk_size` does not change the result: the kernel has its own. `seq_idx` [batch, T] separates sequences, and
    `cu_seqlens`, if given, says the same without a wait for the device.
    """
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size!r}; expected a positive integer")
    if cu_seqlens is not None and seq_idx is None:
        raise ValueError("cu_seqlens is given without seq_idx, which is what separates sequences in mamba_ssm")
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states needs cu_seqlens")
    if seq_idx is None:
        y, states = ssd_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, initial_states, None, dt_limit)
        return (y, states) if return_final_states else y

    check_tensor("x", x, ("batch", "T", "heads", "head_dim"))
    for name, tensor, rest in ("dt", dt, 1), ("B", B, 2), ("C", C, 2), ("z", x if z is None else z, 2):
        check_tensor(name, tensor, (*x.shape[:2], *["any"] * rest))
    if initial_states is not None:
        check_tensor("initial_states", initial_states, (len(x), *x.shape[2:], B.shape[3]), device=x.device)
    varlen = to_varlen(seq_idx, x, cu_seqlens)
    y, states = ssd_scan(
        end_to_end(x), end_to_end(dt), A, end_to_end(B), end_to_end(C), D, end_to_end(z), dt_bias, dt_softplus,
        varlen.initial_states(initial_states), varlen.cu_seqlens, dt_limit,
    )  # fmt: skip
    extras = [varlen.final_states(states)] if return_final_states else []
    extras += [states.to(x.dtype)] if return_varlen_states else []
    return (y.view(x.shape), *extras) if extras else y.view(x.shape)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Advance `state` [slots, heads, head_dim, state_dim] by one token, in place, and return y like x.

    x, dt and z are [batch, heads, head_dim]; A is [heads, head_dim, state_dim]; B and C are [batch, groups, state_dim];
    D and dt_bias are [heads, head_dim]. One head or one group needs no axis. A negative index is padding: y is zero.
    """
    states = _with_axis("state", state, 1, ("slots", "heads", "head_dim", "state_dim"), state)
    _, heads, head_dim, state_dim = states.shape
    values = _with_axis("x", x, 1, ("batch", heads, head_dim), state)
    dt = _with_axis("dt", dt, 1, values.shape, state)
    A = _with_axis("A", A, 0, states.shape[1:], state)
    B = _with_axis("B", B, 1, (values.shape[0], "groups", state_dim), state)
    C = _with_axis("C", C, 1, B.shape, state)
    D = D if D is None else _with_axis("D", D, 0, (heads, head_dim), state)
    z = z if z is None else _with_axis("z", z, 1, values.shape, state)
    dt_bias = dt_bias if dt_bias is None else _with_axis("dt_bias", dt_bias, 0, (heads, head_dim), state)
    if B.shape[1] == 0 or heads % B.shape[1]:
        raise ValueError(f"x has {heads} heads; expected a multiple of B's {B.shape[1]} groups")
    if not 1 <= state_dim <= BLOCK_ELEMENTS:
        raise ValueError(f"state has a state_dim of {state_dim}; expected 1 to {BLOCK_ELEMENTS}")
    check_slots("state_batch_indices", state_batch_indices, states, values.shape[0])
    y = selective_update(states, values, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices)
    return y if state.dim() == 4 else y[:, 0]


def _with_axis(name: str, tensor: Tensor, axis: int, shape: Sequence[int | str], state: Tensor) -> Tensor:
    """The checked tensor, given its head or group axis if it comes without."""
    if isinstance(tensor, Tensor) and tensor.dim() == len(shape) - 1:
        tensor = tensor.unsqueeze(axis)
    check_tensor(name, tensor, shape, device=getattr(state, "device", None))
    return tensor
