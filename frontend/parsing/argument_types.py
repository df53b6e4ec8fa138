"""Flattens a tool's JSON schema into alternatives that each have one type.

Clients send schemas that nothing has checked, so a part that makes no sense is read as saying nothing.
"""

from collections.abc import Iterable
from typing import Any

from kvrelay.frontend.schemas.normal_form import TYPE_ALIASES, spelled_out
from kvrelay.frontend.schemas.numbers import is_number, is_within
from kvrelay.frontend.schemas.pointers import follow, path_of

# One alternative: a single "type", with no references or choices at its top level. A combining keyword
# that is still there marks something which flattening could not express.
Branch = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
_NAMES = {name: name for name in (*TYPES, "integer")} | TYPE_ALIASES
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_MAX_DEPTH = 32
_MAX_STEPS = 20_000


class _TooComplexError(Exception):
    pass


def type_of(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "integer" if isinstance(value, int) or value.is_integer() else "number"
    names: dict[type, str] = {str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def properties_of(branch: Branch) -> dict[str, Any]:
    properties = branch.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(branch: Branch) -> list[str]:
    return [key for key in _listed(branch.get("required")) if isinstance(key, str)]


def undeclared_of(branch: Branch) -> list[object]:
    """The schemas, one of which holds for the value of a key that is not among `properties`."""
    patterns = branch.get("patternProperties")
    nodes = [*(patterns.values() if isinstance(patterns, dict) else ()), branch.get("additionalProperties", True)]
    return [node for node in nodes if node is not False]


def may_meet(value: Any, branch: Branch) -> bool:
    """By the keywords at the top of `branch`. A pattern is not tried, since it could take any time."""
    kind = type_of(value)
    if branch["type"] != kind and (branch["type"], kind) != ("number", "integer"):
        return False
    if "const" in branch:
        return bool(branch["const"] == value)
    if kind not in _COUNTED:
        return not is_number(value) or is_within(value, branch)
    counts = {"minimum": branch.get(f"min{_COUNTED[kind]}"), "maximum": branch.get(f"max{_COUNTED[kind]}")}
    return is_within(len(value), counts) and (kind != "object" or value.keys() >= set(required_of(branch)))


class Schema:
    def __init__(self, root: dict[str, Any] | None) -> None:
        self.root = root or {}
        self._steps = 0
        self._known: dict[int, tuple[object, list[Branch]]] = {}  # Holding the node keeps its id from being reused.

    def arguments(self) -> list[Branch]:
        return [branch for branch in self.branches(self.root) if branch["type"] == "object"]

    def branches(self, node: object) -> list[Branch]:
        if id(node) not in self._known:
            self._steps = 0
            try:
                found = self._flatten(node, 0)
            except _TooComplexError:
                found = [{}]
            self._known[id(node)] = node, [typed for branch in found for typed in _with_type(branch)]
        return self._known[id(node)][1]

    def member(self, parents: Iterable[Branch], key: str) -> list[Branch]:
        """What `key` of an object may be. Empty if nothing declares it."""
        return self._union(
            node
            for parent in parents
            for node in ([properties_of(parent)[key]] if key in properties_of(parent) else undeclared_of(parent))
        )

    def item(self, parents: Iterable[Branch], index: int) -> list[Branch]:
        """What element `index` of an array may be. Empty if nothing declares it."""

        def node(parent: Branch) -> object:
            leading = _listed(parent.get("prefixItems")) or _listed(parent.get("items"))
            return leading[index] if index < len(leading) else parent.get("items")

        return self._union(map(node, parents))

    def _union(self, nodes: Iterable[object]) -> list[Branch]:
        distinct = {id(node): node for node in nodes if isinstance(node, dict)}
        return [branch for node in distinct.values() for branch in self.branches(node)]

    def _spend(self, steps: int, depth: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or depth > _MAX_DEPTH:
            raise _TooComplexError

    def _flatten(self, node: object, depth: int) -> list[Branch]:
        self._spend(1, depth)
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        own = {key: value for key, value in node.items() if key not in _NOTES}
        factors: list[list[Branch]] = []  # A value meets one branch of each.
        declared = own.pop("type", None)
        names = [_NAMES[name] for name in _listed(declared) or [declared] if isinstance(name, str) and name in _NAMES]
        if names:
            factors.append([{"type": name} for name in names])
        if "const" in own:
            value = own.pop("const")
            factors.append([{"type": type_of(value), "const": value}])
        if values := _listed(own.pop("enum", None)):
            factors.append([{"type": type_of(value), "const": value} for value in values])
        if (target := follow(self.root, path_of(own.get("$ref")))) is not None:
            del own["$ref"]
            factors.append(self._flatten(target, depth + 1))
        factors += [self._flatten(part, depth + 1) for part in _listed(own.pop("allOf", None))]
        for keyword in ("anyOf", "oneOf"):
            if parts := _listed(own.pop(keyword, None)):
                factors.append([branch for part in parts for branch in self._flatten(part, depth + 1)])
        found = [own]
        for factor in factors:
            self._spend(len(found) * len(factor), depth)
            found = [both for one in found for other in factor if (both := _intersect(one, other)) is not None]
        return found


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _with_type(branch: Branch) -> list[Branch]:
    if isinstance(branch.get("const"), list | dict):
        return [branch | spelled_out(branch["const"])]
    if "type" in branch:
        return [branch]
    implied = ("object",) if "properties" in branch else ("array",) if "items" in branch else TYPES
    return [branch | {"type": name} for name in implied]


def _intersect(one: Branch, other: Branch) -> Branch | None:
    both = one | other
    for keyword in one.keys() & other.keys():
        if one[keyword] == other[keyword]:
            continue
        if keyword == "type" and {one["type"], other["type"]} == {"integer", "number"}:
            both["type"] = "integer"
        elif keyword in ("type", "const"):
            return None
        elif keyword == "required":
            both[keyword] = required_of(one) + required_of(other)
        elif keyword == "properties":
            first, second = properties_of(one), properties_of(other)
            shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
            both[keyword] = first | second | shared
        else:
            both["allOf"] = [one, other]
    for closed in (one, other):
        if closed.get("additionalProperties", True) is not True and properties_of(closed) != properties_of(both):
            both["allOf"] = [one, other]
    return both
