"""What a reply may look like, as a small tree over its text.

Markers are ordinary text here, whether or not the tokenizer has a special token for them. A stop
token never appears: it is allowed exactly where the whole constraint is met.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class Json:
    """One JSON value that meets `schema`, with bounded whitespace inside it and none around it."""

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
    """Free text, which may end the reply. If `trigger` appears in it, `then` must follow and end the reply."""

    trigger: str
    then: "Constraint"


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
Constraint = str | Regex | Json | Grammar | Until | Triggered | Repeat | Series | OneOf


def optional(part: Constraint) -> Constraint:
    return Repeat(part, 0, 1)
