"""The kernels must give the reference's tokens, and those must have the target's distribution."""

import pytest
import torch

from tritonkern.ref import verify as reference
from tritonkern.sampling import Sampling, verify_drafts
from tritonkern.sampling.commit import commit_tokens
from tritonkern.sampling.filters import filter_logits
from tritonkern.sampling.verify import verify

CHANCES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])
FILTERS = {"temperature": 0.8, "top_k": 40, "top_p": 0.7, "min_p": 0.05}
SAMPLES = 40000


def by_reference(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "0")
        on_cpu = {name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()}
        return verify_drafts(*(None if each is None else each.cpu() for each in arguments), **on_cpu)


def no_drafts(logits):
    return torch.empty(len(logits), 0, dtype=torch.int64, device=logits.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_greedy_keeps_drafts_up_to_the_first_miss(device, dtype):
    logits = torch.randn(4, 4, 9000, device=device).to(dtype)
    logits[0, 1, [8200, 5000, 5001]] = 9
    best = logits.argmax(-1)
    assert best[0, 1] == 5000
    drafts = best[:, :3].clone()
    drafts[1, 0] += 1
    drafts[2, 1], drafts[3, 2] = -1, 9000
    tokens, counts = verify_drafts(logits, drafts.int())
    assert counts.tolist() == [4, 1, 2, 3]
    assert torch.equal(tokens, best.where(torch.arange(4, device=device) < counts[:, None], -1))


def test_long_drafts_and_strided_arguments(device):
    logits = torch.randn(40, 2, 1100, device=device).transpose(0, 1)[..., 50:1050]
    drafts = logits.argmax(-1)[:, :39].T.contiguous().T
    drafts[0, 20] = -1
    tokens, counts = verify_drafts(logits, drafts)
    assert counts.tolist() == [21, 40]
    assert torch.equal(tokens[1], logits[1].argmax(-1))
    assert (tokens[0, 21:] == -1).all()
    assert verify_drafts(logits[:0], drafts[:0], temperature=1.0, top_k=2)[0].shape == (0, 40)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_ragged_drafts_that_equal_the_target(device, temperature):
    logits, lengths = torch.randn(3, 4, 1000, device=device), torch.tensor([0, 1, 3], device=device)
    drafts = logits[:, :3].argmax(-1)
    tokens, counts = verify_drafts(logits, drafts, logits[:, :3], temperature, draft_lengths=lengths)
    assert counts.tolist() == [1, 2, 4]
    assert (tokens >= 0).sum(1).tolist() == [1, 2, 4]
    assert torch.equal(tokens[2, :3], drafts[2])


@pytest.mark.parametrize("with_logits", [False, True])
@pytest.mark.parametrize(
    ("options", "batch", "vocabulary"),
    [({"temperature": 1.3}, 4, 9000), (FILTERS, 1, 1000), pytest.param(FILTERS, 16, 248320, marks=pytest.mark.large)],
)
def test_kernels_give_the_reference_tokens(device, monkeypatch, options, batch, vocabulary, with_logits):
    target = 3 * torch.randn(batch, 3, vocabulary, device=device)
    draft = target[:, :2] + torch.randn(batch, 2, vocabulary, device=device)
    arguments = target, draft.argmax(-1), draft if with_logits else None
    options = {**options, "seed": -7, "positions": 1000 * torch.arange(batch, device=device)}
    expected = by_reference(monkeypatch, *arguments, **options)
    assert [each.tolist() for each in verify_drafts(*arguments, **options)] == [each.tolist() for each in expected]


@pytest.mark.parametrize(
    "options",
    [{"top_k": 1}, {"top_k": 777}, {"top_p": 1e-60}, {"top_k": 3000, "top_p": 0.9}, {"top_k": 10**9, "min_p": 0.01}],
)
def test_filters_keep_exactly_what_a_sort_does(device, options):
    """Logits are whole numbers, so every threshold falls among ties. Both zeros occur."""
    logits, sampling = torch.randn(1, 9000, device=device).round().clamp(max=3), Sampling(1.5, **options)
    found = filter_logits(logits[None], torch.tensor(sampling.row(), device=device), filtered=True, normalized=True)
    kept = reference.probabilities(logits, 1.5, **options) > 0
    weights = ((logits.double() - 3) / 1.5).exp() * kept
    assert found.sums[0].tolist() == pytest.approx([block.sum().item() for block in weights[0].split(4096)], rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 5}])
def test_broken_logits_give_a_token_in_the_vocabulary(device, options):
    logits = torch.tensor([torch.nan, -torch.inf, torch.nan], device=device)[:, None, None].repeat(1, 1, 1000)
    logits[2, 0, 7:9] = torch.tensor([torch.inf, 1e30])
    assert verify_drafts(logits, no_drafts(logits), **options)[0].tolist() == [[0], [0], [7]]


def test_broken_logits_with_draft_logits(device):
    logits = torch.tensor([torch.nan, -torch.inf], device=device)[:, None, None].repeat(1, 2, 1000)
    tokens, counts = verify_drafts(logits, torch.tensor([[5], [5000]], device=device), logits[:, :1], 1.0)
    assert (tokens.tolist(), counts.tolist()) == ([[0, -1], [0, -1]], [1, 1])


