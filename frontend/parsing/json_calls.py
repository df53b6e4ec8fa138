"""Calls whose arguments are a JSON object, bare or inside `{"name": ..., "arguments": ...}`."""

import json
from collections.abc import Sequence
from typing import Any

from kvrelay.frontend.chat_request import CUSTOM_ARGUMENT, custom_parameters
from kvrelay.frontend.constraints import JSON_SPACE, Constraint, Json, Quoted, Regex, Series, optional
from kvrelay.frontend.parsing.calls import CallParser, any_call, one_or_more
from kvrelay.frontend.parsing.literals import JSON, Emit, quote, read_literal
from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tape import MalformedError, Tape
from kvrelay.frontend.parsing.tools import Tool

_SPACE = optional(Regex(JSON_SPACE))
_FIELDS = tuple(mark + key + mark for key in ("name", "arguments", "parameters", "id", "type") for mark in "\"'")


def read_arguments(tape: Tape, emit: Emit, *closers: str, keys: list[str] | None = None) -> Reading[None]:
    """An object. `null`, or nothing before one of `closers`, means no arguments."""
    yield from tape.spaces()
    first = yield from tape.peek()
    if first == "{":
        yield from read_literal(tape, emit, keys=keys)
    elif first == '"':
        emit(_decode_object((yield from _read_string(tape)), keys))
    elif marker := (yield from tape.accept("null", *closers)):
        if marker in closers:
            tape.rewind(tape.position - len(marker))
        emit("{}")
    else:
        raise MalformedError


def _decode_object(text: str, keys: list[str] | None) -> str:
    """Models copy the API's habit of wrapping the object in a string."""
    tape = Tape()
    tape.feed(text.strip() or "{}")
    tape.ended = True
    pieces: list[str] = []
    next(read_literal(tape, pieces.append, keys=keys), None)
    if pieces[0] != "{" or tape.at < len(tape.text):
        raise MalformedError
    return "".join(pieces).encode(errors="backslashreplace").decode()  # A lone surrogate goes back to an escape.


def _read_string(tape: Tape) -> Reading[str]:
    yield from tape.spaces()
    if (yield from tape.peek()) not in JSON.quotes:
        raise MalformedError
    pieces: list[str] = []
    yield from read_literal(tape, pieces.append)
    return str(json.loads("".join(pieces)))


def _read_name(reply: CallParser, *, declared_only: bool) -> Reading[str]:
    if declared_only:  # Matching the names lets other text go at its first character that differs.
        return str(json.loads((yield from reply.tape.expect(*map(quote, reply.schemas)))))
    name = yield from _read_string(reply.tape)
    if not name or not name.isprintable():
        raise MalformedError
    return name


def read_envelope(reply: CallParser, *, declared_only: bool = False) -> Reading[None]:
    """Reads from after the opening brace. Arguments that come before the name have to wait for it."""
    tape = reply.tape
    early: list[str] = []
    has_name = has_arguments = False
    while (field := (yield from tape.expect(*_FIELDS, "}"))) != "}":
        key = field[1:-1]
        yield from tape.expect(":")
        if key in ("id", "type"):
            yield from read_literal(tape, lambda _: None)
        elif key == "name" and not has_name:
            reply.start((yield from _read_name(reply, declared_only=declared_only)))
            reply.arguments("".join(early))
            has_name = True
        elif key != "name" and not has_arguments:
            if has_name:
                tape.settle()
            yield from read_arguments(tape, reply.arguments if has_name else early.append)
            has_arguments = True
        else:
            raise MalformedError
        if not (yield from tape.skip(",")):
            if not (yield from tape.accept("}")) and not (has_name and has_arguments):
                raise MalformedError
            break
    if not has_name:
        raise MalformedError
    reply.arguments("" if has_arguments else "{}")


def read_envelopes(reply: CallParser, *, declared_only: bool = False) -> Reading[None]:
    """Reads an array of calls, from after its opening bracket."""
    while True:
        yield from reply.tape.expect("{")
        yield from read_envelope(reply, declared_only=declared_only)
        if not (yield from reply.tape.skip(",")) or (yield from reply.tape.ahead([("]",)])):
            break
    yield from reply.close("]")


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """A tool without `parameters` takes none."""
    if tool.grammar:
        return custom_parameters()
    if tool.parameters is None:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return tool.parameters | {"type": "object"}


def json_arguments(tool: Tool) -> Constraint:
    if tool.grammar:
        return Series("{", _SPACE, quote(CUSTOM_ARGUMENT), _SPACE, ":", _SPACE, Quoted(tool.grammar), _SPACE, "}")
    return Json(arguments_schema(tool))


def envelope(tool: Tool, key: str = "arguments", *, before: str = "", after: str = "") -> Constraint:
    return Series(f'{before}{{"name": {quote(tool.name)}, "{key}": ', json_arguments(tool), "}" + after)


def envelopes(tools: Sequence[Tool], *, parallel: bool) -> Constraint:
    return Series("[", one_or_more(any_call(map(envelope, tools)), ", ", parallel=parallel), "]")
