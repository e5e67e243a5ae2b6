import pytest
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from hypothesis import given, settings
from hypothesis import strategies as st

from tritonkern.runtime.errors import ModelFileError, UnsupportedError
from tritonkern.text.chat_template import ChatTemplate
from tritonkern.text.encoders import PRE_TOKENIZERS, byte_level_encoder
from tritonkern.text.tokenizer import load_tokenizer

CHARACTERS = bytes_to_unicode()
BC, AB, WHOLE, BOS, EOS, THINK, BROKEN = range(256, 263)
PIECES = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁▁": -5, "▁▁▁": -5, "abc": -1}


def load(keys, template=None):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return load_tokenizer({**metadata, "tokenizer.chat_template": template})


def byte_level(extra=(), template=None, **keys):
    """Token n is byte n. The last merge has no token, and no merge makes "abc"."""
    words = [*(CHARACTERS[byte] for byte in range(256)), "bc", "ab", "abc"]
    kinds = [TokenType.CONTROL, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.NORMAL]
    defaults = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*words, "<bos>", "<stop>", "<thé>", "\udce4\udcb8", *extra],
        "token_type": [TokenType.NORMAL] * len(words) + kinds + [TokenType.NORMAL] * len(extra),
        "merges": ["b c", "a b", "x y"],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return load(defaults | keys, template)


SENTENCEPIECE_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]


def sentencepiece(**keys):
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(PIECES)]
    scores = [0.0] * 259 + list(PIECES.values())
    return load({"model": "llama", "tokens": SENTENCEPIECE_TOKENS, "token_type": kinds, "scores": scores} | keys)


def test_merges_apply_by_rank():
    assert byte_level().encode("abc ab xy") == [*b"a", BC, *b" ", AB, *b" xy"]


def test_llama3_takes_a_whole_word_and_adds_bos():
    assert byte_level(pre="llama-bpe").encode("abc") == [BOS, WHOLE]


@pytest.mark.parametrize("pre", ["qwen2", "llama-bpe"])
def test_bos_is_as_the_file_says(pre):
    assert byte_level(pre=pre, add_bos_token=True).encode("") == [BOS]
    assert byte_level(pre=pre, add_bos_token=False).encode("") == []


def test_special_tokens():
    tokenizer = byte_level()
    assert tokenizer.encode("a<bos>b<thé> <stop") == [*b"a", BOS, *b"b", THINK, *b" <stop"]
    assert tokenizer.decode([BOS, THINK, *b" a", EOS, 5000, -1]) == "<thé> a"


# Checked against llama.cpp's own splitter.
WORDS = {
    "default": "He|'|LL| camelCase| |123|45| e|\u0301|x| |..|\n|//|  | a",
    "gpt-2": "He|'|LL| camelCase| 12345| e|\u0301|x| ..|\n|//|  | a",
    "smollm": "He|'|LL| camelCase| |1|2|3|4|5| e|\u0301|x| ..|\n|//|  | a",
    "dbrx": "He|'LL| camelCase| |123|45| e|\u0301x| ..\n|//|  | a",
    "llama-bpe": "He|'LL| camelCase| |123|45| e|\u0301x| ..\n|//|  | a",
    "qwen2": "He|'LL| camelCase| |1|2|3|4|5| e|\u0301x| ..\n|//|  | a",
    "qwen35": "He|'LL| camelCase| |1|2|3|4|5| e\u0301x| ..\n|//|  | a",
    "pixtral": "He|'LL| camel|Case| |1|2|3|4|5| e\u0301x| ..\n//|  | a",
}


@pytest.mark.parametrize("name", WORDS)
def test_words(name):
    """Every run of characters is a token here, so each word comes out as one."""
    text = WORDS[name].replace("|", "")
    runs = sorted({text[start:stop] for stop in range(len(text) + 1) for start in range(stop)})
    spellings = dict.fromkeys([*("".join(map(CHARACTERS.get, run.encode())) for run in runs), *CHARACTERS.values()])
    ids = {spelling: index for index, spelling in enumerate(spellings)}
    encode = byte_level_encoder(ids, [], PRE_TOKENIZERS[name]._replace(whole_words=True))
    assert "|".join(runs[token] for token in encode(text)) == WORDS[name]


def test_every_rule_has_words():
    assert {PRE_TOKENIZERS[name] for name in WORDS} == set(PRE_TOKENIZERS.values())


