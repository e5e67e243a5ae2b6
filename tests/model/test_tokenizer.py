import pytest
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from hypothesis import given, settings
from hypothesis import strategies as st

from tritonkern.model.encoders import PRE_TOKENIZERS, byte_level_encoder
from tritonkern.model.tokenizer import load_tokenizer
from tritonkern.runtime.errors import ModelFileError, UnsupportedError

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
