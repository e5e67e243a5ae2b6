"""The ways in which models write tool calls. Each syntax both reads a call and gives the grammar of one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tritonkern.text.replies.lark import Rules, either, literal, without
from tritonkern.text.replies.reader import MismatchError, Reader, Reading, parse_json
from tritonkern.text.replies.schemas import PYTHON_WORDS, Schema, branches, listed_values, properties, typed_argument

# The schema of each function's arguments, by its name.
Tools = Mapping[str, Schema]
Call = tuple[str, dict[str, Any]]

_ID = "/[a-zA-Z0-9]{9}/"


def _json_arguments(rules: Rules, parameters: Schema) -> str:
    return rules.json({"type": "object", **parameters}, lenient=True)


@dataclass(frozen=True)
class JsonCalls:
    """`open`, an object with the function's name and its arguments under `key`, then `close`.

    If `listed`, an array holds all the calls. If `bare`, an answer may be one such object, with no `open`. If
    `has_ids`, an object may end with an id.
    """

    open: str
    close: str = ""
    gap: str = ""
    key: str = "arguments"
    listed: bool = False
    has_ids: bool = False
    bare: bool = False

    def read(self, reader: Reader, tools: Tools) -> Reading[list[Call]]:
        """Starts after `open`."""
        if self.bare:
            # Other JSON is an answer, and should not be held back to its end.
            yield from reader.expect("{")
            if not (yield from reader.peek('"name"', '"type"', f'"{self.key}"')):
                raise MismatchError
        value = yield from reader.json("{" * self.bare)
        calls = [self._call(item, tools) for item in (value if isinstance(value, list) and value else [value])]
        yield from reader.expect(self.close)
        return calls

    def _call(self, item: Any, tools: Tools) -> Call:
        if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
            raise MismatchError
        arguments = item.get("arguments", item.get("parameters", None if self.bare else {}))
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict) or (self.bare and name not in tools):
            raise MismatchError
        return name, arguments

    def grammar(self, rules: Rules, tools: Tools, several: bool) -> str:
        """What follows the first `open`."""
        end = rf'(", \"id\": \"" {_ID} "\"")? "}}"' if self.has_ids else '"}"'
        heads = {name: literal(f'{{"name": {literal(name)}, "{self.key}": ') for name in tools}
        call = rules.rule(either(f"{heads[name]} {_json_arguments(rules, tools[name])} {end}" for name in tools))
        if self.listed:
            more = f'(", " {call})*' if several else ""
            return f'"[" {call} {more} "]" {literal(self.close)}'
        call = f"{literal(self.gap)} {call} {literal(self.gap + self.close)}"
        return _repeated(call, self.open, several and not self.bare)


@dataclass(frozen=True)
class Tags:
    """An argument is `before_key`, its key, `before_value`, its value as plain text, `after_value`.

    `padding` stands on both sides of the value, and `gap` after the argument.
    """

    before_key: str
    before_value: str
    after_value: str
    padding: str = ""
    gap: str = "\n"

    def read(self, reader: Reader, parameters: Schema, end: str) -> Reading[dict[str, Any]]:
        arguments = {}
        while (yield from reader.peek(self.before_key, end)) == self.before_key:
            yield from reader.expect(self.before_key)
            first, *others = self.before_value.split()
            key = (yield from reader.through(first)).strip()
            yield from reader.expect(" ".join(others))
            start = len(reader.taken)
            # A value may spell `after_value` itself. That ends it only before another argument or the call's end.
            yield from reader.through(self.after_value)
            while not (yield from reader.peek(self.before_key, end)):
                yield from reader.through(self.after_value)
            text = reader.since(start).rstrip().removesuffix(self.after_value)
            arguments[key] = typed_argument(key, text.removeprefix(self.padding).removesuffix(self.padding), parameters)
        return arguments

    def grammar(self, rules: Rules, parameters: Schema) -> str:
        """The arguments come in the schema's order."""
        forms = []
        for form in branches(parameters, parameters):
            required, arguments = form.get("required"), []
            for key, schema in properties(form).items():
                values = either(self._value(rules, option, parameters) for option in branches(schema, parameters))
                head = literal(self.before_key + key + self.before_value + self.padding)
                optional = not isinstance(required, list) or key not in required
                arguments.append(f"({head} {values} {literal(self.gap)}){'?' * optional}")
            forms.append(" ".join(arguments) or '""')
        return either(forms)

    def _value(self, rules: Rules, schema: Schema, root: Schema) -> str:
        end, values = self.padding + self.after_value, listed_values(schema)
        if schema.get("type") == "boolean" and values is None:
            values = [True, False, *(word for word, value in PYTHON_WORDS.items() if value is not None)]
        if values:
            return either(literal((each if isinstance(each, str) else json.dumps(each)) + end) for each in values)
        if schema.get("type", "string") != "string":
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            return f"{rules.json({**definitions, **schema}, lenient=True)} {literal(end)}"
        least, most = (count if type(count := schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
        length = f" & /(?s:.{{{least or 0},{most}}})/" if least or most != "" else ""
        return rules.terminal(f"({without(self.after_value)}{length}) {literal(end)}")


@dataclass(frozen=True)
class NamedCalls:
    """`open`, `before_name`, the function's name, `after_name`, the arguments as `tags` or else as JSON, `close`.

    With `before_id`, that and an id of nine characters may follow the name.
    """

    open: str
    after_name: str
    before_name: str = ""
    close: str = ""
    tags: Tags | None = None
    before_id: str = ""
    bare: bool = False

    def read(self, reader: Reader, tools: Tools) -> Reading[list[Call]]:
        """Starts after `open`."""
        yield from reader.expect(self.before_name)
        name = yield from reader.name()
        if self.before_id and (yield from reader.peek(self.before_id)):
            yield from reader.expect(self.before_id)
            yield from reader.name()
        yield from reader.expect(self.after_name)
        if self.tags:
            arguments = yield from self.tags.read(reader, tools.get(name, {}), self.close.split()[0])
        elif not isinstance(arguments := (yield from reader.json()), dict):
            raise MismatchError
        yield from reader.expect(self.close)
        return [(name, arguments)]

    def grammar(self, rules: Rules, tools: Tools, several: bool) -> str:
        """What follows the first `open`."""
        call_id = f"({literal(self.before_id)} {_ID})?" if self.before_id else ""
        calls = []
        for name, parameters in tools.items():
            arguments = self.tags.grammar(rules, parameters) if self.tags else _json_arguments(rules, parameters)
            calls.append(f"{literal(self.before_name + name)} {call_id} {literal(self.after_name)} {arguments}")
        return _repeated(f"{rules.rule(either(calls))} {literal(self.close)}", self.open, several)


def _repeated(call: str, open_mark: str, several: bool) -> str:
    """Some templates end each call with a line end, and others put one between calls."""
    return f'{call} ("\\n"? {literal(open_mark)} {call})* "\\n"?' if several else call


CallSyntax = JsonCalls | NamedCalls