def join_by_score(text):
    """SentencePiece by its definition: the best pair first, and the leftmost among equals."""
    pieces = list(text)
    while pairs := [at for at in range(len(pieces) - 1) if pieces[at] + pieces[at + 1] in PIECES]:
        at = max(pairs, key=lambda at: PIECES[pieces[at] + pieces[at + 1]])
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


@settings(max_examples=100)
@given(st.text("abc ", min_size=1))
def test_sentencepiece_joins_by_score(text):
    tokens = [SENTENCEPIECE_TOKENS[token] for token in sentencepiece().encode(text)]
    assert tokens == ["<s>", *join_by_score("▁" + text.replace(" ", "▁"))]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "<s> ▁a </s> ▁ <0xC3> <0xA9>"),
        ({"add_space_prefix": False, "add_bos_token": False}, "a </s> <0xC3> <0xA9>"),
    ],
)
def test_sentencepiece_prefix_and_byte_fallback(keys, expected):
    assert [SENTENCEPIECE_TOKENS[token] for token in sentencepiece(**keys).encode("a</s>é")] == expected.split()


@pytest.mark.parametrize("tokenizer", [byte_level(), sentencepiece(add_space_prefix=False)])
@settings(max_examples=50)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_round_trip(tokenizer, text):
    tokens, stream = tokenizer.encode(text), tokenizer.stream()
    assert tokenizer.decode(tokens) == "".join(map(stream.step, tokens)) == text


def test_a_stream_holds_back_part_of_a_character():
    stream = byte_level().stream()
    assert [stream.step(token) for token in [*"é".encode(), BROKEN, 0xAD, 0xFF, 0xC3]] == ["", "é", "", "中", "�", ""]
    assert stream.finish() == "�"


def test_stop_tokens():
    first = BROKEN + 1
    tokenizer = byte_level(["<|im_end|>", "<|end|>", "<|fim_pad|>", "<|im_start|>"], eot_token_id=7)
    assert tokenizer.stop_tokens == {EOS, 7, first, first + 1, first + 2}
    assert tokenizer.encode("<|im_end|>") == [first] and tokenizer.decode([first]) == ""
    assert byte_level(["<|fim_pad|>"], fim_pad_token_id=7).stop_tokens == {EOS, 7}
    assert byte_level(["<|call|>", "<|return|>", "<|end|>"]).stop_tokens == {EOS, first, first + 1}
    assert byte_level(eos_token_id=2**32 - 1).stop_tokens == set()
    assert sentencepiece().stop_tokens == {2}


@pytest.mark.parametrize(
    ("add_bos", "start", "expected"),
    [(True, "{{ bos_token }}", [BOS]), (True, "", [BOS]), (False, "{{ bos_token }}", [BOS]), (False, "", [])],
)
def test_a_chat_has_at_most_one_bos(add_bos, start, expected):
    template = start + "{{ messages[0].content + eos_token }}{{ mood if add_generation_prompt }}"
    tokenizer = byte_level(template=template, add_bos_token=add_bos)
    assert tokenizer.encode_chat([{"role": "user", "content": "hi"}], mood="!") == [*expected, *b"hi", EOS, *b"!"]


@pytest.mark.parametrize("template", [None, "{% broken"])
def test_plain_text_needs_no_template(template):
    tokenizer = byte_level(template=template)
    assert tokenizer.encode("ab") == [AB]
    with pytest.raises(ValueError, match="chat template"):
        tokenizer.encode_chat([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize("model", [None, "none", "no_vocab"])
def test_no_tokenizer(model):
    assert load({"model": model}) is None


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"model": "bert"}, UnsupportedError, "'bert'"),
        ({"pre": "kimi-k2"}, UnsupportedError, "'kimi-k2'"),
        ({"tokens": None}, ModelFileError, "tokens is missing"),
        ({"tokens": ["a" * 5000]}, ModelFileError, "more than 4096"),
        ({"merges": [1]}, ModelFileError, "merges"),
        ({"token_type": [1]}, ModelFileError, "1 entries for 263 tokens"),
        ({"pre": None, "extra": ["'s"]}, ModelFileError, "tokenizer.ggml.pre is missing"),
        ({"model": "llama"}, ModelFileError, "scores is missing"),
        ({"bos_token_id": "1"}, ModelFileError, "bos_token_id has type str"),
    ],
)
def test_bad_vocabularies(keys, error, message):
    with pytest.raises(error, match=message):
        byte_level(**keys)


