"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

ANYTHING = "/(?s:.*)/"
# White space in JSON is bounded, or a model that is kept from what it wants may write it without end.
JSON_OPTIONS = {"whitespace_pattern": r"[ ]|\n{1,2}[ \t]{0,40}"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def without(mark: str) -> str:
    """A terminal for any text that lacks `mark`."""
    return f"({ANYTHING} & ~({ANYTHING} {literal(mark)} {ANYTHING}))"


class Rules:
    """A grammar's definitions. Each method adds one, and returns its name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str) -> str:
        return self._name("rule", body)

    def terminal(self, body: str) -> str:
        """One lexeme, so it may hold only literals, regular expressions and terminals."""
        return self._name("TEXT", body)

    def shortest(self, body: str) -> str:
        """A terminal that ends as soon as it matches."""
        return self._name("lazy", self.terminal(body))

    def json(self, schema: Mapping[str, Any], lenient: bool = False) -> str:
        """If `lenient`, keywords that llguidance cannot enforce are ignored, and not refused."""
        options = {**JSON_OPTIONS, "lenient": lenient, "coerce_one_of": lenient}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _name(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")

    def grammar(self, start: str) -> str:
        """The model chooses its own tokens, also for text that is forced."""
        lines = (f"{name}{'[lazy]' * (kind == 'lazy')}: {body}" for (kind, body), name in self._names.items())
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *lines])
