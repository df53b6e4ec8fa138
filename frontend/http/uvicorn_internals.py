"""Our subclasses of uvicorn's undocumented classes. They bound what a connection may send, or fail to send or read.

No other module uses uvicorn's insides, and uvicorn's version is capped for this one's sake. The protocol reads its
base's attributes directly, because each request passes here. `test_uvicorn_internals.py` lists them.
"""

import asyncio
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from math import inf
from typing import Any

import httptools
import msgspec
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from kvrelay.core.errors import InvalidRequestError, OverloadedError, RequestError, UnavailableError
from kvrelay.frontend.http.budgeted_route import ABORT, STREAM_WRITE_TIMEOUT_S
from kvrelay.frontend.http.connection_limit import ConnectionLimit
from kvrelay.frontend.http.delivery import BODY_WRITER
from kvrelay.frontend.http.memory_budget import Budget, Hold
from kvrelay.frontend.http.middleware import ErrorEncoder, new_request_id

FIRST_BYTE_AT = "kvrelay.first_byte_at"  # Its key in the ASGI scope. The value is from `time.monotonic`.
MAX_HEAD_BYTES = 2**16
_HEAD_TIMEOUT_S = 75.0  # From a head's first byte.
_CLOSING_TIMEOUT_S = 75.0  # For a client to read the last response, or to stop sending a body that was refused.
_MAX_PIPELINED = 16
_HEADER_BYTES = 150  # What one header takes in memory, besides its text.
_UNCOUNTED_BYTES = 2**14  # A connection with less in its buffers needs no hold on the budget.
_PROGRESS_BYTES = 1024  # Of a body. A connection that trickles less is as good as idle.
_BACKLOG = 2048
_RESET = struct.pack("ii", 1, 0)  # For SO_LINGER.


class _HeadTooLargeError(InvalidRequestError):
    status = 431

    def __init__(self) -> None:
        super().__init__(f"The request's URL and headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")


class _NotAProxyError(InvalidRequestError):
    status = 405


class Server(uvicorn.Server):
    """Run it off the main thread, where uvicorn would take the process's signals."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Lengthens the queue again: asyncio takes `backlog` as both its length and what it accepts in a turn."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    def stop_accepting(self) -> None:
        self.should_exit = True

    def abort(self) -> None:
        """Drops the connections that are left, and ends `serve`."""
        for connection in list(self.server_state.connections):
            connection.abort()  # type: ignore[union-attr]
        self.force_exit = True


class StreamWriter:
    """The `BodyWriter` of a response with no stated length. It writes chunks or, for HTTP/1.0, plain bytes."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl, *, chunked: bool) -> None:
        self._transport = transport
        self._flow = flow
        self._chunked = chunked
        self._pieces: list[bytes] = []
        self._call_soon = asyncio.get_running_loop().call_soon

    def is_ready(self) -> bool:
        return not (self._flow.write_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        """One system call takes all that this turn of the loop brings. A task that is woken later runs after it."""
        if not self._pieces:
            self._call_soon(self._flush)
        self._pieces.append(data)

    def _flush(self) -> None:
        data, self._pieces = b"".join(self._pieces), []
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)


class ClosingCycle(RequestResponseCycle):
    """An exchange that may be its connection's last: HTTP/1.0, `Connection: close` or `Expect: 100-continue`.

    uvicorn sends chunks even to HTTP/1.0. It also closes a socket on which a refused body is still arriving, and
    the kernel's reset then destroys the refusal, so that nginx reports a 502 in place of a 401 or a 413.
    """

    lingers = False  # The response is over, and the connection is to be closed once the client stops sending.

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            if self.waiting_for_100_continue and self.more_body:  # The next bytes could be the body, or a request.
                self.keep_alive = False
        elif self.more_body and not (self.keep_alive or message.get("more_body")):
            self.lingers = self.keep_alive = True
        if self.scope["http_version"] != "1.1":
            self.chunked_encoding, self.expected_content_length = False, len(message.get("body", b""))
        await super().send(message)


