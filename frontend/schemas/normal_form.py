"""Writes a JSON schema of any draft in one form, so that the grammar and the check cannot read it differently.

The form is draft 2020-12 with only the keywords that restrict a value. Every reference points into the root's
`$defs`, so no library is ever given an address, and a part may be rewritten without breaking a pointer into it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from kvrelay.core.grammars import GrammarError
from kvrelay.frontend.schemas.patterns import portable

JsonSchema = dict[str, Any]

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}

# Keywords by what they hold: a schema, a list of schemas, a schema for each name, or data.
_SINGLE = {
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs"}
_DATA = {
    *("type", "const", "enum", "multipleOf", *BOUNDS, *COUNTS, "pattern", "format", "uniqueItems"),
    *("minContains", "maxContains", "required", "dependentRequired", "minProperties", "maxProperties"),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")  # The last two differ only across documents.
_KEPT = {*_SINGLE, *_LISTS, *_MAPS, *_DATA, *_REFERENCES, "additionalItems"} - {"$defs"}
_FORMATS = (
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid", "json-pointer", "relative-json-pointer"),
)
# Under these, zod gives the whole syntax as a pattern, which may be ISO 8601's where the format is RFC 3339's.
_ISO_8601 = ("date-time", "time", "duration")
_VACUOUS: dict[str, tuple[object, ...]] = {
    "required": ([],),
    "prefixItems": ([],),
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
_MAX_PARTS = 50_000
# `referencing` takes a schema to be well formed, and fails in any of these ways on one that is not.
_LOOKUP_ERRORS = (Unresolvable, AttributeError, TypeError, ValueError, LookupError)


def normalized(schema: JsonSchema) -> JsonSchema:
    """Raises `GrammarError`. A keyword whose value makes no sense is left for the libraries to refuse."""
    try:
        return _Normalizer(schema).run()
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None


def with_parts(node: JsonSchema, change: Callable[[Any], object]) -> JsonSchema:
    """A copy of `node`, with `change` applied to each schema directly inside it."""

    def changed(keyword: str, value: Any) -> object:
        if keyword in _LISTS and isinstance(value, list):
            return list(map(change, value))
        if keyword in _MAPS and isinstance(value, dict):
            return {name: change(part) for name, part in value.items()}
        return change(value) if keyword in _SINGLE else value

    return {keyword: changed(keyword, value) for keyword, value in node.items()}


def without(node: JsonSchema, *keywords: str) -> JsonSchema:
    return {keyword: value for keyword, value in node.items() if keyword not in keywords}


def spelled_out(constant: list[Any] | dict[str, Any]) -> JsonSchema:
    """A constant array or object, as the schema of its parts."""
    if isinstance(constant, list):
        items = [{"const": value} for value in constant]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    properties = {key: {"const": value} for key, value in constant.items()}
    return {"type": "object", "properties": properties, "required": list(constant), "additionalProperties": False}


class _Normalizer:
    def __init__(self, root: JsonSchema) -> None:
        self._root = root
        self._draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
        self._names: dict[int, str] = {}  # In `$defs`, by the identity of a reference's target.
        self._targets: list[Any] = []  # What the resolver found. It grows while it is read.
        self._num_parts = 0

    def run(self) -> JsonSchema:
        root = self._visit(self._root, None)
        found = (self._visit(target.contents, target.resolver, is_entered=True) for target in self._targets)
        definitions = {str(number): schema for number, schema in enumerate(found)}
        whole = root if isinstance(root, dict) else {"allOf": [root]}
        return whole | {"$defs": definitions} if definitions else whole

    @cached_property
    def _root_resolver(self) -> Any:
        """Its registry has no way to retrieve anything."""
        registry: Registry[Any] = Registry().with_resource("", self._draft.create_resource(self._root))
        with suppress(*_LOOKUP_ERRORS):  # Pointers work without it.
            registry = registry.crawl()
        return self._inside(self._root, registry.resolver())

    def _inside(self, node: JsonSchema, resolver: Any) -> Any:
        """The resolver under the `$id` of `node`. Generators write ids like `#/properties/a`, which name nothing."""
        with suppress(*_LOOKUP_ERRORS):
            if (name := self._draft.id_of(node)) and not name.startswith("#"):
                inner = resolver.in_subresource(self._draft.create_resource(node))
                return inner.lookup("#").resolver
        return resolver

    def _visit(self, node: object, resolver: Any, *, is_entered: bool = False) -> object:
        """`resolver` is None until an id is met, so that a schema without references costs none."""
        self._num_parts += 1
        if self._num_parts > _MAX_PARTS:
            raise GrammarError("it has too many parts")
        if not isinstance(node, dict):
            return node
        if node.get("not") in ({}, True):  # How zod writes what may not occur.
            return False
        if ("$id" in node or "id" in node) and node is not self._root and not is_entered:
            resolver = self._inside(node, resolver or self._root_resolver)
        kept = _modernized({k: v for k, v in node.items() if k in _KEPT and (v is not None or k == "const")})
        return {
            "$ref" if keyword in _REFERENCES else keyword: (
                self._define(value, resolver or self._root_resolver) if keyword in _REFERENCES else value
            )
            for keyword, value in with_parts(kept, lambda part: self._visit(part, resolver)).items()
        }

    def _define(self, reference: object, resolver: Any) -> str:
        try:
            target = resolver.lookup(reference)
        except _LOOKUP_ERRORS:
            raise GrammarError(
                f"the $ref {str(reference)[:100]!r} points to nothing in the schema, and none is fetched"
            ) from None
        if id(target.contents) not in self._names:
            self._names[id(target.contents)] = f"#/$defs/{len(self._targets)}"
            self._targets.append(target)
        return self._names[id(target.contents)]


def _modernized(node: JsonSchema) -> JsonSchema:
    """Changes `node`. Older drafts' spellings cannot be mistaken, and schemas use them without naming their draft."""
    rest = node.pop("additionalItems", True)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], rest
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)

    if isinstance(node.get("required"), bool):  # Draft 3 says it of each property.
        del node["required"]
    properties = node["properties"].items() if isinstance(node.get("properties"), dict) else ()
    flagged = [name for name, part in properties if isinstance(part, dict) and part.get("required") is True]
    if isinstance(names := node.get("required", []), list) and all(isinstance(name, str) for name in names):
        node["required"] = list(dict.fromkeys(names + flagged))

    if isinstance(node.get("type"), str):
        node["type"] = TYPE_ALIASES.get(node["type"], node["type"])
    if isinstance(node.get("pattern"), str):
        node["pattern"] = portable(node["pattern"])
        if node.get("format") in _ISO_8601 and node["pattern"].startswith("^") and node["pattern"].endswith("$"):
            del node["format"]
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {portable(pattern): part for pattern, part in patterns.items()}
    if node.get("format") not in _FORMATS:  # Any other is an annotation.
        node.pop("format", None)
    return {keyword: value for keyword, value in node.items() if value not in _VACUOUS.get(keyword, ())}
