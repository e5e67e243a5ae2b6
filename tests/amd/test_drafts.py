"""Drafts against plain decoding, with the emulated card's own arithmetic."""

import pytest
import torch

from tests.models import TOKENS, load_quickly, smallest_nemotron, smallest_qwen
from tritonkern.timing.teacher_forcing import TeacherForcing
from tritonkern.timing.tg import ScriptedDrafter, without_mtp

pytestmark = pytest.mark.emulated
PROMPT = [token % 300 for token in TOKENS[:30]]


@pytest.mark.parametrize(("make", "kv_cache"), [(smallest_nemotron, None), (smallest_qwen, "q8_0")])
def test_a_token_has_the_same_logits_alone_and_among_others(make, kv_cache):
    """The four tokens straddle a block of keys."""
    forcing = TeacherForcing(load_quickly(make(), "cpu", context=48, batch=3, mtp_max=3, kv_cache=kv_cache).engine, 3)
    for slot, length in enumerate((30, 30, 5)):
        forcing.prefill(PROMPT[:length], slot)
    together = forcing.decode([PROMPT[:4], PROMPT[4:8]], [0, 2])[0]
    alone = torch.cat([forcing.decode([[token]], [1])[0] for token in PROMPT[:4]])
    assert torch.equal(together, alone)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 2.0, "seed": 1, "top_p": 0.9, "presence_penalty": 1}], ids=["greedy", "sampled"]
)
def test_drafts_change_no_token(options):
    model = load_quickly(smallest_qwen(), "cpu", mtp=True, mtp_max=3, context=48)
    expected = without_mtp(model).generate(PROMPT, 8, stop_tokens=(), **options).tokens
    drafter = ScriptedDrafter(model, [PROMPT], [expected], 0.7)
    result = model.generate(PROMPT, 8, stop_tokens=(), drafter=drafter, draft_length=3, **options)
    assert result.tokens == expected
    assert 0 < result.drafts_accepted < result.drafts_made
