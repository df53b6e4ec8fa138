"""Plainer ways of writing a JSON schema. They are for a model to read, and no value is checked against them."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from kvrelay.frontend.schemas.normal_form import without

Schema = dict[str, Any]

_ANNOTATIONS = ("title", "default", "examples")
_MAX_MERGED = 32  # Each merge copies all that came before it.
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def as_schema(value: Any) -> Schema | None:
    """None for what is no schema."""
    if isinstance(value, bool):
        return {} if value else {"not": {}}
    return value if isinstance(value, dict) else None


def are_schemas(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, dict) for value in values)


def merged(outer: Schema, inner: Schema) -> Schema:
    """One schema that says what both do. What one keyword cannot say stays in `allOf`."""
    both, clashes = inner | outer, {}
    for keyword, value in inner.items():
        if (other := both[keyword]) == value or keyword in _ANNOTATIONS:
            continue
        match keyword, value, other:
            case "description", str(), str():
                both[keyword] = f"{other} {value}"
            case "required" | "allOf", list(), list():
                both[keyword] = list({str(item): item for item in other + value}.values())
            case "properties", dict(), dict():
                shared = {name: {"allOf": [other[name], value[name]]} for name in other.keys() & value.keys()}
                both[keyword] = other | value | shared
            case _:
                clashes[keyword] = value
    if clashes:
        both["allOf"] = [*both["allOf"], clashes] if isinstance(both.get("allOf"), list) else [clashes]
    return both


def forms(schema: Schema) -> Iterator[Schema]:
    """The schema, and then its top level in the keywords that most templates read. The plainest is last."""
    yield schema
    plain = _with_type(_without_null(_without_union(_without_all_of(schema))))
    if plain.get("nullable") is True and isinstance(plain.get("type"), str):
        yield plain
        yield without(plain, "nullable") | {"type": [plain["type"], "null"]}
    yield plain


def _without_all_of(schema: Schema) -> Schema:
    waiting, parts = [schema], []
    while waiting:
        part = waiting.pop()
        if are_schemas(part.get("allOf")):
            waiting += reversed(part["allOf"])
            part = without(part, "allOf")
        parts.append(part)
    return reduce(merged, parts) if len(parts) <= _MAX_MERGED else schema


def _without_union(schema: Schema) -> Schema:
    unions = [keyword for keyword in ("anyOf", "oneOf") if keyword in schema]
    if len(unions) != 1 or not are_schemas(branches := schema[unions[0]]):
        return schema
    rest = without(schema, unions[0])
    others = [branch for branch in branches if branch != {"type": "null"}] or branches
    if len(others) < len(branches):
        rest["nullable"] = True
    if len(others) == 1:
        return merged(rest, _without_union(_without_all_of(others[0])))
    if all(branch.keys() - {"type"} == {"const"} for branch in others):
        return merged(rest, {"enum": [branch["const"] for branch in others]})
    if all(branch.keys() == {"type"} and isinstance(branch["type"], str) for branch in others):
        return merged(rest, {"type": [branch["type"] for branch in others]})
    return rest | {"oneOf": others}


def _without_null(schema: Schema) -> Schema:
    """Null as `nullable`, and `const` as `enum`."""
    if "const" in schema:
        schema = without(schema, "const") | {"enum": [schema["const"]]}
    for keyword, null in (("type", "null"), ("enum", None)):
        if isinstance(values := schema.get(keyword), list) and null in values and len(values) > 1:
            schema = schema | {keyword: [value for value in values if value != null], "nullable": True}
    if not isinstance(types := schema.get("type"), list):
        return schema
    if len(types) == 1:
        return schema | {"type": types[0]}
    return without(schema, "nullable") | {"type": [*types, "null"]} if schema.get("nullable") is True else schema


def _with_type(schema: Schema) -> Schema:
    if "type" in schema:
        return schema
    if "properties" in schema or "items" in schema:
        return schema | {"type": "object" if "properties" in schema else "array"}
    kinds = {_TYPES.get(type(value)) for value in schema["enum"]} if isinstance(schema.get("enum"), list) else set()
    return schema | {"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else schema
