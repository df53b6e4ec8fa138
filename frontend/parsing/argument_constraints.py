"""Constrains arguments to a tool's schema, for formats that do not write them as one JSON object.

A constraint may admit more than the schema does, since a strict tool's calls are checked when they end.
None stands for a part that no value can meet.

The lexer is greedy, so two alternatives that begin alike must be cut into lexemes alike, or the longer lexeme
silences the other. Where a union's alternatives might not be, they are merged.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from json import dumps

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.grammars import GrammarError
from kvrelay.frontend.constraints import (
    AnyOrder,
    Constraint,
    Except,
    Json,
    OneOf,
    Quoted,
    Regex,
    Repeat,
    Series,
    optional,
)
from kvrelay.frontend.parsing.argument_types import TYPES, Branch, Schema, properties_of, required_of, undeclared_of
from kvrelay.frontend.parsing.json_calls import arguments_schema
from kvrelay.frontend.parsing.tools import Tool
from kvrelay.frontend.schemas.normal_form import BOUNDS, normalized

Member = Callable[[Constraint, object], Constraint | None]  # From a key and its value's schema.

_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": (*BOUNDS, "multipleOf"),
    "number": (*BOUNDS, "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
}
_INTEGER = "-?(?:0|[1-9][0-9]*)"
NUMBER = _INTEGER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?"
_SCALARS: dict[str, Constraint] = {
    "integer": Regex(_INTEGER),
    "number": Regex(NUMBER),
    "boolean": OneOf("true", "false"),
    "null": "null",
}
_PYTHON_CONSTANTS = {"boolean": (True, False), "null": (None,)}  # Templates write them so, and models follow.
_UNREADABLE_KEY = Regex(r"""|[\s"'](?s:.*)|(?s:.*)\s""")
_MAX_MEMBERS = 50_000  # Of one object, in all its alternatives.
# A part past one of these limits takes any value.
_MAX_REENTRIES = 3  # How often a recursive schema is expanded inside itself.
_MAX_DEPTH = 16
_MAX_VALUES = 500
_MAX_COPIES = 64  # An array's bounds are held by copies of its item.


def keywords_of(branch: Branch) -> list[str]:
    """The keywords that a grammar holds a value to, beyond its type."""
    return [keyword for keyword in ("const", *_KEYWORDS.get(branch["type"], ())) if keyword in branch]


def takes_anything(branches: Sequence[Branch]) -> bool:
    return {branch["type"] for branch in branches if not keywords_of(branch)} >= set(TYPES)


def is_plain_scalar(branch: Branch) -> bool:
    """Whether it is spelled out as text, which costs a grammar far less than a JSON value."""
    return branch["type"] in _SCALARS and keywords_of(branch) in ([], ["const"])


def any_of(parts: Sequence[Constraint | None]) -> Constraint | None:
    possible = [part for part in parts if part is not None]
    return OneOf(*possible) if len(possible) > 1 else next(iter(possible), None)


