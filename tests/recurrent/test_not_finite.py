"""NaN and infinities in a scan's inputs reach the outputs that they reach in the recurrence, and no others."""

import pytest
import torch

from tests.recurrent.cases import CONV, DELTA, SSD, bounds, is_per_token, name_of, take
from tritonkern.ref.accuracy import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SIZES = {"ssd": {"head_dim": 32}, "delta": {"value_dim": 32}, "conv": {}}


def assert_like_the_reference(op, inputs):
    for result, expected in zip(op.scan(**inputs), op.expected(inputs), strict=True):
        finite = expected.isfinite().to(result.device)
        assert torch.equal(result.isfinite(), finite)
        error = relative_error(result[finite], expected.to(result.device)[finite])
        assert error < op.tolerances[inputs[op.values].dtype]


@pytest.mark.parametrize(
    ("op", "name"),
    [*((SSD, name) for name in ("x", "dt", "B", "C", "z")), *((DELTA, name) for name in ("q", "k", "v", "g", "beta"))],
    ids=name_of,
)
def test_one_nan(device, op, name):
    inputs = op.inputs(device, torch.bfloat16, 8, **SIZES[op.name])
    inputs[name][0, 6].view(-1)[1] = torch.nan
    assert_like_the_reference(op, inputs)


@pytest.mark.parametrize("op", [SSD, DELTA, CONV], ids=name_of)
@pytest.mark.parametrize("padding", [torch.nan, torch.inf, -3e38])
def test_padding_does_not_reach_the_tokens_before_it(device, op, padding):
    inputs = op.inputs(device, torch.bfloat16, 8, **SIZES[op.name])
    expected = op.expected(take(inputs, tokens=slice(6)))[0]
    for value in filter(is_per_token, inputs.values()):
        value[:, 6] = padding
    assert relative_error(op.scan(**inputs)[0][:, :6], expected) < op.tolerances[torch.bfloat16]


@pytest.mark.parametrize("op", [SSD, DELTA], ids=name_of)
def test_sequences_of_a_varlen_batch_with_their_own_states(device, op):
    """The last sequence has several chunks."""
    lengths = [3, 0, 2, 70]
    inputs = op.inputs(device, torch.float32, sum(lengths), heads=1, **SIZES[op.name])
    inputs |= {"cu_seqlens": bounds(device, lengths), "initial_state": op.states(inputs, len(lengths))}
    inputs[op.values][0, [1, 72], 0, 5] = torch.nan
    assert_like_the_reference(op, inputs)


@pytest.mark.large
@pytest.mark.parametrize("op", [SSD, DELTA], ids=name_of)
@pytest.mark.parametrize(("batch", "length"), [(70, 40), (1, 3000)])
def test_many_sequences_and_long_ones(device, op, batch, length):
    inputs = op.inputs(device, torch.bfloat16, length, batch)
    inputs[op.values][::3, -20:, 1] = torch.nan
    assert_like_the_reference(op, inputs)
