"""What holds for every scan: lengths, plain and varlen batches, and views."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.recurrent.cases import CONV, DELTA, DTYPES, OPS, SSD, bounds, is_per_token, name_of, take
from tritonkern.ref.accuracy import relative_error
from tritonkern.runtime.launch import props_at

BF16 = torch.bfloat16
every_op = pytest.mark.parametrize("op", OPS, ids=name_of)
both_scans = pytest.mark.parametrize("op", [SSD, DELTA], ids=name_of)


def packed_inputs(op, device, dtype, lengths, **sizes):
    inputs = op.inputs(device, dtype, sum(lengths), **sizes)
    return inputs | {"initial_state": op.states(inputs, len(lengths)), "cu_seqlens": bounds(device, lengths)}


@every_op
@pytest.mark.parametrize("length", [1, 63, 64, 65, 256, 300, 512])
def test_lengths(device, op, length):
    op.check(op.inputs(device, BF16, length))


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_batch_with_initial_states(device, op, dtype):
    inputs = op.inputs(device, dtype, 70, batch=2)
    op.check(inputs | {"initial_state": op.states(inputs, 2)})


@every_op
def test_no_tokens_returns_the_initial_state(device, op):
    inputs = op.inputs(device, BF16, 0, batch=2)
    initial = op.states(inputs, 2)
    out, state = op.scan(**inputs, initial_state=initial)
    assert out.shape == inputs[op.values].shape
    assert torch.equal(state, initial)


@every_op
def test_no_sequences(device, op):
    out, state = op.scan(**op.inputs(device, BF16, 5, batch=0))
    assert (len(out), len(state)) == (0, 0)


@every_op
@pytest.mark.parametrize("lengths", [[5, 70], [500, 700, 900], [0, 1, 0, 64, 2, 0]], ids=str)
def test_varlen_sequences_are_as_each_alone(device, op, lengths):
    inputs = packed_inputs(op, device, BF16, lengths)
    out, state = op.scan(**inputs)
    initial, edges = inputs.pop("initial_state"), inputs.pop("cu_seqlens").tolist()
    for index in range(len(lengths)):
        tokens, row = slice(edges[index], edges[index + 1]), slice(index, index + 1)
        op.check(take(inputs, tokens=tokens) | {"initial_state": initial[row]}, (out[:, tokens], state[row]))


@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=4), op=st.sampled_from(OPS))
def test_any_varlen_batch(device, op, lengths):
    op.check(packed_inputs(op, device, BF16, lengths))


@every_op
def test_nan_stays_in_its_sequence(device, op):
    inputs = packed_inputs(op, device, BF16, [5, 7, 3])
    clean_out, clean_state = op.scan(**inputs)
    for name, value in inputs.items():
        if is_per_token(value) and name != "initial_state":
            value[:, :5] = value[:, 12:] = torch.nan
    out, state = op.scan(**inputs)
    assert torch.equal(out[:, 5:12], clean_out[:, 5:12])
    assert torch.equal(state[1], clean_state[1])


@every_op
def test_bounds_past_the_input_are_clamped_to_it(device, op):
    inputs = packed_inputs(op, device, BF16, [5, 20])
    wild = torch.tensor([-7, 5, 2**31 - 1], dtype=torch.int32, device=device)
    op.check(inputs, op.scan(**inputs | {"cu_seqlens": wild}))


@every_op
def test_eight_tokens_then_three(device, op):
    inputs = op.inputs(device, torch.float32, 11)
    first, state = op.scan(**take(inputs, tokens=slice(8)))
    rest = take(inputs, tokens=slice(8, None))
    second, final = op.scan(**rest, initial_state=state)
    op.check(inputs, (torch.cat([first, second], 1), final))
    op.check(inputs, (torch.cat([first, op.step(state, **rest)], 1), state))


@every_op
@pytest.mark.parametrize("view", ["transposed", "odd offset", "gap between rows"])
def test_views_are_as_contiguous_copies(device, op, view):
    def rearranged(x):
        if view == "transposed":
            return x.transpose(1, -1).contiguous().transpose(1, -1)
        if view == "odd offset":
            return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
        return torch.cat([x, x], 1)[:, : x.shape[1]]

    inputs = op.inputs(device, BF16, 9, batch=2)
    views = {name: rearranged(value) for name, value in inputs.items() if is_per_token(value)}
    op.check(inputs, op.scan(**inputs | views))


@both_scans
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=name_of)
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_values_of_any_size(device, op, dtype, size):
    inputs = op.inputs(device, dtype, 70)
    inputs[op.values] *= size
    op.check(inputs | {"initial_state": op.states(inputs, 1) * size})


@both_scans
def test_fp16_with_a_state_beyond_its_range(device, op):
    inputs = op.inputs(device, torch.float16, 70)
    if op is SSD:
        inputs["C"] *= 1e-4
    op.check(inputs | {"initial_state": op.states(inputs, 1) * 1e6} | ({"scale": 1e-3} if op is DELTA else {}))


@both_scans
@pytest.mark.parametrize("arch", ["gfx90a", "gfx1151", "sm_90"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=name_of)
def test_the_tiles_of_each_card(device, tiles_of, op, arch, dtype):
    sizes = {"state_dim": 128} if op is SSD else {"key_dim": 128}
    with tiles_of(arch):
        if props_at(device).arch != arch:
            pytest.skip("a card runs only its own tiles")
        op.check(packed_inputs(op, device, dtype, [37, 3], **sizes))
        if (arch, dtype) == ("sm_90", BF16):
            op.check(packed_inputs(op, device, dtype, [70], **sizes))
            op.check(packed_inputs(op, device, dtype, [37, 3, 0, 1], **sizes))


@every_op
def test_cpu_tensors_run_the_reference(references, op):
    op.check(packed_inputs(op, "cpu", torch.float32, [5, 0, 9]))
    with pytest.raises(ValueError, match="cu_seqlens must rise"):
        op.scan(**op.inputs("cpu", torch.float32, 9), cu_seqlens=torch.tensor([0, 7, 5]))


@every_op
def test_bad_sequences_are_refused(op):
    inputs = op.inputs("cpu", BF16, 4, batch=2)
    with pytest.raises(ValueError, match="the batch is 2; expected 1"):
        op.scan(**inputs, cu_seqlens=bounds("cpu", [4, 4]))
    with pytest.raises(TypeError, match="cu_seqlens has dtype"):
        op.scan(**inputs, cu_seqlens=torch.zeros(2))
    with pytest.raises(ValueError, match="initial_state has shape"):
        op.scan(**inputs, initial_state=op.states(inputs, 3))


@pytest.mark.large
@every_op
def test_row_stride_of_four_million(device, op):
    inputs = op.inputs(device, BF16, 640)
    wide, column, views = torch.zeros(1, 640, 1 << 22, dtype=BF16, device=device), 0, {}
    for name, value in inputs.items():
        if is_per_token(value):
            views[name] = wide[..., column : column + value[0, 0].numel()].view(value.shape).copy_(value)
            column += 256
    for far, near in zip(op.scan(**inputs | views), op.scan(**inputs), strict=True):
        assert torch.equal(far, near)


@pytest.mark.large
@every_op
def test_many_sequences_of_one_token(device, op):
    inputs = op.inputs(device, BF16, 2048, **({} if op is CONV else {"heads": 32}))
    op.check(inputs | {"cu_seqlens": bounds(device, [1] * 2048)})


@pytest.mark.large
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        (SSD, {"heads": 128, "groups": 8, "state_dim": 128}),
        (SSD, {"heads": 48, "state_dim": 128}),
        (DELTA, {"heads": 48, "key_heads": 16, "key_dim": 128, "value_dim": 128}),
        (DELTA, {"heads": 32, "key_heads": 16, "key_dim": 128, "value_dim": 128}),
        (CONV, {"channels": 10240}),
    ],
    ids=name_of,
)
def test_model_shapes_are_right_and_repeatable(device, op, sizes):
    inputs = op.inputs(device, BF16, 1100, **sizes)
    out, state = op.check(inputs)
    for _ in range(20):
        again = op.scan(**inputs)
        assert relative_error(again[0], out) == relative_error(again[1], state) == 0
