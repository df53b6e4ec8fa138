"""Replaces a schema's references by what they point to, within bounds."""

import json
from collections.abc import Callable
from typing import Any

from kvrelay.frontend.prompt.templates.loops import TimeCheck
from kvrelay.frontend.prompt.templates.tools.rewrites import Schema, as_schema, merged
from kvrelay.frontend.schemas.pointers import follow, path_of

# Definitions that each use the next twice would grow without bound.
_MAX_GROWTH = 4
_FREE_BYTES = 4096
_MAX_BYTES = 2**17
_MAX_DEPTH = 48

_DATA = ("const", "enum", "default", "examples")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies")  # From a name to a schema.
_DEFINITIONS = ("$defs", "definitions")


def inlined(root: Schema, check_time: TimeCheck) -> tuple[Schema, Schema]:
    """The schema, and the definitions of the references that remain: recursive ones, and those past the bounds."""
    size = len(text := json.dumps(root))
    if '"$ref"' not in text:
        return root, {}
    room = min(_FREE_BYTES + _MAX_GROWTH * size, _MAX_BYTES)
    sizes: dict[int, int] = {}
    remaining: list[str] = []

    def expand(node: Any, within: tuple[int, ...], depth: int) -> Any:
        nonlocal room
        if not isinstance(node, dict):
            return node
        copy = _mapped(node, lambda part: expand(part, within, depth + 1))
        if not isinstance(reference := node.get("$ref"), str):
            return copy
        check_time()
        target = as_schema(follow(root, path_of(reference)))
        if target is not None and id(target) not in within and depth < _MAX_DEPTH:
            if id(target) not in sizes:
                sizes[id(target)] = len(json.dumps(target))
            if sizes[id(target)] <= room:
                room -= sizes[id(target)]
                del copy["$ref"]
                return merged(copy, expand(target, (*within, id(target)), depth + 1))
        remaining.append(reference)
        return copy

    return expand(root, (id(root),), 0), _definitions(root, remaining)


def _definitions(root: Schema, references: list[str]) -> Schema:
    """Those that `references` lead to, directly or not, each under its path in `root`."""
    found: Schema = {}

    def collect(node: Any) -> None:
        if isinstance(node, dict):
            if isinstance(reference := node.get("$ref"), str):
                references.append(reference)
            _mapped(node, collect)

    while references:
        if (path := path_of(references.pop())) is None:  # An anchor or an id, which any of them may have.
            return found | {keyword: root[keyword] for keyword in _DEFINITIONS if keyword in root}
        if len(path) < 2 or path[0] == "properties" or path[1] in found.get(path[0], ()):
            continue
        if (target := follow(root, path[:2])) is not None:
            found.setdefault(path[0], {})[path[1]] = target
            collect(target)
    return found


def _mapped(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """With `change` applied to the schemas directly within, and without definitions."""
    copy = {}
    for keyword, value in schema.items():
        if keyword in _DEFINITIONS:
            continue
        if keyword in _DATA or not isinstance(value, dict | list):
            copy[keyword] = value
        elif isinstance(value, list):
            copy[keyword] = list(map(change, value))
        else:
            copy[keyword] = {name: change(part) for name, part in value.items()} if keyword in _MAPS else change(value)
    return copy
