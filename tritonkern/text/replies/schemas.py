"""JSON schemas: their limits, and the type that one gives to an argument which is written as plain text."""

import json
from collections.abc import Mapping
from typing import Any

from tritonkern.text.replies.reader import MismatchError, parse_json

Schema = Mapping[str, Any]

MAX_SCHEMA_LENGTH, MAX_SCHEMA_DEPTH = 1 << 20, 64
# The most branches and references that are followed for one argument.
MAX_BRANCHES = 256
_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}
# Templates print an argument with Python's `str`, and models learn that.
PYTHON_WORDS = {"True": True, "False": False, "None": None}


def check_schema(name: str, schema: Any) -> None:
    level, count = [schema], 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        groups = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list | tuple)
        ]
        count += sum(map(len, groups)) + sum(len(item) for item in level if isinstance(item, str))
        if count > MAX_SCHEMA_LENGTH:
            break
        level = [item for group in groups for item in group]
    else:
        if groups:
            raise ValueError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    try:
        too_long = count > MAX_SCHEMA_LENGTH or len(json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_LENGTH
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if too_long:
        raise ValueError(f"{name} has more than {MAX_SCHEMA_LENGTH:,} characters as JSON")


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The plain schemas of which `schema` allows any one. A reference that leads nowhere allows everything."""
    found, pending = [], [schema]
    for _ in range(MAX_BRANCHES):
        each = pending.pop()
        each = each if isinstance(each, Mapping) else {}
        if isinstance(reference := each.get("$ref"), str):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            pending.append(target)
        elif key := next((key for key in ("anyOf", "oneOf", "allOf") if _is_union(each, key)), ""):
            rest = {name: value for name, value in each.items() if name != key}
            pending += [{**rest, **part} for part in reversed(each[key]) if isinstance(part, Mapping)] or [{}]
        elif isinstance(each.get("type"), list):
            pending += [{**each, "type": str(kind)} for kind in reversed(each["type"])] or [{}]
        else:
            found.append(each)
        if not pending:
            return found
    return [{}]


def _is_union(schema: Schema, key: str) -> bool:
    return isinstance(schema.get(key), list) and (key != "allOf" or len(schema[key]) == 1)


def properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), Mapping) else {}


def listed_values(schema: Schema) -> list[Any] | None:
    return (
        [schema["const"]] if "const" in schema else values if isinstance(values := schema.get("enum"), list) else None
    )


def typed_argument(key: str, text: str, parameters: Schema) -> Any:
    """The value that `text` spells, if the schema allows its type. Otherwise it is the text, unchanged."""
    try:
        value = PYTHON_WORDS[word] if (word := text.strip()) in PYTHON_WORDS else parse_json(text)
    except MismatchError:
        return text
    if isinstance(value, str):
        return text
    schemas = [properties(each)[key] for each in branches(parameters, parameters) if key in properties(each)]
    options = [option for schema in schemas or [{}] for option in branches(schema, parameters)]
    if any(text in (listed_values(option) or ()) for option in options):
        return text
    for option in options:
        if (values := listed_values(option)) is not None:
            if value in values:
                return value
        elif "type" not in option or str(option["type"]) in _TYPE_NAMES[type(value)]:
            return value
    return text
