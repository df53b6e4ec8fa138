"""Reads one JSON-like value and writes it as JSON while it comes.

Models slip between JSON and Python, so both are read: either quote, `True` and `None`, tuples, a trailing
comma, a raw newline in a string. What is written is always valid JSON, or the start of it. Nesting is
kept on a list, so its depth is not limited.
"""

import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from json.encoder import encode_basestring

from kvrelay.frontend.parsing.scanner import Reading
from kvrelay.frontend.parsing.tape import MalformedError, Tape

# It is called as soon as the text that it accounts for has been read, with "" if that adds nothing.
Emit = Callable[[str], object]

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORD = re.compile(r"[A-Za-z0-9_.+-]*")
BARE_KEY = re.compile(r"[^:,{}\[\]<\n]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = {char: "\\" + char for char in '"\\bfnrt'} | {"/": "/", "'": "'", "\n": ""}
_HEX_WIDTHS = {"x": 2, "u": 4, "U": 8}
_AFTER_STRING = ((",",), ("}",), ("]",), (":",))


@dataclass(frozen=True, slots=True)
class Dialect:
    quotes: tuple[str, ...] = ('"', "'", '"""', "'''")
    escapes: bool = True
    bare_keys: bool = False


JSON = Dialect()
quote: Callable[[str], str] = encode_basestring  # As a JSON string.


def escape(text: str) -> str:
    """`text` as it stands inside a JSON string."""
    return encode_basestring(text)[1:-1]


def read_literal(tape: Tape, emit: Emit, dialect: Dialect = JSON, *, keys: list[str] | None = None) -> Reading[None]:
    """Stops right after the value. The outermost object's keys are appended to `keys`, as JSON."""
    closers: list[str] = []
    comma = ""  # Withheld until a value follows it.
    while True:
        opener = yield from tape.skip(*_CLOSERS, *dialect.quotes)
        if opener is None:
            emit(comma + _scalar((yield from tape.take(_WORD))))
        elif opener in _CLOSERS:
            closers.append(_CLOSERS[opener])
            emit(comma + ("{" if opener == "{" else "["))
        else:
            emit(comma + '"')
            yield from _read_string(tape, emit, opener, dialect)

        is_first = opener in _CLOSERS
        while closers:
            may_go_on = is_first or (yield from tape.skip(","))
            if not (yield from tape.skip(closers[-1])):
                break
            emit("}" if closers.pop() == "}" else "]")
            is_first = False
        else:
            return
        if not may_go_on:
            raise MalformedError
        comma = "" if is_first else ", "
        if closers[-1] == "}":
            emit(comma)
            comma = ""
            key = yield from _read_key(tape, emit, dialect)
            if keys is not None and len(closers) == 1:
                keys.append(key)


def _read_key(tape: Tape, emit: Emit, dialect: Dialect) -> Reading[str]:
    pieces: list[str] = []

    def keep(text: str) -> None:
        pieces.append(text)
        emit(text)

    if opener := (yield from tape.accept(*dialect.quotes)):
        keep('"')
        yield from _read_string(tape, keep, opener, dialect)
        yield from tape.expect(":")
    else:
        key = yield from tape.word(BARE_KEY if dialect.bare_keys else _WORD)
        if not (dialect.bare_keys or key.isdigit()):
            raise MalformedError
        yield from tape.expect(":")
        keep(quote(key.rstrip()))
    emit(": ")
    return "".join(pieces)


def _read_string(tape: Tape, emit: Emit, closer: str, dialect: Dialect) -> Reading[None]:
    markers = (closer, "\\") if dialect.escapes else (closer,)
    while marker := (yield from tape.until(*markers, emit=lambda text: emit(escape(text)))):
        if marker != closer:
            emit((yield from _read_escape(tape)))
        elif dialect.escapes or (yield from tape.ahead(_AFTER_STRING)):
            emit('"')
            return
        else:
            emit(escape(marker))
    emit("")
    raise MalformedError


def _read_escape(tape: Tape) -> Reading[str]:
    """A backslash that starts no escape stands for itself, as in a regex or a Windows path."""
    letter = yield from tape.accept(*_ESCAPES, *_HEX_WIDTHS)
    if letter is None:
        return "\\\\"
    if letter in _ESCAPES:
        return _ESCAPES[letter]
    digits = ""
    while len(digits) < _HEX_WIDTHS[letter] and (digit := (yield from tape.accept(*"0123456789abcdefABCDEF"))):
        digits += digit
    if len(digits) < _HEX_WIDTHS[letter] or (code := int(digits, 16)) > sys.maxunicode:
        return "\\\\" + letter + digits
    # Half of a surrogate pair cannot be encoded, so it has to stay an escape.
    return f"\\u{code:04x}" if 0xD800 <= code <= 0xDFFF else escape(chr(code))


def _scalar(word: str) -> str:
    if _NUMBER.fullmatch(word):
        return word
    if constant := _CONSTANTS.get(word.lower()):
        return constant
    with suppress(ValueError):
        return str(int(word, 0 if word.lstrip("+-")[1:2].isalpha() else 10))
    try:
        number = float(word)
    except ValueError:
        raise MalformedError from None
    return repr(number) if math.isfinite(number) else quote(word)  # JSON has no NaN and no Infinity.
