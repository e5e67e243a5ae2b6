"""Bounds the memory and time of one run of a chat template, in proportion to the conversation."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from typing import Any

from jinja2.utils import Namespace

from tritonkern.text.escaping import unescape

MAX_LENGTH = 1 << 25
# Sizes are in characters, and an item of a container counts as ITEM of them.
ITEM = 16
# Work is in units of a few nanoseconds: what a string method spends on a character. Copying is cheaper.
STEP, NODE, COPIED_PER_UNIT = 256, 32, 16
# Python hashes nested tuples on the C stack, with no check of its own.
MAX_DEPTH = 256

# Filters and methods that never look inside the items of their first argument.
SHALLOW = {"length", "count", "first", "last", "default", "d", "attr", "items", "keys", "values", "get"}
# Those that take a string whole. The others may make an object, or run Python, for each character.
_WHOLE = {
    *("upper", "lower", "capitalize", "casefold", "swapcase", "string", "safe", "tojson", "int", "float", "format"),
    *("trim", "strip", "lstrip", "rstrip", "removeprefix", "removesuffix", "partition", "rpartition", "replace"),
    *("startswith", "endswith", "find", "rfind", "index", "rindex", "count", "split", "rsplit", "splitlines"),
    *("ljust", "rjust", "center", "zfill", "expandtabs", "indent", "truncate", "e", "escape"),
    *("isspace", "isalpha", "isalnum", "isascii", "isdigit", "isdecimal", "isnumeric", "islower", "isupper", "reverse"),
}
# These compare their argument with the text at each position.
_QUADRATIC = {"trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"}
_PERCENT_FIELD = re.compile(r"[%)][-+ #0]*([\d*]*)\.?([\d*]*)")


class OverBudgetError(Exception):
    pass


class Budget:
    def __init__(self, given: Any, messages: int) -> None:
        self._limit, self._spent, self._allowed = MAX_LENGTH, 0, sys.maxsize
        try:
            size = self.measure(given)
        except OverBudgetError:
            raise ValueError(f"the conversation has over {MAX_LENGTH:,} characters or {MAX_DEPTH} levels") from None
        self._limit = min((1 << 21) + 16 * size, 2 * MAX_LENGTH)
        # Some templates scan, or copy, all the earlier messages at each message.
        rescans = messages * (1024 * messages + size // 4)
        self._allowed = (1 << 26) + 32 * size + 512 * self._spent + rescans
        self._held: list[Sized] = []
        self._held_size = 0

    def spend(self, work: int) -> None:
        self._spent += work
        if self._spent > self._allowed:
            raise OverBudgetError("it takes too many steps")

    def fit(self, size: int) -> None:
        if size > self._limit:
            raise OverBudgetError(f"it makes a value larger than {self._limit:,}")

    def measure(self, value: Any) -> int:
        """The size of a value written out. It can be far more than its memory, as a list can hold one item twice."""
        if isinstance(value, str):
            return len(value)
        size, level = 0, [value]
        for _ in range(MAX_DEPTH):
            inner: list[Any] = []
            for item in level:
                if isinstance(item, str):
                    size += len(item)
                elif isinstance(item, int):
                    size += item.bit_length()
                elif isinstance(item, Namespace):
                    inner.append(object.__getattribute__(item, "__dict__"))
                elif isinstance(item, Collection):
                    self.fit(size := size + ITEM * len(item))
                    self.spend(STEP + STEP // 4 * len(item))
                    inner += [*item, *item.values()] if isinstance(item, Mapping) else item
            self.fit(size)
            if not (level := inner):
                return size
        raise OverBudgetError("it makes a value that is nested too deeply")

    def read(self, value: Any) -> Any:
        """Pay for comparing, hashing or printing a value."""
        self.spend(self.measure(value) // COPIED_PER_UNIT)
        return value

    def keep(self, value: Any) -> Any:
        """Pay for a new value. Those that the template still holds may add up to a few times the largest."""
        if isinstance(value, Iterator):
            value = list(self.bounded(value))
        if isinstance(value, str | list | tuple | dict | set) and (size := shallow_size(value)) > 4 * ITEM:
            self.fit(size)
            self.spend(size // COPIED_PER_UNIT)
            self._held.append(value)
            self._held_size += size
            if self._held_size > 4 * self._limit:
                self._release()
        return value

    def _release(self) -> None:
        self.spend(ITEM * len(self._held))
        held = list({id(value): value for value in self._held}.values())
        self._held.clear()
        # The list and getrefcount's argument are the two references that a dropped value has.
        self._held = [held[index] for index in range(len(held)) if sys.getrefcount(held[index]) > 2]
        self._held_size = sum(map(shallow_size, self._held))
        self.fit(self._held_size // 3)

    def bounded(self, pieces: Iterable[Any]) -> Iterator[Any]:
        size = 0
        for piece in pieces:
            self.fit(size := size + (shallow_size(piece) or 1))
            self.spend(ITEM)
            yield piece

    def join(self, pieces: Iterable[str]) -> str:
        return self.keep("".join(self.bounded(pieces)))

    def before_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Refuse a filter or a method whose result would be too large, and pay for the others."""
        self.spend(STEP)
        if name in SHALLOW and not (name == "count" and arguments):
            self.read(arguments[0] if name == "get" and arguments else None)
            return
        size, sizes = self.measure(subject), [self.measure(argument) for argument in arguments]
        self.fit(sum(sizes))
        self.spend(sum(sizes) + (size if isinstance(subject, str) else size // COPIED_PER_UNIT))
        if name == "fromkeys" or (isinstance(subject, str) and name not in _WHOLE):
            self.fit(ITEM * (size + sum(sizes)))
            self.spend(STEP * size)
        if name in _QUADRATIC:
            self.spend(size * sum(sizes) // COPIED_PER_UNIT)
        self.fit(self._growth(name, subject, size, arguments, sum(sizes)))

    def _growth(self, name: str, subject: Any, size: int, arguments: list[Any], given: int) -> int:
        """An upper bound on what the call adds. Without one, a result is at most a few times its input."""
        # Arguments are not told apart by position, so any number may be the width.
        width = max((abs(number) for number in arguments if isinstance(number, int)), default=0)
        match name:
            case "ljust" | "rjust" | "center" | "zfill":
                return width
            case "batch" | "slice":
                return 4 * ITEM * width
            case "round":
                return width * width
            case "tojson":
                return 1024 * (width + given)
            case "expandtabs":
                return (width or 8) * subject.count("\t")
            case "indent":
                return (width + given + ITEM) * (1 + _lines(str(subject)))
            case "splitlines":
                return ITEM * _lines(subject)
            case "split" | "rsplit" | "replace":
                old = arguments[0] if arguments else None
                found = unescape(str(subject)).count(unescape(old)) if isinstance(old, str) else size // 2
                self.spend(ITEM * found)
                return found * (ITEM + (given if name == "replace" else 0))
            case "join":
                return given * shallow_size(subject) // (1 if isinstance(subject, str) else ITEM)
            case "sort" | "unique" | "min" | "max" | "groupby" | "dictsort":
                self.spend(size)
            case "sum":
                self.spend(size * shallow_size(subject) // ITEM // COPIED_PER_UNIT)
            case "wordwrap" | "urlize" | "striptags" | "pprint":
                self.spend(size * size)
                return size * given
        return 0

    def before_percent(self, layout: str, values: Any) -> None:
        size, fields = self.measure(values), layout.count("%") + layout.count(")")
        self.spend(len(layout) + STEP * fields)
        # With names, every field can print the same value.
        self.fit(size * (fields if isinstance(values, Mapping) else 1) + 32 * ITEM * layout.count("%"))
        numbers = sum(abs(value) for value in values if isinstance(value, int)) if isinstance(values, tuple) else 0
        widths = (width for field in _PERCENT_FIELD.findall(layout) for width in field if width)
        self.fit(sum(numbers if "*" in width else int(width) for width in widths))


def shallow_size(value: Any) -> int:
    return len(value) if isinstance(value, str) else ITEM * len(value) if isinstance(value, Sized) else 0


def _lines(text: str) -> int:
    return sum(map(text.count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))
