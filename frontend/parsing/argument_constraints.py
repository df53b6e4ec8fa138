"""Holds arguments to a tool's schema in formats that do not write them as one JSON object.

A constraint may admit less than the schema does (keys come in one order, recursion is cut short) but
never more. None stands for a part that no value can meet.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from json import dumps

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.constraints import Constraint, Grammar, Json, OneOf, Regex, Repeat, Series, optional
from kvrelay.frontend.parsing.json_calls import json_arguments
from kvrelay.frontend.parsing.schema_rewrites import standalone
from kvrelay.frontend.parsing.schemas import TYPES, Branch, Schema, properties_of, required_of
from kvrelay.frontend.parsing.tools import Tool

Member = Callable[[Constraint, object], Constraint | None]  # From a key and its value's schema.

_COMBINING = ("$ref", "$dynamicRef", "allOf", "oneOf", "not", "if", "const")
_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
        "unevaluatedProperties",
    ),
}
_INTEGER = "-?(?:0|[1-9][0-9]*)"
NUMBER = _INTEGER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?"
_SCALARS: dict[str, Constraint] = {
    "integer": Regex(_INTEGER),
    "number": Regex(NUMBER),
    "boolean": OneOf("true", "false"),
    "null": "null",
}
_ANY_KEY = Regex("[A-Za-z_][A-Za-z0-9_]*")
# Matches nothing, but ends a lexeme. Without one after each member, the grammar needs a lexeme for every
# run of optional members, and its size is quadratic in their number.
BREAK = Grammar('start: ""')
_MAX_REENTRIES = 3  # How often a recursive schema may occur inside itself.
_MAX_DEPTH = 24
_MAX_VALUES = 5_000


def keywords_of(branch: Branch) -> list[str]:
    """The keywords that restrict a value beyond its type."""
    found = [keyword for keyword in (*_COMBINING, *_KEYWORDS.get(branch["type"], ())) if keyword in branch]
    return [keyword for keyword in found if keyword != "uniqueItems" or branch[keyword]]


def takes_any_keys(branch: Branch) -> bool:
    """Whether an object is a map. Empty `properties` alone is how clients declare that there are no keys."""
    others = branch.get("additionalProperties", "properties" not in branch)
    return others is not False and not properties_of(branch) and not required_of(branch)


def takes_anything(branches: Sequence[Branch]) -> bool:
    return {branch["type"] for branch in branches if not keywords_of(branch)} >= set(TYPES)


def any_of(parts: Sequence[Constraint | None]) -> Constraint | None:
    possible = [part for part in parts if part is not None]
    return OneOf(*possible) if len(possible) > 1 else next(iter(possible), None)


class ArgumentConstraints:
    """The parts of one tool's constraint that do not depend on how a format spells them."""

    def __init__(self, tool: Tool, format_name: str, key: re.Pattern[str]) -> None:
        self.tool = tool
        self.schema = Schema(json_arguments(tool).schema)
        self._format_name = format_name
        self._key = key  # What the format's parser can read as a key.
        self._open: Counter[int] = Counter()
        self._copies = 1  # How often the value being built occurs in the whole constraint.
        self._num_values = 0

    def error(self, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f"The schema of tool {self.tool.name!r} {reason}.", param="tools")

    def cannot_enforce(self, keyword: str) -> None:
        """A tool that is not strict goes without."""
        if self.tool.strict:
            raise self.error(
                f"uses {keyword!r} in a way that this model's tool-call format ({self._format_name}) cannot enforce. "
                "Remove it, or set 'strict' to false"
            )

    def enforces(self, branch: Branch, *keywords: str) -> None:
        """Declares the only keywords of `branch` that the caller will enforce."""
        for keyword in keywords_of(branch):
            if keyword not in keywords:
                self.cannot_enforce(keyword)

    def bounds(self, branch: Branch, least: str, most: str) -> tuple[int, int | None]:
        for keyword in (least, most):
            if type(value := branch.get(keyword, 0)) is not int or value < 0:
                raise self.error(f"has a {keyword!r} that is not a non-negative integer")
        return branch.get(least, 0), branch.get(most)

    def json(self, node: object) -> Constraint:
        """`node` written as JSON. A plain scalar is spelled out, since text costs a grammar far less than a value."""
        branches = self.schema.branches(node)
        if branches and all(
            branch["type"] in _SCALARS and keywords_of(branch) in ([], ["const"]) for branch in branches
        ):
            return OneOf(*(dumps(b["const"]) if "const" in b else _SCALARS[b["type"]] for b in branches))
        return Json(standalone(node, self.schema.root) if isinstance(node, dict) else {})

    def arguments(self, member: Member, separator: str = "", *, sort: bool = False) -> Constraint:
        branches = self.schema.arguments()
        if len(branches) > 1:  # A parser types each value as it comes, before it can know the alternative.
            self.cannot_enforce("oneOf" if "oneOf" in self.schema.root else "anyOf")
        found = any_of([self.members(branch, member, separator, sort=sort) for branch in branches])
        if found is None:
            raise self.error(f"admits no arguments that this model's tool-call format ({self._format_name}) can write")
        return found

    def nested(self, node: object, value: Callable[[Branch], Constraint | None]) -> Constraint | None:
        """Any branch of `node`, for a `value` that may come back here for the parts of an array or object."""
        self._num_values += self._copies
        if self._num_values > _MAX_VALUES or self._open.total() > _MAX_DEPTH:
            raise self.error(f"is too large for this model's tool-call format ({self._format_name})")
        if self._open[id(node)] == _MAX_REENTRIES:
            return None
        self._open[id(node)] += 1
        found = any_of([value(branch) for branch in self.schema.branches(node)])
        self._open[id(node)] -= 1
        return found

    def members(self, branch: Branch, member: Member, separator: str = "", *, sort: bool = False) -> Constraint | None:
        """An object's declared keys, or any keys if it declares none."""
        self.enforces(branch, "properties", "required", "additionalProperties")
        required = required_of(branch)
        others = branch.get("additionalProperties", True)
        schemas = properties_of(branch) | {key: others for key in required if key not in properties_of(branch)}
        if takes_any_keys(branch):
            return self._repeated(lambda: member(_ANY_KEY, others), separator, 0, None)
        parts = []
        for key in sorted(schemas, key=str.lower) if sort else schemas:
            if not (key and key == key.strip() and self._key.fullmatch(key)):
                self.cannot_enforce(f"properties.{key}")
            elif (part := member(key, schemas[key])) is not None:
                parts.append((Series(part, BREAK), key in required))
            elif key in required:
                return None
        if not separator or not parts:
            return Series(BREAK, *(part if is_required else optional(part) for part, is_required in parts))
        some = _at_least_one(parts, separator)
        return Series(BREAK, some if any(is_required for _, is_required in parts) else optional(some))

    def items(
        self, branch: Branch, item: Callable[[object], Constraint | None], separator: str = ""
    ) -> Constraint | None:
        self.enforces(branch, "minItems", "maxItems", *([] if isinstance(branch.get("items"), list) else ["items"]))
        least, most = self.bounds(branch, "minItems", "maxItems")
        return self._repeated(lambda: item(branch.get("items", True)), separator, least, most)

    def _repeated(
        self, build: Callable[[], Constraint | None], separator: str, least: int, most: int | None
    ) -> Constraint | None:
        if most is not None and most < least:
            return None
        copies = self._copies
        self._copies *= 2 if separator else 1
        part = build()
        self._copies = copies
        if part is None or most == 0:
            return None if least else ""
        if not separator:
            return Repeat(part, least, most)
        some = Series(part, Repeat(Series(separator, part), max(least - 1, 0), most and most - 1))
        return some if least else optional(some)


def _at_least_one(parts: Sequence[tuple[Constraint, bool]], separator: str) -> Constraint:
    """Halving keeps the size near linear, where a case for each possible first part would be quadratic."""
    if len(parts) == 1:
        return parts[0][0]
    head, tail = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    rest = [Series(separator, part) if is_required else optional(Series(separator, part)) for part, is_required in tail]
    from_head = Series(_at_least_one(head, separator), *rest)
    return (
        from_head if any(is_required for _, is_required in head) else OneOf(from_head, _at_least_one(tail, separator))
    )
