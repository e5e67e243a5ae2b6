"""causal-conv1d's convolution and its decode step. Outputs have the library's shapes, and lie channel-last."""

from torch import Tensor

from tritonkern.compat.foreign_states import BLOCK_ELEMENTS, check_slots, window_update
from tritonkern.compat.sequence_ids import end_to_end, to_varlen
from tritonkern.layers.conv import causal_conv1d, check_filter, conv_op
from tritonkern.recurrent.sequences import check_sequences
from tritonkern.runtime.checks import INDICES, check_choice, check_tensor


def _check_inputs(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> tuple[int, int]:
    """Returns the inputs that a state must hold, and their channels."""
    check_tensor("x", x, ("batch", "dim", "T"))
    check_choice("activation", activation, (None, "silu", "swish"))
    return check_filter(weight, bias, x.shape[1], x.device)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """x is [batch, dim, T], weight [dim, width] and states [batch, dim, width - 1]. Returns y, and if asked the states.

    `seq_idx` [batch, T] separates sequences, at the cost of a wait for the device. A negative one gives zeros.
    """
    (past, dim), activation = _check_inputs(x, weight, bias, activation), activation and "silu"
    for name, states in ("initial_states", initial_states), ("final_states_out", final_states_out):
        if states is not None:
            check_tensor(name, states, (x.shape[0], dim, past), device=x.device)
    if final_states_out is not None and not return_final_states:
        raise ValueError("final_states_out needs return_final_states=True")
    tokens, initial = x.mT, None if initial_states is None else initial_states.mT
    if seq_idx is None:
        check_sequences(tokens, None, None, (past, dim))
        y, final = conv_op(tokens, weight, bias, activation, initial, None)
    else:
        varlen = to_varlen(seq_idx, tokens)
        y, final = causal_conv1d(
            end_to_end(tokens), weight, bias, activation, varlen.initial_states(initial), varlen.cu_seqlens
        )
        y, final = y.view(tokens.shape).masked_fill_(seq_idx[..., None] < 0, 0), varlen.final_states(final)
    if not return_final_states:
        return y.mT
    return y.mT, final.to(x.dtype).mT if final_states_out is None else final_states_out.copy_(final.mT)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolve x [batch, dim] or [batch, dim, T] after `conv_state` [slots, dim, length], and shift x into that.

    With `cache_seqlens` [batch] the state is a ring, written at that position. A negative index is padding: y is zero.
    """
    tokens = x[..., None] if isinstance(x, Tensor) and x.dim() == 2 else x
    (past, dim), activation = _check_inputs(tokens, weight, bias, activation), activation and "silu"
    batch = x.shape[0]
    check_tensor("conv_state", conv_state, ("slots", dim, "length"), device=x.device)
    if not past <= conv_state.shape[2] <= BLOCK_ELEMENTS:
        raise ValueError(f"conv_state has a length of {conv_state.shape[2]}; expected {past} to {BLOCK_ELEMENTS}")
    if cache_seqlens is not None:
        check_tensor("cache_seqlens", cache_seqlens, (batch,), INDICES, x.device)
    check_slots("conv_state_indices", conv_state_indices, conv_state, batch)
    y = window_update(conv_state, tokens, weight, bias, activation, cache_seqlens, conv_state_indices)
    return y[:, 0] if x.dim() == 2 else y.mT
