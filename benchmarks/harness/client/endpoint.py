"""Sends requests to one server. Every way that a request can fail becomes a `ReplyError`.

A route is relative to /v1, as `completions` and `../cluster` are.
"""

import asyncio
import os
import re
import resource
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec

from kvrelay.benchmarks.harness.client.settings import ClientSettings
from kvrelay.benchmarks.harness.client.stream import Recording, Reply, ReplyError, server_message

_CONNECT_TIMEOUT_S = 30
_MODELS_TIMEOUT_S = 15
_IDLE_CONNECTION_S = 2  # Under the 5 s of uvicorn and others, so that no request races the server's close.
_DRAIN_S = 0.1
_MAX_ERROR_BYTES = 2**16
_KEEPALIVE_S = 60


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    refusal: str | None  # One line for the user, unless the status is 200.


class _KeepAliveConnector(aiohttp.TCPConnector):
    """TCP's probes keep a silent connection open through a NAT, and break one whose peer has rebooted."""

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **options)
        if connection.transport and (own := connection.transport.get_extra_info("socket")):
            with suppress(OSError, AttributeError):  # macOS has no TCP_KEEPIDLE.
                own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        return connection


class _Model(msgspec.Struct):
    id: str
    # Aliases of one model share their `root` on vLLM, and their `display_name` on kvrelay.
    root: str | None = None
    display_name: str | None = None
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class Endpoint:
    def __init__(self, settings: ClientSettings, *, long_waits: bool = False) -> None:
        """`long_waits` is for requests that may get no byte for minutes."""
        self._settings = settings
        self._connector = _KeepAliveConnector if long_waits else aiohttp.TCPConnector

    @classmethod
    def at(cls, url: str, timeout_s: float = 600, key: str | None = None) -> Self:
        return cls(ClientSettings(url=url, timeout_s=timeout_s, api_key=key))

    async def __aenter__(self) -> Self:
        key = self._settings.api_key
        self._session = aiohttp.ClientSession(
            connector=self._connector(limit=0, keepalive_timeout=_IDLE_CONNECTION_S),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
            # A compressor would hold tokens back, and a cookie could pin all the load to one replica.
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def find_model(self) -> str:
        if self._settings.model:
            return self._settings.model
        try:
            models = (await self.fetch("models", into=_Models, timeout_s=_MODELS_TIMEOUT_S)).data
        except ReplyError as error:
            if error.status not in (404, 405):
                raise
            models = []
        except ValueError:
            models = []
        models = [model for model in models if not model.parent] or models  # An adapter is used only if it is named.
        names: list[str] = [model.id for model in models]
        if len({model.root or model.display_name or model.id for model in models}) == 1:
            return names[0]
        listed = f"lists {len(names)} models ({', '.join(names[:5])})" if names else "gives no list of models"
        raise ReplyError(f"{self._settings.url}/models {listed}. Check --url, or name one with --model.")

    async def fetch(self, route: str, body: object = None, into: Any = Any, timeout_s: float = inf) -> Any:
        """GETs a route, or POSTs `body` as JSON. Decodes the whole answer `into` that type."""
        async with self._request(route, None if body is None else msgspec.json.encode(body), timeout_s) as answer:
            return msgspec.json.decode(await answer.read(), type=into)

    async def exchange(self, route: str, body: bytes | None = None, timeout_s: float = inf) -> Answer:
        """GETs a route or POSTs `body`, and returns the answer whatever its status."""
        async with self._request(route, body, timeout_s, any_status=True) as answer:
            if answer.status == 200:
                return Answer(200, answer.headers, await answer.read(), None)
            content = self._redact((await _read_error(answer)).decode(errors="replace")).encode()
            return Answer(answer.status, answer.headers, content, self._refusal(answer.status, server_message(content)))

    def encode(self, body: dict[str, Any]) -> bytes:
        return msgspec.json.encode(body | {"stream": True} | (self._settings.extra_body or {}))

    async def stream(self, route: str, body: bytes, reply: Reply | Recording) -> float:
        """Fills `reply`, with times from `time.perf_counter`, and returns the time of its end."""
        async with self._request(route, body) as answer:
            if answer.content_type in ("application/json", "text/html"):
                raise ReplyError(f"The server did not stream. It sent: {await _read_message(answer)}")
            while not reply.done and (data := await answer.content.readany()):
                reply.feed(data, time.perf_counter())
            reply.close(ended := time.perf_counter())
            # Only a response that was read to its end leaves its connection open for the next.
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(_DRAIN_S):
                    await answer.content.read()
            return ended

    @asynccontextmanager
    async def _request(
        self, route: str, body: bytes | None, timeout_s: float = inf, *, any_status: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Raises for any status but 200, unless `any_status`. `timeout_s` can only shorten the settings' timeout."""
        method, timeout_s = "POST" if body else "GET", min(timeout_s, self._settings.timeout_s)
        url, headers = f"{self._settings.url}/{route}", {"Content-Type": "application/json"} if body else None
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.request(method, url, data=body, headers=headers, allow_redirects=False) as answer,
            ):
                if answer.status != 200 and not any_status:
                    raise ReplyError(self._refusal(answer.status, await _read_message(answer)), answer.status)
                yield answer
        except ReplyError as error:
            raise ReplyError(self._redact(str(error)), error.status) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ReplyError(self._redact(self._failure(error, timeout_s))) from None

    def _refusal(self, status: int, message: str) -> str:
        if status == 401:
            problem = "refused the API key" if self._settings.api_key else "needs an API key"
            return f"The server {problem} (HTTP 401). Set --api-key or KVRELAY_API_KEY."
        return f"HTTP {status}: {message or 'no reason was given.'}"

    def _failure(self, error: Exception, timeout_s: float) -> str:
        match error:
            case aiohttp.ClientSSLError() | aiohttp.ClientConnectorDNSError():
                return f"Cannot connect to {self._settings.url}: {error.os_error}."
            case aiohttp.ClientConnectorError():
                cause = os.strerror(error.errno) if error.errno else "no address of it answers"
                return f"Cannot connect to {self._settings.url}: {cause}."
            case aiohttp.ConnectionTimeoutError():
                return f"Cannot connect to {self._settings.url}: no answer in {_CONNECT_TIMEOUT_S} s."
            case TimeoutError():
                return f"No whole reply came in {timeout_s:g} s."
            case aiohttp.ClientPayloadError() | aiohttp.ClientConnectionError():
                return "The connection broke off before the reply ended."
            case aiohttp.ClientResponseError():
                return f"The server at {self._settings.url} does not speak HTTP."
        return f"The request failed: {' '.join(str(error).split())}"

    def _redact(self, message: str) -> str:
        """Servers quote keys in their errors, and errors are saved."""
        key = self._settings.api_key
        return re.sub(rf"(?<![^\W_]){re.escape(key)}(?![^\W_])", "[key]", message) if key else message


def fetch(url: str, route: str, body: object = None, timeout_s: float = 60, key: str | None = None) -> Any:
    """`Endpoint.fetch` on a new connection, for code that has no event loop."""

    async def run() -> Any:
        async with Endpoint.at(url, timeout_s, key) as endpoint:
            return await endpoint.fetch(route, body)

    return asyncio.run(run())


def allow_many_sockets() -> None:
    """Each open request is a socket, and the usual soft limit is 256 or 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10240) if hard == resource.RLIM_INFINITY else hard, hard))


async def _read_message(answer: aiohttp.ClientResponse) -> str:
    return server_message(await _read_error(answer))


async def _read_error(answer: aiohttp.ClientResponse) -> bytes:
    try:
        return await answer.content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial
