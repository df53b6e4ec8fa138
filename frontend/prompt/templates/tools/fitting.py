"""Rewrites a tool until a template shows all of it. What the template shows already stays as it was sent.

A schema is first put in keywords that the template reads. What it still hides goes, as JSON, into the nearest
description that it shows.
"""

import json
from functools import lru_cache
from typing import Any

from kvrelay.frontend.prompt.templates import loops
from kvrelay.frontend.prompt.templates.hidden_text import MASK
from kvrelay.frontend.prompt.templates.tools.probes import PARAMETER, Kind, Place, ToolProbes, inside
from kvrelay.frontend.prompt.templates.tools.references import inlined
from kvrelay.frontend.prompt.templates.tools.rewrites import Schema, are_schemas, as_schema, forms

_KEYWORDS = frozenset({
    "type", "enum", "const", "nullable", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else",
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minLength", "maxLength", "pattern", "format", "contentEncoding", "contentMediaType", "contentSchema",
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems",
    "contains", "minContains", "maxContains",
    "properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames",
    "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas",
})  # fmt: skip
# Generators write these values everywhere, and they tell a model nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "default": (None,),
    "minimum": (1 - 2**53,),
    "maximum": (2**53 - 1,),
    "additionalProperties": (True, False, {}),
    "propertyNames": ({"type": "string"},),
    "items": (True, {}),
    "properties": ({},),
    "required": ([], False),
    "description": ("", None),
    **dict.fromkeys(("nullable", "uniqueItems", "deprecated", "readOnly", "writeOnly"), (False,)),
}
_MAX_DEPTH = 32
# An agent sends the same tools in each turn.
_CACHED_SCHEMAS = 512
_CACHED_BYTES = 2**14


class ToolFitter:
    def __init__(self, probes: ToolProbes) -> None:
        self._probes = probes
        self._cached = lru_cache(_CACHED_SCHEMAS)(self._fit_json)

    def fit(self, tool: dict[str, Any], check_time: loops.TimeCheck) -> dict[str, Any]:
        if not self._probes.works:
            return tool
        check_time()
        function = tool["function"]
        if not self._probes.prints_json:
            function = {field: value for field, value in function.items() if value is not None}  # Or it prints None.
            if schema := function.get("parameters"):
                shown, hidden = self._fit_schema(schema, check_time)
                function = _with_note(function, hidden) | {"parameters": shown}
        needed = self._probes.function_defaults
        return tool | {"function": function | {name: needed[name] for name in needed if function.get(name) is None}}

    def _fit_schema(self, schema: Schema, check_time: loops.TimeCheck) -> tuple[Schema, Schema]:
        if len(text := json.dumps(schema)) > _CACHED_BYTES:
            return _Fitting(self._probes, check_time).root(schema)
        shown, hidden = json.loads(fitted) if (fitted := self._cached(text)) else (schema, {})
        return shown, hidden

    def _fit_json(self, text: str) -> str | None:
        """As text, which takes less memory than objects. None if nothing changes."""
        schema = json.loads(text)
        fitted = _Fitting(self._probes, loops.time_check()).root(schema)
        return None if fitted == (schema, {}) else json.dumps(fitted)


def described_only(tool: dict[str, Any]) -> dict[str, Any]:
    """For a template that fails on the tool's schema in any form."""
    function = tool["function"]
    bare = {"description": function.get("description") or "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": _with_note(function | bare, function.get("parameters") or {})}