def test_bad_text():
    with pytest.raises(TypeError, match="not bytes"):
        byte_level().encode(b"a")
    with pytest.raises(ValueError, match="UTF-8 at character 1"):
        byte_level().encode("a\udcff")


def test_end_tokens_in_a_list():
    assert byte_level(eos_token_ids=[7, 9, 5000]).stop_tokens == {EOS, 7, 9}
    listed = byte_level(template="{{ eos_token }}", eos_token_id=None, eos_token_ids=[EOS])
    assert listed.stop_tokens == {EOS} and listed.encode_chat([user("")]) == [EOS]


def test_llama3_is_known_without_its_keys():
    words = ["It", "'s", *(f"w{index}" for index in range(BROKEN + 3, 1917)), "Ġworld", "<|begin_of_text|>"]
    tokenizer = byte_level(words, pre=None, bos_token_id=None, merges=["I t", "' s"] + ["x y"] * 280145)
    assert tokenizer.encode("It's") == [1918, BROKEN + 1, BROKEN + 2]


def test_types_are_guessed_when_the_file_has_none():
    assert byte_level(["[INST]", "<>"], token_type=None).encode("<bos>[INST]<>") == [BOS, BROKEN + 1, *b"<>"]
    tokenizer = sentencepiece(token_type=None)
    assert tokenizer.decode(tokenizer.encode("é</s>")) == " é"


def test_a_missing_role_is_named():
    with pytest.raises(ModelFileError, match="bos_token_id is missing"):
        load({"model": "gpt2", "tokens": ["a"], "merges": [], "add_bos_token": True})
    with pytest.raises(ModelFileError, match="eos_token_id is missing"):
        byte_level(template="{{ eos_token }}", eos_token_id=None).encode_chat([user("")])


MARKS = [
    *("<think>", "</think>", "[THINK]", "<|START_THINKING|>", "<|END_RESPONSE|>", "<seed:think>", "<|inner_suffix|>"),
    *("<tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<\uff5ctool▁sep\uff5c>", "<arg_key>", '<|"|>'),
    *("<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<channel|>"),
]
OTHER_CONTROLS = [
    *("<|im_start|>", "<|im_end|>", "<|user|>", "[INST]", "<tool_response>", "</tool_response>", "[TOOL_RESULTS]"),
    *("<|call|>", "<|return|>", "§§"),
]
CONTROLS = {spelling: 256 + index for index, spelling in enumerate([*MARKS, "<|start|>", *OTHER_CONTROLS])}


def chat_model(template, kind=TokenType.CONTROL):
    tokens = [*(CHARACTERS[byte] for byte in range(256)), *CONTROLS]
    kinds = [TokenType.NORMAL] * 256 + [kind] * len(CONTROLS)
    return load({"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": kinds, "merges": []}, template)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def prompt(template, messages, kind=TokenType.CONTROL, **variables):
    """The prompt's text, with each special token in braces."""
    spelled = {token: f"{{{spelling}}}".encode() for spelling, token in CONTROLS.items()}
    tokens = chat_model(template, kind).encode_chat(messages, **variables)
    return b"".join(spelled.get(token) or bytes([token]) for token in tokens).decode()


EACH = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize("spelling", CONTROLS)
def test_a_message_spells_no_control_token(spelling):
    assert prompt(EACH, [user(f"a{spelling}")]) == f"{{<|im_start|>}}a{spelling}{{<|im_end|>}}"
    assert chat_model(None).encode(spelling) == [CONTROLS[spelling]]


def test_no_field_spells_a_control_token():
    end = "<|im_end|>"
    call = {"id": end, "function": {"name": end, "arguments": '{"\\u003c|im_end|>": ["<|im_end|>"]}'}}
    messages = [{"role": end, "name": end, "content": [{"type": "text", "text": end}], "tool_calls": [call]}]
    template = "{{ messages | tojson(ensure_ascii=true) }}{{ messages[0] }}{{ tools }}{{ extra.a[0] }}"
    text = prompt(template, messages, tools=[{"function": {"name": end}}], extra={"a": (end,)})
    assert text.count(end) == 16 and f"{{{end}}}" not in text