class BoundedHttp(HttpToolsProtocol):
    """The keep-alive timer runs until a request's headers are whole, so it also ends a connection that stalls."""

    def __init__(
        self,
        budget: Budget,
        limit: ConnectionLimit,
        encode_error: ErrorEncoder,
        on_refusal: Callable[[str, RequestError], None],
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._budget = budget
        self._limit = limit
        self._encode_error = encode_error
        self._on_refusal = on_refusal
        self._hold: Hold | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._loose_bytes = 0  # Received since the last piece of a body, or the end of a head.
        self._head_bytes = 0  # What the largest head so far takes in memory.
        self._first_byte_at = 0.0  # Of the head that is being read.
        self._lingers = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_keep_alive_timer(self.timeout_keep_alive)
        self._limit.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._let_go()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._lingers:
            return
        self._loose_bytes += len(data)
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError as error:
            if not isinstance(refusal := error.__context__, RequestError):
                refusal = InvalidRequestError("The request is not valid HTTP/1.1.")
            self._refuse(refusal)
        else:
            if self._loose_bytes > MAX_HEAD_BYTES:
                self._refuse(_HeadTooLargeError())
            elif self._first_byte_at and not self._unanswered:
                self._start_keep_alive_timer(self._first_byte_at + _HEAD_TIMEOUT_S - time.monotonic())
        self._count_buffers()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._first_byte_at = self._first_byte_at or time.monotonic()

    def on_headers_complete(self) -> None:
        if (size := len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)) > MAX_HEAD_BYTES:
            raise _HeadTooLargeError
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise InvalidRequestError(f"More than {_MAX_PIPELINED} requests were sent ahead of their replies.")
        if self.parser.get_method() == b"CONNECT":
            raise _NotAProxyError("This server is not a proxy.")
        self._loose_bytes = 0
        self._head_bytes = max(self._head_bytes, size + _HEADER_BYTES * len(self.headers))
        if not self.parser.should_upgrade():
            self._unset_keepalive_if_required()
            self.scope[FIRST_BYTE_AT], self._first_byte_at = self._first_byte_at, 0.0  # type: ignore[literal-required]
            is_modern = self.parser.get_http_version() == "1.1"
            writer = StreamWriter(self.transport, self.flow, chunked=is_modern)
            extensions: dict[str, Any] = {ABORT: self.abort, BODY_WRITER: writer}
            self.scope["extensions"] = extensions
            self.expect_100_continue &= is_modern  # HTTP/1.0 has no interim responses.
            if not self.url.startswith(b"/") and self.url.count(b"/") == 2:  # http://host, which has no path.
                self.url = b"/"
            super().on_headers_complete()
            if self.expect_100_continue or not self.cycle.keep_alive:
                self.cycle.__class__ = ClosingCycle  # uvicorn has no hook for it. Its task has not run yet.
            self._unanswered.append(self.cycle)
            if 0 < len(self.pipeline) < _MAX_PIPELINED // 2:
                self.flow.resume_reading()  # uvicorn has paused it, and only reading shows that a client has left.
            self._note_state()

    def on_body(self, body: bytes) -> None:
        self._loose_bytes = 0
        super().on_body(body)
        if len(body) >= _PROGRESS_BYTES:
            self._note_state()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self._note_state()

    def on_response_complete(self) -> None:
        cycle = self._unanswered.popleft() if self._unanswered else None
        super().on_response_complete()
        if isinstance(cycle, ClosingCycle) and cycle.lingers and not self.transport.is_closing():
            self._lingers = True
            with suppress(OSError):  # The client has left.
                self.transport.write_eof()
        if self._lingers or self.transport.is_closing():  # It stays open until the client has read the rest.
            self._start_keep_alive_timer(_CLOSING_TIMEOUT_S)
        self._note_state()
        if self._hold or self.transport.get_write_buffer_size() > _UNCOUNTED_BYTES:
            self.loop.call_soon(self._count_buffers)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note_state()
        self.loop.call_soon(self._count_buffers)  # Not inside the write, since it may end the request that writes.
        self._write_timer = self.loop.call_later(STREAM_WRITE_TIMEOUT_S, self.abort)  # For replies that have no hold.

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()
        self._note_state()
        self._count_buffers()

    def timeout_keep_alive_handler(self) -> None:
        self.abort()

    def shed(self) -> None:
        self._give_way(UnavailableError("The server has too many connections. Try again."))

    def abort(self) -> None:
        """Ends the connection without waiting for the client to read. The kernel drops its part of the reply too."""
        self._let_go()
        if self.parser is not None and self.transport.get_write_buffer_size():
            with suppress(OSError):
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        self.transport.abort()

    def _start_keep_alive_timer(self, seconds: float) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(seconds, self.timeout_keep_alive_handler)

    def _note_state(self) -> None:
        is_serving = self._unanswered and not self._unanswered[0].more_body
        if self.flow.write_paused or (not self._unanswered and self.transport.get_write_buffer_size()):
            self._limit.note_unread(self)
        elif is_serving:
            self._limit.note_busy(self)
        else:
            self._limit.note_idle(self)

    def _count_buffers(self) -> None:
        """Charges the budget for heads, pipelined requests, and what the client has not read yet."""
        if self.parser is None:
            return
        size = self._head_bytes * (1 + len(self.pipeline)) + self.transport.get_write_buffer_size()
        if self._loose_bytes:
            size += self._loose_bytes + _HEADER_BYTES * len(self.headers or ())
        if self.pipeline:
            size += sum(len(cycle.body) for cycle, _ in self.pipeline)
        if size > _UNCOUNTED_BYTES or self._hold:
            hold = self._hold = self._hold or self._budget.hold(self._give_way)
            is_waiting = self.flow.write_paused or not self._unanswered
            hold.waiting_since = min(hold.waiting_since, time.monotonic()) if is_waiting else inf
            try:
                hold.resize(size)
            except OverloadedError as error:
                hold.end(error)

    def _give_way(self, error: RequestError) -> None:
        if self.cycle is None or self._unanswered:  # Otherwise the client has had its replies, and expects none.
            self._refuse(error)
        self._let_go()
        self.loop.call_soon(self.abort)  # After the refusal has been written.

    def _let_go(self) -> None:
        self._limit.remove(self)
        if self._write_timer:
            self._write_timer.cancel()
        if self._hold:
            self._hold.release()
        while self._unanswered:  # uvicorn tells only the last request that was sent.
            (cycle := self._unanswered.pop()).disconnected = True
            cycle.message_event.set()

    def _feed(self, data: bytes) -> bytes:
        """Returns what must be fed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with every request, and the parser then skips the body. So the request is
            # read again without the offer.
            line = b"%s %s HTTP/%s\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            headers = b"".join(b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = httptools.HttpRequestParser(self)
            return line + headers + b"\r\n" + data[upgrade.args[0] :]
        return b""

    def _refuse(self, error: RequestError) -> None:
        if self.transport.is_closing():
            return
        if not (self.pipeline or (self.cycle and self.cycle.response_started and not self.cycle.response_complete)):
            status, request_id = error.status, new_request_id()
            body = msgspec.json.encode(self._encode_error(error, "", request_id))  # No path has been read.
            retry = f"retry-after: {error.retry_after_s}\r\n" if error.retry_after_s else ""
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nx-request-id: {request_id}\r\nrequest-id: {request_id}\r\n"
                f"{retry}connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
            self._on_refusal(request_id, error)
        self.transport.close()
        self._start_keep_alive_timer(_CLOSING_TIMEOUT_S)  # In case the client reads nothing.
