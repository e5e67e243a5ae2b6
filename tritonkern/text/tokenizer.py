"""Text to token ids and back, from the vocabulary in a GGUF file."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from tritonkern.runtime.errors import ModelFileError, UnsupportedError
from tritonkern.text.chat_template import ChatTemplate
from tritonkern.text.encoders import (
    SPACE_MARK,
    byte_level_encoder,
    find_pre_tokenizer,
    identify_pre_tokenizer,
    sentencepiece_encoder,
)
from tritonkern.text.encoding_cache import EncodingCache
from tritonkern.text.escaping import SURROGATE, Escaper, any_of, check_utf8, unescape
from tritonkern.text.messages import Message
from tritonkern.text.special_tokens import (
    BOS_SPELLINGS,
    BYTE_TOKEN,
    CONTROL_SPELLING,
    STOP_ROLES,
    STOP_SPELLINGS,
    guess_type,
    is_reply_mark,
    reply_marks_pattern,
)

PREFIX = "tokenizer.ggml."
TEMPLATE, TOOL_TEMPLATE = "chat_template", "chat_template.tool_use"
MAX_TOKEN_LENGTH = 4096

HIDDEN_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
CHARACTER_BYTES = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}


class TextStream:
    """Decodes a token at a time. A character that spans tokens comes out with its last one."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def step(self, token: int) -> str:
        return self._decoder.decode(self._token_bytes(token))

    @property
    def is_inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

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
        self._template_sources = {name: metadata.get(f"tokenizer.{name}") for name in (TEMPLATE, TOOL_TEMPLATE)}
        self._templates: dict[str, ChatTemplate] = {}
        self._tokens: list[str] = _array(metadata, "tokens", str)
        if max(map(len, self._tokens), default=0) > MAX_TOKEN_LENGTH:
            raise ModelFileError(f"{PREFIX}tokens has a token of more than {MAX_TOKEN_LENGTH} characters")
        typed = PREFIX + "token_type" in metadata
        self._types = self._per_token(metadata, "token_type", int) if typed else list(map(guess_type, self._tokens))
        # No text spells a token that is empty or not UTF-8, though a model may still write one.
        ids = {token: index for index, token in enumerate(self._tokens) if token and not SURROGATE.search(token)}

        if self._sentencepiece:
            scores = self._per_token(metadata, "scores", int | float)
            self._encoder = sentencepiece_encoder(ids, scores, _scalar(metadata, "add_space_prefix", True))
            adds_bos = True
        else:
            merges = _array(metadata, "merges", str)
            rule = find_pre_tokenizer(_scalar(metadata, "pre", "") or identify_pre_tokenizer(ids, merges))
            self._encoder = byte_level_encoder(ids, merges, rule)
            adds_bos = rule.adds_bos

        spelled = next((ids[word] for word in BOS_SPELLINGS if word in ids), -1)
        self._bos = self._role(metadata, "bos", 1 if self._sentencepiece else spelled)
        if self._bos is None and PREFIX + "bos_token_id" not in metadata and _scalar(metadata, "add_bos_token", False):
            raise ModelFileError(f"{PREFIX}add_bos_token is set, but {PREFIX}bos_token_id is missing")
        self._start = [self._bos] if self._bos is not None and _scalar(metadata, "add_bos_token", adds_bos) else []
        listed = _array(metadata, "eos_token_ids", int) if PREFIX + "eos_token_ids" in metadata else []
        ends = [index for index in listed if 0 <= index < len(self._tokens)]
        self._eos = self._role(metadata, "eos", ends[0] if ends else 2 if self._sentencepiece else -1)
        self._lacks_eos = self._eos is None and PREFIX + "eos_token_id" not in metadata
        self.stop_tokens = self._find_stop_tokens(metadata, ids) | frozenset(ends)

        self._special = {token: index for token, index in ids.items() if self._types[index] in SPECIAL_TYPES}
        limits = {*self.stop_tokens, self._bos}
        controls = {
            token
            for token, index in self._special.items()
            if self._types[index] in HIDDEN_TYPES or index in limits or CONTROL_SPELLING.fullmatch(token)
        }
        marks = {token for token in controls if ids[token] not in limits and is_reply_mark(token)}
        for mark in marks:
            self._types[ids[mark]] = TokenType.USER_DEFINED
        self._spellings, self._added_spellings = any_of(self._special), any_of(self._special.keys() - controls)
        self._escaper = Escaper(controls, reply_marks_pattern(marks))
        self._encode_between = EncodingCache(self._encode_escaped)
        self._token_bytes = lru_cache(len(self._tokens))(self.token_bytes)

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        """Starts with BOS if the file asks for it. With `parse_special`, the spelling of a control token gives it."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        check_utf8(text)
        return self._start + self._split(text, self._spellings if parse_special else self._added_spellings)

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The prompt for the next reply. `variables`, such as `tools` or `enable_thinking`, go to the file's template.

        Only the template writes control tokens, except that an earlier reply keeps the marks of its structure.
        """
        return self.encode_rendered(self.chat_template(bool(variables.get("tools"))).render(messages, variables))[0]

    def encode_rendered(self, text: str, offsets: Sequence[int] = ()) -> tuple[list[int], list[int]]:
        """The ids of what a template wrote, and how many of them lie wholly before each of the character `offsets`."""
        tokens: list[int] = []
        counts, start = [0] * len(offsets), 0
        for position, piece in enumerate(self._spellings.split(text)):
            if not piece:
                continue
            ids, end = [self._special[piece]] if position % 2 else self._encode_between(piece), start + len(piece)
            for index, offset in enumerate(offsets):
                if offset == end:
                    counts[index] = len(tokens) + len(ids)
                elif start < offset < end:
                    counts[index] = len(tokens) + (0 if position % 2 else self._count(ids, piece[: offset - start]))
            tokens += ids
            start = end
        lead = [] if tokens[:1] == self._start else self._start
        return lead + tokens, [len(lead) + count for count in counts]

    def _count(self, ids: Sequence[int], prefix: str) -> int:
        size = len(_utf8(unescape(prefix)))
        return bisect_right(list(accumulate(map(len, map(self._token_bytes, ids[:size])))), size)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text that the tokens add, so a leading space stays. Control tokens give none, but for a reply's marks."""
        return b"".join(map(self._token_bytes, tokens)).decode(errors="replace")

    def spelling(self, index: int) -> bytes:
        """Like `token_bytes`, but a control token is spelled out."""
        return self._token_bytes(index) or (_utf8(self._tokens[index]) if 0 <= index < len(self._tokens) else b"")

    def stream(self) -> TextStream:
        return TextStream(self._token_bytes)

    def chat_template(self, has_tools: bool = False) -> ChatTemplate:
        name = TOOL_TEMPLATE if has_tools and self._template_sources[TOOL_TEMPLATE] else TEMPLATE
        if name not in self._templates:
            source = self._template_sources[name]
            if not isinstance(source, str) or not source:
                raise UnsupportedError("the model has no chat template: pass the prompt as a string (--raw)")
            if self._lacks_eos and "eos_token" in source:
                raise ModelFileError(f"the chat template writes eos_token, but {PREFIX}eos_token_id is missing")
            if SURROGATE.search(source):
                raise ModelFileError("the chat template is not valid UTF-8")
            bos, eos = ("" if token is None else self._tokens[token] for token in (self._bos, self._eos))
            self._templates[name] = ChatTemplate(source, {"bos_token": bos, "eos_token": eos}, self._escaper)
        return self._templates[name]

    def _split(self, text: str, spellings: re.Pattern[str]) -> list[int]:
        tokens: list[int] = []
        for position, piece in enumerate(spellings.split(text)):
            if piece:
                tokens += [self._special[piece]] if position % 2 else self._encoder(piece)
        return tokens

    def _encode_escaped(self, text: str) -> list[int]:
        check_utf8(text := unescape(text))
        return self._split(text, self._added_spellings)

    def token_bytes(self, index: int) -> bytes:
        """What a token adds to the decoded text. It may be part of a character."""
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

    def _per_token(self, metadata: Mapping[str, Any], key: str, kind: Any) -> list[Any]:
        values = _array(metadata, key, kind)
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
