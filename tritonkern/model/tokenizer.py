"""Text to token ids and back, from the vocabulary in a GGUF file."""

import codecs
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from tritonkern.model.chat_template import ChatTemplate, Message
from tritonkern.model.encoders import SPACE_MARK, byte_level_encoder, find_pre_tokenizer, sentencepiece_encoder
from tritonkern.runtime.errors import ModelFileError, UnsupportedError

PREFIX = "tokenizer.ggml."
MAX_TOKEN_LENGTH = 4096

# Files name only some of the tokens that end a reply, so llama.cpp also knows them by their spelling.
STOP_SPELLINGS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<|ifm|im_end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
)
# The roles that end a reply, each with the spellings that stand for it when the file gives no id.
STOP_ROLES = {
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}

HIDDEN_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
CHARACTER_BYTES = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
NOT_UTF8 = re.compile("[\ud800-\udfff]")


class TextStream:
    """Decodes a token at a time. A character that spans tokens comes out with its last one."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def step(self, token: int) -> str:
        return self._decoder.decode(self._token_bytes(token))

    def finish(self) -> str:
        """U+FFFD if the tokens stopped inside a character, so that the pieces add up to `Tokenizer.decode`."""
        return self._decoder.decode(b"", final=True)


class Tokenizer:
    """`stop_tokens` holds every token that ends a reply."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        model = _scalar(metadata, "model", "")
        if model not in ("gpt2", "llama"):
            raise UnsupportedError(f"tokenizer model {model[:80]!r} is not supported; gpt2 and llama are")
        self._sentencepiece = model == "llama"
        self._template_source = metadata.get("tokenizer.chat_template")
        self._tokens: list[str] = _array(metadata, "tokens", str)
        if max(map(len, self._tokens), default=0) > MAX_TOKEN_LENGTH:
            raise ModelFileError(f"{PREFIX}tokens has a token of more than {MAX_TOKEN_LENGTH} characters")
        self._types = self._per_token(metadata, "token_type", int, TokenType.NORMAL)
        # No text spells a token that is empty or not UTF-8, though a model may still write one.
        ids = {token: index for index, token in enumerate(self._tokens) if token and not NOT_UTF8.search(token)}

        if self._sentencepiece:
            scores = self._per_token(metadata, "scores", int | float, 0.0)
            self._encoder = sentencepiece_encoder(ids, scores, _scalar(metadata, "add_space_prefix", True))
            adds_bos = True
        else:
            rule = find_pre_tokenizer(_scalar(metadata, "pre", "") or "default")
            self._encoder = byte_level_encoder(ids, _array(metadata, "merges", str), rule)
            adds_bos = rule.adds_bos

        self._bos = self._role(metadata, "bos", 1 if self._sentencepiece else -1)
        self._eos = self._role(metadata, "eos", 2 if self._sentencepiece else -1)
        self._start = [self._bos] if self._bos is not None and _scalar(metadata, "add_bos_token", adds_bos) else []
        self.stop_tokens = self._find_stop_tokens(metadata, ids)
        self._special = {token: index for token, index in ids.items() if self._types[index] in SPECIAL_TYPES}
        self._spellings = re.compile(f"({'|'.join(map(re.escape, sorted(self._special, reverse=True))) or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        """Starts with BOS if the file asks for it. The spelling of a special token gives that token."""
        return self._start + self._encode(text)

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The prompt for the next reply. `variables`, such as `enable_thinking=False`, go to the file's template."""
        bos, eos = ("" if token is None else self._tokens[token] for token in (self._bos, self._eos))
        tokens = self._encode(self._template.render(messages, {"bos_token": bos, "eos_token": eos, **variables}))
        return tokens if tokens[:1] == self._start else self._start + tokens

    def decode(self, tokens: Iterable[int]) -> str:
        """The text that the tokens add, so a leading space stays. Control tokens give none."""
        return b"".join(map(self._token_bytes, tokens)).decode(errors="replace")

    def stream(self) -> TextStream:
        return TextStream(self._token_bytes)

    @cached_property
    def _template(self) -> ChatTemplate:
        if not isinstance(self._template_source, str) or not self._template_source:
            raise UnsupportedError("the model has no chat template: pass the prompt as a string (--raw)")
        return ChatTemplate(self._template_source)

    def _encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        if invalid := NOT_UTF8.search(text):
            raise ValueError(f"the text is not valid UTF-8 at character {invalid.start()}")
        tokens: list[int] = []
        for position, piece in enumerate(self._spellings.split(text)):
            if piece:
                tokens += [self._special[piece]] if position % 2 else self._encoder(piece)
        return tokens

    def _token_bytes(self, index: int) -> bytes:
        # An output matrix may be padded past the vocabulary.
        if not 0 <= index < len(self._tokens) or self._types[index] in HIDDEN_TYPES:
            return b""
        token, kind = self._tokens[index], self._types[index]
        if kind == TokenType.BYTE and (byte := BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if kind == TokenType.USER_DEFINED:
            return _utf8(token)
        if self._sentencepiece:
            return _utf8(token.replace(SPACE_MARK, " "))
        return b"".join(CHARACTER_BYTES.get(character) or _utf8(character) for character in token)

    def _find_stop_tokens(self, metadata: Mapping[str, Any], ids: dict[str, int]) -> frozenset[int]:
        """Also retypes the tokens that it finds by spelling as control tokens, as llama.cpp does."""
        named = {role: self._role(metadata, role) for role in STOP_ROLES}
        spellings = {*STOP_SPELLINGS, *(word for role in named if named[role] is None for word in STOP_ROLES[role])}
        # In formats with channels, <|end|> closes a message inside the reply.
        if ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
            spellings.remove("<|end|>")
        found = {ids[word] for word in spellings if word in ids}
        for index in found:
            self._types[index] = TokenType.CONTROL
        return frozenset(index for index in (*found, *named.values(), self._eos) if index is not None)

    def _role(self, metadata: Mapping[str, Any], role: str, default: int = -1) -> int | None:
        """Converters write an id outside the vocabulary for a role that no token has."""
        candidates = (_scalar(metadata, f"{role}_token_id", default), default)
        return next((index for index in candidates if 0 <= index < len(self._tokens)), None)

    def _per_token(self, metadata: Mapping[str, Any], key: str, kind: Any, default: float) -> list[Any]:
        values = _array(metadata, key, kind) if PREFIX + key in metadata else [default] * len(self._tokens)
        if len(values) < len(self._tokens):
            raise ModelFileError(f"{PREFIX}{key} has {len(values)} entries for {len(self._tokens)} tokens")
        return list(values)


def load_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer | None:
    """None when the file has no vocabulary."""
    return None if _scalar(metadata, "model", "none") in ("none", "no_vocab") else Tokenizer(metadata)


def _scalar(metadata: Mapping[str, Any], key: str, default: Any) -> Any:
    value = metadata.get(PREFIX + key, default)
    if not isinstance(value, type(default)):
        raise ModelFileError(f"{PREFIX}{key} has type {type(value).__name__}; expected {type(default).__name__}")
    return value


def _array(metadata: Mapping[str, Any], key: str, kind: Any) -> list[Any]:
    values = metadata.get(PREFIX + key)
    # A GGUF array has one type, so its first item speaks for all.
    if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
        raise ModelFileError(f"{PREFIX}{key} is missing, or is not an array of the right type")
    return values


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
