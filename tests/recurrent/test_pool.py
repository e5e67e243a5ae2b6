"""What holds for every step: slots, padding, speculation, and bits that depend on neither tokens nor batch."""

import pytest
import torch

from tests.recurrent.cases import CONV, DELTA, DTYPES, OPS, SSD, name_of, take

BF16 = torch.bfloat16
every_op = pytest.mark.parametrize("op", OPS, ids=name_of)


@pytest.fixture(params=["kernels", "references"])
def step_device(request, device):
    """A device, for tests that hold for the references too."""
    if request.param == "kernels":
        return device
    request.getfixturevalue("references")
    return torch.device("cpu")


def indices(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_steps_match_the_recurrence(device, op, dtype):
    inputs = op.inputs(device, dtype, 3, batch=2)
    initial = op.states(inputs, 2)
    states = initial.clone()
    op.check(inputs | {"initial_state": initial}, (op.step(states, **inputs), states))


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        (SSD, {"heads": 4, "groups": 2, "head_dim": 40, "state_dim": 24}),
        (DELTA, {"heads": 4, "key_heads": 2, "value_dim": 40, "key_dim": 24}),
        (CONV, {"channels": 130, "width": 7}),
    ],
    ids=name_of,
)
def test_odd_sizes_through_a_rollback_log(step_device, op, sizes):
    inputs = op.inputs(step_device, torch.float32, 2, **sizes)
    initial = op.states(inputs, 1)
    states, record = initial.clone(), op.record(initial, 2)
    out = op.step(states, **inputs, record=record, speculative=True)
    op.step(states, **take(inputs, tokens=slice(0)), record=record, accepted=indices(step_device, [2]))
    op.check(inputs | {"initial_state": initial}, (out, states))


@every_op
def test_slots_and_padding(step_device, op):
    inputs = op.inputs(step_device, BF16, 2, batch=4)
    initial = op.states(inputs, 4)
    states = initial.clone()
    out = op.step(states, **inputs, slots=indices(step_device, [3, -1, 1, 4]))
    op.check(take(inputs, slice(0, 4, 2)) | {"initial_state": initial[[3, 1]]}, (out[::2], states[[3, 1]]))
    assert not out[1::2].any()
    assert torch.equal(states[::2], initial[::2])


@every_op
def test_sixteen_tokens_have_the_bits_of_single_steps(step_device, op):
    inputs = op.inputs(step_device, torch.float32, 16)
    together = op.states(inputs, 1)
    apart = together.clone()
    singles = [op.step(apart, **take(inputs, tokens=slice(token, token + 1))) for token in range(16)]
    assert torch.equal(op.step(together, **inputs), torch.cat(singles, 1))
    assert torch.equal(together, apart)


@every_op
@pytest.mark.parametrize(
    "batch", [3, pytest.param(17, marks=pytest.mark.large), pytest.param(64, marks=pytest.mark.large)]
)
def test_bits_do_not_depend_on_the_batch(step_device, op, batch):
    inputs = op.inputs(step_device, torch.float32, 1, batch=batch)
    crowd = op.states(inputs, batch)
    alone = crowd[2:3].clone()
    assert torch.equal(op.step(crowd, **inputs)[2:3], op.step(alone, **take(inputs, slice(2, 3))))
    assert torch.equal(crowd[2:3], alone)


def check_speculation(op, device, dtype, rounds, **sizes):
    """Each step has a number of tokens and how many of them each row accepts. A plain step of one token ends it."""
    batch = len(rounds[0][1])
    slots = indices(device, list(range(batch, 0, -1)))
    states = op.states(op.inputs(device, dtype, 1, **sizes), batch + 1)
    plain, record, accepted = states.clone(), op.record(states, max(tokens for tokens, _ in rounds)), None
    for number, (tokens, counts) in enumerate([*rounds, (1, [1] * batch)]):
        inputs, speculative = op.inputs(device, dtype, tokens, batch, **sizes), number < len(rounds)
        out = op.step(states, **inputs, slots=slots, record=record, accepted=accepted, speculative=speculative)
        if speculative:
            assert torch.equal(states, plain)
        for row, count in enumerate(counts):
            kept = op.step(plain, **take(inputs, slice(row, row + 1), slice(count)), slots=slots[row : row + 1])
            assert torch.equal(out[row, :count], kept[0])
        accepted = indices(device, counts)
    assert torch.equal(states, plain)


