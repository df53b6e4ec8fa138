"""What every request passes through: its id, CORS, the key, and errors in the shape of the API that was called."""

import hashlib
import hmac
import logging
import re
import secrets
from collections.abc import Awaitable, Sequence

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Match, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import AuthenticationError, InvalidRequestError, RequestError
from kvrelay.core.tracebacks import without_messages
from kvrelay.frontend.anthropic import errors as anthropic_errors
from kvrelay.frontend.delivery import JsonResponse
from kvrelay.frontend.openai import errors as openai_errors

logger = logging.getLogger(__name__)

REQUEST_ID = "kvrelay.request_id"  # Its key in the ASGI scope.

_ANSWERED = "kvrelay.answered"
_PLAIN_ID = re.compile(rb"[A-Za-z0-9_.:=/+-]{1,128}")


class Edge:
    """The ASGI app. A request needs the key unless it is for one of `open_routes`."""

    def __init__(self, config: ServeConfig, routes: Sequence[BaseRoute], open_routes: Sequence[BaseRoute]) -> None:
        self._router = Router([*routes, *open_routes])
        self._open_routes = open_routes
        self._key_digest = _digest(config.api_key.encode()) if config.api_key else None
        self._logs_requests = config.enable_log_requests
        self._inner: ASGIApp = self._answer
        if config.allowed_origins:
            self._inner = CORSMiddleware(
                self._answer,
                allow_origins=config.allowed_origins.split(","),
                allow_methods=["GET", "POST"],
                allow_headers=["*"],  # The SDKs send many of their own.
                expose_headers=["x-request-id", "request-id", "retry-after"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        offered = _header(scope, b"x-request-id")
        scope[REQUEST_ID] = request_id = offered.decode() if _PLAIN_ID.fullmatch(offered) else new_request_id()
        scope["app"] = self  # With this, the router raises its 404 and 405 instead of answering in plain text.

        def tagged(message: Message) -> Awaitable[None]:  # Every token passes here, so it is not a coroutine.
            if message["type"] == "http.response.start":
                scope[_ANSWERED] = True
                ids = (b"x-request-id", request_id.encode()), (b"request-id", request_id.encode())
                message["headers"] = [*message.get("headers", ()), *ids]
            return send(message)

        return await self._inner(scope, receive, tagged)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: dict[str, str] = {}
        try:
            if not self._may_enter(scope):
                headers["www-authenticate"] = "Bearer"
                raise AuthenticationError("Send this server's key as `Authorization: Bearer` or `x-api-key`.")
            return await self._router(scope, receive, send)
        except RequestError as refusal:
            response = _error_response(scope, refusal, headers)
        except HTTPException as unrouted:
            error = InvalidRequestError(f"{unrouted.detail}: {scope['method']} {scope['path'][:200]}")
            error.status = unrouted.status_code
            response = _error_response(scope, error, dict(unrouted.headers or {}))
        except Exception as bug:
            if self._logs_requests:
                logger.exception("Request %s failed.", scope[REQUEST_ID])
            else:
                logger.error("Request %s failed.\n%s", scope[REQUEST_ID], without_messages(bug))
            message = f"The server met an error of its own. Its log has the details, under {scope[REQUEST_ID]}."
            response = _error_response(scope, RequestError(message), headers)
        if _ANSWERED not in scope:  # Otherwise the server sees an unfinished response, and drops the connection.
            await response(scope, receive, send)
        return None

    def _may_enter(self, scope: Scope) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, token = _header(scope, b"authorization").partition(b" ")
        offered = token.strip() if scheme.lower() == b"bearer" else b"", _header(scope, b"x-api-key")
        # Digests are compared, so that the time does not tell the key's length either.
        if any(hmac.compare_digest(_digest(key), self._key_digest) for key in offered):
            return True
        return any(route.matches(scope)[0] is not Match.NONE for route in self._open_routes)


def new_request_id() -> str:
    return f"req_{secrets.token_hex(16)}"


def is_anthropic(path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def _error_response(scope: Scope, error: RequestError, headers: dict[str, str]) -> JsonResponse:
    if error.retry_after_s is not None:
        headers["retry-after"] = str(error.retry_after_s)
    if is_anthropic(scope["path"]):
        body = anthropic_errors.error_body(error) | {"request_id": scope[REQUEST_ID]}
    else:
        body = openai_errors.error_body(error)
    return JsonResponse(body, error.status, headers)


def _header(scope: Scope, wanted: bytes) -> bytes:
    return next((value for name, value in scope["headers"] if name == wanted), b"")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
