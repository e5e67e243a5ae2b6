"""Finds strings in a text that arrives in pieces."""

import re
from bisect import bisect_left
from collections.abc import Collection


class Scanner:
    """Passes text on, but for an end that may be the start of one of `marks`. That stays in `held`."""

    def __init__(self, marks: Collection[str]) -> None:
        self._marks, self.held = sorted(marks), ""
        self._longest = max(map(len, marks), default=0)
        self._starts = re.compile("|".join({re.escape(mark[0]) for mark in marks}) or "(?!)")

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """The text before the first mark, that mark, and the text after it. With no mark, all that is safe to show."""
        text, self.held = self.held + text, ""
        first = self._starts.search(text)
        if not first:
            return text, None, ""
        if found := [(at, mark) for mark in self._marks if (at := text.find(mark)) >= 0]:
            at, mark = min(found)
            return text[:at], mark, text[at + len(mark) :]
        for start in self._starts.finditer(text, max(first.start(), len(text) - self._longest)):
            end = text[start.start() :]
            index = bisect_left(self._marks, end)
            if index < len(self._marks) and self._marks[index].startswith(end):
                self.held = end
                return text[: start.start()], None, ""
        return text, None, ""

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held
