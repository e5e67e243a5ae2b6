import pytest
import torch

from tritonkern.layers.router import choose_experts
from tritonkern.ref import router as reference
from tritonkern.ref.accuracy import TOLERANCES, relative_error


def test_reference_ranks_with_the_bias_and_weights_without_it():
    logits = torch.tensor([[0.5, 0.1, 0.25, 0.4]]).logit()
    ids, weights = reference.choose_experts(logits, torch.tensor([0, 0, 1.0, 0]), 2, "sigmoid", True, 3.0)
    assert ids.tolist() == [[0, 2]]
    assert torch.allclose(weights, torch.tensor([[2.0, 1.0]]))


@pytest.mark.parametrize(
    ("experts", "top", "scoring", "renormalise"),
    [(512, 22, "sigmoid", True), (72, 10, "softmax", True), (12, 12, "softmax", False), (130, 1, "sigmoid", False)],
)
def test_matches_the_reference(device, experts, top, scoring, renormalise):
    logits = torch.randn(7, experts + 16, device=device)[:, :experts]
    # Some ranks are negative.
    bias = torch.randn(experts, device=device) - 2 if scoring == "sigmoid" else None
    ids, weights = choose_experts(logits, top, scoring, bias, renormalise, 5.0)
    expected_ids, expected = reference.choose_experts(logits.double(), bias, top, scoring, renormalise, 5.0)
    assert torch.equal(ids, expected_ids)
    assert relative_error(weights, expected, per_row=True) < TOLERANCES["elementwise"][torch.float32]


def test_the_lowest_id_wins_a_tie(device):
    logits = torch.zeros(1, 72, device=device)
    logits[0, [70, 50]] = 1
    assert choose_experts(logits, 10, "softmax")[0].tolist() == [[*range(8), 50, 70]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_ids_are_valid_whatever_the_logits(device, value):
    ids, _ = choose_experts(torch.full((1, 72), value, device=device), 10, "softmax")
    assert len(set(ids[0].tolist()) & set(range(72))) == 10


def test_weights_stay_finite_when_every_score_is_tiny(device):
    bias = torch.zeros(512, device=device)
    _, weights = choose_experts(torch.full((1, 512), -200.0, device=device), 22, "sigmoid", bias)
    assert weights.abs().max() < 1e-30


@pytest.mark.large
def test_a_full_micro_batch(device):
    """The logits are far enough apart that rounding cannot reorder them."""
    logits = torch.rand(16384, 512, device=device).argsort().float() / 128 - 2
    bias = torch.zeros(512, device=device)
    expected, _ = reference.choose_experts(logits, bias, 22, "sigmoid", True, 1.0)
    assert torch.equal(choose_experts(logits, 22, "sigmoid", bias)[0], expected)


def test_bad_arguments(device):
    with pytest.raises(ValueError, match="top is 5"):
        choose_experts(torch.zeros(1, 4, device=device), 5, "softmax")
    with pytest.raises(ValueError, match="scoring is 'tanh'"):
        choose_experts(torch.zeros(1, 4, device=device), 1, "tanh")
