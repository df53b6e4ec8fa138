"""What a template shows of a tool. It shows a keyword if two tools that differ only in its value render differently."""

import json
import re
from collections.abc import Callable, Set
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from kvrelay.frontend.prompt.templates.hidden_text import MASK
from kvrelay.frontend.prompt.templates.tools.rewrites import Schema, are_schemas

# The keywords that lead from a tool's `parameters` to a schema within.
Place = tuple[str, ...]
PARAMETER: Place = ("properties",)

_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_SMALL_BYTES = 300
_CACHED = 4096


class Kind(NamedTuple):
    """What templates branch on, and so what decides which of a schema's other keywords they read."""

    type: str | tuple[str, ...] | None = None
    has_enum: bool = False
    has_one_of: bool = False

    @classmethod
    def of(cls, schema: Schema) -> "Kind":
        kind = schema.get("type")
        if isinstance(kind, list):
            kind = (kind[0], "null") if kind and kind[0] in _TYPES else None
        elif kind not in _TYPES:
            kind = "other" if isinstance(kind, str) else None
        return cls(kind, isinstance(schema.get("enum"), list), "oneOf" in schema and are_schemas(schema["oneOf"]))

    def sample(self) -> Schema:
        schema: Schema = {"type": list(self.type) if isinstance(self.type, tuple) else self.type} if self.type else {}
        if self.type == "object":
            schema["properties"] = {}
        if self.has_enum:
            schema["enum"] = ["x"]
        return schema | {"oneOf": [{"type": "string"}]} if self.has_one_of else schema


def inside(place: Place, keyword: str) -> Place:
    """A template is taken to treat all deep places that begin and end alike in the same way."""
    return (*place, keyword) if len(place) < 4 else (place[0], *place[-2:], keyword)


class ToolProbes:
    """`render` gives the prompt for one tool's `function`, or an empty one if the template fails.

    `words` are the strings in the template's source, the only names that it can treat unlike others.
    """

    def __init__(self, render: Callable[[dict[str, Any]], str], words: Set[str]) -> None:
        self._render = render
        self._words = words
        self.shows: Callable[..., bool] = lru_cache(_CACHED)(self._shows)
        self._shows_name = lru_cache(_CACHED)(self._shows_sample_name)
        self.invents_properties = lru_cache(_CACHED)(self._invents_properties)
        self._shows_large = lru_cache(_CACHED)(self._shows_large_sample)
        self._shows_small = lru_cache(_CACHED)(self._shows_json)

    @cached_property
    def works(self) -> bool:
        """Whether it shows a plain tool, without which nothing can be learnt."""
        return "PROBE" in self._render({"name": "f", "description": "PROBE", "parameters": _object(p=_deep("x"))})

    @cached_property
    def prints_json(self) -> bool:
        schema = _object(type=_deep("x")) | {"$defs": {"d": True}}
        return json.dumps(schema, separators=(",", ":")) in re.sub(r"\s", "", self._text((), schema))

    @cached_property
    def function_defaults(self) -> dict[str, Any]:
        """The fields of a function that it cannot do without."""
        whole: dict[str, Any] = {"description": "", "parameters": _object() | {"required": []}}
        lacking = {field: {name: value for name, value in whole.items() if name != field} for field in whole}
        return {field: whole[field] for field, rest in lacking.items() if not self._render({"name": "f"} | rest)}

    @cached_property
    def schema_defaults(self) -> Schema:
        """The keywords of a parameter that it cannot do without."""
        candidates: list[Schema] = [{}, {"description": ""}, {"type": "any"}, {"description": "", "type": "any"}]
        tool = {"name": "f", "description": "x"}
        return next((schema for schema in candidates if self._render(tool | {"parameters": _object(p=schema)})), {})

    def shown_name(self, place: Place, kind: Kind, name: str) -> str | None:
        """The key under which it shows a property of that name."""
        if name not in self._words:
            return name
        return next((key for key in (name, name + MASK) if self._shows_name(place, kind, key)), None)

    def shows_part(self, place: Place, kind: Kind, keyword: str, value: Any) -> bool:
        """For `items` and `oneOf`, which a template may leave out when they are long."""
        if self._shows_large(place, kind, keyword):
            return True
        return len(text := json.dumps(value)) <= _SMALL_BYTES and self._shows_small(place, kind, keyword, text)

    def _shows(self, place: Place, kind: Kind, keyword: str, value_type: type, whole: bool = True) -> bool:
        """With `whole`, schemas in the value must be shown to any depth. Without, that there are some is enough."""
        base = kind.sample()
        if keyword == "type":
            return "type" in base and self._shows_value(place, kind, keyword, base["type"])
        if keyword == "required":
            base |= {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
        first, second = (_value(keyword, value_type, mark, whole) for mark in "ab")
        return self._differ(place, base | {keyword: first}, base | {keyword: second})

    def _shows_sample_name(self, place: Place, kind: Kind, name: str) -> bool:
        first, second = (kind.sample() | {"properties": {name: {"type": each}}} for each in ("string", "boolean"))
        return self._differ(place, first, second) and name in self._text(place, first)

    def _invents_properties(self, place: Place) -> bool:
        """Whether it lists the keywords of an object that has no `properties` as if they were its properties."""
        schema = {"type": "object", "PROBE": {}}
        return "PROBE" in self._text(place, schema) and "PROBE" not in self._text(place, schema | {"properties": {}})

    def _shows_large_sample(self, place: Place, kind: Kind, keyword: str) -> bool:
        large = _object(**{"p" * _SMALL_BYTES: {"type": "string"}})
        return self._shows_value(place, kind, keyword, large if keyword == "items" else [large, large])

    def _shows_json(self, place: Place, kind: Kind, keyword: str, text: str) -> bool:
        return self._shows_value(place, kind, keyword, json.loads(text))

    def _shows_value(self, place: Place, kind: Kind, keyword: str, value: Any) -> bool:
        base = kind.sample()
        base.pop(keyword, None)
        return self._differ(place, base, base | {keyword: value})

    def _differ(self, place: Place, first: Schema, second: Schema) -> bool:
        texts = {self._text(place, first), self._text(place, second)}
        return len(texts) == 2 and "" not in texts

    def _text(self, place: Place, schema: Schema) -> str:
        for keyword in reversed(place):
            schema = self.schema_defaults | schema
            if keyword == "properties":
                schema = _object(p=schema)
            else:
                schema = {"type": "array", "items": schema} if keyword == "items" else {keyword: [schema]}
        return self._render({"name": "f", "description": "x", "parameters": schema})


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


def _deep(mark: str) -> Schema:
    return _object(p={"type": "string", "description": "x", "x-probe": mark}) | {"description": "x"}


def _value(keyword: str, value_type: type, mark: str, whole: bool) -> Any:
    """One of two values of a type, which `mark` chooses."""
    schema = _deep(mark) if whole else {"type": "string" if mark == "a" else "boolean", "description": "x"}
    if value_type is dict:
        return {"p": schema} if keyword in _MAPS else schema
    if value_type is list:
        return [schema if keyword in _LISTS else mark]
    if value_type is str:
        return mark
    if value_type in (bool, int, float):
        return value_type(mark == "a")
    return None if mark == "a" else mark
