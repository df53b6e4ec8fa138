"""Relaxes a schema in normal form to what llguidance can enforce. It still admits every value that was valid."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from kvrelay.frontend.schemas import numbers
from kvrelay.frontend.schemas.normal_form import BOUNDS, COUNTS, JsonSchema, spelled_out, with_parts, without
from kvrelay.frontend.schemas.patterns import whole_text
from kvrelay.frontend.schemas.strings import WIDER_FORMATS

_SHAPES = ("type", "properties", "required", "additionalProperties", "items", "prefixItems", "anyOf", "$ref", "$defs")
_HELD_EXACTLY = {*_SHAPES, "const", "enum", *BOUNDS, *COUNTS}
_SOMETIMES_HELD = {"allOf", "pattern", "format", "multipleOf", "patternProperties", "minProperties", "maxProperties"}
# llguidance's bounds are floats, and its lengths have 32 bits.
_LARGEST = dict.fromkeys(BOUNDS, numbers.MAX_EXACT) | dict.fromkeys(COUNTS, 2**31)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ALSO_VALID = {"ipv6": r"^[0-9A-Fa-f:]*:[0-9]{1,3}(\.[0-9]{1,3}){3}$", "email": r'^"[ -~]*"@[!-~]+$'}  # Than its own.
_ALSO_VALID |= {name: f"^{pattern}$" for name, pattern in WIDER_FORMATS.items()}


def is_held_exactly(schema: JsonSchema) -> bool:
    """Whether every text of the schema's grammar is valid. It errs towards no, and asks llguidance nothing."""
    nodes: list[Any] = [schema]
    for node in nodes:
        if isinstance(node, dict):
            # A key that is spelt with an escape passes for an undeclared one, and then replaces the declared one.
            is_open = node.get("properties") and node.get("additionalProperties") is not False
            has_siblings = "$ref" in node and node.keys() - {"$ref", "$defs"}
            if is_open or has_siblings or node.keys() - _HELD_EXACTLY or _too_large(node):
                return False
            if not numbers.has_plain_bounds(node) or not numbers.is_read_exactly([node.get("const"), node.get("enum")]):
                return False
            with_parts(node, nodes.append)
    return True


def relaxed(schema: JsonSchema) -> JsonSchema:
    """Compiles parts of the schema, so it belongs in a process with limits."""
    if is_held_exactly(schema):
        return schema
    close: JsonSchema = _relax(schema, schema.get("$defs", {}))
    # It cannot intersect all that it can compile. A schema that no value meets stays a refusal.
    if (error := _error_in(close)) and "Unsatisfiable" not in error:
        return dict(_without_intersections(close))
    return close


def _relax(node: Any, definitions: JsonSchema) -> Any:
    if not isinstance(node, dict):
        return node
    node = with_parts(_with_key_pattern(node, definitions), lambda part: _relax(part, definitions))
    if "oneOf" in node and "anyOf" in node:
        node = _also(node, {"anyOf": node.pop("oneOf")})
    kept = (_HELD_EXACTLY | _SOMETIMES_HELD | {"oneOf"}) - set(_too_large(node))
    node = {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in node.items() if keyword in kept}

    if (name := node.get("format")) in _ALSO_VALID:
        node = _also(node, {"anyOf": [{"format": node.pop("format")}, {"pattern": _ALSO_VALID[name]}]})
    elif name not in _FORMATS:
        node.pop("format", None)
    if isinstance(node.get("pattern"), str) and not _holds(node, "pattern"):
        node["pattern"] = f"^{whole_text(node['pattern'])}$"
    if not _holds(node, "patternProperties"):
        node = _without_key_patterns(node)
    for keyword in ("pattern", "multipleOf", "minProperties", "maxProperties"):
        if not _holds(node, keyword):
            del node[keyword]
    return _without_long_constants(_with_ranges(node))


def _without_long_constants(node: JsonSchema) -> JsonSchema:
    def near(value: Any) -> JsonSchema:
        if numbers.is_read_exactly(value):
            return {"const": value}
        if isinstance(value, dict | list):
            return with_parts(spelled_out(value), lambda part: part and near(part["const"]))
        return numbers.around(value)

    for keyword, values in (("const", [node.get("const")]), ("enum", node.get("enum"))):
        if isinstance(values, list) and not numbers.is_read_exactly(values):
            node = _also(without(node, keyword), {"anyOf": list(map(near, values))})
    return node


def _with_ranges(node: JsonSchema) -> JsonSchema:
    given = [node[keyword] for keyword in (*BOUNDS, "multipleOf") if keyword in node]
    if not given or not all(map(numbers.is_number, given)):
        return node
    steps = numbers.steps_of(node["multipleOf"]) if node.get("multipleOf", 0) > 0 else []
    if numbers.has_plain_bounds(node) and not steps[1:]:
        return node
    if not all(_holds({"multipleOf": step}, "multipleOf") for step in steps):
        steps = []
    if not (ranges := numbers.ranges(node, steps)):  # No number meets it, and llguidance says why.
        return node
    # The whole bounds are what is left if the intersection must go.
    return _also(without(node, *BOUNDS, "multipleOf") | numbers.whole_bounds(node), {"anyOf": ranges})


def _with_key_pattern(node: JsonSchema, definitions: JsonSchema) -> JsonSchema:
    """A map's `propertyNames` as `patternProperties`, since the grammar may be all that tells the model its keys."""
    names = node.get("propertyNames")
    if not isinstance(names, dict) or "properties" in node or "patternProperties" in node:
        return node
    match definitions.get(names.get("$ref", "").rpartition("/")[2], names):
        case {"enum": [*keys]} if all(isinstance(key, str) for key in keys):
            pattern = f"^(?:{'|'.join(map(re.escape, keys))})$"
        case {"pattern": str(pattern)}:
            pass
        case _:
            return node
    values = node.get("additionalProperties", True)
    return node | {"patternProperties": {pattern: values}, "additionalProperties": False}


def _without_key_patterns(node: JsonSchema) -> JsonSchema:
    if not isinstance(patterns := node.get("patternProperties"), dict):
        return node
    rest = without(node, "patternProperties")
    return rest | {"additionalProperties": {"anyOf": [*patterns.values(), node.get("additionalProperties", True)]}}


def _without_intersections(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if alone := next((keyword for keyword in ("$ref", "anyOf") if keyword in node), None):
        node = {keyword: node[keyword] for keyword in (alone, "$defs") if keyword in node}
    kept = {keyword: value for keyword, value in _without_key_patterns(node).items() if keyword in _HELD_EXACTLY}
    return with_parts(kept, _without_intersections)


def _also(node: JsonSchema, other: JsonSchema) -> JsonSchema:
    earlier = node.get("allOf", [])
    return node | {"allOf": [*earlier, other]} if isinstance(earlier, list) else node


def _too_large(node: JsonSchema) -> list[str]:
    sizes = ((keyword, value) for keyword, value in node.items() if keyword in _LARGEST)
    return [keyword for keyword, value in sizes if isinstance(value, int | float) and abs(value) >= _LARGEST[keyword]]


def _holds(node: JsonSchema, keyword: str) -> bool:
    """Whether llguidance takes `keyword` in `node`, whatever the schemas inside it are."""
    if keyword not in node:
        return True
    beside = {name: node[name] for name in ("properties", "required", keyword) if name in node}
    return not _error_in(with_parts(beside, lambda _: True))


def _error_in(schema: JsonSchema) -> str:
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
