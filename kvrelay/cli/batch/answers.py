"""What a server's answer means for the line that got it. It does no I/O."""

from contextlib import suppress
from enum import Enum, auto
from typing import Any

import msgspec

from kvrelay.benchmarks.harness.client.endpoint import Answer
from kvrelay.benchmarks.harness.client.stream import server_message
from kvrelay.core.errors import StartupError

_DEFAULT_WAIT_S = 1.0
_SHORTEST_WAIT_S = 0.01
_LONGEST_WAIT_S = 300.0


class Meaning(Enum):
    FINAL = auto()  # A reply, or a refusal that would only be repeated.
    BUSY = auto()  # Send it again later, however often that takes.
    FAULT = auto()  # The server is down, or this request makes it fail.


def meaning_of(answer: Answer) -> Meaning:
    """Raises if every other line would get the same refusal."""
    if answer.status in (401, 402, 403, 407):
        raise StartupError(str(answer.refusal))
    if 300 <= answer.status < 400:
        raise StartupError(f"The server answers with a redirect (HTTP {answer.status}). Check --url.")
    if answer.headers.get("x-should-retry") == "false":
        return Meaning.FINAL
    if answer.status == 429:
        return Meaning.BUSY
    return Meaning.FAULT if answer.status >= 500 or answer.status in (408, 409) else Meaning.FINAL


def asked_wait_s(answer: Answer) -> float:
    for header, unit_s in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (wait_s := float(answer.headers[header]) * unit_s) >= 0:
                return max(_SHORTEST_WAIT_S, min(_LONGEST_WAIT_S, wait_s))
    return _DEFAULT_WAIT_S


def body_of(answer: Answer) -> dict[str, Any]:
    """A refusal that is not JSON, such as a proxy's page, is given OpenAI's shape."""
    try:
        return msgspec.json.decode(answer.body, type=dict[str, Any])
    except (ValueError, RecursionError):
        if answer.status == 200:
            raise StartupError("The server's reply is not a JSON object. Check --url.") from None
        return {"error": {"message": server_message(answer.body)}}


def error_code(status: int, body: dict[str, Any]) -> str:
    match body:
        case {"error": {"code": str(code)}} | {"error": {"type": str(code)}}:
            return code
    return f"http_{status}"