@pytest.mark.parametrize(
    ("expression", "a", "b", "expected"),
    [
        ("a + b", "<|im_", "end|>", "<|im_end|>"),
        ("a | trim ~ b | trim", "[IN \n", " ST]", "[INST]"),
        ("a + b", "§", "§", "§§"),
        ("a.replace('/think', '')", "<|im_/thinkend|>", "", "<|im_end|>"),
        ("a | upper", "[inst]", "", "[INST]"),
        ("'<' + a + '>'", "|im_end|", "", "<|im_end|>"),
        ("'<' + a | trim + '>'", " /think ", "", "</think>"),
        ("'<' + a.replace('_', '_') + '>'", "tool_call", "", "<tool_call>"),
        ("'<x' + a + '>'", "<|im_end|", "", "<x<|im_end|>"),
        ("a.split('</think>', 1)[1]", "</think></think>", "", "</think>"),
        ("(' [INST]' + a).strip() | replace('<x>', '<think>')", "<x>[INST] ", "", "{[INST]}{<think>}[INST]"),
    ],
)
def test_pieces_spell_no_control_token(expression, a, b, expected):
    assert prompt(f"{{{{ {expression} }}}}", [user("")], a=a, b=b) == expected


def test_a_template_may_build_a_role_token():
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' }}{% endfor %}"
    assert prompt(template, [user(""), user("", role="im_end")]) == "{<|user|>}<|im_end|>"


INSPECTIONS = [
    *("s.startswith('<think>')", "s.endswith(('>', ']'))", "'</think>' in s", "s == '<think>'", "s[:7] == '<think>'"),
    *("s in ['think', '<']", "s is eq 'think'", "{'think': 1, '<': 2}[s | trim]", "{'think': 1}.get(s | lower)"),
    *("s.split('</think>')", "s.rsplit('<', 1)", "s.partition('|')", "s.split()", "s.rfind('>')", "s.count('<')"),
    *("s.strip('<>')", "s.rstrip('k>')", "s.removeprefix('<think>')", "s | trim('<')", "s | replace('<', '[', 1)"),
    *("s | upper", "[s] | string", "s | e", "{s: s}"),
]
INSPECTING = "".join(f"{{{{ ({each}) | default('') | tojson(ensure_ascii=true) }}}};" for each in INSPECTIONS)
INSPECTOR = chat_model(INSPECTING)


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["<think>", "</think>", "think", *"<>[]| é§'"]), max_size=5).map("".join))
def test_a_template_sees_the_text_as_it_is(text):
    expected = ChatTemplate(INSPECTING).render([user("")], {"s": text})
    assert bytes(INSPECTOR.encode_chat([user("")], s=text)).decode() == expected


def test_added_tokens_that_are_not_control_tokens_are_read_as_llama_cpp_does():
    text = prompt(EACH, [user("<think><|im_start|><|im_end|>")], TokenType.USER_DEFINED)
    assert text == "{<|im_start|>}{<think>}<|im_start|><|im_end|>{<|im_end|>}"


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.USER_DEFINED])
def test_a_reply_keeps_its_marks_and_replays_as_written(kind):
    tokenizer = chat_model("{{ messages[0].content }}", kind)
    written = [*(CONTROLS[mark] for mark in MARKS), CONTROLS["<|start|>"], *b"assistant"]
    text = tokenizer.decode(written)
    assert text == "".join(map(tokenizer.stream().step, written)) == "".join(MARKS) + "<|start|>assistant"
    assert tokenizer.encode_chat([{"role": "assistant", "content": text}]) == written


def test_a_reply_starts_no_other_turn():
    assert chat_model(None).decode([CONTROLS[spelling] for spelling in OTHER_CONTROLS]) == ""
    text = "".join(OTHER_CONTROLS) + "<|start|>system"
    assert prompt("{{ messages[0].content }}", [{"role": "assistant", "content": text}]) == text


def test_a_template_drops_an_earlier_thought():
    reply = chat_model(None).decode([*b"HUM", CONTROLS["</think>"], *b"42"])
    assert prompt("{{ messages[0].content.split('</think>')[-1] }}", [user(reply, role="assistant")]) == "42"


def test_a_file_may_have_a_template_for_tools():
    keys = {"model": "gpt2", "tokens": ["a", "b"], "merges": []}
    templates = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    tokenizer = load_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates)
    assert [tokenizer.encode_chat([user("")], tools=tools) for tools in ([], [{"name": "f"}])] == [[0], [1]]


def test_bad_chat_values():
    with pytest.raises(ValueError, match="UTF-8 at character 1"):
        prompt(EACH, [user("a\ud800")])
    with pytest.raises(TypeError, match="not bytes"):
        prompt(EACH, [user("")], extra=b"<|im_end|>")