def test_a_row_depends_on_its_seed_and_position_alone(device):
    """So tokens that are sampled one by one are all accepted as drafts."""
    logits, seeds = torch.randn(3, 4, 1000, device=device), torch.tensor([5, 6, 7], device=device)

    def sample(row, index):
        one, at = logits[None, row, index, None], torch.tensor([90 + index], device=device)
        return verify_drafts(one, no_drafts(one), None, 1.0, seed=seeds[row, None], positions=at)[0].item()

    alone = torch.tensor([[sample(row, index) for index in range(4)] for row in range(3)], device=device)
    together, _ = verify_drafts(logits, alone[:, :3], None, 1.0, seed=seeds, positions=torch.full_like(seeds, 90))
    assert torch.equal(together, alone)


def assert_distributed(tokens, weights):
    """The chi-squared statistic, with at most 4 degrees of freedom, passes 30 once in 200,000 times."""
    expected = torch.as_tensor(weights).double()
    seen, expected = tokens.bincount(minlength=5).cpu(), expected / expected.sum() * len(tokens)
    assert torch.equal(seen > 0, expected > 0)
    assert ((seen - expected) ** 2 / expected).nansum() < 30


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("drafting", ["fixed", "sampled", "sampled, with logits"])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-15}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
    ],
)
def test_every_position_has_the_target_distribution(device, options, weights, drafting):
    options = {"temperature": 1.0, **options}
    target = (CHANCES.log() + 30).to(device).expand(SAMPLES, 3, 5)
    draft = torch.tensor([0.3, 0.35, 0.2, 0.1, 0.05], dtype=torch.float64).log()
    drafts = torch.multinomial((draft / options["temperature"]).softmax(0), 2 * SAMPLES, True).view(-1, 2).to(device)
    logits = draft.float().to(device).expand(SAMPLES, 2, 5) if "logits" in drafting else None
    tokens, counts = verify_drafts(
        target, drafts.fill_(1) if drafting == "fixed" else drafts, logits, **options, seed=3
    )
    for index in range(3):
        assert_distributed(tokens[counts > index, index], weights)
    if logits is not None and options == {"temperature": 1.0}:
        assert (counts > 1).float().mean().item() == pytest.approx(CHANCES.minimum(draft.exp()).sum().item(), abs=0.01)


def test_the_generator_is_philox():
    """The first of Random123's known answers."""
    zero = torch.zeros((), dtype=torch.int64)
    assert list(map(int, reference.philox(zero, zero, zero))) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("commit", [commit_tokens, reference.commit_tokens])
def test_a_stop_token_or_the_limit_ends_a_request(device, commit):
    tokens = torch.tensor([[4, 4, -1], [4, 9, 9], [4, 5, 9], [4, 5, 6]], device=device)
    slots, seen = torch.arange(4, device=device), torch.ones(4, 10, dtype=torch.int32, device=device)
    stops, lengths = (torch.arange(10, device=device) == 9).to(torch.uint8).repeat(4, 1), torch.zeros_like(slots)
    positions, limits = torch.tensor([[10, 10, 10, 10], [99, 99, 12, 10]], device=device)
    table, counts = torch.full((4, 2, 16), 7, device=device), torch.empty_like(limits)
    commit(tokens, slots, stops, seen, positions, lengths, limits, table[:, 1], table[:, 0, 0], counts)
    assert table[:, 1, :3].tolist() == [[4, 4, -1], [4, 9, -1], [4, 5, -1], [-1, -1, -1]]
    assert (table[:, 0, 0].tolist(), counts.tolist()) == ([4, 9, 5, 7], [2, 2, 2, 0])
    assert (positions.tolist(), limits.tolist()) == ([12, 12, 12, 10], [99, 12, 12, 10])
    assert lengths.tolist() == [11, 11, 11, 9]
    assert seen[:, [4, 5, 9]].tolist() == [[5, 1, 1], [3, 1, 3], [3, 3, 1], [1, 1, 1]]


def test_each_sequence_has_its_own_settings(device):
    """And its tokens are those that it would get alone, with only the launches that it needs."""
    samplings = [Sampling(0.0, top_k=2), Sampling(2.0), Sampling(1.5, top_k=3), Sampling(0.7, top_p=0.4, min_p=0.1)]
    logits, seeds = torch.randn(4, 2, 5000, device=device), torch.arange(4, device=device)
    settings, drafts = logits.new_tensor([(*each.row(), 0) for each in samplings]), logits[:, :1].argmax(2)
    tokens, _ = verify(logits, drafts, None, settings, seeds, None, True, True)
    for row, each in enumerate(samplings):
        filters = {name: getattr(each, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        alone, _ = verify_drafts(logits[None, row], drafts[None, row], seed=seeds[None, row], **filters)
        assert torch.equal(tokens[row], alone[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": torch.nan}, "temperature is nan"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_p": 0}, "top_p is 0"),
        ({"min_p": 2}, "min_p is 2"),
        ({"target_logits": torch.zeros(2, 3, 10)}, r"target_logits has shape \[2, 3, 10\]; expected \[2, 4, V\]"),
        ({"target_logits": torch.zeros(2, 4, 0)}, "vocabulary has 0 tokens"),
        ({"draft_logits": torch.zeros(2, 4, 10)}, "draft_logits has shape"),
        ({"draft_lengths": torch.zeros(3).long()}, "draft_lengths has shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        verify_drafts(**{"target_logits": torch.zeros(2, 4, 10), "draft_tokens": torch.zeros(2, 3).long(), **options})
