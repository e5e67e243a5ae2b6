"""Whole models on the emulated card. `load_quickly(file, "cpu")` is all that it takes."""

import pytest

from tests.models import TOKENS, assert_logits_agree, load_quickly, smallest_nemotron, smallest_qwen

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("make", [smallest_nemotron, pytest.param(smallest_qwen, marks=pytest.mark.sample)])
def test_a_prompt_and_a_reply_agree_with_the_references(make, emulator, request):
    file, prompt = make(), [token % 300 for token in TOKENS[:20]]
    model = load_quickly(file, "cpu", mtp=False, context=32)
    logits, reply = model.logits(prompt), model.generate(prompt, 3, stop_tokens=()).tokens
    launches = len(emulator.runs)
    request.getfixturevalue("references")
    reference = load_quickly(file, "cpu", mtp=False, context=32)
    assert_logits_agree(logits, reference.logits(prompt), model)
    assert reply == reference.generate(prompt, 3, stop_tokens=()).tokens
    assert len(emulator.runs) == launches > 0