class _Fitting:
    """Each step returns what to give the template, and a schema of what it would hide."""

    def __init__(self, probes: ToolProbes, check_time: loops.TimeCheck) -> None:
        self._probes = probes
        self._check_time = check_time

    def root(self, schema: Schema) -> tuple[Schema, Schema]:
        shows = self._probes.shows
        definitions: Schema = {}
        if not (shows(PARAMETER, Kind(), "$ref", str) and shows((), Kind("object"), "$defs", dict)):
            schema, definitions = inlined(schema, self._check_time)
        shown, hidden = self._schema(schema, (), 0)
        hidden.pop("type", None)  # Arguments are always an object.
        if "parameters" in self._probes.function_defaults:
            shown.setdefault("properties", {})
        return shown, hidden | definitions

    def _schema(self, schema: Schema, place: Place, depth: int) -> tuple[Schema, Schema]:
        self._check_time()
        schema, kind, unread = self._best_form(schema, place)
        shown = dict(schema)
        hidden: Schema = {}
        for keyword in unread:
            value = schema[keyword]
            if depth < _MAX_DEPTH and self._enters(keyword, value, place, kind):
                step = self._properties if keyword == "properties" else self._part
                shown[keyword], rest = step(keyword, value, place, kind, depth + 1)
                hidden |= {keyword: rest} if rest else {}
            elif keyword == "default" and self._probes.shows(place, kind, keyword, str):
                shown[keyword] = _json(value)
            else:
                hidden |= {} if _is_idle(keyword, value) else {keyword: value}
                if not _decides_kind(keyword, kind):
                    del shown[keyword]

        if kind.type == "object" and "properties" not in shown and self._probes.invents_properties(place):
            shown["properties"] = {}
        if isinstance(required := shown.get("required"), list):
            names = shown.get("properties") or ()
            shown["required"] = [masked if (masked := f"{name}{MASK}") in names else name for name in required]
        if not place:
            return shown, hidden
        if hidden and self._probes.shows(place, kind, "description", str):
            shown, hidden = _with_note(shown, hidden), {}
        return self._probes.schema_defaults | shown, hidden

    def _best_form(self, schema: Schema, place: Place) -> tuple[Schema, Kind, list[str]]:
        """The first of which nothing is hidden, or else the plainest, and the keywords that are not shown whole."""
        shows = self._probes.shows
        for form in forms(schema):
            kind = Kind.of(form)
            unread = [
                key for key, value in form.items() if key in _KEYWORDS and not shows(place, kind, key, type(value))
            ]
            if not any(self._matters(form, keyword, place, kind) for keyword in unread):
                break
        return form, kind, unread

    def _matters(self, schema: Schema, keyword: str, place: Place, kind: Kind) -> bool:
        value = schema[keyword]
        is_given = keyword == "type" and not place
        return not (is_given or _is_idle(keyword, value) or self._enters(keyword, value, place, kind))

    def _enters(self, keyword: str, value: Any, place: Place, kind: Kind) -> bool:
        """Whether the template goes into the schemas under a keyword."""
        holds_schemas = are_schemas(value) if keyword == "oneOf" else isinstance(value, dict) and bool(value)
        if keyword not in ("properties", "items", "oneOf") or not holds_schemas:
            return False
        return self._probes.shows(place, kind, keyword, type(value), whole=False)

    def _properties(self, keyword: str, properties: Schema, place: Place, kind: Kind, depth: int) -> tuple[Any, Any]:
        shown, hidden, inner = {}, {}, inside(place, keyword)
        for name, value in properties.items():
            schema, key = as_schema(value), self._probes.shown_name(place, kind, name)
            if schema is None or key is None:
                hidden[name] = value
                continue
            shown[key], rest = self._schema(schema, inner, depth)
            hidden |= {name: rest} if rest else {}
        return shown, hidden

    def _part(self, keyword: str, value: Any, place: Place, kind: Kind, depth: int) -> tuple[Any, Any]:
        """An array's items, or a union's branches."""
        inner = inside(place, keyword)
        shown: Any
        hidden: Any
        if keyword == "items":
            shown, hidden = self._schema(value, inner, depth)
        else:
            shown, hidden = map(list, zip(*(self._schema(branch, inner, depth) for branch in value), strict=True))
            hidden = hidden if any(hidden) else None
        return shown, hidden if self._probes.shows_part(place, kind, keyword, shown) else value


def _is_idle(keyword: str, value: Any) -> bool:
    return keyword == "title" or value in _IDLE.get(keyword, ())


def _decides_kind(keyword: str, kind: Kind) -> bool:
    """Such a keyword stays even if it is hidden, since the template was tried with it."""
    return keyword == "type" or (keyword == "enum" and kind.has_enum) or (keyword == "oneOf" and kind.has_one_of)


def _with_note(described: dict[str, Any], hidden: Schema) -> dict[str, Any]:
    """On one line, since a template may write descriptions as comments."""
    if hidden.get("description") == (description := described.get("description")):
        hidden = {keyword: value for keyword, value in hidden.items() if keyword != "description"}
    if not hidden:
        return described
    return described | {"description": f"{description or ''} (schema: {_json(hidden)})".lstrip()}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
