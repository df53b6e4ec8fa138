"""Copies of a tool's schema, changed so that the grammar compiler can take them."""

import re
from collections.abc import Callable
from typing import Any

from kvrelay.core.errors import InvalidRequestError

_DATA = ("const", "enum", "default", "examples")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")  # From a name to a schema.
_UNSUPPORTED = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_SUPPORTED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # Look-around, word boundaries and back-references.


def relaxed(schema: dict[str, Any]) -> dict[str, Any]:
    """Without the keywords that no grammar enforces. They are no reason to refuse a tool that is not strict."""

    def edit(node: dict[str, Any]) -> dict[str, Any]:
        node = {keyword: value for keyword, value in node.items() if keyword not in _UNSUPPORTED}
        if "oneOf" in node:
            node.setdefault("anyOf", node.pop("oneOf"))
        if node.get("format") not in _SUPPORTED_FORMATS:
            node.pop("format", None)
        if _BEYOND_REGULAR.search(str(node.get("pattern"))):
            del node["pattern"]
        return node

    return _rewritten(schema, edit)


def standalone(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """`part` of `root` as a schema of its own. If it has references, `root` goes along for them to point into."""

    def edit(node: dict[str, Any]) -> dict[str, Any]:
        node = {keyword: value for keyword, value in node.items() if keyword not in ("$id", "$schema")}
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            node["$ref"] = "#/$defs/tool" + reference[1:]
        return node

    moved = _rewritten(part, edit)
    return part if moved == part else moved | {"$defs": {"tool": _rewritten(root, edit)}}


def _rewritten(schema: dict[str, Any], edit: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """`edit` applied to every schema within `schema`, but not to data or to names that look like keywords."""

    def visit(node: Any, keyword: str = "") -> Any:
        if keyword in _DATA or not isinstance(node, list | dict):
            return node
        if isinstance(node, list):
            return [visit(part) for part in node]
        if keyword in _MAPS:
            return {name: visit(part) for name, part in node.items()}
        return {key: visit(value, key) for key, value in edit(node).items()}

    try:
        return dict(visit(schema))
    except RecursionError:
        raise InvalidRequestError("A tool's schema is nested too deeply.", param="tools") from None
