"""What a reply may look like, as a small tree over its text.

Markers are ordinary text here, whether or not the tokenizer has a special token for them. A stop
token never appears: it is allowed exactly where the whole constraint is met.
"""

from dataclasses import dataclass
from typing import Any

JSON_SPACE = r"\x20|\n[\x20\t]{0,32}"  # Matched at most once between two JSON tokens.


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str
    is_unicode: bool = False  # Otherwise \d and \w are ASCII, as in a JSON schema's patterns.


@dataclass(frozen=True, slots=True)
class Json:
    """One JSON value, with bounded whitespace inside it and none around it.

    It meets as much of `schema` as a grammar can hold. For a strict tool, the rest is checked on the finished call.
    """

    schema: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Grammar:
    """A client's grammar, in Lark or GBNF."""

    source: str


@dataclass(frozen=True, slots=True)
class Until:
    """Any text up to and including the first `marker`. The text holds none of `forbidden`."""

    marker: str
    forbidden: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Triggered:
    """Free text, which may end the reply. If `trigger` appears in it, `then` must follow.

    That ends the reply, unless it `repeats`, in which case it starts again.
    """

    trigger: str
    then: "Constraint"
    repeats: bool = False


@dataclass(frozen=True, slots=True)
class Unquoted:
    """A string as it is, then `frame` and the first `closer`. It meets as much of `rule` as a grammar can hold."""

    rule: dict[str, Any] | Regex | Grammar  # A string's schema, or what all of it must match.
    closer: str
    frame: str = ""


@dataclass(frozen=True, slots=True)
class Quoted:
    """A JSON string, whose text meets as much of `rule` as a regex can hold."""

    rule: Regex | Grammar


@dataclass(frozen=True, slots=True)
class Except:
    """The texts of `part` that are not texts of `excluded`. Neither may hold JSON, a grammar or an `AnyOrder`."""

    part: "Constraint"
    excluded: "Constraint"
    at_start: bool = False  # Nor begin with one.


@dataclass(frozen=True, slots=True)
class AnyOrder:
    """All of `required` and any of `optional`, once each, and `others` as often as it likes.

    Only the first 64 parts are counted. Later ones may be missing, or come twice. No part may be empty.
    """

    required: tuple["Constraint", ...] = ()
    optional: tuple["Constraint", ...] = ()
    others: "Constraint | None" = None
    others_wait: bool = False  # Until all of `required` have come.
    separator: str = ""


@dataclass(frozen=True, slots=True)
class Checked:
    """`part`, for a reply whose end will be checked against `expectations`. If it could not be, that is refused now."""

    part: "Constraint"
    expectations: tuple["Expectation", ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    part: "Constraint"
    least: int = 0
    most: int | None = None


@dataclass(frozen=True, slots=True, init=False)
class Series:
    parts: tuple["Constraint", ...]

    def __init__(self, *parts: "Constraint") -> None:
        object.__setattr__(self, "parts", parts)


@dataclass(frozen=True, slots=True, init=False)
class OneOf:
    parts: tuple["Constraint", ...]

    def __init__(self, *parts: "Constraint") -> None:
        object.__setattr__(self, "parts", parts)


# A string stands for exactly that text, and may be empty.
Constraint = (
    str
    | Regex
    | Json
    | Grammar
    | Until
    | Triggered
    | Unquoted
    | Quoted
    | Except
    | AnyOrder
    | Checked
    | Repeat
    | Series
    | OneOf
)
Expectation = Json | Regex | Grammar


@dataclass(frozen=True, slots=True)
class Sample:
    """A finished text, and what it should be."""

    expectation: Expectation
    text: str


@dataclass(frozen=True, slots=True)
class Compiled:
    """A constraint as workers get it."""

    grammar: str
    first_tokens: bytes | None  # A mask of those that can begin its text. None if the text may be empty.


def optional(part: Constraint) -> Constraint:
    return Repeat(part, 0, 1)