@every_op
def test_speculation_has_the_bits_of_plain_decoding(step_device, op):
    check_speculation(op, step_device, torch.float32, [(4, [0, 3]), (6, [6, 1]), (2, [2, 2])])


@pytest.mark.large
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        (SSD, {"heads": 128, "groups": 8, "state_dim": 128}),
        (DELTA, {"heads": 48, "key_heads": 16, "key_dim": 128, "value_dim": 128}),
        (CONV, {"channels": 10240}),
    ],
    ids=name_of,
)
def test_speculation_on_more_programs_than_run_at_once(device, op, sizes):
    check_speculation(op, device, BF16, [(4, torch.randint(5, (32,)).tolist()) for _ in range(4)], **sizes)


@every_op
def test_accepted_counts_are_clamped_to_the_log(step_device, op):
    inputs = op.inputs(step_device, torch.float32, 2, batch=2)
    states = op.states(inputs, 2)
    expected, record = states.clone(), op.record(states, 2)
    op.step(expected, **take(inputs, slice(1)))
    op.step(states, **inputs, record=record, speculative=True)
    op.step(states, **take(inputs, tokens=slice(0)), record=record, accepted=indices(step_device, [99, -5]))
    assert torch.equal(states, expected)


@pytest.mark.parametrize(
    ("op", "state", "channels"),
    [(SSD, (128, 64, 128), 10240), (SSD, (48, 64, 128), 3328), (DELTA, (32, 128, 128), 8192)],
    ids=name_of,
)
def test_three_drafts_take_at_most_a_quarter_of_a_state(op, state, channels):
    states, windows = torch.zeros(1, *state, device="meta"), torch.zeros(1, 3, channels, device="meta")
    assert 4 * (op.record(states, 4).nbytes + CONV.record(windows, 4).nbytes) <= states.nbytes


@every_op
def test_bad_pools_are_refused(op):
    inputs = op.inputs("cpu", BF16, 3, batch=2)
    states = op.states(inputs, 2)
    for error, message, pool, keywords in [
        (TypeError, "states has dtype", states.half(), {}),
        (ValueError, "states has 1 slots", states[:1], {}),
        (ValueError, "each slot to be contiguous", states.mT.contiguous().mT, {}),
        (ValueError, "slots has shape", states, {"slots": indices("cpu", [0])}),
        (ValueError, "record is None", states, {"speculative": True}),
        (ValueError, "record is None", states, {"accepted": indices("cpu", [0, 0])}),
        (ValueError, "record holds 2 tokens", states, {"speculative": True, "record": op.record(states, 2)}),
        (ValueError, "record has shape", states, {"record": op.record(states[:1], 3)}),
    ]:
        with pytest.raises(error, match=message):
            op.step(pool, **inputs, **keywords)
    with pytest.raises(ValueError, match="a step has 17 tokens"):
        op.step(states, **op.inputs("cpu", BF16, 17))
    with pytest.raises(ValueError, match="tokens is 0"):
        op.record(states, 0)


@pytest.mark.large
@every_op
def test_slots_past_two_billion_elements(device, op):
    inputs = op.inputs(device, BF16, 2)
    near = op.states(inputs, 1)
    last = (1 << 31) // near.numel() + 1
    pool = near.new_zeros((last + 1, *near.shape[1:]))
    pool[last] = near[0]
    assert torch.equal(op.step(pool, **inputs, slots=indices(device, [last])), op.step(near, **inputs))
    assert torch.equal(pool[last], near[0])
    assert pool[:last].amax() == pool[:last].amin() == 0
