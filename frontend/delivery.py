"""Sends a generation to an HTTP client, and cancels it if the client leaves."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.core.errors import RequestError
from kvrelay.frontend.events import Delta, Usage, fold
from kvrelay.frontend.generation import ClientGoneError, Generation

T = TypeVar("T")

BODY_WRITER = "kvrelay.body_writer"  # Its key among the ASGI scope's extensions.

_INLINE_LOGPROBS = 4096
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the tokens back.
]


class Encoder(Protocol):
    """One API's way of writing a generation's events. The `stream_` methods return server-sent events."""

    def whole(self, choices: list[Delta], usage: Usage) -> dict[str, Any]: ...

    def stream_start(self, num_choices: int, usage: Usage) -> bytes:
        """Called when the first tokens are in, so keep-alives or an error may come before it."""

    def stream_delta(self, delta: Delta) -> bytes: ...

    def stream_keep_alive(self) -> bytes: ...

    def stream_end(self, usage: Usage) -> bytes: ...

    def stream_error(self, error: RequestError) -> bytes: ...


class BodyWriter(Protocol):
    """A host may offer this, as a way to send more of a streamed body with no `await`."""

    def is_ready(self) -> bool:
        """False if the client lags or has left."""

    def write(self, data: bytes) -> None: ...


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class GenerationResponse(Response):
    def __init__(self, generation: Generation, encoder: Encoder, *, stream: bool, keep_alive_s: float) -> None:
        """A stream that has been silent for `keep_alive_s` gets a keep-alive, unless that is 0."""
        super().__init__()
        self._generation = generation
        self._encoder = encoder
        self._stream = stream
        self._keep_alive_s = keep_alive_s
        self._written_at = time.monotonic()
        self._opened = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            if self._stream:
                await self._send_stream(send, scope.get("extensions", {}).get(BODY_WRITER))
            else:
                deltas = [delta async for ready in self._generation.deltas() for delta in ready]
                usage = self._generation.usage()
                reply = await _encoded(deltas, lambda: JsonResponse(self._encoder.whole(fold(deltas), usage)))
                await reply(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.close()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.fail(ClientGoneError("The client disconnected."))

    async def _send_stream(self, send: Send, writer: BodyWriter | None) -> None:
        encoder = self._encoder
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeper = asyncio.create_task(self._keep_alive(send)) if self._keep_alive_s else None
        generation = self._generation
        try:
            async for ready in generation.deltas(partial(self._write_at_once, writer) if writer else None):
                # The opening goes with the first token, because clients time the first chunk as the first token.
                opening = b"" if self._opened else encoder.stream_start(generation.num_choices, generation.usage())
                self._opened = True
                if len(ready) == 1 and not ready[0].echo:  # The usual case, once for each token.
                    data = encoder.stream_delta(ready[0])
                else:
                    data = await _encoded(ready, partial(b"".join, map(encoder.stream_delta, ready)))
                await self._write(send, opening + data)
            ending = encoder.stream_end(generation.usage())
        except RequestError as error:
            ending = encoder.stream_error(error)
        finally:
            if keeper:
                keeper.cancel()
        await send({"type": "http.response.body", "body": ending})

    def _write_at_once(self, writer: BodyWriter, delta: Delta) -> bool:
        if not self._opened or delta.echo or not writer.is_ready():
            return False
        if data := self._encoder.stream_delta(delta):
            self._written_at = time.monotonic()
            writer.write(data)
        return True

    async def _keep_alive(self, send: Send) -> None:
        """Goes by observed silence, whatever its cause: a queue, a prefill, a migration, or held output."""
        while True:
            if (wait := self._written_at + self._keep_alive_s - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self._write(send, self._encoder.stream_keep_alive())

    async def _write(self, send: Send, data: bytes) -> None:
        if data:
            self._written_at = time.monotonic()
            await send({"type": "http.response.body", "body": data, "more_body": True})


async def _encoded(deltas: list[Delta], encode: Callable[[], T]) -> T:
    """Runs `encode` off the event loop if it has so many log probabilities to spell out that streams would stall."""
    lists = [tokens for delta in deltas for tokens in (delta.tokens, delta.echo and delta.echo.tokens) if tokens]
    count = sum(len(tokens) * (1 + len(tokens[-1].top_logprobs)) for tokens in lists if tokens[-1].logprob is not None)
    return await asyncio.to_thread(encode) if count > _INLINE_LOGPROBS else encode()
