"""JSON schemas: their limits, and the type that one gives to an argument which is written as plain text."""

import json
from collections.abc import Mapping
from typing import Any

from tritonkern.text.replies.reader import MismatchError, parse_json

Schema = Mapping[str, Any]

MAX_SCHEMA_LENGTH, MAX_SCHEMA_DEPTH, MAX_PROPERTIES = 1 << 20, 64, 5000
# llguidance's compiler recurses with no check of its own, and overflows a stack of 8 MiB at a few thousand levels.
MAX_RECURSION = 1200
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
    try:
        length = len(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if length > MAX_SCHEMA_LENGTH:
        raise ValueError(f"{name} has {length:,} characters as JSON; the limit is {MAX_SCHEMA_LENGTH:,}")
    level, depth, has_scopes, references, keys = [schema], 0, False, [], 0
    while level:
        if (depth := depth + 1) > MAX_SCHEMA_DEPTH:
            raise ValueError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} levels deep")
        objects = [item for item in level if isinstance(item, dict)]
        references += [(item["$ref"], depth) for item in objects if isinstance(item.get("$ref"), str)]
        keys += sum(len(properties(item)) for item in objects)
        has_scopes |= depth > 1 and any(isinstance(item.get(key), str) for item in objects for key in ("$id", "id"))
        inner = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        level = [value for value in inner if isinstance(value, dict | list | tuple)]
    if keys > MAX_PROPERTIES:
        raise ValueError(f"{name} has {keys:,} properties; the limit is {MAX_PROPERTIES:,}")
    # A chain of references visits each target once. Under different ids, one reference can have several targets.
    if sum(depth for _, depth in (references if has_scopes else dict(references).items())) > MAX_RECURSION:
        raise ValueError(f"{name} has too many different $refs: their depths add up to more than {MAX_RECURSION:,}")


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