class ArgumentConstraints:
    """The parts of one tool's constraint that do not depend on how a format spells them."""

    def __init__(self, tool: Tool, format_name: str, key: re.Pattern[str], *, omits_nulls: bool = False) -> None:
        self.tool = tool
        try:
            self.schema = Schema(normalized(arguments_schema(tool)))
        except GrammarError as error:
            raise self.error(f"cannot be enforced: {error}") from None
        self._format_name = format_name
        self._key = key  # What the format's parser can read as a key.
        self._omits_nulls = omits_nulls  # The model leaves out a null, and the parser puts it back.
        self._open: Counter[int] = Counter()
        self._copies = 1  # How often the value being built occurs in the whole constraint.
        self._num_values = 0

    def error(self, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f"The schema of tool {self.tool.name!r} {reason}.", param="tools")

    def bounds(self, branch: Branch, least: str, most: str) -> tuple[int, int | None]:
        for keyword in (least, most):
            if type(value := branch.get(keyword, 0)) is not int or value < 0:
                raise self.error(f"has a {keyword!r} that is not a non-negative integer")
        return branch.get(least, 0), branch.get(most)

    def json(self, branches: Sequence[Branch]) -> Constraint | None:
        """Any of `branches`, written as JSON."""
        if self.tool.grammar and branches:
            return Quoted(self.tool.grammar)
        words = [
            str(value)
            for branch in branches
            for value in _PYTHON_CONSTANTS.get(branch["type"], ())
            if branch.get("const", value) is value
        ]
        if all(map(is_plain_scalar, branches)):
            return any_of([*(dumps(b["const"]) if "const" in b else _SCALARS[b["type"]] for b in branches), *words])
        schema = {} if takes_anything(branches) else {"anyOf": list(branches)} if branches[1:] else branches[0]
        return any_of([Json(schema | {"$defs": self.schema.root.get("$defs", {})}), *words])

    def arguments(self, member: Member, separator: str = "") -> Constraint:
        if (found := self.members(self.schema.arguments(), member, separator)) is None:
            raise self.error(f"admits no arguments that this model's tool-call format ({self._format_name}) can write")
        return found

    def nested(
        self, node: object, value: Callable[[list[Branch]], Constraint | None], anything: Constraint
    ) -> Constraint | None:
        """`node`, for a `value` that may come back here for the parts of an array or object."""
        branches = self.schema.branches(node)
        self._num_values += self._copies
        is_too_large = self._num_values > _MAX_VALUES or self._open.total() > _MAX_DEPTH
        has_parts = any(branch["type"] in ("array", "object") for branch in branches)
        name = id(node) if len(branches) != 1 else id(branches[0].get("properties", node))
        if takes_anything(branches) or (has_parts and (is_too_large or self._open[name] == _MAX_REENTRIES)):
            return anything
        self._open[name] += 1
        found = value(branches)
        self._open[name] -= 1
        return found

    def members(self, branches: Sequence[Branch], member: Member, separator: str = "") -> Constraint | None:
        """The members of an object that is any of `branches`."""
        objects = [branch for branch in branches if branch["type"] == "object"]
        schemas: dict[str, list[object]] = {}
        for branch in objects:
            for key, schema in _declared(branch).items():
                schemas.setdefault(key, []).append(schema)
        if len(objects) * len(schemas) > _MAX_MEMBERS:
            raise self.error(f"is too large for this model's tool-call format ({self._format_name})")
        # Each alternative keeps its own tag. Any other key takes what it takes in any of them.
        tags = {key for key, nodes in schemas.items() if objects[1:] and all(map(self._is_constant, nodes))}
        shared = {key: self._member(member, key, _union(nodes)) for key, nodes in schemas.items()}

        def one(branch: Branch) -> Constraint | None:
            declared, undeclared = _declared(branch), undeclared_of(branch)
            parts = {
                key: self._member(member, key, declared[key]) if key in tags and key in declared else shared[key]
                for key in (schemas if undeclared else declared)
            }
            required = {key for key in required_of(branch) if not self._may_omit(key, declared[key])}
            if any(parts[key] is None for key in required):
                return None
            any_key = Except(Regex(self._key.pattern), OneOf(_UNREADABLE_KEY, *schemas))
            return AnyOrder(
                tuple(part for key, part in parts.items() if part is not None and key in required),
                tuple(part for key, part in parts.items() if part is not None and key not in required),
                member(any_key, _union(undeclared)) if undeclared else None,
                # Unless the schema asks for such keys, a model that misspells a required one is still put right.
                others_wait=not branch.keys() & {"additionalProperties", "patternProperties"},
                separator=separator,
            )

        return any_of(list(map(one, objects)))

    def items(
        self, branches: Sequence[Branch], item: Callable[[object], Constraint | None], separator: str = ""
    ) -> Constraint | None:
        """The items of an array that is any of `branches`."""
        arrays = [branch for branch in branches if branch["type"] == "array"]
        if not arrays:
            return None
        array, leading = arrays[0], _leading(arrays[0])
        if arrays[1:] or len(leading) > _MAX_DEPTH:
            nodes = [node for array in arrays for node in (*_leading(array), array.get("items", True))]
            array, leading = {"items": _union(nodes)}, []
        least, most = self.bounds(array, "minItems", "maxItems")
        if most is not None and most < least:
            return None
        leading = leading[:most]
        after = max(least - len(leading), 0), None if most is None else most - len(leading)
        found = self._repeated(lambda: item(array.get("items", True)), separator, *after, follows=bool(leading))
        for index, node in reversed(list(enumerate(leading))):
            part = item(node)
            found = None if part is None or found is None else Series(separator if index else "", part, found)
            if index >= least:
                found = "" if found is None else optional(found)
        return found

    def _repeated(
        self, build: Callable[[], Constraint | None], separator: str, least: int, most: int | None, *, follows: bool
    ) -> Constraint | None:
        if most == 0:
            return ""
        copies = self._copies
        if copies * (most or least) > _MAX_COPIES:
            least, most = min(least, 1), None
        self._copies *= max(most or least, 2 if separator else 1)
        part = build()
        self._copies = copies
        if part is None:
            return None if least else ""
        if follows or not separator:
            return Repeat(Series(separator, part), least, most)
        some = Series(part, Repeat(Series(separator, part), max(least - 1, 0), most and most - 1))
        return some if least else optional(some)

    def _member(self, member: Member, key: str, schema: object) -> Constraint | None:
        return member(key, schema) if self._is_writable(key) else None

    def _is_writable(self, key: str) -> bool:
        return bool(key and key == key.strip() and self._key.fullmatch(key))

    def _is_constant(self, node: object) -> bool:
        return all("const" in b and b["type"] not in ("array", "object") for b in self.schema.branches(node))

    def _may_omit(self, key: str, schema: object) -> bool:
        """Whether a call goes without a key that its schema requires."""
        if self._omits_nulls and schema is not True and any(b["type"] == "null" for b in self.schema.branches(schema)):
            return True
        return not self.tool.strict and not self._is_writable(key)


def _declared(branch: Branch) -> dict[str, object]:
    return dict.fromkeys(required_of(branch), _union(undeclared_of(branch))) | properties_of(branch)


def _leading(array: Branch) -> list[object]:
    return array["prefixItems"] if isinstance(array.get("prefixItems"), list) else []


def _union(nodes: Sequence[object]) -> object:
    return nodes[0] if len(nodes) == 1 else {"anyOf": list(nodes)} if nodes else False
