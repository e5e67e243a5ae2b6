import pytest
import torch

from tritonkern.ref import verify as reference
from tritonkern.sampling import Sampling
from tritonkern.sampling.processors import process_logits

both = pytest.mark.parametrize("process", [process_logits, reference.process_logits])


def processed(process, logits, drafts, sampling, seen=None, bias=None, allowed=None):
    """One sequence in slot 1, beside a slot whose tables would spoil it."""
    length, vocabulary = logits.shape
    tables = logits.new_full((2, 2, vocabulary), 99)
    tables[0, 1], tables[1, 1] = (0 if each is None else logits.new_tensor(each) for each in (seen, bias))
    bits = torch.zeros(length, -(-vocabulary // 32) * 32, dtype=torch.int64)
    for row, tokens in enumerate(allowed or []):
        bits[row, tokens] = 1
    masks = (bits.view(1, length, -1, 32) << torch.arange(32)).sum(3).int().to(logits.device)
    settings, slots = logits.new_tensor([(*sampling.row(), allowed is not None)]), masks.new_ones(1).long()
    return process(logits[None], slots.new_tensor([drafts]), slots, settings, tables[0].int(), tables[1], masks)[0]


@both
def test_each_row_counts_the_drafts_before_it(device, process):
    """Token 0 is new, 1 and 2 are in the prompt, and 3 is twice in the reply."""
    logits = torch.tensor([[4.0, 4.0, -4.0, 4.0]] * 3, device=device)
    sampling = Sampling(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    out = processed(process, logits, [0, 0], sampling, seen=[0, 1, 1, 4], bias=[0, 0, 1, 0])
    assert out.tolist() == [[4, 2, -6, 1], [1.25, 2, -6, 1], [1, 2, -6, 1]]


@both
def test_a_request_without_processors_keeps_its_logits(device, process):
    logits = 1e30 ** (2 * torch.rand(2, 5000, device=device) - 1) * torch.randn(2, 5000, device=device)
    assert torch.equal(processed(process, logits, [7], Sampling(0.5), seen=[9] * 5000), logits)


@both
def test_a_banned_token_still_beats_one_that_the_grammar_forbids(device, process):
    logits, bias = torch.randn(2, 4200, device=device), [0.0] * 4199 + [reference.LEAST_LOGIT]
    out = processed(process, logits, [3], Sampling(), bias=bias, allowed=[[31, 4100], [4199]])
    assert out.isfinite().all() and out[1].argmax() == 4199
    assert (out[0] > reference.FORBIDDEN).nonzero()[:, 0].tolist() == [31, 4100]


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_broken_logit_stays_broken(device, process):
    logits = torch.tensor([[torch.nan, torch.inf, -torch.inf, 3e38]], device=device)
    out = processed(process, logits, [], Sampling(repetition_penalty=0.01), seen=[2] * 4, allowed=[[3]])
    assert out.isfinite().tolist() == [[False, False, False, True]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        ({"presence_penalty": torch.nan}, ValueError, "presence_penalty is nan"),
        ({"frequency_penalty": "1"}, TypeError, "frequency_penalty"),
        ({"logit_bias": [1]}, TypeError, "logit_bias must be a dict"),
        ({"logit_bias": {"1": 2}}, TypeError, "a key of logit_bias"),
        ({"logit_bias": {1: torch.inf}}, ValueError, r"logit_bias\[1\] is inf"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        Sampling(**options)
