"""Text from models and users stays text on a terminal and in Markdown.

This module imports nothing of tritonkern. The protocol's launcher loads it without torch.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

# C0 and C1 controls but tab and line ends, and the surrogates that stand for a file name's undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")
# An underscore inside a word, as in Q4_K, is no mark.
_MARKS = re.compile(r"[\\|<\[`*~&$]|(?<![^\W_])_|_(?![^\W_])")


def printable(text: str) -> str:
    r"""Control characters are spelled out, as in \x1b, so that a terminal does not obey them."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def one_line(value: object) -> str:
    return printable(re.sub(r"[\t\r\n\u2028\u2029]+", " ", str(value)).strip())


def markdown(value: object) -> str:
    """One line of Markdown that shows `value` as it is."""
    return _MARKS.sub(r"\\\g<0>", one_line(value))


def markdown_table(rows: Iterable[Any], headers: Sequence[str] = (), float_format: str = "g") -> str:
    """Rows are sequences under `headers`, or mappings, whose keys are then the headers."""
    rows = list(rows)
    if not headers:
        headers = list(dict.fromkeys(key for row in rows for key in row))

    def cell(value: object) -> str:
        return "" if value is None else format(value, float_format) if isinstance(value, float) else markdown(value)

    cells = [list(map(cell, map(row.get, headers) if isinstance(row, Mapping) else row)) for row in rows]
    return tabulate(cells, list(map(markdown, headers)), "github", disable_numparse=True)
