"""Sends a generation to an HTTP client, and cancels it if the client leaves."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.core.errors import RequestError
from kvrelay.frontend.generation.footprint import count_logprobs, size_of_finished
from kvrelay.frontend.generation.generation import ClientGoneError, Generation
from kvrelay.frontend.http.memory_budget import HOLD, Hold
from kvrelay.frontend.output.events import Delta, Usage, fold
from kvrelay.frontend.preprocessing.preprocessing_pool import PreprocessingPool

T = TypeVar("T")

BODY_WRITER = "kvrelay.body_writer"  # Its key among the ASGI scope's extensions.
KEEP_ALIVE_COMMENT = b":\n\n"  # For the APIs that have no keep-alive event of their own.

_UNFOLDED_DELTAS = 256  # Each takes a hundred times the memory of its text.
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


@contextmanager
def watching_client(scope: Scope, receive: Receive) -> Iterator[None]:
    """Inside, a client that disconnects ends its request. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope[HOLD].end(ClientGoneError("The client disconnected."))

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


class GenerationResponse(Response):
    def __init__(
        self,
        generation: Generation,
        encoder: Encoder,
        pool: PreprocessingPool,
        headers: dict[str, str],
        *,
        stream: bool,
        keep_alive_s: float,
        lists_tokens: bool,
    ) -> None:
        """A stream that has been silent for `keep_alive_s` gets a keep-alive, unless that is 0."""
        super().__init__()
        self._generation = generation
        self._encoder = encoder
        self._pool = pool
        self._more_headers = headers
        self._stream = stream
        self._keep_alive_s = keep_alive_s
        self._lists_tokens = lists_tokens
        self._written_at = time.monotonic()
        self._writing = asyncio.Lock()  # A large event goes out in pieces, and no keep-alive may come between them.
        self._opened = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with watching_client(scope, receive):
                if self._stream:
                    await self._send_stream(send, scope.get("extensions", {}).get(BODY_WRITER))
                else:
                    await (await self._whole(scope[HOLD]))(scope, receive, send)
        finally:
            self._generation.close()

    async def _whole(self, hold: Hold) -> Response:
        generation = self._generation
        choices: list[list[Delta]] = [[] for _ in range(generation.num_choices)]
        async for ready in generation.deltas():
            for delta in ready:
                (deltas := choices[delta.index]).append(delta)
                if delta.finish or len(deltas) > _UNFOLDED_DELTAS:
                    [choice] = choices[delta.index] = fold(deltas)
                    if not self._lists_tokens:
                        choice.tokens = []
                    if delta.finish:
                        hold.resize(hold.size + size_of_finished(choice))
        folded, usage = [choice for [choice] in choices], generation.usage()
        return await self._encoded(
            folded, lambda: JsonResponse(self._encoder.whole(folded, usage), headers=self._more_headers)
        )

    async def _send_stream(self, send: Send, writer: BodyWriter | None) -> None:
        encoder = self._encoder
        headers = [*_STREAM_HEADERS, *((name.encode(), value.encode()) for name, value in self._more_headers.items())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        keeper = asyncio.create_task(self._keep_alive(send)) if self._keep_alive_s else None
        generation = self._generation
        try:
            async for ready in generation.deltas(partial(self._write_at_once, writer) if writer else None):
                if len(ready) == 1 and not ready[0].echo:  # The usual case, once for each token.
                    await self._write(send, self._opening() + encoder.stream_delta(ready[0]))
                    continue
                # Each echo is a copy of the prompt, so they are written one at a time.
                for deltas in [[delta] for delta in ready] if any(delta.echo for delta in ready) else [ready]:
                    encode = partial(b"".join, map(encoder.stream_delta, deltas))
                    await self._write(send, self._opening() + await self._encoded(deltas, encode))
            last = encoder.stream_end(generation.usage())
        except RequestError as error:
            if error is not generation.error:  # The budget refused, and an error event might be as large.
                raise
            last = encoder.stream_error(error)
        finally:
            if keeper:
                keeper.cancel()
        await send({"type": "http.response.body", "body": last})

    def _opening(self) -> bytes:
        """It goes with the first token, because clients time the first chunk as the first token."""
        if self._opened:
            return b""
        self._opened = True
        return self._encoder.stream_start(self._generation.num_choices, self._generation.usage())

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
            async with self._writing:
                await send({"type": "http.response.body", "body": data, "more_body": True})
            self._written_at = time.monotonic()

    async def _encoded(self, deltas: list[Delta], encode: Callable[[], T]) -> T:
        """Runs `encode` off the event loop if it has so many log probabilities that streams would stall."""
        if (count := sum(map(count_logprobs, deltas))) <= _INLINE_LOGPROBS:
            return encode()
        return await self._pool.encode(encode, count)
