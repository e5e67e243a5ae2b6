"""Drafts against plain decoding, with the emulated card's own arithmetic."""

import pytest
import torch

from tests.models import TOKENS, load_quickly, smallest_nemotron, smallest_qwen
from tritonkern.timing.tg import ScriptedDrafter, without_mtp

pytestmark = pytest.mark.emulated
PROMPT = [token % 300 for token in TOKENS[:30]]


@pytest.mark.parametrize(("make", "kv_cache"), [(smallest_nemotron, None), (smallest_qwen, "q8_0")])
def test_a_token_has_the_same_logits_alone_and_among_others(make, kv_cache):
    """The four tokens straddle a block of keys."""
    runner = load_quickly(make(), "cpu", mtp=False, context=48, batch=3, kv_cache=kv_cache).runner
    for slot, length in enumerate((30, 30, 5)):
        runner.prefill(torch.tensor(PROMPT[:length]), slot)
    tokens = torch.tensor([PROMPT[:4], PROMPT[4:8]])
    together = runner.decode(tokens, [0, 2])[0].clone()
    alone = torch.cat([runner.decode(token.view(1, 1), [1])[0].clone() for token in tokens[0]])
    assert torch.equal(together, alone)


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0, "seed": 1}], ids=["greedy", "sampled"])
def test_drafts_change_no_token(options):
    model = load_quickly(smallest_qwen(), "cpu", mtp=True, mtp_max=3, context=48)
    expected = without_mtp(model).generate(PROMPT, 8, stop_tokens=(), **options).tokens
    drafter = ScriptedDrafter(model, [PROMPT], [expected], 0.7)
    result = model.generate(PROMPT, 8, stop_tokens=(), drafter=drafter, draft_length=3, **options)
    assert result.tokens == expected
    assert 0 < result.drafts_accepted < result.drafts_made
