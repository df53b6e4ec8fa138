"""uvicorn's HTTP protocol, with bounds on what a connection may send, or fail to send, before the app sees it."""

import asyncio
import time
from http import HTTPStatus

import httptools
import msgspec
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.delivery import BODY_WRITER
from kvrelay.frontend.edge import new_request_id
from kvrelay.frontend.openai.errors import error_body

FIRST_BYTE_AT = "kvrelay.first_byte_at"  # Its key in the ASGI scope. The value is from `time.monotonic`.
MAX_HEAD_BYTES = 2**16
_MAX_PIPELINED = 16


class _RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


_HEAD_TOO_LARGE = 431, f"The request's URL and headers are larger than the limit of {MAX_HEAD_BYTES} bytes."


class _ChunkWriter:
    """The `BodyWriter` of a response with no stated length, which HTTP/1.1 sends in chunks."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow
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
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))


class BoundedHttp(HttpToolsProtocol):
    """The keep-alive timer runs until a request's headers are whole, so it also ends a connection that stalls."""

    _loose_bytes = 0  # Received since the last piece of a body, or the end of a head.
    _first_byte_at = 0.0  # Of the head that is being read.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        self._loose_bytes += len(data)
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError as error:
            if isinstance(refusal := error.__context__, _RefusalError):
                self._refuse(refusal.status, refusal.message)
            else:
                self._refuse(400, "The request is not valid HTTP/1.1.")
        else:
            if self._loose_bytes > MAX_HEAD_BYTES:
                self._refuse(*_HEAD_TOO_LARGE)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._first_byte_at = self._first_byte_at or time.monotonic()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > MAX_HEAD_BYTES:
            raise _RefusalError(*_HEAD_TOO_LARGE)
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise _RefusalError(400, f"More than {_MAX_PIPELINED} requests were sent ahead of their replies.")
        if self.parser.get_method() == b"CONNECT":
            raise _RefusalError(405, "This server is not a proxy.")
        self._loose_bytes = 0
        if not self.parser.should_upgrade():
            self._unset_keepalive_if_required()
            self.scope[FIRST_BYTE_AT], self._first_byte_at = self._first_byte_at, 0.0  # type: ignore[literal-required]
            if self.parser.get_http_version() == "1.1":
                self.scope["extensions"] = {BODY_WRITER: _ChunkWriter(self.transport, self.flow)}  # type: ignore[dict-item]
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._loose_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _feed(self, data: bytes) -> bytes:
        """Returns what must be fed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with every request, and the parser then skips the body. So the request is
            # read again without the offer.
            line = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
            headers = b"".join(b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = httptools.HttpRequestParser(self)
            return line + headers + b"\r\n" + data[upgrade.args[0] :]
        return b""

    def _refuse(self, status: int, message: str) -> None:
        if not (self.pipeline or (self.cycle and self.cycle.response_started and not self.cycle.response_complete)):
            body = msgspec.json.encode(error_body(InvalidRequestError(message)))
            request_id = new_request_id()
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nx-request-id: {request_id}\r\nrequest-id: {request_id}\r\n"
                "connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
