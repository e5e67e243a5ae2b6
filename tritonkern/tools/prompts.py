"""A user's text, from a file, a pipe or a terminal."""

import io
import select
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TextIO

MAX_CHARACTERS = 1 << 26
# The lines of a paste follow each other within this time, and typed ones do not.
PASTE_SECONDS = 0.05


def _read(stream: TextIO, name: str, by_line: bool) -> Iterator[str]:
    """UTF-8 in any locale, with or without a BOM. Every kind of line end becomes a line feed."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        while text := (stream.readline if by_line else stream.read)(MAX_CHARACTERS + 1):
            if "\0" in text:
                raise UnicodeError
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"{name} has a message of more than {MAX_CHARACTERS:,} characters")
            yield text.removeprefix("\ufeff")  # joined files have one each
            if not by_line:
                return
    except UnicodeError:
        raise ValueError(f"{name} is not UTF-8 text; save it as UTF-8") from None


def _name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_text(path: str) -> str:
    """The text of a file, or for "-" of standard input, without its last line end."""
    with nullcontext(sys.stdin) if path == "-" else open(path) as stream:
        return "".join(_read(stream, _name(path), by_line=False)).removesuffix("\n")


def read_prompt(path: str, raw: bool = False) -> str:
    """`raw` keeps the white space at its end."""
    prompt = read_text(path) if raw else read_text(path).rstrip()
    if not prompt:
        raise ValueError(f"{_name(path)} is empty; give a prompt with -p TEXT, -f FILE or a pipe")
    return prompt


def piped_messages() -> Iterator[str]:
    return _read(sys.stdin, "standard input", by_line=True)


def typed_messages() -> Iterator[str]:
    """A line, or all the lines of a paste. Ctrl-D ends them."""
    import readline

    # Python turns this off. With it, a paste can be edited before Enter sends it.
    readline.parse_and_bind("set enable-bracketed-paste on")
    while True:
        lines = []
        try:
            lines.append(input("> "))
            # A terminal that does not bracket a paste, or any while a reply is written, sends it as fast typing.
            while select.select([sys.stdin], [], [], PASTE_SECONDS)[0]:
                lines.append(input())
        except EOFError:
            yield "\n".join(lines)
            return
        yield "\n".join(lines)
