"""Parses a request's JSON body, within limits that are checked before anything is built.

Two bytes of JSON can become eighty of Python objects, and the parser holds the GIL until it is done.
"""

import json
import re
from typing import Any

from pydantic_core import from_json

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.process.cancellation import stop_if_cancelled

MAX_VALUES = 2**21  # Room for prompts given as token ids.
MAX_STRUCTURES = 2**19  # Objects, arrays and strings, which cost far more than numbers do.
MAX_DIGITS = 1000
MAX_NESTING = 200  # The parser's own.

_PIECE_BYTES = 2**16  # Other threads run between pieces.
_OPENINGS = (b"[", b"{", rb"\u005", rb"\u007")  # The last two begin their escaped forms.
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * (MAX_DIGITS + 1)
_SURROGATE = "a \\u escape is cut short, or is half of a surrogate pair (was a string cut inside an emoji?),"
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(b"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_CAUSES = {  # By the parser's words, since its errors have no type or code.
    "recursion limit exceeded": f"it is nested more than {MAX_NESTING} levels deep",
    "lone leading surrogate in hex escape": _SURROGATE,
    "unexpected end of hex escape": _SURROGATE,
    "expected value": "a value is missing or is not JSON (there is no NaN, Infinity, comment or single quote)",
    "invalid unicode code point": "a string is not UTF-8 text",
}


def load_object(raw: bytes) -> dict[str, Any]:
    try:
        raw = raw if (encoding := json.detect_encoding(raw)) == "utf-8" else raw.decode(encoding).encode()
    except UnicodeDecodeError as error:
        problem = f"begins as {error.encoding} text, and is not that at byte {error.start}"
        raise InvalidRequestError(f"The request body {problem}. Send UTF-8.") from None
    _check_size(raw)
    try:
        data = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        cause, at, place = str(error).partition(" at line ")
        if _CAUSES.get(cause) == _SURROGATE and _has_history(repaired := decode_object(raw) or {}):
            return repaired
        cause = _CAUSES.get(cause, cause) + at + place if raw.strip() else "it is empty"
        raise InvalidRequestError(f"The request body is not valid JSON: {cause}.") from None
    if not isinstance(data, dict):
        raise InvalidRequestError("The request body must be a JSON object.")
    return data


def decode_object(text: str | bytes, *, partial: bool = False) -> dict[str, Any] | None:
    """None for any other text. Half of a surrogate pair becomes U+FFFD. `partial` takes the values that have ended."""
    raw = (text.encode() if isinstance(text, str) else text).replace(b"\\\\", rb"\u005c")
    try:
        value = from_json(_HALF_A_PAIR.sub(rb"\\ufffd", raw), allow_inf_nan=False, allow_partial=partial)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _has_history(body: dict[str, Any]) -> bool:
    """Agents cut a tool's output inside an emoji, and then send it with every later request."""
    turns = body.get("messages") or body.get("input")
    roles = (turn.get("role") for turn in turns if isinstance(turn, dict)) if isinstance(turns, list) else ()
    return any(role in ("assistant", None) for role in roles)


def _check_size(raw: bytes) -> None:
    """Counts punctuation. That inside strings counts too, as some hold JSON that is parsed later."""
    commas = openings = quotes = in_string = 0
    escape = tail = b""
    for start in range(0, len(raw), _PIECE_BYTES):
        stop_if_cancelled()
        piece = raw[start : start + _PIECE_BYTES]
        commas += piece.count(b",")
        openings += sum(map(piece.count, _OPENINGS))
        quotes += piece.count(b'"')
        if openings + quotes // 2 > MAX_STRUCTURES:
            raise InvalidRequestError(
                f"The request body has more than {MAX_STRUCTURES} objects, arrays and strings, with those in its text."
            )
        if commas >= MAX_VALUES:
            raise InvalidRequestError(f"The request body has more than {MAX_VALUES} values, with commas in its text.")

        # Digits in a string are only text.
        piece = (escape + piece).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").split(b'"')
        tail = tail[-MAX_DIGITS:] + b"".join(parts[in_string::2]).translate(_DIGITS_AS_ZEROS)
        in_string = (in_string + len(parts) - 1) % 2
        if _LONG_NUMBER in tail:
            raise InvalidRequestError(f"The request body has a number of more than {MAX_DIGITS} digits.")
