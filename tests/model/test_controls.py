"""The controls of a reply, on the real engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models import load_quickly, smallest_qwen
from tritonkern.timing.tg import ScriptedDrafter

pytestmark = pytest.mark.usefixtures("references")
PROMPT = list(b"abab[1, 1, 1, ")
SCHEMA = {"type": "array", "items": {"enum": [1, "ab"]}, "minItems": 3, "maxItems": 3}
CONTROLS = {
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {97: 8.0, 98: 8.0}},
    "stop": {"stop": ["abb", "baaa"], "logit_bias": {97: 30.0, 98: 30.0}, "temperature": 2.0},
    "schema": {"json_schema": SCHEMA, "max_tokens": 300, "logit_bias": dict.fromkeys(b"\n\t ", -50.0)},
    "grammar": {"grammar": 'root ::= "ab"+ "."', "logit_bias": {46: -50.0}, "logprobs": 1},
}


@pytest.fixture
def model(device):
    model = load_quickly(smallest_qwen(), device, mtp=True, context=400, batch=4)
    model.engine.lookahead = 1
    return model


def generate(model, name, **options):
    result = model.generate(PROMPT, **{"max_tokens": 14, "temperature": 1.0, "seed": 1, **CONTROLS[name], **options})
    return result, (result.tokens, result.text, result.finish_reason, result.stop_string)


@pytest.mark.parametrize("name", CONTROLS)
def test_drafts_change_no_token(model, name):
    plain, expected = generate(model, name, draft_length=0, lookup=False)
    drafter = ScriptedDrafter(model, [PROMPT], [plain.tokens], 0.8)
    drafted, outcome = generate(model, name, draft_length=3, drafter=drafter)
    assert outcome == expected == generate(model, name, draft_length=3, lookup=True)[1]
    assert plain.drafts_made == 0 < drafted.drafts_accepted
    if name == "schema":
        assert len(values := json.loads(plain.text)) == 3 and set(values) <= {1, "ab"}
    if name == "grammar":
        assert len(plain.text) >= 14 and ("ab" * 14).startswith(plain.text)
        assert [entry.token for entry in drafted.logprobs] == plain.tokens
    assert (plain.stop_string is not None) == (name == "stop")


def test_threads_with_their_own_controls_get_what_they_get_alone(model):
    alone = [generate(model, name)[1] for name in CONTROLS]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: generate(model, name)[1], CONTROLS)) == alone
    assert not model.engine.busy


def test_log_probabilities_are_those_of_the_logits(model):
    result = model.generate(PROMPT, 3, logprobs=2, prompt_logprobs=2, presence_penalty=1.0, stop_tokens=())
    tokens = PROMPT + result.tokens
    expected = model.logits(tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]].tolist()
    entries = result.prompt_logprobs + result.logprobs
    assert [entry.token for entry in entries] == tokens[1:]
    assert [entry.logprob for entry in entries] == pytest.approx(
        expected, abs=1e-3 if model.device.type == "cpu" else 0.2
    )
