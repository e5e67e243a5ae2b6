"""causal-conv1d's convolution and its decode step. Outputs have the library's shapes, and lie channel-last."""

from torch import Tensor

from tritonkern.compat.foreign_states import TILE, check_slots, window_update
from tritonkern.compat.sequence_ids import end_to_end, find_pack
from tritonkern.layers.conv import MAX_WIDTH, causal_conv1d
from tritonkern.runtime.checks import INDICES, check_choice, check_tensor


def _check_filter(x: Tensor, weight: Tensor, activation: str | None) -> str | None:
    """Returns the activation's native name."""
    check_tensor("x", x, ("batch", "dim", "T"))
    check_tensor("weight", weight, (x.shape[1], "width"), device=x.device)
    check_choice("activation", activation, (None, "silu", "swish"))
    return activation and "silu"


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
    activation = _check_filter(x, weight, activation)
    for name, states in ("initial_states", initial_states), ("final_states_out", final_states_out):
        if states is not None:
            check_tensor(name, states, (*x.shape[:2], weight.shape[1] - 1), device=x.device)
    if final_states_out is not None and not return_final_states:
        raise ValueError("final_states_out needs return_final_states=True")
    tokens, initial = x.mT, None if initial_states is None else initial_states.mT
    if seq_idx is None:
        y, final = causal_conv1d(tokens, weight, bias, activation, initial)
    else:
        pack = find_pack(seq_idx, tokens)
        y, final = causal_conv1d(
            end_to_end(tokens), weight, bias, activation, pack.initial_states(initial), pack.cu_seqlens
        )
        y, final = y.view(tokens.shape).masked_fill_(seq_idx[..., None] < 0, 0), pack.final_states(final)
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
    activation = _check_filter(tokens, weight, activation)
    batch, (dim, width) = x.shape[0], weight.shape
    check_tensor("conv_state", conv_state, ("slots", dim, "length"), device=x.device)
    if not 2 <= width <= MAX_WIDTH:
        raise ValueError(f"weight has a width of {width}; expected 2 to {MAX_WIDTH}")
    if not width - 1 <= conv_state.shape[2] <= TILE:
        raise ValueError(f"conv_state has a length of {conv_state.shape[2]}; expected {width - 1} to {TILE}")
    if bias is not None:
        check_tensor("bias", bias, (dim,), device=x.device)
    if cache_seqlens is not None:
        check_tensor("cache_seqlens", cache_seqlens, (batch,), INDICES, x.device)
    check_slots("conv_state_indices", conv_state_indices, conv_state, batch)
    y = window_update(conv_state, tokens, weight, bias, activation, cache_seqlens, conv_state_indices)
    return y[:, 0] if x.dim() == 2 else y.mT
