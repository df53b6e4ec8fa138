"""Chooses the shape of an error by the API that was asked."""

from typing import Any

from kvrelay.core.errors import RequestError
from kvrelay.frontend.api.anthropic import errors as anthropic_errors
from kvrelay.frontend.api.openai import errors as openai_errors


def is_anthropic(path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def encode_error(error: RequestError, path: str, request_id: str) -> dict[str, Any]:
    if is_anthropic(path):
        return anthropic_errors.error_body(error) | {"request_id": request_id}
    return openai_errors.error_body(error)
