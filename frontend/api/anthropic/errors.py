"""Anthropic's error shape."""

import re
from typing import Any

from kvrelay.core.errors import ContextLengthError, RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_LIMIT_AND_SIZE = re.compile(r"length is (\d+) tokens, and the prompt has (?:at least )?(\d+)")


def error_body(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = _overflow(str(error)) if isinstance(error, ContextLengthError) else str(error)
    problem: dict[str, Any] = {"type": kind, "message": message}
    if error.param == "thread":  # The SDK's tool runner asks for one. With this code, it goes on without.
        problem["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": problem}


def _overflow(message: str) -> str:
    """In Anthropic's words, which are how agents know to compact their history."""
    if numbers := _LIMIT_AND_SIZE.search(message):
        return f"prompt is too long: {numbers[2]} tokens > {int(numbers[1]) - 1} maximum"
    return f"prompt is too long. {message}"
