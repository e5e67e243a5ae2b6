"""Keeps the text of a chat from spelling control tokens, on its way through a template.

Valid text has no surrogates, so they are free to record where a character came from. Each bracket in a caller's text
is swapped for one. It survives whatever the template cuts or joins, and the tokenizer swaps it back after it has found
the control tokens. So only a spelling whose brackets are all the template's own becomes a token.
"""

import re
import string
from collections.abc import Collection, Iterable
from typing import Any

STAND_INS = {bracket: chr(0xD800 + index) for index, bracket in enumerate("<>[]|\uff5c")}
# Follows a character that is not a bracket, and is dropped with the stand-ins.
BREAK = "\ud8ff"
SURROGATE = re.compile("[\ud800-\udfff]")

_PUNCTUATION = string.punctuation + string.whitespace + "\uff5c"
_QUERIES = {"startswith", "endswith", "find", "rfind", "index", "rindex", "count"}
_TRIMS = {"strip", "lstrip", "rstrip", "removeprefix", "removesuffix"}
_SPLITS = {"split", "rsplit", "partition", "rpartition"}


def check_utf8(text: str) -> None:
    if invalid := SURROGATE.search(text):
        raise ValueError(f"the text is not valid UTF-8 at character {invalid.start()}")


def escape_brackets(text: str) -> str:
    for bracket, stand_in in STAND_INS.items():
        text = text.replace(bracket, stand_in)
    return text


def unescape(text: str) -> str:
    for bracket, stand_in in STAND_INS.items():
        text = text.replace(stand_in, bracket)
    return text.replace(BREAK, "")


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest spelling at each position. `split` gives the spellings at the odd indices."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, reverse=True))) or '(?!)'})(?!{BREAK})")


class Escaped(str):
    """Compares, hashes and prints in a container as the text that it stands for."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str.__eq__(unescape(self), unescape(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return str.__hash__(unescape(self))

    def __repr__(self) -> str:
        return escape_brackets(str.__repr__(unescape(self)))


def as_key(value: Any) -> Any:
    return Escaped(value) if type(value) is str and SURROGATE.search(value) else value


def as_operand(value: Any) -> Any:
    """What a comparison should see."""
    if type(value) in (list, tuple):
        return type(value)(map(as_operand, value))
    return unescape(value) if isinstance(value, str) else value


class Escaper:
    """For a vocabulary with these control tokens. `marks` matches those that a reply may hold, as `any_of` does."""

    def __init__(self, controls: Collection[str], marks: re.Pattern[str]) -> None:
        self._marks = marks
        # A template may put its own brackets around a word, as in '<' + key + '>'.
        self._names = {spelling.strip(_PUNCTUATION) for spelling in controls} - {""}
        self._unbracketed = {spelling[0] for spelling in controls if STAND_INS.keys().isdisjoint(spelling)}

    def text(self, text: str) -> str:
        check_utf8(text)
        escaped = escape_brackets(text)
        if (name := escaped.strip(_PUNCTUATION)) in self._names:
            escaped = escaped.replace(name, name + BREAK)
        for first in self._unbracketed:
            escaped = escaped.replace(first, first + BREAK)
        return text if escaped == text else Escaped(escaped)

    def reply(self, text: str) -> str:
        """Leaves the marks of a reply's structure, so that they become the tokens that the model wrote."""
        pieces = self._marks.split(text)
        return as_key("".join(piece if index % 2 else self.text(piece) for index, piece in enumerate(pieces)))


def call_method(text: str, name: str, *args: Any, **kwargs: Any) -> Any:
    """A string method that searches the unescaped text. The pieces that it returns stay escaped."""
    plain = unescape(text)
    if name in _QUERIES:
        return getattr(plain, name)(*as_operand(args), **kwargs)
    if name == "replace" and args[0]:
        return str.join(args[1], call_method(text, "split", args[0], *args[2:], *kwargs.values()))
    if name not in _TRIMS | _SPLITS:
        return getattr(text, name)(*args, **kwargs)

    args = as_operand((kwargs.pop("sep"), *args) if "sep" in kwargs else args)
    if not args or args[0] is None:
        return getattr(text, name)(*args, **kwargs)
    result = getattr(plain, name)(*args, **kwargs)
    if str.__eq__(plain, text):
        return result
    characters = re.findall(f"(?s)[^{BREAK}]{BREAK}*", text) if BREAK in text else None

    def cut(start: int, piece: str) -> str:
        stop = start + len(piece)
        return text[start:stop] if characters is None else "".join(characters[start:stop])

    if name in _TRIMS:
        rest = plain.lstrip(*args) if name == "strip" else result
        return cut(0 if name in ("rstrip", "removesuffix") else len(plain) - len(rest), result)
    pieces, start, gap = [], 0, len(args[0]) if name.endswith("split") else 0
    for piece in result:
        pieces.append(cut(start, piece))
        start += len(piece) + gap
    return type(result)(pieces)
