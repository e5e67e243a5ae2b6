"""The causal depthwise convolution that comes before SSD and the delta rule, on channel-last inputs."""

import torch
from torch import Tensor

from tritonkern.layers.conv_kernels import launch_conv, launch_conv_step
from tritonkern.recurrent.pool import check_pool, new_record
from tritonkern.recurrent.sequences import check_sequences, new_results
from tritonkern.ref import conv as reference
from tritonkern.ref.activations import ACTIVATIONS
from tritonkern.runtime.checks import check_choice, check_tensor
from tritonkern.runtime.registry import register

# The window and the taps live in registers.
MAX_WIDTH = 16

conv_op = register(
    "causal_conv1d",
    launch_conv,
    reference.causal_conv1d,
    lambda x, weight, bias, activation, initial_state, cu_seqlens: new_results(
        x, cu_seqlens, weight.shape[1] - 1, x.shape[2]
    ),
)
_step = register(
    "causal_conv1d_step",
    launch_conv_step,
    reference.causal_conv1d_step,
    lambda states, x, *_: x.new_empty(x.shape),
    ("states", "record"),
)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Convolve whole sequences. Returns y like x, and their last inputs as float32 [sequences, width - 1, channels].

    x is [batch, T, channels]; weight is [channels, width], and its last tap is the current token; bias is [channels].
    With cu_seqlens [sequences + 1] the batch is 1.
    """
    state_shape = _check_inputs(x, weight, bias, activation)
    check_sequences(x, cu_seqlens, initial_state, state_shape)
    return conv_op(x, weight, bias, activation, initial_state, cu_seqlens)


def causal_conv1d_step(
    states: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    slots: Tensor | None = None,
    record: Tensor | None = None,
    accepted: Tensor | None = None,
    speculative: bool = False,
) -> Tensor:
    """Advance the float32 pool `states` [slots, width - 1, channels] in place, and return y like x.

    The inputs are those of `causal_conv1d`, with T up to 16. The keywords are those of `ssd_step`.
    """
    state_shape = _check_inputs(x, weight, bias, activation)
    check_pool(states, x, state_shape, ("tokens", x.shape[2]), slots, record, accepted, speculative)
    return _step(states, x, weight, bias, activation, slots, record, accepted, speculative)


def causal_conv1d_record(states: Tensor, tokens: int) -> Tensor:
    """A rollback log for speculative steps of up to `tokens` tokens on the pool `states`, indexed by slot."""
    check_tensor("states", states, ("slots", "width - 1", "channels"), (torch.float32,))
    return new_record(states, ("tokens", states.shape[2]), tokens)


def _check_inputs(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> tuple[int, int]:
    """Returns the shape of one state."""
    check_tensor("x", x, ("batch", "T", "channels"))
    check_choice("activation", activation, (None, *ACTIVATIONS))
    return check_filter(weight, bias, x.shape[2], x.device)


def check_filter(weight: Tensor, bias: Tensor | None, channels: int, device: torch.device) -> tuple[int, int]:
    """Returns the shape of one state."""
    check_tensor("weight", weight, (channels, "width"), device=device)
    width = weight.shape[1]
    if not 2 <= width <= MAX_WIDTH:
        raise ValueError(f"weight has a width of {width}; expected 2 to {MAX_WIDTH}")
    if bias is not None:
        check_tensor("bias", bias, (channels,), device=device)
    return width - 1, channels
