"""Reads a value that stands between tags with no quoting, so that only the schema can tell `2` from `"2"`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvrelay.frontend.parsing.argument_types import TYPES, Branch, may_meet
from kvrelay.frontend.parsing.calls import CallParser
from kvrelay.frontend.parsing.literals import escape, read_literal
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tape import MalformedError

# The characters that a literal of each type can begin with.
FIRST_CHARACTERS = {
    "string": "\"'",
    "integer": "+-.0123456789",
    "number": "+-.0123456789",
    "boolean": "tTfF",
    "null": "nN",
    "array": "[(",
    "object": "{",
}
_TYPE_BY_FIRST = {'"': "string", "t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object"}
_PYTHON_CONSTANTS = ("True", "False", "None")  # What Jinja writes for these.


@dataclass(frozen=True, slots=True)
class Expected:
    """A value is read as a literal if it is one of these types. Otherwise it is text."""

    types: frozenset[str] = frozenset()
    text_is_valid: bool = False  # So only the usual spelling makes a literal: `007` and `NONE` stay text.
    texts: frozenset[str] = frozenset()  # Members of an enum, which stay text whatever they look like.
    branches: Sequence[Branch] = ()  # If text is valid, what tells `12` from `"12"` where the types cannot.

    @staticmethod
    def of(branches: Iterable[Branch]) -> "Expected":
        branches = list(branches)
        types = {branch["type"] for branch in branches}
        if not types or "string" in types:
            texts = (branch["const"].strip() for branch in branches if isinstance(branch.get("const"), str))
            return Expected(
                frozenset(types - {"string"}), text_is_valid=True, texts=frozenset(texts), branches=branches
            )
        return Expected(frozenset(types | {"null"}))

    def admits(self, literal: str, written: str) -> bool:
        kind = _TYPE_BY_FIRST.get(literal[0], "number")
        if written in self.texts:
            return False
        if self.text_is_valid and kind not in ("array", "object") and written not in (literal, *_PYTHON_CONSTANTS):
            return False
        if self._is_only_valid_as_text(literal, written):
            return False
        if kind == "number" and "integer" in self.types and not literal.partition(".")[2].strip("0"):
            return "-" not in literal[1:] or "number" in self.types
        return kind in self.types

    def _is_only_valid_as_text(self, literal: str, written: str) -> bool:
        if not any(may_meet(written, branch) for branch in self.branches):
            return False
        try:
            value = json.loads(literal)
        except (ValueError, RecursionError):  # Too long a number, or too deep.
            return False
        return not any(may_meet(value, branch) for branch in self.branches)


TEXT = Expected()
LITERAL = Expected(frozenset(TYPES))


@dataclass(frozen=True, slots=True)
class Ending:
    """Nothing is escaped, so `closer` ends a value only where the markers of one of `paths` follow it."""

    closer: str
    paths: Sequence[Sequence[str]]
    frame: str = ""  # Belongs to the tags, once on each side of the value.


def read_raw_value(reply: CallParser, expected: Expected, ending: Ending) -> Reading[None]:
    """Reads up to and including the closer. Text is streamed. A literal waits until it is known to be one."""
    tape = reply.tape
    if ending.frame:
        yield from tape.accept(ending.frame)
    tape.settle()
    if expected.types and (yield from _read_as_literal(reply, expected, ending)):
        return
    reply.arguments('"')
    closers = ending.frame + ending.closer, ending.closer
    while marker := (yield from tape.until(*closers, emit=lambda text: reply.arguments(escape(text)))):
        if (yield from tape.ahead(ending.paths)):
            reply.arguments('"')
            return
        reply.arguments(escape(marker))
    tape.settle()
    raise MalformedError


def _read_as_literal(reply: CallParser, expected: Expected, ending: Ending) -> Reading[bool]:
    """Consumes nothing unless it succeeds."""
    tape = reply.tape
    start = tape.position
    yield from tape.spaces()
    first = yield from tape.peek()
    # A failed attempt can run on through later values. The allowance keeps all attempts together linear.
    if first and reply.num_reread <= 4 * start + 2**16 and any(first in FIRST_CHARACTERS[t] for t in expected.types):
        pieces: list[str] = []
        try:
            yield from read_literal(tape, pieces.append)
        except MalformedError:
            pass
        else:
            literal = "".join(pieces)
            closed = [(ending.closer, *path) for path in ending.paths]
            if expected.admits(literal, tape.since(start).strip()) and (yield from tape.ahead(closed)):
                yield from tape.skip(ending.closer)
                reply.arguments(literal)
                return True
    reply.num_reread += tape.position - start
    tape.rewind(start)
    return False
