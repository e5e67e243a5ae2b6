"""Rows of logits that hold NaN, infinities or exact ties, in the kernels and in the references."""

import pytest
import torch

from tritonkern.ref import verify as reference
from tritonkern.ref.verify import NOT_FINITE
from tritonkern.sampling import verify_drafts
from tritonkern.sampling.commit import commit_tokens
from tritonkern.sampling.verify import verify

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def by_reference(target, drafts, draft_logits, temperature, seeds):
    settings = torch.tensor([temperature, 0, 1, 0], device=target.device)
    return reference.verify_drafts(target, drafts, draft_logits, settings, seeds, None, False, False)


def test_a_draft_row_that_gives_no_distribution_is_ignored(device):
    rows = torch.zeros(6, 1, 1000, device=device)
    rows[0], rows[1], rows[2, 0, 0], rows[3, 0, 0] = torch.nan, -torch.inf, -torch.inf, -80
    rows[4, 0, 0], rows[4, 0, 9], rows[5, 0, 0], rows[5, 0, 9] = -20, torch.nan, -20, torch.inf
    target, drafts = torch.zeros(6, 2, 1000, device=device), torch.zeros(6, 1, dtype=torch.int64, device=device)
    target[:, 0, 0], seeds = -15, torch.arange(6, device=device)
    tokens, counts = verify_drafts(target, drafts, rows, 1.0, seed=seeds)
    assert counts.tolist() == [1] * 6
    assert torch.equal(tokens, by_reference(target, drafts, rows, 1.0, seeds)[0])
    assert torch.equal(tokens, by_reference(target, drafts - 1, torch.zeros_like(rows), 1.0, seeds)[0])


@pytest.mark.parametrize(("temperature", "logit"), [(1e-19, 3.0), (1e-6, 50.0), (1.0, -1e30)])
def test_tied_logits_are_sampled_at_any_temperature(device, temperature, logit):
    target, seeds = torch.full((3, 1, 9000), logit, device=device), torch.arange(3, device=device)
    target[..., 1::2] = logit - abs(logit)
    drafts = seeds.new_empty(3, 0)
    tokens, _ = verify_drafts(target, drafts, None, temperature, seed=seeds)
    assert torch.equal(tokens, by_reference(target, drafts, None, temperature, seeds)[0])
    assert len(tokens.unique()) == 3


@pytest.mark.parametrize("function", [verify, reference.verify_drafts])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_generation_finds_the_first_broken_row_that_it_reaches(device, function, temperature):
    target = torch.zeros(4, 3, 5000, device=device)
    target[..., 7] = 3e38
    target[0, 0, 4500], target[1, 1, 0], target[2, 2, 4999], target[3, 2] = torch.nan, torch.inf, -torch.inf, torch.nan
    drafts = torch.tensor([[NOT_FINITE, 7], [7, 7], [7, 7], [7, 8]], device=device)
    settings, seeds = torch.tensor([temperature, 0, 1, 0], device=device), torch.arange(4, device=device)
    tokens, _ = function(target, drafts, None, settings, seeds, None, False, True)
    assert tokens.tolist() == [[NOT_FINITE, -1, -1], [7, NOT_FINITE, -1], [7, 7, NOT_FINITE], [7, 7, -1]]


@pytest.mark.parametrize("commit", [commit_tokens, reference.commit_tokens])
def test_a_broken_row_ends_a_request_unless_it_has_ended(device, commit):
    tokens = torch.tensor([[4, NOT_FINITE], [9, NOT_FINITE], [4, NOT_FINITE], [NOT_FINITE, -1]], device=device)
    slots, seen = torch.arange(4, device=device), torch.ones(4, 10, dtype=torch.int32, device=device)
    stops, lengths = (torch.arange(10, device=device) == 9).to(torch.uint8).repeat(4, 1), torch.zeros_like(slots)
    positions, limits = torch.tensor([[10, 10, 10, 10], [99, 99, 11, 99]], device=device)
    table, counts = torch.full((4, 2, 16), 7, device=device), torch.empty_like(limits)
    commit(tokens, slots, stops, seen, positions, lengths, limits, table[:, 1], table[:, 0, 0], counts)
    assert table[:, 1, :2].tolist() == [[4, NOT_FINITE], [9, -1], [4, -1], [NOT_FINITE, -1]]
    assert (counts.tolist(), positions.tolist(), limits.tolist()) == ([1, 1, 1, 0], [11, 11, 11, 10], [11, 11, 11, 10])
