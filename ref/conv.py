"""The causal depthwise convolution. Its state is the last width - 1 inputs, oldest first."""

import torch
from torch import Tensor

from tritonkern.ref.activations import activate
from tritonkern.ref.precision import widen
from tritonkern.ref.recurrent import live_rows, sequences


def _convolve(
    window: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    """The outputs for x [T, channels] when it follows `window`, and the window after it."""
    inputs = torch.cat([window, x.to(window.dtype)])
    y = torch.zeros_like(inputs[: len(x)]) + (0 if bias is None else bias)
    for tap, weights in enumerate(weight.T):
        y = y + weights * inputs[tap : tap + len(x)]
    return activate(y, activation), inputs[len(x) :]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    bounds = sequences(x, cu_seqlens)
    y = x.new_zeros(x.shape)
    states = widen(x.new_zeros((len(bounds), weight.shape[1] - 1, x.shape[2])))
    if initial_state is not None:
        states.copy_(initial_state)
    for index, (row, start, end) in enumerate(bounds):
        y[row, start:end], states[index] = _convolve(states[index], x[row, start:end], weight, bias, activation)
    return y, states


def causal_conv1d_step(
    states: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    slots: Tensor | None = None,
    record: Tensor | None = None,
    accepted: Tensor | None = None,
    speculative: bool = False,
) -> Tensor:
    """The rollback log `record` is [slots, tokens, channels], and holds the inputs themselves."""
    y = x.new_zeros(x.shape)
    for row, slot, count in live_rows(len(x), states, slots, accepted):
        if record is not None:
            kept = record[slot, :count]
            states[slot] = torch.cat([states[slot], kept])[len(kept) :]
        window = states[slot]
        # Token by token, because torch's vectorised activations round by position.
        for token in range(x.shape[1]):
            y[row, token, None], window = _convolve(window, x[row, token, None], weight, bias, activation)
        if record is not None and speculative:
            record[slot, : x.shape[1]] = x[row]
        else:
            states[slot] = window
    return y
