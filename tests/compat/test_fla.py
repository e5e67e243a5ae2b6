import pytest
import torch

from tests.recurrent.cases import DELTA, bounds
from tritonkern.compat.fla import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

FUNCTIONS = [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule]


def keywords(inputs):
    """fla's names for the inputs of a native call."""
    return {name: inputs[name] for name in ("q", "k", "v", "g", "beta", "dt_bias")} | {
        "A_log": (-inputs["A"]).log(),
        "use_gate_in_kernel": True,
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "output_final_state": True,
    }


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("values_first", [False, True])
@pytest.mark.parametrize("lengths", [[2], [5, 20]])
def test_equals_the_reference(references, device, function, values_first, lengths):
    """With square states, only the numbers can tell the two layouts apart."""
    inputs = DELTA.inputs(device, torch.bfloat16, sum(lengths), heads=4, key_heads=2, value_dim=32)
    initial = DELTA.states(inputs, len(lengths))
    options = {"cu_seqlens": bounds(device, lengths) if lengths[1:] else None, "scale": 0.3}
    given = (initial.mT if values_first else initial).clone(memory_format=torch.contiguous_format)
    o, state = function(**keywords(inputs), initial_state=given, state_v_first=values_first, **options)
    DELTA.check(inputs | options | {"initial_state": initial}, (o, state.mT if values_first else state))
    assert state.is_contiguous() and torch.equal(given.mT if values_first else given, initial)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_negative_eigenvalues_double_beta(references, function):
    inputs = DELTA.inputs("cpu", torch.float32, 5)
    results = function(**keywords(inputs), allow_neg_eigval=True)
    DELTA.check(inputs | {"beta": 2 * inputs["beta"].sigmoid(), "beta_sigmoid": False}, results)


def test_defaults_and_mixed_dtypes(references):
    q, k, v = torch.randn(3, 1, 4, 2, 16) / 4
    o, state = fused_recurrent_gated_delta_rule(q, k, v.half())
    expected, _ = DELTA.reference(q, k, v.half().float(), torch.zeros(1, 4, 2), torch.ones(1, 4, 2))
    assert state is None and torch.equal(o, expected.half())


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (chunk_gated_delta_rule, {"cp_context": object()}, ValueError, "cp_context"),
        (chunk_gated_delta_rule, {"head_first": True}, TypeError, "head_first"),
        (chunk_gated_delta_rule, {"chunk_size": 48}, ValueError, "chunk_size"),
        (chunk_gated_delta_rule, {"use_gate_in_kernel": False}, ValueError, "use_gate_in_kernel"),
        (chunk_gated_delta_rule, {"state_v_first": True, "transpose_state_layout": True}, ValueError, "only one"),
        (fused_recurrent_gated_delta_rule, {"gk": torch.ones(1)}, ValueError, "gk"),
        (fused_recurrent_gated_delta_rule, {"initial_state": torch.ones(2, 2, 32, 64)}, ValueError, "initial_state"),
    ],
)
def test_unsupported_arguments_are_refused(function, options, error, message):
    with pytest.raises(error, match=message):
        function(**keywords(DELTA.inputs("cpu", torch.float32, 2)) | options)
