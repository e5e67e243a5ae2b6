import pytest
import torch
from torch.nn.functional import conv1d, pad, silu

from tritonkern.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from tritonkern.ref.accuracy import TOLERANCES, relative_error

LIMIT, DIM = TOLERANCES["elementwise"], 48


def convolve(history, weight, bias):
    """The outputs for all but the first width - 1 entries of history [..., dim, T]."""
    return silu(conv1d(history.double().cpu(), weight.double().cpu()[:, None], bias.double().cpu(), groups=DIM))


@pytest.fixture
def taps(device):
    return torch.randn(DIM, 4).to(device), torch.randn(DIM).to(device)


@pytest.mark.parametrize("channel_last", [True, False])
def test_states_go_in_and_come_out(device, taps, channel_last):
    history = (torch.randn(2, 40, DIM).mT if channel_last else torch.randn(2, DIM, 40)).to(device, torch.bfloat16)
    out = history.new_empty(2, DIM, 3)
    y, final = causal_conv1d_fn(history[..., 3:], *taps, None, history[..., :3], True, out, "swish")
    assert relative_error(y, convolve(history, *taps)) < LIMIT[y.dtype]
    assert final is out and torch.equal(final, history[..., -3:])


def test_seq_idx_separates_sequences_and_marks_padding(device, taps):
    x, initial = torch.randn(2, DIM, 7).to(device), torch.randn(2, DIM, 3).to(device)
    seq_idx = torch.tensor([[3, 3, 5, 5, 5, 5, 5], [5, 5, 5, 5, 6, -1, -1]], device=device)
    y = causal_conv1d_fn(x, *taps, seq_idx, initial, activation="silu")
    for row, start, end in (0, 0, 2), (0, 2, 7), (1, 0, 4), (1, 4, 5):
        history = torch.cat([initial[row] * (start == 0), x[row, :, start:end]], 1)
        assert relative_error(y[row, :, start:end], convolve(history, *taps)) < LIMIT[y.dtype]
    assert not y[1, :, 5:].any()


@pytest.mark.parametrize("kernels", [True, False], ids=["kernel", "reference"])
@pytest.mark.parametrize(("length", "ring"), [(3, False), (4, False), (7, True)])
def test_updates_continue_a_sequence(request, device, taps, length, ring, kernels):
    if not kernels:
        request.getfixturevalue("references")
    x = torch.randn(3, 14, DIM).to(device, torch.bfloat16).mT
    pool, slots = x.new_zeros(4, DIM, length), torch.tensor([2, -1, 0], device=device)
    shifts, outputs = [0, 0, 1000], []
    for start, end in (0, 1), (1, 3), (3, 12), (12, 14):
        positions = torch.tensor(shifts, device=device) + start if ring else None
        outputs.append(causal_conv1d_update(x[..., start:end], pool, *taps, "silu", positions, slots))
    y = torch.cat(outputs, 2)
    assert relative_error(y[::2], convolve(pad(x[::2], (3, 0)), *taps)) < LIMIT[y.dtype]
    for row, slot in (0, 2), (2, 0):
        assert torch.equal(pool[slot], x[row, :, -length:].roll(shifts[row] + 14 if ring else 0, 1))
    assert not y[1].any() and not pool[1::2].any()


def test_update_of_one_token_with_no_token_axis(device, taps):
    history = torch.randn(2, DIM, 4).to(device)
    state = history[..., :3].clone()
    y = causal_conv1d_update(history[..., 3], state, taps[0])
    assert relative_error(y, (history.double() * taps[0]).sum(-1)) < LIMIT[y.dtype]
    assert torch.equal(state, history[..., 1:])


def test_bad_arguments_are_refused():
    x, weight = torch.ones(2, DIM, 5), torch.ones(DIM, 4)
    with pytest.raises(ValueError, match="activation is 'gelu'"):
        causal_conv1d_fn(x, weight, activation="gelu")
    with pytest.raises(ValueError, match="final_states_out needs"):
        causal_conv1d_fn(x, weight, final_states_out=x[..., :3])
    with pytest.raises(ValueError, match="length of 2"):
        causal_conv1d_update(x, x[..., :2], weight)
    with pytest.raises(ValueError, match="weight needs a gradient"):
        causal_conv1d_update(x, x.clone(), weight.requires_grad_())
