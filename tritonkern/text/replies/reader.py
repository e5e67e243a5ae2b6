"""What a parser of a tool call is made of. It is a generator, which yields when it needs more text."""

import json
import re
from collections.abc import Generator
from typing import Any, TypeVar

from tritonkern.text.scanner import Scanner

T = TypeVar("T")
Reading = Generator[None, None, T]

_JSON_STRUCTURE = re.compile(r'["\\{}\[\]]')
_NOT_NAME = re.compile(r"[^\w.:/-]")


class MismatchError(ValueError):
    """The text is not a call."""


def parse_json(text: str) -> Any:
    """Refuses what cannot be written as JSON in UTF-8 again, such as NaN. A string may hold raw line ends."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise MismatchError from error
    return value


class Reader:
    """Text is appended to `unread`, and moves to `taken`. No method looks at a character more than a few times."""

    def __init__(self) -> None:
        self.unread = ""
        self.taken: list[str] = []

    def _take(self, count: int) -> None:
        self.taken.append(self.unread[:count])
        self.unread = self.unread[count:]

    def since(self, start: int) -> str:
        """The text that was taken after `taken` had this length."""
        return "".join(self.taken[start:])

    def _skip_space(self) -> Reading[None]:
        while not (rest := self.unread.lstrip()):
            self._take(len(self.unread))
            yield
        self._take(len(self.unread) - len(rest))

    def peek(self, *marks: str) -> Reading[str | None]:
        """Skip white space. Returns the mark that is next, if any."""
        yield from self._skip_space()
        while not (mark := next(filter(self.unread.startswith, marks), None)):
            if not any(mark.startswith(self.unread) for mark in marks):
                break
            yield
        return mark

    def expect(self, text: str) -> Reading[None]:
        """Take the words of `text`, with any white space before each."""
        for word in text.split():
            if not (yield from self.peek(word)):
                raise MismatchError
            self._take(len(word))

    def name(self) -> Reading[str]:
        yield from self._skip_space()
        start = len(self.taken)
        while not (end := _NOT_NAME.search(self.unread)):
            self._take(len(self.unread))
            yield
        self._take(end.start())
        if not (name := self.since(start)):
            raise MismatchError
        return name

    def through(self, mark: str) -> Reading[str]:
        """Take all up to the end of `mark`, and return what came before it."""
        start, scanner = len(self.taken), Scanner([mark])
        while True:
            _, found, rest = scanner.feed(self.unread)
            self._take(len(self.unread) - len(rest))
            if found:
                return self.since(start).removesuffix(mark)
            yield

    def json(self, opened: str = "") -> Reading[Any]:
        """An object or an array. `opened` is its first bracket, if that was taken already."""
        if not opened and not (yield from self.peek("{", "[")):
            raise MismatchError
        start, depth, in_string, skipped = len(self.taken), len(opened), False, -1
        while True:
            for found in _JSON_STRUCTURE.finditer(self.unread):
                if found.start() == skipped:
                    continue
                if found[0] == '"':
                    in_string = not in_string
                elif found[0] == "\\":
                    skipped = found.end()
                elif not in_string and not (depth := depth + (1 if found[0] in "{[" else -1)):
                    self._take(found.end())
                    return parse_json(opened + self.since(start))
            skipped -= len(self.unread)
            self._take(len(self.unread))
            yield
