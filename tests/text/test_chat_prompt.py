import pytest

from tests.families import family_model
from tests.scripted import CHATML, vocabulary
from tritonkern.text import encoding_cache
from tritonkern.text.chat_prompt import build_prompt
from tritonkern.text.encoding_cache import EncodingCache
from tritonkern.text.tokenizer import Tokenizer

SYSTEM, CALL = "é<|im_end|> " * 20, {"reasoning": "Hm", "tool_calls": [{"name": "f"}]}


def chat(*turns):
    return [{"role": role, **(text if isinstance(text, dict) else {"content": text})} for role, text in turns]


def cuts(thinking, messages, **variables):
    """The text of the prompt after each boundary."""
    tokenizer = family_model("", thinking=thinking).tokenizer
    prompt = build_prompt(tokenizer, messages, variables, False, True)
    assert prompt.ids == tokenizer.encode_chat(messages, **variables)
    return [tokenizer.decode(prompt.ids[position:]) for position in prompt.boundaries]


def test_a_short_chat_whose_prompt_lasts_has_no_boundary():
    for thinking in "never", "model opens":
        assert cuts(thinking, chat(("system", "Be brief."), ("user", "a"), ("assistant", "a"), ("user", "a"))) == []


def test_a_long_preamble_ends_at_the_first_users_text():
    assert cuts("never", chat(("system", SYSTEM), ("user", " é<b> "))) == ["é<b>\nassistant\n"]
    assert cuts("never", chat(("user", "Hi")), tools=[{"name": SYSTEM}]) == ["Hi\nassistant\n"]


def test_what_the_next_turn_rewrites():
    assert cuts("prompt opens", chat(("user", "a"))) == ["<think>\n"]
    assert cuts("prompt opens", chat(("user", "a")), enable_thinking=False) == ["<think>\n\n</think>\n\n"]
    loop = chat(("user", "a"), ("assistant", CALL), ("tool", "b"))
    thought = '<think>\nHm\n</think>\n\n{"name": "f", "arguments": {}}\ntool\nb\nassistant\n'
    assert cuts("model opens", loop) == [thought]
    assert cuts("prompt opens", loop) == [thought + "<think>\n", "<think>\n"]


@pytest.mark.parametrize(("length", "expected"), [(900, []), (1100, ["b\nassistant\n<think>\n"])])
def test_an_edit_is_provided_for_after_a_long_reply(length, expected):
    messages = chat(("user", "a"), ("assistant", "x" * length), ("user", "b"))
    assert cuts("prompt opens", messages) == [*expected, "<think>\n"]


def test_a_thought_that_the_template_always_opens_can_be_closed():
    tokenizer = Tokenizer(vocabulary(CHATML + "<think>{{ '\n' }}"))
    ids = tokenizer.encode_chat(chat(("user", "a")), enable_thinking=False)
    assert tokenizer.decode(ids).endswith("assistant\n<think></think>")


def test_the_cache_keeps_the_most_recent_texts_that_fit(monkeypatch):
    monkeypatch.setattr(encoding_cache, "CAPACITY", 2 * (encoding_cache.ENTRY + 1))
    encoded = []
    cache = EncodingCache(lambda text: encoded.append(text) or list(text.encode()))
    assert [list(cache(text)) for text in "abacab"] == [[byte] for byte in b"abacab"]
    assert encoded == list("abcb")
