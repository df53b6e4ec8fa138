"""What every request passes through: its id, CORS, who may enter, and errors in its API's shape."""

import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import BaseRoute, Match, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import AuthenticationError, ForbiddenError, InvalidRequestError, RequestError
from kvrelay.core.ports import is_loopback
from kvrelay.core.process.tracebacks import without_messages
from kvrelay.frontend.http.api_keys import ApiKeys
from kvrelay.frontend.http.delivery import JsonResponse
from kvrelay.frontend.http.local_only import LocalOnly
from kvrelay.frontend.monitoring.visit import Visit

logger = logging.getLogger(__name__)

VISIT = "kvrelay.visit"  # Its key in the ASGI scope.

ErrorEncoder = Callable[[RequestError, str, str], object]  # Makes a body from an error, a path and a request id.

_EXPOSED_HEADERS = ["x-request-id", "request-id", "x-kvrelay-ignored", "retry-after", "retry-after-ms"]
_EXPOSED_HEADERS += ["x-should-retry"] + [
    name
    for unit in ("requests", "tokens")
    for part in ("limit", "remaining", "reset")
    for name in (f"x-ratelimit-{part}-{unit}", f"anthropic-ratelimit-{unit}-{part}")
]
_PLAIN_ID = re.compile(rb"[A-Za-z0-9_.:=/+-]{1,128}")


class Middleware:
    """The ASGI app. Anyone may use `open_routes`. The others need the key or, on loopback with none, a local client."""

    def __init__(
        self,
        config: ServeConfig,
        routes: Sequence[BaseRoute],
        open_routes: Sequence[BaseRoute],
        on_end: Callable[[Visit], None],
        encode_error: ErrorEncoder,
    ) -> None:
        self._encode_error = encode_error
        self._on_end = on_end
        self._router = Router([*routes, *open_routes], redirect_slashes=False)
        # A model's name may be a folder, whose slashes count.
        self._model_paths = {_tidy(path := f"/v1/models/{name}"): path for name in config.model_names}
        self._open_routes = open_routes
        self.keys = ApiKeys(config) if config.has_api_key else None
        self._has_tenants = bool(config.tenants_file)
        self._local_only = LocalOnly(config) if not config.has_api_key and is_loopback(config.host) else None
        self._logs_requests = config.enable_log_requests
        self._id_headers = [b"request-id"] if config.uses_serve else [b"x-request-id", b"request-id"]  # Serve adds one.
        self._inner: ASGIApp = self._answer
        if config.allowed_origins:
            self._inner = CORSMiddleware(
                self._answer,
                allow_origins=config.allowed_origins.split(","),
                allow_methods=["GET", "POST"],
                allow_headers=["*"],  # The SDKs send many of their own.
                expose_headers=_EXPOSED_HEADERS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if "websocket.http.response" in scope.get("extensions", {}):  # Ray Serve hands a handshake over as such.
                return await self._no_websocket()(scope, receive, send)
            return await self._router(scope, receive, send)
        if "//" in (path := scope["path"]) or path.endswith("/"):  # Behind a proxy, a redirect would lead astray.
            scope["path"] = self._model_paths.get(path := _tidy(path), path)
        scope[VISIT] = visit = Visit("", time.monotonic(), scope["method"], scope["path"], scope["headers"])
        offered = visit.header(b"x-request-id")
        visit.id = request_id = offered.decode() if _PLAIN_ID.fullmatch(offered) else new_request_id()
        scope["app"] = self  # With this, the router raises its 404 and 405 instead of answering in plain text.

        def tagged(message: Message) -> Awaitable[None]:  # Every token passes here, so it is not a coroutine.
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                ids = [(name, request_id.encode()) for name in self._id_headers]
                message["headers"] = [*message.get("headers", ()), *ids, *visit.reply_headers]
            return send(message)

        try:
            return await self._inner(scope, receive, tagged)
        finally:
            self._on_end(visit)
            # An idle connection keeps its scope, and these hold the prompt, or the whole body in a traceback.
            visit.generation = visit.error = None

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: dict[str, str] = {}
        try:
            if scope["method"] == "OPTIONS":  # Some health checks use it, such as HAProxy's.
                as_get = {**scope, "method": "GET", "path": "/live" if scope["path"] == "*" else scope["path"]}
                if self._is_open(as_get):
                    return await self._router(as_get, receive, send)
            problem = self._local_only and self._local_only.problem(scope["headers"])
            if problem and not self._is_open(scope):
                raise ForbiddenError(problem)
            if not (self._has_key(scope[VISIT]) or self._is_open(scope)):
                headers["www-authenticate"] = "Bearer"
                raise AuthenticationError("Send this server's key as `Authorization: Bearer` or `x-api-key`.")
            return await self._router(scope, receive, send)
        except RequestError as refusal:
            response = self._error_response(scope, refusal, headers)
        except HTTPException as unrouted:
            response = self._unrouted_response(scope, unrouted)
        except Exception as bug:
            about = {"request_id": (request_id := scope[VISIT].id)}
            if self._logs_requests:
                logger.exception("Request %s failed.", request_id, extra=about)
            else:
                logger.error("Request %s failed.\n%s", request_id, without_messages(bug), extra=about)
            message = f"The server met an error of its own. Its log has the details, under {request_id}."
            response = self._error_response(scope, RequestError(message), headers)
        if not scope[VISIT].status:  # Otherwise the server sees an unfinished response, and drops the connection.
            await response(scope, receive, send)
        return None

    def _has_key(self, visit: Visit) -> bool:
        """With a tenants file, it also notes whose key that is."""
        if self.keys is None:
            return True
        scheme, _, token = visit.header(b"authorization").partition(b" ")
        owner = self.keys.owner(token.strip() if scheme.lower() == b"bearer" else b"", visit.header(b"x-api-key"))
        if self._has_tenants:
            visit.tenant = owner
        return owner is not None

    def _is_open(self, scope: Scope) -> bool:
        return any(route.matches(scope)[0] is not Match.NONE for route in self._open_routes)

    def _no_websocket(self) -> Response:
        """On 426, Codex turns to HTTP at once. On any other status, it first tries again several times."""
        error = InvalidRequestError("There is no WebSocket API. Use HTTP.")
        return JsonResponse(self._encode_error(error, "", ""), 426)

    def _unrouted_response(self, scope: Scope, unrouted: HTTPException) -> Response:
        if scope[VISIT].header(b"sec-websocket-key"):  # Proxies drop `Upgrade`, and pass this on.
            return self._no_websocket()
        if scope["method"] == "OPTIONS" and unrouted.status_code == 405:
            return Response(status_code=204, headers=unrouted.headers)
        error = InvalidRequestError(f"{unrouted.detail}: {scope['method']} {scope['path'][:200]}")
        error.status = unrouted.status_code
        return self._error_response(scope, error, dict(unrouted.headers or {}))

    def _error_response(self, scope: Scope, error: RequestError, headers: dict[str, str]) -> Response:
        scope[VISIT].error = error
        if error.retry_after_s is not None:
            headers["retry-after"] = str(error.retry_after_s)
        if not error.should_retry:
            headers["x-should-retry"] = "false"
        return JsonResponse(self._encode_error(error, scope["path"], scope[VISIT].id), error.status, headers)


def new_request_id() -> str:
    return f"req_{secrets.token_hex(16)}"


def _tidy(path: str) -> str:
    return "/" + "/".join(filter(None, path.split("/")))
