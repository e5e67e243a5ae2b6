"""Builds the `tokenizers` pipeline that gives llama.cpp's ids for a GGUF vocabulary."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tokenizers

from tritonkern.runtime.errors import ModelFileError, UnsupportedError

SPACE_MARK = "▁"

# Gives the ids of a text, and knows no special tokens.
Encoder = Callable[[str], list[int]]


class PreTokenizer(NamedTuple):
    """Each pattern in turn cuts the text into words. With `whole_words`, a word that is a token skips the merges."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False


def _words(word: str, digits: str, symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> tuple[str]:
    """The pattern that GPT-4's tokenizer introduced. Its descendants differ in these three places."""
    return (rf"{word}|{digits}| ?{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_MARKED_WORD = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+"
# Tekken cuts camelCase. As in llama.cpp, only ASCII letters have a case.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

PRE_TOKENIZERS = {
    name: rule
    for names, rule in {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 mpt olmo": PreTokenizer((_GPT2,)),
        "smollm starcoder refact": PreTokenizer((r"\p{N}", _GPT2)),
        "dbrx smaug-bpe": PreTokenizer(_words(_WORD, r"\p{N}{1,3}")),
        "llama-bpe llama3 llama-v3 falcon3": PreTokenizer(_words(_WORD, r"\p{N}{1,3}"), True, True),
        "qwen2 deepseek-r1-qwen": PreTokenizer(_words(_WORD, r"\p{N}")),
        "qwen35": PreTokenizer(_words(_MARKED_WORD, r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
        "tekken pixtral": PreTokenizer(_words(_CASED_WORD, r"\p{N}", r"[^\s\p{L}\p{N}]+[\r\n/]*"), True, True),
    }.items()
    for name in names.split()
}


# Well-known vocabularies, by their number of merges and their id for " world". Added tokens change neither.
_VOCABULARIES = {
    (280147, 1917): "llama-bpe",
    (151387, 1879): "qwen2",
    (50000, 995): "gpt-2",
    (50009, 1533): "mpt",
    (48900, 905): "smollm",
    (48872, 5810): "starcoder",
    (48891, 5788): "refact",
}


def identify_pre_tokenizer(ids: dict[str, int], merges: Sequence[str]) -> str:
    """For a file that names none."""
    if name := _VOCABULARIES.get((len(merges), ids.get("Ġworld", -1))):
        return name
    # The default rule cuts at all punctuation, so it cannot be the one that these tokens were learned with.
    if ids.keys() & {"'s", "Ġ(", ".Ċ"}:
        raise ModelFileError(
            "tokenizer.ggml.pre is missing, and the vocabulary is not a known one, so text would be cut wrongly: "
            "convert the model again"
        )
    return "default"


def find_pre_tokenizer(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise UnsupportedError(f"pre-tokenizer {name[:80]!r} is not supported; these are: {known}")
    return PRE_TOKENIZERS[name]


def byte_level_encoder(ids: dict[str, int], merges: Sequence[str], rule: PreTokenizer) -> Encoder:
    """GPT-2's byte pair encoding. A merge is two tokens with a space between them."""
    halves = (merge.partition(" ") for merge in merges)
    pairs = [(left, right) for left, _, right in halves if left in ids and right in ids and left + right in ids]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rule.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"vocab": ids, "merges": pairs, "ignore_merges": rule.whole_words}
    return _bpe(model, {"type": "Sequence", "pretokenizers": [*splits, to_bytes]})


def sentencepiece_encoder(ids: dict[str, int], scores: Sequence[float], space_prefix: bool) -> Encoder:
    """SentencePiece joins the neighbours that make the best-scoring token, so every way to cut a token is a merge."""
    # A tie goes to the leftmost pair. In a run of one character, that is the pair with the longest left half.
    ranked = sorted(
        (-scores[index], -cut, token[:cut], token[cut:])
        for token, index in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    encode = _bpe({"vocab": ids, "merges": [merge[2:] for merge in ranked], "byte_fallback": True}, None)
    prefix = SPACE_MARK if space_prefix else ""
    return lambda text: encode(prefix + text.replace(" ", SPACE_MARK))


def _bpe(model: dict[str, Any], pre_tokenizer: dict[str, Any] | None) -> Encoder:
    """Versions 0 and 1 of `tokenizers` have different classes, but both read the tokenizer.json format."""
    spec = {"version": "1.0", "pre_tokenizer": pre_tokenizer, "model": {"type": "BPE", **model}}
    loaded = tokenizers.Tokenizer.from_str(json.dumps(spec))
    # Version 1 encodes only after compile(). Version 0, which transformers requires, has no such step.
    encoder = loaded.compile() if hasattr(loaded, "compile") else loaded
    # Unlike `encode`, this releases the GIL, which an engine in another thread needs.
    return lambda text: encoder.encode_batch([text], add_special_tokens=False)[0].ids
